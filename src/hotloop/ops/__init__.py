"""Single operations. NumPy arrays give a NumPy array, and device arrays a `Matrix`."""

from hotloop.ops._arithmetic import (
    add,
    dense,
    divide,
    matmul,
    multiply,
    sigmoid,
    sigmoid_derivative,
    subtract,
    transpose,
)
from hotloop.ops._columns import col2im, im2col
from hotloop.ops._layers import avg_pool2d, conv2d, conv2d_backward, max_pool2d

__all__ = [
    "add",
    "avg_pool2d",
    "col2im",
    "conv2d",
    "conv2d_backward",
    "dense",
    "divide",
    "im2col",
    "matmul",
    "max_pool2d",
    "multiply",
    "sigmoid",
    "sigmoid_derivative",
    "subtract",
    "transpose",
]
