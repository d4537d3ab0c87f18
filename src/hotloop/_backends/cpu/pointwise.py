"""Kernels that treat each element alone: gather, map, random masks, scatter."""

from dataclasses import dataclass
from typing import Literal

from hotloop._backends.cpu.code import INT8, INT32, INT64, Code, Value
from hotloop._backends.cpu.emitter import emit, is_long
from hotloop._backends.cpu.kernel import Kernel
from hotloop._backends.cpu.machine import CACHE_LINE
from hotloop._backends.cpu.reduction import add_to_partial_sums
from hotloop._graph import random
from hotloop._graph.formula import Formula


@dataclass(frozen=True)
class Pointwise:
    """A `Map`, on the arguments `input0`, ... and `output0`, ...

    An input is the value that the kernel has just "produced", a "tensor", or a "vector" by column.
    An output is a "tensor", or partial "sums" or "moments".
    """

    formula: Formula
    inputs: tuple[Literal["produced", "tensor", "vector"], ...]
    outputs: tuple[Literal["tensor", "sums", "moments"], ...]

    @property
    def is_long(self) -> bool:
        """Whether a tile should apply it in a loop, and not once for each of its vectors."""
        return is_long(self.formula) or any(kind != "tensor" for kind in self.outputs)

    def prefetch(self, code: Code, row: Value, first: Value, columns: int, pixel: Value) -> None:
        start = code.pixel_offset(row, pixel) + first
        for name, kinds in (("input", self.inputs), ("output", self.outputs)):
            for index in (index for index, kind in enumerate(kinds) if kind == "tensor"):
                for column in range(0, columns, CACHE_LINE // code.itemsize):
                    (code.tensor(f"{name}{index}") + (start + column)).prefetch(name == "output")

    def apply(
        self,
        code: Code,
        row: Value,
        column: Value,
        produced: Value | None = None,
        pixel: Value | None = None,
    ) -> None:
        offset = code.pixel_offset(row, pixel) + column
        arguments = []
        for index, kind in enumerate(self.inputs):
            if kind == "tensor":
                arguments.append(code.tensor(f"input{index}").vector(offset))
            elif kind == "vector":
                arguments.append(code.pointer(f"input{index}").vector(column))
            else:
                assert produced is not None
                arguments.append(produced)
        for index, result in enumerate(emit(code, self.formula, arguments)):
            name, output = f"output{index}", self.outputs[index]
            if output == "tensor":
                code.tensor(name)[offset] = code.where(code.inside(column), result, 0)
            else:
                add_to_partial_sums(code, name, column, result, has_moments=output == "moments")


@dataclass(frozen=True)
class Map(Kernel):
    pointwise: Pointwise

    def emit(self, code: Code) -> None:
        with code.each_pixel() as (row, pixel), code.each_vector() as column:
            self.pointwise.apply(code, row, column, pixel=pixel)


@dataclass(frozen=True)
class Gather(Kernel):
    """`source` is where the run record keeps the data set's address."""

    from_bytes: bool
    epilogue: Pointwise

    def emit(self, code: Code) -> None:
        width, ahead = code.argument("width"), code.argument("rows_ahead")
        data = code.pointer(code.pointer("source", INT64)[0], INT8 if self.from_bytes else None)
        indices = code.pointer(code.chunk("indices")[0], INT64)
        whole_vectors = width // code.lanes * code.lanes
        with code.loop(0, code.rows) as row:
            source, later = data + indices[row] * width, data + indices[row + ahead] * width
            with code.loop(0, whole_vectors, code.lanes) as column:
                (later + column).prefetch()
                self.epilogue.apply(code, row, column, source.vector(column).to_float(code.real))
            (later + (width - 1)).prefetch()
            with code.loop(whole_vectors, code.argument("padded"), code.lanes) as column:
                rest = (source + column).masked_vector(code.inside(column))
                self.epilogue.apply(code, row, column, rest.to_float(code.real))


@dataclass(frozen=True)
class Scatter(Kernel):
    def emit(self, code: Code) -> None:
        width, stride = code.argument("width"), code.argument("stride")
        results = code.pointer(code.pointer("source", INT64)[0])
        indices = code.pointer(code.chunk("indices")[0], INT64)
        whole_vectors = width // code.lanes * code.lanes
        with code.loop(0, code.rows) as row:
            values, result = code.tensor("input") + row * stride, results + indices[row] * width
            with code.loop(0, whole_vectors, code.lanes) as column:
                result[column] = values.vector(column)
            with code.loop(whole_vectors, width) as column:
                result[column] = values[column]


@dataclass(frozen=True)
class Vec4Map(Kernel):
    formula: Formula

    def emit(self, code: Code) -> None:
        inputs = [code.tensor(f"input{index}") for index in range(self.formula.arity // 4)]
        output, width = code.tensor("output"), code.argument("width")
        with code.loop(0, code.rows) as row:
            start = row * code.argument("stride")
            with code.loop(start, start + width, 4) as vec4:
                arguments = [tensor[vec4 + index] for tensor in inputs for index in range(4)]
                for index, result in enumerate(emit(code, self.formula, arguments)):
                    output[vec4 + index] = result
            with code.loop(start + width, start + code.argument("padded")) as offset:
                output[offset] = code.constant(0, code.real)


@dataclass(frozen=True)
class FillMask(Kernel):
    """`random.mask_values`. Each lane runs one counter, which serves four columns."""

    def emit(self, code: Code) -> None:
        padded, threshold = code.argument("padded"), code.argument("threshold")
        with code.each_pixel() as (row, pixel), code.loop(0, padded, 4 * code.lanes) as first:
            matrix_row = (code.chunk("batch_row")[0] + row) * code.argument("pixels") + pixel
            drawn = draw(code, code.argument("stream"), matrix_row, code.columns(first // 4))
            for index, words in enumerate(in_column_order(drawn)):
                column = first + index * code.lanes
                with code.when(column < padded):
                    kept = (words.cast("zext", INT64) >= threshold).to_float(code.real)
                    code.tensor("output")[code.pixel_offset(row, pixel) + column] = kept


def in_column_order(words: list[Value]) -> list[Value]:
    """From a vector for each word of the lanes' counters, to those counters' words in a row."""
    a, b, c, d = words
    pairs = zip(a.interleave(c), b.interleave(d), strict=True)
    return [vector for even, odd in pairs for vector in even.interleave(odd)]


def draw(code: Code, stream: Value, row: Value, vec4s: Value) -> list[Value]:
    """Philox's four words for each lane of `vec4s`, in this forward pass."""
    return philox(code.chunk("seed")[0], stream, code.chunk("draws")[0], row, vec4s)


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
