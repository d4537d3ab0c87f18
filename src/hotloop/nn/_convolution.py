import math
from dataclasses import KW_ONLY, dataclass
from typing import final

from hotloop import _checks as checks
from hotloop._errors import InputError
from hotloop._graph import ops
from hotloop._graph.builder import Builder
from hotloop._graph.values import Tensor
from hotloop._graph.window import Window
from hotloop.nn._dense import INITS, MOST_FEATURES, add_bias, declare_weight
from hotloop.nn._layer import Layer, Shape
from hotloop.nn._windows import Pair, checked_padding, image_size, pair, slide, windows_of


@final
@dataclass(frozen=True)
class Conv2d(Layer):
    """Cross-correlation over an image padded with zeros, from (C, H, W) to (channels, H', W').

    H' = (H + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1. `padding="same"` keeps
    the size, and `"valid"` is 0. `weight` is (channels, C, *kernel_size). It starts as a `Dense`
    layer's does, with the values of one window as the features.
    """

    channels: int
    kernel_size: Pair
    _: KW_ONLY
    stride: Pair = (1, 1)
    padding: Pair | str = (0, 0)
    dilation: Pair = (1, 1)
    bias: bool = True
    init: str = "uniform"

    def __post_init__(self) -> None:
        stride = pair("Conv2d's stride", self.stride)
        checks.assign(
            self,
            channels=checks.integer("Conv2d's channels", self.channels, high=MOST_FEATURES),
            kernel_size=pair("Conv2d's kernel_size", self.kernel_size),
            stride=stride,
            padding=checked_padding("Conv2d's padding", self.padding, stride),
            dilation=pair("Conv2d's dilation", self.dilation),
            bias=checks.flag("Conv2d's bias", self.bias),
            init=checks.choice("Conv2d's init", self.init, INITS),
        )

    def _window(self, shape: Shape) -> Window:
        return slide(image_size(shape), self.kernel_size, self.stride, self.padding, self.dilation)

    def _emit(self, builder: Builder, x: Tensor) -> Tensor:
        window = self._window(x.shape)
        shape = (self.channels, x.shape[0], window.y.kernel, window.x.kernel)
        if math.prod(shape[1:]) > MOST_FEATURES:
            raise InputError(f"a window of {shape[1:]} has more than {MOST_FEATURES:,} values")
        output = windows_of(window, self.channels)
        weight = declare_weight(builder, shape, window.taps, self.init)
        builder.ops.append(ops.Convolve(builder.as_image(x), weight, window, output))
        return add_bias(builder, output, weight, self.init) if self.bias else output
