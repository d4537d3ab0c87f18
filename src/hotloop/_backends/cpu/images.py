"""Kernels that move values between PyTorch's order, channel by channel, and pixel by pixel."""

from collections.abc import Callable
from dataclasses import dataclass

from hotloop._backends.cpu.code import INT8, INT32, INT64, Code, Pointer, Value, Variable
from hotloop._backends.cpu.kernel import Kernel
from hotloop._backends.cpu.pointwise import Pointwise
from hotloop._backends.cpu.randomness import draw, philox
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
    """As `random.augmented` or `random.viewed`, for images of `down` by `across` pixels."""

    from_bytes: bool
    how: random.Augmentation
    epilogue: Pointwise

    def emit(self, code: Code) -> None:
        data = code.pointer(code.pointer("source", INT64)[0], INT8 if self.from_bytes else None)
        indices = code.pointer(code.chunk("indices")[0], INT64)
        how, down, across = self.how, code.argument("down"), code.argument("across")
        with code.loop(0, code.rows) as row:
            index, flip, words = self._view(code, row, indices[row])
            image = data + index * code.argument("pixels") * code.argument("width")
            mirror = _mirror(code, index) if how.alternating_flip else code.integer(0)
            jitter = _jitter(code, row) if how.jitters else None
            with code.loop(0, down) as y, code.loop(0, across) as x, code.each_vector() as column:

                def read(y: Value, x: Value) -> Value:
                    return _channels(code, image + y * across + _flipped(x, mirror), column)

                place = y, _flipped(x, flip)
                if how.resized_crop:
                    values = _resized_crop(code, read, words, place)
                elif how.crop:
                    values = _or_zeros(code, read, (y + words[0], place[1] + words[1]))
                elif how.shift or how.views:
                    values = read(*map(_reflected, place, words, (down, across)))
                else:
                    values = read(*place)
                values = jitter(values, column) if jitter else values
                self.epilogue.apply(code, row, column, values, y * across + x)

    def _view(self, code: Code, row: Value, index: Value) -> tuple[Value, Value, list[Value]]:
        """The image, whether it is flipped, and the shifts or a resized crop's words."""
        if self.how.views:
            view = code.pointer(code.pointer("views", INT64)[0], INT32) + index * 4
            index, *shifts, flip = (view[field].cast("sext", INT64) for field in range(4))
            return index, flip, shifts
        flip, *words = _words(code, row, 0)
        if margin := self.how.crop or self.how.shift:
            words = [(word * (2 * margin + 1) >> 32) - margin for word in words[:2]]
        return index, flip >> 31 if self.how.flip else code.integer(0), words


Place = tuple[Value, Value]
Read = Callable[[Value, Value], Value]


def _words(code: Code, row: Value, counter: int) -> list[Value]:
    stream, batch_row = code.integer(random.AUGMENT_STREAM), code.chunk("batch_row")[0] + row
    drawn = draw(code, stream, batch_row, code.constant(counter, INT32))
    return [word.cast("zext", INT64) for word in drawn]


def _mirror(code: Code, index: Value) -> Value:
    seed, stream = code.chunk("seed")[0], code.integer(random.MIRROR_STREAM)
    word, *_ = philox(seed, stream, code.integer(0), index, code.constant(0, INT32))
    return ((word.cast("zext", INT64) >> 31) ^ code.pointer("epoch", INT64)[0]) & 1


def _jitter(code: Code, row: Value) -> Callable[[Value, Value], Value]:
    """A function of a vector of channels, and of its first column."""
    words, table = _words(code, row, 1)[:2], code.pointer("colours")
    brightness, contrast = (((w >> 9).to_float(code.real) + 0.5) * 2.0**-22 - 1 for w in words)

    def jittered(values: Value, column: Value) -> Value:
        padded = code.argument("colours_stride")
        centres, offsets, gains = (table.vector(padded * each + column) for each in range(3))
        return (values - centres + offsets * brightness) * (gains * contrast + 1) + centres

    return jittered


def _flipped(x: Value, flip: Value) -> Value:
    return x + flip * (x.code.argument("across") - 1 - 2 * x)


def _reflected(place: Value, shift: Value, size: Value) -> Value:
    place = place.code.intrinsic("smax", place + shift, 0 - place - shift)
    return place.code.intrinsic("smin", place, 2 * (size - 1) - place)


def _or_zeros(code: Code, read: Read, place: Place) -> Value:
    y, x = place
    is_inside = (y >= 0) & (y < code.argument("down")) & (x >= 0) & (x < code.argument("across"))
    return code.where(is_inside, read(*(code.where(is_inside, at, 0) for at in place)), 0)


def _resized_crop(code: Code, pixel: Read, words: list[Value], place: Place) -> Value:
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
        return blend(1, across, side - skew, lambda x: pixel(y, x))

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
