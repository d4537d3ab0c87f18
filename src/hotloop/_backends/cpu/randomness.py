"""The definitions of `_graph/random.py`, as kernels: samples, and the order of the shuffle."""

from dataclasses import dataclass

from hotloop._backends.cpu.code import INT32, INT64, Code, Pointer, Value, Variable
from hotloop._backends.cpu.kernel import Kernel
from hotloop._graph import random

_FEISTEL_ROUNDS = 4  # one for each word of a draw


def philox(seed: Value, stream: Value, draws: Value, row: Value, vec4s: Value) -> list[Value]:
    a, b, c, d, low_key, high_key = (
        vec4s,
        *(
            value.cast("trunc", INT32).spread(vec4s.lanes)
            for value in (row, draws, stream << 16 | draws >> 32, seed, seed >> 32)
        ),
    )
    for _ in range(random.PHILOX_ROUNDS):
        first = a.cast("zext", INT64) * random.PHILOX_MULTIPLIERS[0]
        second = c.cast("zext", INT64) * random.PHILOX_MULTIPLIERS[1]
        a, b, c, d = (
            (second >> 32).cast("trunc", INT32) ^ b ^ low_key,
            second.cast("trunc", INT32),
            (first >> 32).cast("trunc", INT32) ^ d ^ high_key,
            first.cast("trunc", INT32),
        )
        low_key = low_key + random.PHILOX_KEY_STEPS[0]
        high_key = high_key + random.PHILOX_KEY_STEPS[1]
    return [a, b, c, d]


def draw(code: Code, stream: Value, row: Value, vec4s: Value) -> list[Value]:
    """Philox's four words for each lane of `vec4s`, in this forward pass."""
    return philox(code.chunk("seed")[0], stream, code.chunk("draws")[0], row, vec4s)


def in_column_order(words: list[Value]) -> list[Value]:
    """From a vector for each word of the lanes' counters, to those counters' words in a row."""
    a, b, c, d = words
    pairs = zip(a.interleave(c), b.interleave(d), strict=True)
    return [vector for even, odd in pairs for vector in even.interleave(odd)]


@dataclass(frozen=True)
class FillSample(Kernel):
    """`random.sample_values`. Each lane runs one counter, which serves four columns."""

    is_uniform: bool

    def emit(self, code: Code) -> None:
        padded = code.argument("padded")
        with code.each_pixel() as (row, pixel), code.loop(0, padded, 4 * code.lanes) as first:
            matrix_row = (code.chunk("batch_row")[0] + row) * code.argument("pixels") + pixel
            drawn = draw(code, code.argument("stream"), matrix_row, code.columns(first // 4))
            for index, words in enumerate(in_column_order(drawn)):
                column = first + index * code.lanes
                with code.when(column < padded):
                    values = self._values(code, words)
                    code.tensor("output")[code.pixel_offset(row, pixel) + column] = values

    def _values(self, code: Code, words: Value) -> Value:
        if self.is_uniform:
            return ((words >> 9).to_float(code.real) + 0.5) * 2.0**-23
        is_kept = words.cast("zext", INT64) >= code.argument("threshold")
        return code.where(is_kept, code.number("scale").to_float(code.real), 0)


@dataclass(frozen=True)
class RowIndices(Kernel):
    """`random.shuffled`, for the chunk's `indices`. It fills whole vectors of them."""

    def emit(self, code: Code) -> None:
        position, rows, shuffles, epoch = (
            code.pointer(name, INT64)[0]
            for name in ("position", "dataset_rows", "shuffle", "epoch")
        )
        indices = code.pointer(code.chunk("indices")[0], INT64)
        first = code.columns(code.integer(0)).cast("zext", INT64)
        first += position + code.chunk("batch_row")[0]
        with code.when(shuffles.equals(0)), code.loop(0, code.rows, code.lanes) as row:
            indices[row] = first + row
        with code.when(shuffles > 0):
            stream, zero = code.integer(random.SHUFFLE_STREAM), code.integer(0)
            words = philox(code.chunk("seed")[0], stream, epoch, zero, code.constant(0, INT32))
            keys = code.stack(INT32, _FEISTEL_ROUNDS)
            for index, word in enumerate(words):
                keys[index] = word
            low_bits = code.intrinsic("smax", (rows - 1).bit_length() >> 1, 1)
            grid = low_bits, ((rows - 1) >> low_bits) + 1
            with code.loop(0, code.rows, code.lanes) as row:
                indices[row] = _permute(first + row, *grid, keys)
            with code.loop(0, code.rows) as row, code.repeat_while(lambda: indices[row] >= rows):
                indices[row] = _permute(indices[row], *grid, keys)


def _permute(position: Value, low_bits: Value, highs: Value, keys: Pointer) -> Value:
    code = position.code
    low_mask = (code.integer(1) << low_bits) - 1
    high, low = Variable(code, position >> low_bits), Variable(code, position & low_mask)
    with code.loop(0, _FEISTEL_ROUNDS) as index:
        key = keys[index]
        low.value = (low.value + (_scramble(high.value, key) << low_bits >> 32)) & low_mask
        moved = high.value + (_scramble(low.value, key ^ random.WORD) * (highs & random.WORD) >> 32)
        high.value = code.where(moved >= highs, moved - highs, moved)
    return high.value << low_bits | low.value


def _scramble(value: Value, key: Value) -> Value:
    mixed = (value.cast("trunc", INT32) + key) * random.PHILOX_MULTIPLIERS[0]
    return ((mixed ^ (mixed >> 15)) * random.PHILOX_MULTIPLIERS[1]).cast("zext", INT64)
