"""Networks by name."""

import functools
import re

from hotloop import nn
from hotloop._errors import InputError
from hotloop._images.train.networks import CONVOLUTIONAL, dense_head
from hotloop._model.comparison import RowShape
from hotloop._pipeline.architecture import Architecture

_DEFAULT_WIDTHS = (256, 128)


def preset(name: str) -> Architecture:
    plain = str(name).lower().replace(" ", "")
    if plain in CONVOLUTIONAL:
        return Architecture(plain, functools.partial(_convolutional, plain), takes_images=True)
    match = re.fullmatch(r"mlp(?::([0-9]{1,9}(?:,[0-9]{1,9})*))?", plain)
    if not match:
        raise InputError(
            f"there is no model {name!r}: use mlp, mlp with its widths as in mlp:1000 or "
            f"mlp:64,64,64, {', '.join(CONVOLUTIONAL)}, speedrun, resnet18, resnet34, resnet50, "
            "a .toml file of layers, or a saved model"
        )
    widths = tuple(map(int, match[1].split(","))) if match[1] else _DEFAULT_WIDTHS
    return Architecture(plain, lambda shape, outputs: dense_head(widths, outputs))


def _convolutional(name: str, shape: RowShape, outputs: int) -> list[nn.Layer]:
    layers, smallest = CONVOLUTIONAL[name]
    if min(shape[1:]) < smallest:
        raise InputError(
            f"{name} pools images smaller than {smallest}x{smallest} away to nothing, and these "
            f"are {shape[1]}x{shape[2]}; use a smaller model such as mlp or, for image files, "
            "a larger image size"
        )
    return layers(shape, outputs)
