"""A `torch.nn.Sequential` as layers and their weights."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from numpy.typing import NDArray

from hotloop import nn
from hotloop._errors import InputError
from hotloop._exchange import torch_layers
from hotloop._exchange.torch_changes import (
    has_global_hooks,
    has_gradient_hooks,
    has_hooks,
    has_own_call,
)
from hotloop._graph.window import pair
from hotloop.nn._layer import MOST_LAYERS, Shape, shape_after

_GLOBAL_AVERAGE = [torch.nn.AdaptiveAvgPool2d, torch.nn.Flatten]
_DEEPEST = 100
_PLAIN_TENSORS = torch.Tensor, torch.nn.Parameter
_PASSING_THEIR_INPUT_ON = torch.nn.Dropout, torch.nn.Flatten, torch.nn.Identity
# The modules, each with the options that it shares with its layer.
_POOLING = ("kernel_size", "stride", "padding", "ceil_mode")
_ALIKE: dict[type, tuple[type[nn.Layer], tuple[str, ...]]] = {
    torch.nn.MaxPool2d: (nn.MaxPool2d, _POOLING),
    torch.nn.AvgPool2d: (nn.AvgPool2d, (*_POOLING, "count_include_pad")),
    torch.nn.BatchNorm1d: (nn.BatchNorm, ("eps", "momentum")),
    torch.nn.BatchNorm2d: (nn.BatchNorm, ("eps", "momentum")),
    torch.nn.BatchNorm3d: (nn.BatchNorm, ("eps", "momentum")),
    torch.nn.Dropout: (nn.Dropout, ("p",)),
    torch_layers.QuatNorm: (nn.QuatNorm, ()),
    **{
        getattr(torch.nn, name): (getattr(nn, name), ())
        for name in ("Flatten", "GELU", "ReLU", "SiLU", "Sigmoid", "Softmax", "Tanh")
    },
}
# Options that the layers lack, with the values at which they change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "affine": (True,),
    "approximate": ("none",),
    "dim": (None, 1, -1),
    "divisor_override": (None,),
    "groups": (1,),
    "padding_mode": ("zeros",),
    "return_indices": (False,),
    "start_dim": (1,),
    "track_running_stats": (True,),
}


def layers_of(sequential: Any, shape: Shape) -> tuple[list[nn.Layer], dict[str, NDArray[Any]]]:
    """A `Sequential` inside another is spliced into it, which renumbers the layers."""
    if not _is_sequential(sequential):
        raise InputError(
            f"from_torch takes a torch.nn.Sequential, not {type(sequential).__name__}; "
            "put its modules into one, in the order of its forward"
        )
    if has_global_hooks():
        raise _refusal("", sequential, "PyTorch has hooks for all modules; remove them first")
    for name, module in sequential.named_modules():
        _require_shallow(name)
        if has_hooks(module):
            problem = "it has hooks, as pruning and weight_norm leave; remove them first"
            raise _refusal(name, module, problem)
        if has_own_call(module):
            raise _refusal(name, module, "it has a forward or a __call__ of its own")
        if _is_sequential(module) and type(module).__iter__ is not torch.nn.Sequential.__iter__:
            raise _refusal(name, module, "it has an __iter__ of its own, which forward follows")
    reader = _Reader()
    layers = reader.layers(sequential, shape, "", "")
    if reader.frozen and reader.trained:
        raise InputError(
            f"{reader.frozen[0]} is frozen and {reader.trained[0]} is not, but hotloop trains "
            "every weight. To accept that, call requires_grad_() on the Sequential first; to keep "
            "it frozen, convert only the part that is to train"
        )
    return layers, reader.weights


def _refusal(name: str, module: torch.nn.Module, problem: object) -> InputError:
    title = f"module {name}, {type(module).__name__}," if name else "the Sequential"
    return InputError(f"{title} cannot be converted: {problem}")


def _is_sequential(module: Any) -> bool:
    """A subclass with a `forward` of its own may do anything."""
    return getattr(type(module), "forward", None) is torch.nn.Sequential.forward


def _require_shallow(name: str) -> None:
    if name.count(".") > _DEEPEST:
        raise InputError(f"modules nest at most {_DEEPEST} deep")


def _spliced(module: torch.nn.Module, name: str) -> Iterator[tuple[str, torch.nn.Module]]:
    _require_shallow(name)
    if not _is_sequential(module) or (name and list(map(type, module)) == _GLOBAL_AVERAGE):
        yield name, module
        return
    for key, child in module._modules.items():  # `named_children` leaves out repeated ones
        yield from _spliced(child, f"{name}.{key}".lstrip("."))


def _require_input_kept(branch: torch.nn.Module, name: str) -> None:
    for own_name, module in _spliced(branch, name):
        if getattr(module, "inplace", False):
            raise _refusal(own_name, module, "inplace=True overwrites the other branch's input")
        if type(module) not in _PASSING_THEIR_INPUT_ON:
            return


class _Reader:
    def __init__(self) -> None:
        self.weights: dict[str, NDArray[Any]] = {}
        self.frozen: list[str] = []
        self.trained: list[str] = []
        self._owners: dict[tuple[torch.device, int], str] = {}

    def layers(
        self, module: torch.nn.Module, shape: Shape, name: str, prefix: str
    ) -> list[nn.Layer]:
        """`name` is the module's in PyTorch, and `prefix` begins the names of our weights."""
        layers: list[nn.Layer] = []
        for own_name, each in itertools.islice(_spliced(module, name), MOST_LAYERS + 1):
            scope = f"{prefix}{len(layers)}."
            if type(each) is torch_layers.Residual:
                for part in ("body", "shortcut"):
                    _require_input_kept(getattr(each, part), f"{own_name}.{part}")
                body, shortcut = (
                    self.layers(getattr(each, part), shape, f"{own_name}.{part}", f"{scope}{part}.")
                    for part in ("body", "shortcut")
                )
                layers.append(nn.Residual(body, shortcut))
            try:
                if type(each) is not torch_layers.Residual:
                    layers.append(_layer(each, shape))
                    self._take_weights(each, own_name, scope)
                shape = shape_after(layers[-1], shape)
            except InputError as error:
                raise _refusal(own_name, each, error) from None
        return layers

    def _take_weights(self, module: torch.nn.Module, name: str, scope: str) -> None:
        for key in ("weight", "bias", "running_mean", "running_var"):
            if (tensor := getattr(module, key, None)) is not None:
                if tensor.is_meta or tensor.is_complex():
                    raise InputError(f"its {key} has no real values")
                if type(tensor) not in _PLAIN_TENSORS or tensor.layout != torch.strided:
                    raise InputError(f"its {key} is sparse or of a subclass of Tensor")
                if has_gradient_hooks(tensor):
                    raise InputError(f"its {key} has hooks; remove them first")
                if key in ("weight", "bias"):
                    (self.trained if tensor.requires_grad else self.frozen).append(f"{name}.{key}")
                place = tensor.device, tensor.data_ptr()
                if (owner := self._owners.setdefault(place, name)) != name:
                    raise InputError(f"it shares its {key} with module {owner}")
                real = torch.promote_types(tensor.dtype, torch.float32)
                self.weights[scope + key] = tensor.detach().to("cpu", real).numpy(force=True)


def _layer(module: torch.nn.Module, shape: Shape) -> nn.Layer:
    layer = _nearest_layer(module, shape)
    neutral = _NEUTRAL | {"end_dim": (-1, len(shape))}
    if isinstance(layer, nn.MaxPool2d):
        neutral["dilation"] = 1, (1, 1), [1, 1]
    for option, values in neutral.items():
        if (value := getattr(module, option, values[0])) not in values:
            raise InputError(f"hotloop has no {option}={value!r}")
    weight = getattr(module, "weight", None)
    if weight is not None and (inputs := weight.shape[min(1, weight.dim() - 1)]) != shape[0]:
        raise InputError(f"it takes {inputs} features or channels, and gets rows of shape {shape}")
    return layer


def _nearest_layer(module: Any, shape: Shape) -> nn.Layer:
    """By its exact type, since a subclass may compute something else."""
    kind = type(module)
    if kind in _ALIKE:
        layer, options = _ALIKE[kind]
        return layer(**{option: getattr(module, option) for option in options})
    if kind is torch.nn.Linear:
        return nn.Dense(module.out_features, bias=module.bias is not None)
    if kind is torch.nn.Conv2d:
        sizes = {name: getattr(module, name) for name in ("stride", "padding", "dilation")}
        has_bias = module.bias is not None
        return nn.Conv2d(module.out_channels, module.kernel_size, bias=has_bias, **sizes)
    if kind is torch.nn.LeakyReLU:
        return nn.LeakyReLU(module.negative_slope)
    if kind is torch.nn.Identity:
        return nn.Dropout(0)  # which keeps the numbers of the layers after it
    if kind is torch_layers.Normalize:
        return nn.Normalize(module.mean.flatten().tolist(), module.std.flatten().tolist())
    if kind is torch.nn.AdaptiveAvgPool2d:
        return _adaptive_average(module, shape)
    if _is_sequential(module):
        if _output_sides(module[0], shape) != (1, 1):
            raise InputError("put its two modules into the outer Sequential")
        _layer(module[1], shape)
        return nn.GlobalAvgPool2d()
    if kind is torch.nn.LogSoftmax:
        raise InputError('leave it out, and use loss="cross_entropy"')
    raise InputError("hotloop has no such layer")


def _output_sides(pooling: Any, shape: Shape) -> tuple[int, int]:
    if len(shape) != 3:
        raise InputError(f"it takes images, and gets rows of shape {shape}")
    if isinstance(sides := pooling.output_size, tuple | list) and len(sides) == 2:
        sides = [own if side is None else side for side, own in zip(sides, shape[1:], strict=True)]
    return pair("output_size", sides)


def _adaptive_average(module: Any, shape: Shape) -> nn.Layer:
    outputs = _output_sides(module, shape)
    if shape[1] % outputs[0] or shape[2] % outputs[1]:
        raise InputError(f"its output_size {outputs} must divide the sides of its input, {shape}")
    return nn.AvgPool2d((shape[1] // outputs[0], shape[2] // outputs[1]))
