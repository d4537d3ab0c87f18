"""The CPU: vector kernels in LLVM IR, run by a pool of threads."""
