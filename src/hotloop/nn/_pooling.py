from dataclasses import KW_ONLY, dataclass
from typing import final

from hotloop import _checks as checks
from hotloop._errors import InputError
from hotloop._graph import ops
from hotloop._graph.builder import Builder
from hotloop._graph.values import Tensor
from hotloop._graph.window import Axis, Window
from hotloop.nn._layer import Layer, Shape
from hotloop.nn._windows import Pair, image_size, pair, slide, windows_of

_MOST_TAPS_AT_ONCE = 32


@dataclass(frozen=True)
class Pooling(Layer):
    kernel_size: Pair
    _: KW_ONLY
    stride: Pair | None = None
    padding: Pair = (0, 0)
    ceil_mode: bool = False

    def __post_init__(self) -> None:
        name = type(self).__name__
        kernel = pair(f"{name}'s kernel_size", self.kernel_size)
        padding = pair(f"{name}'s padding", self.padding, low=0)
        if any(2 * margin > size for margin, size in zip(padding, kernel, strict=True)):
            raise InputError(f"{name}'s padding {padding} is over half its kernel_size {kernel}")
        checks.assign(
            self,
            kernel_size=kernel,
            stride=kernel if self.stride is None else pair(f"{name}'s stride", self.stride),
            padding=padding,
            ceil_mode=checks.flag(f"{name}'s ceil_mode", self.ceil_mode),
        )

    def _window(self, shape: Shape) -> Window:
        assert self.stride is not None
        return slide(
            image_size(shape), self.kernel_size, self.stride, self.padding, 1, self.ceil_mode
        )


@final
@dataclass(frozen=True)
class MaxPool2d(Pooling):
    """The largest value of each window, channel by channel. `stride` defaults to `kernel_size`.

    Padding never wins, NaN always does, and of equal values the first gets the gradient. With
    `ceil_mode`, a last window may hang over the edge.
    """

    def _emit(self, builder: Builder, x: Tensor) -> Tensor:
        window = self._window(x.shape)
        output = windows_of(window, x.shape[0])
        builder.ops.append(ops.MaxPool(builder.as_image(x), window, output, output.like()))
        return output


@final
@dataclass(frozen=True)
class AvgPool2d(Pooling):
    """The mean of each window, channel by channel. `stride` defaults to `kernel_size`.

    Padding counts as zeros, unless `count_include_pad` is off. With `ceil_mode`, a last window may
    hang over the edge, and that part never counts.
    """

    _: KW_ONLY
    count_include_pad: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        counts = checks.flag("AvgPool2d's count_include_pad", self.count_include_pad)
        checks.assign(self, count_include_pad=counts)

    def _emit(self, builder: Builder, x: Tensor) -> Tensor:
        window = self._window(x.shape)
        return _average(builder, x, window, self.count_include_pad, windows_of(window, x.shape[0]))


@final
@dataclass(frozen=True)
class GlobalAvgPool2d(Layer):
    """The mean of each channel, from (C, H, W) to (C,)."""

    def _emit(self, builder: Builder, x: Tensor) -> Tensor:
        window = Window(*(Axis(size, 1, size, size) for size in image_size(x.shape)))
        return _average(builder, x, window, True, Tensor(x.shape[:1]))


def _average(
    builder: Builder, x: Tensor, window: Window, counts_padding: bool, output: Tensor
) -> Tensor:
    """A large window goes across and then down: the sums are shorter, and more run at once."""
    x, down, across = builder.as_image(x), window.y, window.x
    if window.taps > _MOST_TAPS_AT_ONCE and min(down.kernel, across.kernel) > 1:
        rows = Window(Axis(down.size, down.size, 1), across)
        x = _average(builder, x, rows, counts_padding, windows_of(rows, x.width))
        window = Window(down, Axis(across.outputs, across.outputs, 1))
    builder.ops.append(ops.AveragePool(x, window, counts_padding, output))
    return output
