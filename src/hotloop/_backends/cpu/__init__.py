"""The CPU: vector kernels in LLVM IR, run by a thread pool whose loop Numba compiles."""
