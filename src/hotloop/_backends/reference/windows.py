"""The windows of images in NumPy: (rows * pixels, channels) to (windows, taps, channels)."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop._graph.window import Axis, Window

Array = NDArray[Any]


def _taps(window: Window) -> Iterator[tuple[Any, Any]]:
    """For each tap, an index of the windows in which it is inside, and of its pixels there."""

    def along(axis: Axis, tap: int) -> tuple[list[int], list[int]]:
        outputs = list(axis.outputs_inside(tap))
        return outputs, [axis.place(output, tap) for output in outputs]

    for down in range(window.y.kernel):
        for across in range(window.x.kernel):
            outputs, places = zip(along(window.y, down), along(window.x, across), strict=True)
            yield np.ix_(*outputs), np.ix_(*places)


def cut(pixels: Array, window: Window) -> Array:
    """With zeros outside the image."""
    channels = pixels.shape[1]
    images = pixels.reshape(-1, window.y.size, window.x.size, channels)
    result = np.zeros((len(images), window.y.outputs, window.x.outputs, window.taps, channels))
    for tap, (outputs, places) in enumerate(_taps(window)):
        result[:, *outputs, tap] = images[:, *places]
    return result.reshape(-1, window.taps, channels)


def as_rows(pixels: Array, window: Window) -> Array:
    """A row for each window, with its values in a weight's order."""
    return cut(pixels, window).reshape(-1, window.taps * pixels.shape[1])


def add_back(taps: Array, window: Window, combine: Any = np.add, start: float = 0.0) -> Array:
    """The adjoint of `cut`, unless it is to `combine` a pixel's taps in another way."""
    taps = taps.reshape(-1, window.y.outputs, window.x.outputs, *taps.shape[1:])
    images = np.full((len(taps), window.y.size, window.x.size, taps.shape[-1]), start)
    for tap, (outputs, places) in enumerate(_taps(window)):
        images[:, *places] = combine(images[:, *places], taps[:, *outputs, tap])
    return images.reshape(-1, taps.shape[-1])


def largest(pixels: Array, window: Window) -> Array:
    """The tap of each window's last NaN, or else of its first largest value."""
    taps, is_inside = cut(pixels, window), cut(np.ones_like(pixels), window) > 0
    is_largest = is_inside & (taps == np.where(is_inside, taps, -np.inf).max(1, keepdims=True))
    last_nan = window.taps - 1 - np.isnan(taps)[:, ::-1].argmax(axis=1)
    return np.asarray(np.where(np.isnan(taps).any(axis=1), last_nan, is_largest.argmax(axis=1)))


def divided(pixels: Array, window: Window, counts_padding: bool) -> Array:
    """Each window's row, divided by the divisor of its average."""
    down, across = (
        [axis.divisor(output, counts_padding) for output in range(axis.outputs)]
        for axis in (window.y, window.x)
    )
    images = pixels.reshape(-1, window.outputs, pixels.shape[1])
    return np.reshape(images / np.outer(down, across).reshape(-1, 1), pixels.shape)
