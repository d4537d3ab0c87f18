"""Chains: a warp takes its rows through many layers in its registers. See kernels/chain.cuh."""
