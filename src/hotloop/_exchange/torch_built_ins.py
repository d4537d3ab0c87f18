"""The built-in layers that PyTorch has a module for, both ways. Any other goes by its graph.

All go by their exact types, since a subclass may compute something else.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from hotloop import nn
from hotloop._errors import InputError
from hotloop._exchange import torch_layers
from hotloop._graph.window import pair

RowShape = tuple[int, ...]

_MOST_POOLED_TAPS = 256  # a larger window is faster in steps, as its graph takes it
_POOLING = ("kernel_size", "stride", "padding", "ceil_mode")
# Each layer's module, and the options that the two share.
_ALIKE: dict[type[nn.Layer], tuple[type, tuple[str, ...]]] = {
    nn.MaxPool2d: (torch.nn.MaxPool2d, _POOLING),
    nn.AvgPool2d: (torch.nn.AvgPool2d, (*_POOLING, "count_include_pad")),
    nn.Dropout: (torch.nn.Dropout, ("p",)),
    nn.QuatNorm: (torch_layers.QuatNorm, ()),
    **{
        getattr(nn, name): (getattr(torch.nn, name), ())
        for name in ("Flatten", "GELU", "ReLU", "SiLU", "Sigmoid", "Tanh")
    },
}
_SLIDING = ("kernel_size", "stride", "padding", "dilation", "groups")
# Their options, by the name that both libraries give the layer.
_CONVOLUTIONS = {
    "Conv1d": _SLIDING,
    "Conv2d": _SLIDING,
    "ConvTranspose2d": (*_SLIDING, "output_padding"),
}
_GLOBAL_POOLINGS = {
    nn.GlobalAvgPool2d: torch.nn.AdaptiveAvgPool2d,
    nn.GlobalMaxPool2d: torch.nn.AdaptiveMaxPool2d,
}
# By the number of a row's axes.
BATCH_NORMS = {rank: getattr(torch.nn, f"BatchNorm{max(1, rank - 1)}d") for rank in (1, 2, 3, 4)}
# Options that the layers lack, with the values at which they change nothing.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "affine": (True,),
    "approximate": ("none",),
    "divisor_override": (None,),
    "elementwise_affine": (True,),
    "max_norm": (None,),
    "padding_idx": (None,),
    "padding_mode": ("zeros",),
    "return_indices": (False,),
    "scale_grad_by_freq": (False,),
    "start_dim": (1,),
    "track_running_stats": (True,),
}


def module_like(layer: Any, shape: RowShape) -> torch.nn.Module | None:
    """For rows of that shape. It is yet to get the layer's weights."""
    kind, options = type(layer), vars(layer)
    if kind in _ALIKE:
        module, names = _ALIKE[kind]
        return module(**_picked(options, names))
    match kind:
        case nn.Dense:
            return torch.nn.Linear(shape[-1], layer.units, options["bias"])
        case nn.Conv1d | nn.Conv2d | nn.ConvTranspose2d:
            sizes = {name: getattr(layer, name) for name in _CONVOLUTIONS[kind.__name__]}
            module = getattr(torch.nn, kind.__name__)
            return module(shape[0], layer.channels, bias=options["bias"], **sizes)
        case nn.Upsample:
            factor = layer.factor[0] if layer.factor[0] == layer.factor[1] else layer.factor
            return torch.nn.Upsample(None, factor, layer.mode, layer.align_corners or None)
        case nn.GroupNorm:
            return torch.nn.GroupNorm(layer.groups, shape[0], layer.eps)
        case nn.Embedding:
            return torch.nn.Embedding(layer.count, layer.width)
        case nn.BatchNorm if len(shape) in BATCH_NORMS:
            norm = BATCH_NORMS[len(shape)](shape[0], layer.eps, layer.momentum)
            if not layer.scale:  # PyTorch's has both weights or neither
                del norm.weight
                norm.register_buffer("weight", torch.ones(shape[0]), persistent=False)
            return norm
        case nn.LayerNorm | nn.RMSNorm:
            return getattr(torch.nn, kind.__name__)(shape[-1], layer.eps)
        case nn.GlobalAvgPool2d | nn.GlobalMaxPool2d:
            return torch.nn.Sequential(_GLOBAL_POOLINGS[kind](1), torch.nn.Flatten())
        case nn.Normalize:
            return torch_layers.Normalize(layer.mean, layer.std)
        case nn.LeakyReLU:
            return torch.nn.LeakyReLU(layer.slope)
        case nn.Softmax:
            return torch.nn.Softmax(dim=len(shape))
    return None


def layer_like(module: Any, shape: RowShape | None) -> nn.Layer | None:
    """For rows of that shape; without one, only a layer that is the same for all."""
    neutral = _NEUTRAL | {
        "end_dim": (-1, len(shape) if shape else -1),
        "dim": (-1, len(shape) if shape else -1, None if shape and len(shape) == 1 else -1),
    }
    if type(module) is torch.nn.MaxPool2d:
        neutral["dilation"] = 1, (1, 1), [1, 1]
    try:
        layer = _nearest_layer(module, shape)
    except InputError:  # an option beyond the layer's range
        return None
    if layer is None or any(vars(module).get(o, ok[0]) not in ok for o, ok in neutral.items()):
        return None
    return layer


def _nearest_layer(module: Any, shape: RowShape | None) -> nn.Layer | None:
    kind, options = type(module), vars(module)
    for layer, (alike, names) in _ALIKE.items():
        if kind is alike:
            return layer(**_picked(options, names))
    match kind:
        case torch.nn.Linear:
            return nn.Dense(module.out_features, bias=module.bias is not None)
        case torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.ConvTranspose2d:
            sizes, ours = _picked(options, _CONVOLUTIONS[kind.__name__]), getattr(nn, kind.__name__)
            convolution: nn.Layer = ours(module.out_channels, bias=module.bias is not None, **sizes)
            return convolution
        case torch.nn.Upsample if module.scale_factor is not None:
            factors = [int(f) if f == int(f) else f for f in np.ravel(module.scale_factor).tolist()]
            factor = factors[0] if len(factors) == 1 else factors
            return nn.Upsample(factor, module.mode, align_corners=bool(module.align_corners))
        case torch.nn.GroupNorm if module.weight is not None and module.bias is not None:
            return nn.GroupNorm(module.num_groups, eps=module.eps)
        case torch.nn.Embedding:
            return nn.Embedding(module.num_embeddings, module.embedding_dim)
        # With both of its weights frozen, PyTorch's still follows the batch, and ours does not.
        case _ if kind in BATCH_NORMS.values() and (trained := list(module.parameters())):
            if len(trained) == 2 and any(each.requires_grad for each in trained):
                return nn.BatchNorm(eps=module.eps, momentum=module.momentum)
            has_ones = "weight" in module._non_persistent_buffers_set and (module.weight == 1).all()
            if len(trained) == 1 and has_ones:
                return nn.BatchNorm(eps=module.eps, momentum=module.momentum, scale=False)
        case torch.nn.LayerNorm if len(module.normalized_shape) == 1 and module.bias is not None:
            return nn.LayerNorm(eps=module.eps)
        case torch.nn.RMSNorm if len(module.normalized_shape) == 1 and module.weight is not None:
            return nn.RMSNorm(eps=rms_eps(module.eps, module.weight.dtype))
        case torch.nn.LeakyReLU:
            return nn.LeakyReLU(module.negative_slope)
        case torch.nn.Softmax:
            return nn.Softmax()
        case torch.nn.Identity:
            return nn.Dropout(0)  # which keeps the numbers of the layers after it
        case torch_layers.Normalize:
            return nn.Normalize(module.mean.flatten().tolist(), module.std.flatten().tolist())
        case torch.nn.AdaptiveAvgPool2d if shape and (window := _window(module, shape)):
            return nn.AvgPool2d(window)
        case torch.nn.AdaptiveMaxPool2d if shape and (window := _window(module, shape)):
            return nn.MaxPool2d(window) if math.prod(window) <= _MOST_POOLED_TAPS else None
        case torch.nn.Sequential if shape:
            return _global_pooling(module, shape)
    return None


def rms_eps(eps: float | None, dtype: torch.dtype) -> float:
    return float(torch.finfo(torch.promote_types(dtype, torch.float32)).eps) if eps is None else eps


def _picked(options: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: options[name] for name in names}


def _window(pooling: Any, shape: RowShape) -> tuple[int, int] | None:
    """Of an adaptive pooling, if all its windows are alike."""
    if len(shape) != 3:
        return None
    if isinstance(sides := pooling.output_size, tuple | list) and len(sides) == 2:
        sides = [own if side is None else side for side, own in zip(sides, shape[1:], strict=True)]
    height, width = pair("output_size", sides)
    return (
        None if shape[1] % height or shape[2] % width else (shape[1] // height, shape[2] // width)
    )


def _global_pooling(sequential: Any, shape: RowShape) -> nn.Layer | None:
    for layer, pooling in _GLOBAL_POOLINGS.items():
        if (
            list(map(type, sequential)) == [pooling, torch.nn.Flatten]
            and _window(sequential[0], shape) == shape[1:]
            and not getattr(sequential[0], "return_indices", False)
            and layer_like(sequential[1], shape) is not None
        ):
            return layer()
    return None
