"""Kernels that move values between PyTorch's order, channel by channel, and pixel by pixel."""

from collections.abc import Callable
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
            stream = code.integer(random.AUGMENT_STREAM)
            drawn = draw(code, stream, code.chunk("batch_row")[0] + row, code.constant(0, INT32))
            flip, *words = (word.cast("zext", INT64) for word in drawn)
            flip = flip >> 31 if "flip" in self.augment else code.integer(0)
            with code.loop(0, down) as y, code.loop(0, across) as x, code.each_vector() as column:
                place = y, x + flip * (across - 1 - 2 * x)
                if "resized_crop" in self.augment:
                    values = _resized_crop(code, image, words, place, column)
                elif "crop" in self.augment:
                    values = _shifted(code, image, words, place, column)
                else:
                    values = _channels(code, image + y * across + place[1], column)
                self.epilogue.apply(code, row, column, values, y * across + x)


Place = tuple[Value, Value]


def _shifted(code: Code, image: Pointer, words: list[Value], place: Place, column: Value) -> Value:
    down, across, margin = code.argument("down"), code.argument("across"), random.CROP_MARGIN
    y, x = (at + (w * (2 * margin + 1) >> 32) - margin for at, w in zip(place, words, strict=False))
    is_inside = (y >= 0) & (y < down) & (x >= 0) & (x < across)
    values = _channels(code, image + code.where(is_inside, y * across + x, 0), column)
    return code.where(is_inside, values, 0)


def _resized_crop(
    code: Code, image: Pointer, words: list[Value], place: Place, column: Value
) -> Value:
    whole, least, across = random.WHOLE_PIXEL, random.LEAST_SIDE, code.argument("across")
    side = ((words[2] >> 16) * (whole - least) >> 16) + least
    skew = ((words[2] & 0xFFFF) * side >> 18) - (side >> 3)

    def blend(axis: int, count: Value, wanted: Value, read: Callable[[Value], Value]) -> Value:
        step = code.intrinsic("smin", wanted, whole)
        at = ((words[axis] >> 16) * (count - 1) * (whole - step) >> 16) + place[axis] * step
        low, fraction = at >> 16, (at >> 8 & 255).to_float(code.real) / 256
        return (
            read(low) * (1 - fraction) + read(code.intrinsic("smin", low + 1, count - 1)) * fraction
        )

    def in_row(y: Value) -> Value:
        return blend(
            1, across, side - skew, lambda x: _channels(code, image + y * across + x, column)
        )

    return blend(0, code.argument("down"), side + skew, in_row)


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
