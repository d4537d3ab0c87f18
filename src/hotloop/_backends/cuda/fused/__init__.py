"""Fused regions: a warp takes its rows through many layers in registers. See kernels/fused.cuh."""
