from dataclasses import KW_ONLY, dataclass
from typing import Any

from hotloop import _checks as checks
from hotloop._graph.traced.operations import MOST_FEATURES
from hotloop._graph.traced.tensor import Tensor
from hotloop._graph.window import Pair, checked_padding, pair
from hotloop.nn._dense import Init, Linear
from hotloop.nn._functions import conv2d


@dataclass(frozen=True)
class Conv2d(Linear):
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
    init: Init = "uniform"

    def __post_init__(self) -> None:
        stride = pair("Conv2d's stride", self.stride)
        checks.assign(
            self,
            channels=checks.integer("Conv2d's channels", self.channels, high=MOST_FEATURES),
            kernel_size=pair("Conv2d's kernel_size", self.kernel_size),
            stride=stride,
            padding=checked_padding("Conv2d's padding", self.padding, stride),
            dilation=pair("Conv2d's dilation", self.dilation),
        )
        self._check_options()

    def forward(self, x: Tensor) -> Any:
        shape = (self.channels, x.shape[1] if x.ndim > 1 else 1, *pair("size", self.kernel_size))
        weight, bias = self._weight_and_bias(x, shape)
        return conv2d(
            x, weight, bias, stride=self.stride, padding=self.padding, dilation=self.dilation
        )
