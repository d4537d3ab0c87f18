"""A described network as a PyTorch module."""

import torch

from benchmarks import layers
from benchmarks.layers import Placed


class _Residual(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, body: list[Placed], shortcut: list[Placed]) -> None:
        super().__init__()
        self.body, self.shortcut = sequential(body), sequential(shortcut)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x) + self.shortcut(x)


class _Skip(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, body: list[Placed]) -> None:
        super().__init__()
        self.body = sequential(body)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x, self.body(x)], 1)


class _Snake(torch.nn.Module):  # type: ignore[misc]
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + torch.sin(x) ** 2


_ACTIVATIONS = {
    "tanh": torch.nn.Tanh,
    "sigmoid": torch.nn.Sigmoid,
    "silu": torch.nn.SiLU,
    "gelu": torch.nn.GELU,
    "softplus": torch.nn.Softplus,
    "snake": _Snake,
}


def sequential(sequence: list[Placed]) -> torch.nn.Sequential:
    return torch.nn.Sequential(*(_module(placed, placed is sequence[0]) for placed in sequence))


def _module(placed: Placed, shares_input: bool) -> torch.nn.Module:
    inputs = placed.input_shape[0]
    match placed.layer:
        case layers.Dense(units, bias):
            return torch.nn.Linear(inputs, units, bias)
        case layers.Conv(channels, kernel, stride, padding, bias, groups):
            module = torch.nn.Conv2d(inputs, channels, kernel, stride, padding, 1, groups, bias)
            return module.requires_grad_(not placed.is_frozen)
        case layers.UpConv(channels):
            return torch.nn.ConvTranspose2d(inputs, channels, 2, 2)
        case layers.GroupNorm(groups):
            return torch.nn.GroupNorm(groups, inputs)
        case layers.Skip():
            return _Skip(*placed.branches)
        case layers.MaxPool(kernel, stride, padding):
            return torch.nn.MaxPool2d(kernel, stride, padding)
        case layers.AvgPool(kernel, stride):
            return torch.nn.AvgPool2d(kernel, stride)
        case layers.GlobalAvgPool():
            return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
        case layers.BatchNorm(scale):
            norm = (torch.nn.BatchNorm2d if placed.input_shape[1:] else torch.nn.BatchNorm1d)(
                inputs
            )
            norm.num_batches_tracked = None  # unused with a momentum, but a kernel to count
            if not scale:
                del norm.weight
                norm.register_buffer("weight", torch.ones(inputs), persistent=False)
            return norm
        case layers.LayerNorm():
            return torch.nn.LayerNorm(inputs)
        case layers.Activation(name):
            return _ACTIVATIONS[name]()
        case layers.ReLU():
            return torch.nn.ReLU(inplace=not shares_input)
        case layers.Flatten():
            return torch.nn.Flatten()
        case layers.Dropout(p):
            return torch.nn.Dropout(p)
        case layers.Residual():
            return _Residual(*placed.branches)
