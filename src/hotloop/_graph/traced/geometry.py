"""The windows and the image sizes of convolution, pooling and resizing, and their limits."""

import math
from dataclasses import replace

from hotloop import _checks as checks
from hotloop._errors import InputError
from hotloop._graph.resampling import MODES
from hotloop._graph.traced.nodes import MOST_FEATURES, Node, Shape, ShapeError, text
from hotloop._graph.window import Axis, Pair, Window, checked_padding, pair, slide

Sides = tuple[int, int]
_MOST_PIXELS = 2**24
_LARGEST_FACTOR = 4096


def image_size(x: Node) -> tuple[int, int]:
    if len(x.shape) != 4:
        hint = f", such as {(1, *x.shape[1:])}" if len(x.shape) == 3 else ""
        raise ShapeError(f"it needs an image of shape (channels, height, width){hint}")
    return x.sizes[-2], x.sizes[-1]


def windows_of(x: Node, channels: int, window: Window) -> Shape:
    return image_shape(x, channels, window.y.outputs, window.x.outputs)


def image_shape(x: Node, channels: int, height: int, width: int) -> Shape:
    shape = channels, height, width
    if height * width > _MOST_PIXELS:
        raise InputError(f"its output of shape {shape} has more than {_MOST_PIXELS:,} pixels")
    return (x.shape[0], *shape)


def convolution_window(
    x: Node, weight: Node, stride: Sides, padding: Sides | str, dilation: Sides
) -> Window:
    """A weight of three axes slides along a length, as over an image of height 1."""
    margins = checked_padding("padding", padding, stride)
    if len(weight.shape) == 4:
        return slide(image_size(x), weight.sizes[2:], stride, margins, dilation)
    if len(x.shape) != 3:
        hint = f", such as {(1, *x.shape[1:])}" * (len(x.shape) == 2)
        raise ShapeError(f"it needs rows of shape (channels, length){hint}")
    if (stride[0], dilation[0]) != (1, 1) or not (isinstance(margins, str) or margins[0] == 0):
        raise InputError("along a length, it has no stride, padding or dilation downwards")
    return slide((1, x.sizes[-1]), (1, weight.sizes[2]), stride, margins, dilation)


def transposed_window(
    x: Node, weight: Node, stride: Sides, padding: Sides, dilation: Sides, output_padding: Sides
) -> Window:
    """That of the convolution which has an output for each pixel of `x`."""
    check_output_padding("output_padding", output_padding, stride, dilation)
    kernel, padding = pair("size", weight.sizes[2:]), pair("padding", padding, low=0)
    axes = []
    for i, outputs in enumerate(image_size(x)):
        axis = Axis(0, outputs, kernel[i], stride[i], padding[i], dilation[i])
        size = axis.place(outputs - 1, 0) + axis.span - padding[i] + output_padding[i]
        if size < 1:
            raise ShapeError(f"its padding {padding} leaves no output of {text(x.shape)}")
        axes.append(replace(axis, size=size))
    return Window(*axes)


def check_output_padding(name: str, padding: Pair, stride: Pair, dilation: Pair) -> None:
    limits = map(max, pair("stride", stride), pair("dilation", dilation))
    if any(each >= limit for each, limit in zip(pair(name, padding, low=0), limits, strict=True)):
        raise InputError(f"{name} {padding} must be less than the stride or the dilation")


def check_filters(weight: Node, groups: int) -> None:
    count, *taps = weight.sizes
    if count % checks.integer("groups", groups):
        raise ShapeError(
            f"{groups} groups do not divide the first axis of a weight of {weight.shape}"
        )
    if math.prod(taps) > MOST_FEATURES:
        raise InputError(f"a window of {tuple(taps)} has more than {MOST_FEATURES:,} values")


def resized_shape(x: Node, size: Sides, mode: str, align_corners: bool) -> Shape:
    height, width = pair("size", size, high=_MOST_PIXELS)
    check_resize_mode("mode", mode, align_corners)
    old = image_size(x)
    # Otherwise the nearest pixel would depend on how each library rounds.
    if mode == "nearest" and (height % old[0] or width % old[1]):
        raise ShapeError(f'for "nearest", the sides {old} must divide the sides {size}')
    if max(height // old[0], width // old[1]) > _LARGEST_FACTOR:
        raise ShapeError(f"{size} is over {_LARGEST_FACTOR:,} times {old}")
    return image_shape(x, x.sizes[-3], height, width)


def check_resize_mode(name: str, mode: str, align_corners: bool) -> None:
    if checks.choice(name, mode, MODES) == "nearest" and align_corners:
        raise InputError('align_corners is for mode="bilinear"')
