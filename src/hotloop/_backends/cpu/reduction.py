"""Column sums and maxima: each partition sums its own rows, and `Reduce` combines them.

A partition's partial sums are three arrays of float64, each of `padded` values: the sums, the sums
of squares, and the pivots. For moments, both sums are of the distance from the pivot, which is the
first value that the partition saw. So the variance does not cancel.
"""

import math
from dataclasses import dataclass
from typing import Literal

from hotloop._backends.cpu.code import FLOAT64, Code, Pointer, Value, Variable, larger
from hotloop._backends.cpu.emitter import emit
from hotloop._backends.cpu.kernel import Kernel
from hotloop._backends.cpu.sums import accumulates, write_or_add
from hotloop._graph.formula import Formula

PARTIAL_SUM_ARRAYS = 3
OutputKind = Literal["vector", "gradient", "long gradient"]


def _arrays(code: Code, partial: Pointer) -> list[Pointer]:
    return [partial + index * code.argument("padded") for index in range(PARTIAL_SUM_ARRAYS)]


def add_to_partial_sums(
    code: Code, name: str, column: Value, value: Value, has_moments: bool
) -> None:
    sums, squares, pivots = _arrays(code, code.pointer(name, FLOAT64) + column)
    value = value.to_float(FLOAT64)
    if has_moments:
        old = pivots.vector().opaque()
        pivots[0] = pivot = code.where(old.is_nan(), value, old)
        value = value - pivot
        squares[0] = squares.vector() + value * value
    sums[0] = sums.vector() + value


@dataclass(frozen=True)
class ClearPartialSums(Kernel):
    def emit(self, code: Code) -> None:
        arrays = _arrays(code, code.pointer("partial", FLOAT64))
        with code.when(code.chunk("accumulates")[0].equals(0)), code.each_vector() as column:
            for array, value in zip(arrays, (0, 0, math.nan), strict=True):
                array[column] = code.constant(value, FLOAT64, code.lanes)


@dataclass(frozen=True)
class Reduce(Kernel):
    """The columns from `first` to `last`, in float64.

    The sums are over `fixed_rows`, or else over the chunk, which is the whole batch.
    """

    formula: Formula
    inputs: int
    has_moments: bool
    outputs: tuple[OutputKind, ...]

    def emit(self, code: Code) -> None:
        rows = code.where(code.argument("fixed_rows") > 0, code.argument("fixed_rows"), code.rows)
        count = (rows * code.argument("pixels")).to_float(FLOAT64).spread(code.lanes)
        with code.loop(code.argument("first"), code.argument("last"), code.lanes) as column:
            partials = [code.pointer(f"partial{i}", FLOAT64) + column for i in range(self.inputs)]
            if self.has_moments:
                reduced = _moments(code, partials[0], rows, count)
            else:
                reduced = [_sum(code, partial) for partial in partials]
            vectors = [
                code.pointer(f"vector{index}").vector(column).to_float(FLOAT64)
                for index in range(self.formula.arity - 1 - len(reduced))
            ]
            for index, result in enumerate(emit(code, self.formula, [count, *reduced, *vectors])):
                value, kind = code.where(code.inside(column), result, 0), self.outputs[index]
                if kind == "vector":
                    code.pointer(f"output{index}")[column] = value.to_float(code.real)
                else:
                    adds = accumulates(code, str(index))
                    write_or_add(code, column, value, adds, kind == "long gradient", str(index))


@dataclass(frozen=True)
class PartialMaxima(Kernel):
    """Keeps them where a partition's sums would be."""

    def emit(self, code: Code) -> None:
        maxima, goes_on = code.pointer("partial", FLOAT64), code.chunk("accumulates")[0] > 0
        with code.each_vector() as column:
            largest = Variable(code, code.real_vector(-math.inf))
            with code.each_pixel() as (row, pixel):
                values = code.tensor("input").vector(code.pixel_offset(row, pixel) + column)
                largest.value = larger(largest.value, values)
            before = code.where(goes_on, maxima.vector(column), -math.inf)
            maxima[column] = larger(before, largest.value.to_float(FLOAT64))


@dataclass(frozen=True)
class CombineMaxima(Kernel):
    def emit(self, code: Code) -> None:
        maxima, stride = code.pointer("partial0", FLOAT64), code.argument("partition_stride")
        with code.loop(code.argument("first"), code.argument("last"), code.lanes) as column:
            largest = Variable(code, maxima.vector(column))
            with code.loop(1, code.argument("partitions")) as partition:
                largest.value = larger(largest.value, maxima.vector(partition * stride + column))
            value = code.where(code.inside(column), largest.value, 0)
            code.pointer("output")[column] = value.to_float(code.real)


def _zeros(code: Code) -> Variable:
    return Variable(code, code.constant(0, FLOAT64, code.lanes))


def _sum(code: Code, partial: Pointer) -> Value:
    total = _zeros(code)
    with code.loop(0, code.argument("partitions")) as partition:
        total.value += partial.vector(partition * code.argument("partition_stride"))
    return total.value


def _moments(code: Code, partial: Pointer, all_rows: Value, count: Value) -> list[Value]:
    """The partitions' sums are moved to the pivot of the last one, which always has rows."""
    partitions, stride = code.argument("partitions"), code.argument("partition_stride")
    pivot = _arrays(code, partial + (partitions - 1) * stride)[2].vector()
    total, square_total = _zeros(code), _zeros(code)
    with code.loop(0, partitions) as partition:
        rows = all_rows * (partition + 1) // partitions - all_rows * partition // partitions
        with code.when(rows > 0):
            sums, squares, pivots = (
                a.vector() for a in _arrays(code, partial + partition * stride)
            )
            terms, shift = (rows * code.argument("pixels")).to_float(FLOAT64), pivots - pivot
            total.value += sums + terms * shift
            square_total.value += squares + shift * (2 * sums + terms * shift)
    distance = total.value / count
    variance = square_total.value / count - distance * distance
    return [pivot + distance, code.where(variance < 0, 0, variance)]
