"""Kernels that move values between PyTorch's order, channel by channel, and pixel by pixel."""

from dataclasses import dataclass

from hotloop._backends.cpu.code import INT8, INT32, INT64, Code, Pointer, Value, Variable
from hotloop._backends.cpu.kernel import Kernel
from hotloop._backends.cpu.pointwise import Pointwise
from hotloop._backends.cpu.randomness import draw
from hotloop._graph import random


def _channels(code: Code, pixel: Pointer, column: Value) -> Value:
    """A vector of one pixel's channels, which lie `pixels` apart."""
    vector = Variable(code, code.real_vector(0))
    stop = code.intrinsic("smin", column + code.lanes, code.argument("width"))
    with code.loop(column, stop) as channel:
        value = pixel[channel * code.argument("pixels")].to_float(code.real)
        vector.value = _with_lane(code, vector.value, column, channel, value)
    return vector.value


def _with_lane(code: Code, vector: Value, first: Value, column: Value, value: Value) -> Value:
    return code.where(code.columns(first).equals(column.cast("trunc", INT32)), value, vector)


@dataclass(frozen=True)
class GatherImages(Kernel):
    """As `random.augmented`, for images of `down` by `across` pixels."""

    from_bytes: bool
    augment: tuple[str, ...]
    epilogue: Pointwise

    def emit(self, code: Code) -> None:
        data = code.pointer(code.pointer("source", INT64)[0], INT8 if self.from_bytes else None)
        indices = code.pointer(code.chunk("indices")[0], INT64)
        down, across = code.argument("down"), code.argument("across")
        with code.loop(0, code.rows) as row:
            image = data + indices[row] * code.argument("pixels") * code.argument("width")
            top, left, step = self._view(code, row)
            with code.loop(0, down) as y, code.loop(0, across) as x, code.each_vector() as column:
                from_y, from_x = top + y, left + step * x
                is_inside = (from_y >= 0) & (from_y < down) & (from_x >= 0) & (from_x < across)
                offset = from_y * across + from_x
                if "crop" in self.augment:
                    values = _channels(code, image + code.where(is_inside, offset, 0), column)
                    values = code.where(is_inside, values, 0)
                else:
                    values = _channels(code, image + offset, column)
                self.epilogue.apply(code, row, column, values, y * across + x)

    def _view(self, code: Code, row: Value) -> tuple[Value, Value, Value]:
        """Where an image's first pixel comes from, and the direction of its rows."""
        top, left, step = code.integer(0), code.integer(0), code.integer(1)
        stream = code.integer(random.AUGMENT_STREAM)
        words = draw(code, stream, code.chunk("batch_row")[0] + row, code.constant(0, INT32))
        flip, *corner, _ = (word.cast("zext", INT64) for word in words)
        if "crop" in self.augment:
            margin = random.CROP_MARGIN
            top, left = ((word * (2 * margin + 1) >> 32) - margin for word in corner)
        if "flip" in self.augment:
            left, step = left + (flip >> 31) * (code.argument("across") - 1), 1 - 2 * (flip >> 31)
        return top, left, step


@dataclass(frozen=True)
class Unflatten(Kernel):
    epilogue: Pointwise

    def emit(self, code: Code) -> None:
        with code.each_pixel() as (row, pixel), code.each_vector() as column:
            flat = code.tensor("input", "input_stride") + row * code.argument("input_stride")
            self.epilogue.apply(code, row, column, _channels(code, flat + pixel, column), pixel)


@dataclass(frozen=True)
class Flatten(Kernel):
    epilogue: Pointwise

    def emit(self, code: Code) -> None:
        with code.loop(0, code.rows) as row:
            image = code.tensor("input", "input_stride") + row * code.argument("input_stride")
            channel, pixel = Variable(code, code.integer(0)), Variable(code, code.integer(0))
            with code.each_vector() as first:
                vector = Variable(code, code.real_vector(0))
                stop = code.intrinsic("smin", first + code.lanes, code.argument("width"))
                with code.loop(first, stop) as column:
                    value = image[pixel.value * code.argument("input_pixel_stride") + channel.value]
                    vector.value = _with_lane(code, vector.value, first, column, value)
                    is_last = (pixel.value + 1).equals(code.argument("input_pixels"))
                    channel.value += is_last.cast("zext", INT64)
                    pixel.value = code.where(is_last, 0, pixel.value + 1)
                self.epilogue.apply(code, row, first, vector.value)
