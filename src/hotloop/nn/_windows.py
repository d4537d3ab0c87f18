"""What convolutions and poolings share: their arguments, and the windows that follow."""

from collections.abc import Sequence

import numpy as np

from hotloop import _checks as checks
from hotloop._errors import InputError
from hotloop._graph.values import Tensor
from hotloop._graph.window import Axis, Window
from hotloop.nn._layer import Shape

Pair = int | Sequence[int]
_LARGEST_STEP = 4096
# So that offsets within one image, with its channels padded, fit in 32 bits.
_MOST_PIXELS = 2**24
_MOST_VALUES = 2**27


def pair(name: str, value: object, low: int = 1, high: int = _LARGEST_STEP) -> tuple[int, int]:
    both = list(value) if isinstance(value, tuple | list | np.ndarray) else [value, value]
    if len(both) != 2:
        raise InputError(f"{name} must be a whole number or a pair (height, width), not {value!r}")
    height, width = (checks.integer(name, each, low, high) for each in both)
    return height, width


def checked_padding(name: str, padding: object, stride: tuple[int, int]) -> Pair | str:
    if not isinstance(padding, str):
        return pair(name, padding, low=0)
    if checks.choice(f"{name}, as a word,", padding, ("same", "valid")) == "same" and stride != (
        1,
        1,
    ):
        raise InputError('padding="same" needs a stride of 1; give the padding as a number')
    return padding


def image_size(shape: Shape) -> tuple[int, int]:
    if len(shape) != 3:
        hint = f", such as {(1, *shape)}" if len(shape) == 2 else ""
        raise InputError(f"it needs an image of shape (channels, height, width){hint}")
    return shape[1], shape[2]


def slide(
    size: tuple[int, int],
    kernel: Pair,
    stride: Pair,
    padding: Pair | str,
    dilation: Pair = 1,
    rounds_up: bool = False,
) -> Window:
    """As in PyTorch, "same" puts an odd padding's extra pixel after the image."""
    kernels, strides, dilations = (pair("size", each) for each in (kernel, stride, dilation))
    spans = tuple((k - 1) * d + 1 for k, d in zip(kernels, dilations, strict=True))
    if isinstance(padding, str):
        added = [(span - 1) * (padding == "same") for span in spans]
    else:
        added = [2 * each for each in pair("padding", padding, low=0)]
    axes = []
    for i in range(2):
        room, before = size[i] + added[i] - spans[i], added[i] // 2
        outputs = (room + (strides[i] - 1) * rounds_up) // strides[i] + 1
        if rounds_up and (outputs - 1) * strides[i] >= size[i] + before:
            outputs -= 1  # that window would start past the image
        if outputs < 1:
            padded = (size[0] + added[0], size[1] + added[1])
            raise InputError(
                f"its window of shape {spans} is larger than the padded image, of shape {padded}"
            )
        axes.append(Axis(size[i], outputs, kernels[i], strides[i], before, dilations[i]))
    return Window(*axes)


def windows_of(window: Window, channels: int) -> Tensor:
    """An image with a pixel for each window."""
    shape = (channels, window.y.outputs, window.x.outputs)
    if window.outputs > _MOST_PIXELS or channels * window.outputs > _MOST_VALUES:
        raise InputError(
            f"its output of shape {shape} has more than {_MOST_PIXELS:,} pixels "
            f"or {_MOST_VALUES:,} values"
        )
    return Tensor(shape, window.outputs)
