"""Layers. Input sizes are inferred, and shapes leave out the batch."""

from hotloop.nn._activations import GELU, LeakyReLU, ReLU, Sigmoid, SiLU, Tanh
from hotloop.nn._batch_norm import BatchNorm
from hotloop.nn._convolution import Conv2d
from hotloop.nn._dense import Dense, Flatten
from hotloop.nn._dropout import Dropout
from hotloop.nn._layer import Layer
from hotloop.nn._normalization import Normalize, QuatNorm, Softmax
from hotloop.nn._pooling import AvgPool2d, GlobalAvgPool2d, MaxPool2d
from hotloop.nn._residual import Residual

__all__ = [
    "GELU",
    "AvgPool2d",
    "BatchNorm",
    "Conv2d",
    "Dense",
    "Dropout",
    "Flatten",
    "GlobalAvgPool2d",
    "Layer",
    "LeakyReLU",
    "MaxPool2d",
    "Normalize",
    "QuatNorm",
    "ReLU",
    "Residual",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
]
