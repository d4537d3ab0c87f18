"""A convolution's sizes and tables, as the kernels of `convolution.py` take them."""

import math
from dataclasses import dataclass, replace

import numpy as np

from hotloop._backends.cpu.kernel import Arguments
from hotloop._backends.cpu.machine import Target
from hotloop._backends.cpu.windows import walk_arguments
from hotloop._backends.memory import round_up
from hotloop._graph import ops
from hotloop._graph.values import Tensor
from hotloop._graph.window import Axis, Window

_MOST_PACKED_CHANNELS = 8
_MOST_UNROLLED_DEPTH = 16
# A block of a weight gradient's sum. Its gradients and its inputs then stay in the nearest caches.
_BLOCK_PIXELS = 128


@dataclass(frozen=True)
class Geometry:
    """The windows of the image that a layer reads, or of its packed copy."""

    target: Target
    image: Tensor
    window: Window
    groups: int = 1

    @property
    def is_packed(self) -> bool:
        x = self.window.x
        is_narrow = self.image.width <= _MOST_PACKED_CHANNELS and self.groups == 1
        return is_narrow and x.kernel > 1 and x.dilation == 1

    @property
    def depth(self) -> int:
        """The values of one tap."""
        return self.image.width // self.groups * (self.window.x.kernel if self.is_packed else 1)

    @property
    def _read_window(self) -> Window:
        if not self.is_packed:
            return self.window
        y, x = (
            replace(
                a,
                size=max(a.padding + a.size, a.place(a.outputs - 1, 0) + a.padding + a.span),
                padding=0,
            )
            for a in (self.window.y, self.window.x)
        )
        return Window(y, replace(x, kernel=1))

    @property
    def packed_stride(self) -> int:
        window, target = self._read_window, self.target
        size = window.y.size * window.x.size * self.image.width + target.padded(self.image.width)
        return target.odd_cache_lines(size)

    def pack(self) -> Arguments:
        y, x, channels = self.window.y, self.window.x, self.image.width
        pitch = self._read_window.x.size * channels
        return {
            "down": y.size,
            "across": x.size,
            "pitch": pitch,
            "corner": y.padding * pitch + x.padding * channels,
            "packed_stride": self.packed_stride,
        }

    def _strides(self) -> tuple[int, int]:
        """Between images, and between pixels."""
        if self.is_packed:
            return self.packed_stride, self.image.width
        return self.target.row_stride(self.image), self.target.stride(self.image.width)

    def forward(self) -> Arguments:
        stride, pixel_stride = self._strides()
        sizes: Arguments = {
            "input_stride": stride,
            "input_pixel_stride": pixel_stride,
            "depth": self.depth,
        }
        return walk_arguments(self._read_window, is_gradient=False) | sizes

    @property
    def rows_are_innermost(self) -> bool:
        return self.window.x.outputs < _BLOCK_PIXELS // self.window.outputs

    @property
    def taps(self) -> int:
        return self._read_window.taps

    @property
    def _block(self) -> tuple[int, int]:
        """Its images, and its rows of pixels."""
        window = self.window
        return max(1, _BLOCK_PIXELS // window.outputs), max(1, _BLOCK_PIXELS // window.x.outputs)

    def blocks(self, rows: int) -> int:
        """Of the weight gradient's sum over so many images."""
        images, height = self._block
        return math.ceil(rows / images) * math.ceil(self.window.y.outputs / height)

    def weight_gradient(self, grad: Tensor) -> Arguments:
        window, (stride, pixel_stride) = self._read_window, self._strides()
        grad_pixel_stride, pitch = self.target.stride(grad.width), window.x.size * pixel_stride
        arguments: Arguments = {
            "depth": self.depth,
            "input_stride": stride,
            "input_corner": -window.y.padding * pitch - window.x.padding * pixel_stride,
            "row_input_step": stride,
            "row_grad_step": self.target.row_stride(grad),
            "y_outputs": window.y.outputs,
            "block_rows": self._block[0],
            "block_height": self._block[1],
        }
        for name, axis, step, grad_step in (
            ("y", window.y, pitch, window.x.outputs * grad_pixel_stride),
            ("x", window.x, pixel_stride, grad_pixel_stride),
        ):
            inside = map(axis.outputs_inside, range(axis.kernel))
            arguments |= {
                f"{name}_kernel": axis.kernel,
                f"{name}_ranges": np.array([(each.start, each.stop) for each in inside], np.int64),
                f"{name}_tap_step": axis.dilation * step,
                f"{name}_input_step": axis.stride * step,
                f"{name}_grad_step": grad_step,
            }
        return arguments


def unrolled(depth: int) -> int | None:
    return depth if depth <= _MOST_UNROLLED_DEPTH else None


def geometry_of(op: ops.Op, target: Target) -> Geometry | None:
    """For a convolution's three ops. A dense layer on an image is one too, with a single window."""
    if not isinstance(op, ops.Matmul | ops.Convolution | ops.WeightGradient):
        return None
    is_input_gradient = isinstance(op, ops.DenseInputGradient | ops.ConvolveInputGradient)
    image = op.tensors[is_input_gradient]
    if isinstance(op, ops.Convolution | ops.ConvolveWeightGradient):
        return Geometry(target, image, op.window, op.groups)
    whole = Window(Axis(1, 1, 1), Axis(image.pixels, 1, image.pixels))
    return Geometry(target, image, whole) if image.pixels > 1 else None


def scratch_size(op: ops.Op, target: Target, rows: int) -> int:
    """The values that a partition needs for a panel of transposed weights, or for packed images."""
    geometry = geometry_of(op, target)
    if isinstance(op, ops.ConvolveInputGradient) and op.groups > 1:
        return op.weight.taps * op.grad.width // op.groups * target.padded(op.output.width)
    if isinstance(op, ops.DenseInputGradient | ops.ConvolveInputGradient):
        depth = round_up(op.grad.width, target.lanes)
        columns = target.panel(op.output.width) if geometry else target.tile_width
        return op.weight.taps * depth * columns
    return rows * geometry.packed_stride if geometry and geometry.is_packed else 0
