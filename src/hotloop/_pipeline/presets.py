"""Networks by name."""

import functools
import re
from collections.abc import Callable, Sequence

from hotloop import nn
from hotloop._errors import InputError
from hotloop._model.comparison import RowShape
from hotloop._pipeline.architecture import Architecture

_DEFAULT_WIDTHS = (256, 128)
_LARGEST_SIDE_FOR_LENET = 32


def preset(name: str) -> Architecture:
    plain = str(name).lower().replace(" ", "")
    if plain in _CONVOLUTIONAL:
        return Architecture(plain, functools.partial(_convolutional, plain), takes_images=True)
    match = re.fullmatch(r"mlp(?::([0-9]{1,9}(?:,[0-9]{1,9})*))?", plain)
    if not match:
        raise InputError(
            f"there is no model {name!r}: use mlp, mlp with its widths as in mlp:1000 or "
            f"mlp:64,64,64, {', '.join(_CONVOLUTIONAL)}, or a .toml file of layers"
        )
    widths = tuple(map(int, match[1].split(","))) if match[1] else _DEFAULT_WIDTHS
    return Architecture(plain, lambda shape, outputs: _head(widths, outputs))


def preset_for_images(shape: RowShape) -> Architecture:
    channels, *sides = shape
    is_like_mnist = channels == 1 and max(sides) <= _LARGEST_SIDE_FOR_LENET
    name = "lenet" if is_like_mnist else "cifar"
    return preset(name if min(sides) >= _CONVOLUTIONAL[name][1] else "mlp")


def _convolutional(name: str, shape: RowShape, outputs: int) -> list[nn.Layer]:
    layers, smallest = _CONVOLUTIONAL[name]
    if min(shape[1:]) < smallest:
        raise InputError(
            f"{name} pools images smaller than {smallest}x{smallest} away to nothing, and these "
            f"are {shape[1]}x{shape[2]}; use a smaller model such as mlp or, for image files, "
            "a larger image size"
        )
    return layers(shape, outputs)


def _head(widths: Sequence[int], outputs: int) -> list[nn.Layer]:
    hidden = [layer for width in widths for layer in (nn.Dense(width), nn.ReLU())]
    return [nn.Flatten(), *hidden, nn.Dense(outputs)]


def _blocks(*widths: int) -> list[nn.Layer]:
    return [
        layer
        for channels in widths
        for layer in (nn.Conv2d(channels, 3, padding=1, bias=False), nn.BatchNorm(), nn.ReLU())
    ]


def _pooled(*widths: int) -> list[nn.Layer]:
    return [*_blocks(*widths), nn.MaxPool2d(2)]


def _lenet(shape: RowShape, outputs: int) -> list[nn.Layer]:
    return [
        *(nn.Conv2d(6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *_head((120, 84), outputs),
    ]


def _cifar(shape: RowShape, outputs: int) -> list[nn.Layer]:
    body = [*_pooled(32), *_pooled(64), *_pooled(128, 128), *_pooled(256, 256)]
    return [*body, *_head((1000,), outputs)]


def _vgg(shape: RowShape, outputs: int) -> list[nn.Layer]:
    return [*_pooled(64, 64), *_pooled(128, 128), *_pooled(256, 256), *_head((), outputs)]


def _resnet9(shape: RowShape, outputs: int) -> list[nn.Layer]:
    return [
        *_blocks(64),
        *_pooled(128),
        nn.Residual(_blocks(128, 128)),
        *_pooled(256),
        *_pooled(512),
        nn.Residual(_blocks(512, 512)),
        nn.MaxPool2d((shape[1] // 8, shape[2] // 8)),  # all that is left: 4x4 of 32x32
        *_head((), outputs),
    ]


# Each with the shortest side that it takes.
_CONVOLUTIONAL: dict[str, tuple[Callable[[RowShape, int], list[nn.Layer]], int]] = {
    "lenet": (_lenet, 12),
    "cifar": (_cifar, 16),
    "vgg": (_vgg, 8),
    "resnet9": (_resnet9, 8),
}
