"""Kernels that treat each element alone: gather, map, scatter; and a map's sums over pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hotloop._backends.cpu.code import INT8, INT64, Code, Pointer, Value
from hotloop._backends.cpu.emitter import emit, is_long
from hotloop._backends.cpu.kernel import Kernel
from hotloop._backends.cpu.machine import CACHE_LINE
from hotloop._backends.cpu.records import TILE_FIELDS
from hotloop._backends.cpu.reduction import add_to_partial_sums
from hotloop._backends.cpu.sums import RunningSum
from hotloop._graph.formula import Formula

InputKind = Literal["produced", "tensor", "vector", "column", "scalar", "flat row", "flat scalar"]
OutputKind = Literal["tensor", "sums", "moments"]


@dataclass(frozen=True)
class Pointwise:
    """A `Map`, on the arguments `input0`, ... and `output0`, ...

    An input is the value that the kernel has just "produced", or a "tensor". Or it is repeated: a
    "vector" for each row, a "column" of width 1 for each column, a "scalar" for both; a "flat
    row" or a "flat scalar" for each pixel of its image.
    An output is a "tensor", or partial "sums" or "moments".
    """

    formula: Formula
    inputs: tuple[InputKind, ...]
    outputs: tuple[OutputKind, ...]

    @property
    def is_long(self) -> bool:
        """Whether a tile should apply it in a loop, and not once for each of its vectors."""
        return is_long(self.formula) or any(kind != "tensor" for kind in self.outputs)

    @property
    def is_common(self) -> bool:
        """So short and so frequent, as a bias with a ReLU is, that it is worth its own matmul."""
        return (
            self.outputs == ("tensor",) and len(self.formula.basic_steps) <= 4 and not self.is_long
        )

    def prefetch(self, code: Code, row: Value, first: Value, columns: int, pixel: Value) -> None:
        start = code.pixel_offset(row, pixel) + first
        for name, kinds in (("input", self.inputs), ("output", self.outputs)):
            for index in (index for index, kind in enumerate(kinds) if kind == "tensor"):
                for column in range(0, columns, CACHE_LINE // code.itemsize):
                    (code.tensor(f"{name}{index}") + (start + column)).prefetch(name == "output")

    def results(
        self, code: Code, row: Value, column: Value, produced: Value | None, pixel: Value | None
    ) -> list[Value]:
        return emit(code, self.formula, self._arguments(code, row, column, produced, pixel))

    def _arguments(
        self, code: Code, row: Value, column: Value, produced: Value | None, pixel: Value | None
    ) -> list[Value]:
        arguments = []
        for index, kind in enumerate(self.inputs):
            name = f"input{index}"
            if kind == "tensor":
                arguments.append(code.tensor(name).vector(code.pixel_offset(row, pixel) + column))
            elif kind == "vector":
                arguments.append(code.pointer(name).vector(column))
            elif kind == "column":
                arguments.append(row_scalar(code, name, row, pixel).spread(code.lanes))
            elif kind == "scalar":
                arguments.append(code.pointer(name)[0].spread(code.lanes))
            elif kind == "flat row":
                arguments.append(_flat_row(code, name, row).vector(column))
            elif kind == "flat scalar":
                arguments.append(
                    _flat_row(code, name, row, "flat_scalar_stride")[0].spread(code.lanes)
                )
            else:
                assert produced is not None
                arguments.append(produced)
        return arguments

    def apply(
        self,
        code: Code,
        row: Value,
        column: Value,
        produced: Value | None = None,
        pixel: Value | None = None,
    ) -> None:
        self._store(code, row, column, self.results(code, row, column, produced, pixel), pixel)

    def apply_to_pair(
        self, code: Code, rows: tuple[Value, Value], column: Value, produced: Sequence[Value]
    ) -> None:
        """As one vector of twice the lanes, since a long formula waits on its own results.

        The two may be the same row, which is then stored once.
        """
        upper, lower = (
            self._arguments(code, row, column, value, None)
            for row, value in zip(rows, produced, strict=True)
        )
        results = emit(code, self.formula, list(map(Value.joined, upper, lower)))
        halves = [result.halves() for result in results]
        self._store(code, rows[0], column, [first for first, _ in halves], None)
        with code.when(rows[1] > rows[0]):
            self._store(code, rows[1], column, [second for _, second in halves], None)

    def _store(
        self, code: Code, row: Value, column: Value, results: Sequence[Value], pixel: Value | None
    ) -> None:
        offset = code.pixel_offset(row, pixel) + column
        for index, result in enumerate(results):
            name, output = f"output{index}", self.outputs[index]
            if output == "tensor":
                code.tensor(name)[offset] = code.where(code.inside(column), result, 0)
            else:
                add_to_partial_sums(code, name, column, result, has_moments=output == "moments")


def _flat_row(code: Code, name: str, row: Value, stride: str = "flat_stride") -> Pointer:
    return code.tensor(name, stride) + row * code.argument(stride)


def row_scalar(code: Code, name: str, row: Value, pixel: Value | None = None) -> Value:
    """From a tensor of width 1, which has a vector for each pixel."""
    offset = row * code.argument("scalar_stride")
    return code.tensor(name, "scalar_stride")[offset + pixel * code.lanes if pixel else offset]


@dataclass(frozen=True)
class Map(Kernel):
    pointwise: Pointwise

    def emit(self, code: Code) -> None:
        with code.each_pixel() as (row, pixel), code.each_vector() as column:
            self.pointwise.apply(code, row, column, pixel=pixel)


@dataclass(frozen=True)
class PixelSum(Kernel):
    """Its outputs are flat, and get the sums of the formula's results."""

    pointwise: Pointwise
    is_long: bool

    def emit(self, code: Code) -> None:
        with code.loop(0, code.rows) as row, code.each_vector() as column:
            totals = [RunningSum(code, self.is_long) for _ in self.pointwise.outputs]
            with code.loop(0, code.argument("pixels")) as pixel:
                results = self.pointwise.results(code, row, column, None, pixel)
                for total, result in zip(totals, results, strict=True):
                    total.add(result)
            for index, total in enumerate(totals):
                output = _flat_row(code, f"output{index}", row)
                output[column] = code.where(code.inside(column), total.value, 0)


@dataclass(frozen=True)
class TileEpilogue(Kernel):
    """For the tile that a matmul has left in the chunk's `TILE_FIELDS`."""

    pointwise: Pointwise

    def emit(self, code: Code) -> None:
        address, top, left, height, width = (code.chunk(name)[0] for name in TILE_FIELDS)
        with code.loop(0, height, 2) as upper, code.loop(0, width, code.lanes) as column:
            lower = code.intrinsic("smin", upper + 1, height - 1)
            values = [code.pointer(address).vector(row * width + column) for row in (upper, lower)]
            self.pointwise.apply_to_pair(code, (top + upper, top + lower), left + column, values)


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
