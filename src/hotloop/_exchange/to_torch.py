"""Layers and their weights as a `torch.nn.Sequential`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hotloop import nn
from hotloop._errors import InputError
from hotloop._exchange import torch_layers
from hotloop.nn._layer import Shape, shape_after

_BATCH_NORMS = {1: "BatchNorm1d", 2: "BatchNorm1d", 3: "BatchNorm2d", 4: "BatchNorm3d"}


def sequential_of(
    layers: Sequence[nn.Layer],
    input_shape: Shape,
    weights: Mapping[str, NDArray[Any]],
    real: np.dtype[Any],
) -> torch.nn.Sequential:
    # PyTorch draws initial weights, which must not move the caller's random state.
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        sequential = _sequential(layers, input_shape).to(getattr(torch, real.name))
    sequential.load_state_dict({name: torch.from_numpy(each) for name, each in weights.items()})
    return sequential.eval()


def _sequential(layers: Sequence[nn.Layer], shape: Shape) -> torch.nn.Sequential:
    sequential = torch.nn.Sequential()
    for layer in layers:
        sequential.append(_module(layer, shape))
        shape = shape_after(layer, shape)
    return sequential


def _module(layer: nn.Layer, shape: Shape) -> torch.nn.Module:
    options = {field.name: getattr(layer, field.name) for field in dataclasses.fields(layer)}
    match layer:
        case nn.Dense():
            return torch.nn.Linear(shape[0], layer.units, layer.bias)
        case nn.Conv2d():
            del options["init"]
            return torch.nn.Conv2d(shape[0], options.pop("channels"), **options)
        case nn.GlobalAvgPool2d():
            return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
        case nn.BatchNorm():
            if len(shape) not in _BATCH_NORMS:
                raise InputError(f"PyTorch has no BatchNorm for rows of shape {shape}")
            return getattr(torch.nn, _BATCH_NORMS[len(shape)])(shape[0], **options)
        case nn.Residual():
            return torch_layers.Residual(*(_sequential(part, shape) for part in options.values()))
        case nn.Normalize() | nn.QuatNorm():
            return getattr(torch_layers, type(layer).__name__)(**options)
        case nn.LeakyReLU():
            return torch.nn.LeakyReLU(layer.slope)
        case nn.Softmax():
            return torch.nn.Softmax(dim=1)
    return getattr(torch.nn, type(layer).__name__)(**options)
