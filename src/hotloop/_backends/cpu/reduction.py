"""Column sums over the batch: each partition sums its own rows, and `Reduce` combines them.

A partition's partial sums are three arrays of float64, each of `padded` values: the sums, the sums
of squares, and the pivots. For moments, both sums are of the distance from the pivot, which is the
first value that the partition saw. So the variance does not cancel.
"""

import math
from dataclasses import dataclass

from hotloop._backends.cpu.code import FLOAT64, Code, Pointer, Value, Variable
from hotloop._backends.cpu.emitter import emit
from hotloop._backends.cpu.kernel import Kernel
from hotloop._graph.formula import Formula

PARTIAL_SUM_ARRAYS = 3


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
    """The columns from `first` to `last`, in float64. The chunk is the whole batch."""

    formula: Formula
    inputs: int
    has_moments: bool

    def emit(self, code: Code) -> None:
        count = (code.rows * code.argument("pixels")).to_float(FLOAT64)
        with code.loop(code.argument("first"), code.argument("last"), code.lanes) as column:
            partials = [code.pointer(f"partial{i}", FLOAT64) + column for i in range(self.inputs)]
            if self.has_moments:
                reduced = _moments(code, partials[0], count)
            else:
                reduced = [_sum(code, partial) for partial in partials]
            vectors = [
                code.pointer(f"vector{index}").vector(column).to_float(FLOAT64)
                for index in range(self.formula.arity - 1 - len(reduced))
            ]
            for index, result in enumerate(emit(code, self.formula, [count, *reduced, *vectors])):
                stored = code.where(code.inside(column), result.to_float(code.real), 0)
                code.pointer(f"output{index}")[column] = stored


def _zeros(code: Code) -> Variable:
    return Variable(code, code.constant(0, FLOAT64, code.lanes))


def _sum(code: Code, partial: Pointer) -> Value:
    total = _zeros(code)
    with code.loop(0, code.argument("partitions")) as partition:
        total.value += partial.vector(partition * code.argument("partition_stride"))
    return total.value


def _moments(code: Code, partial: Pointer, count: Value) -> list[Value]:
    """The partitions' sums are moved to the pivot of the last one, which always has rows."""
    partitions, stride = code.argument("partitions"), code.argument("partition_stride")
    pivot = _arrays(code, partial + (partitions - 1) * stride)[2].vector()
    total, square_total = _zeros(code), _zeros(code)
    with code.loop(0, partitions) as partition:
        rows = code.rows * (partition + 1) // partitions - code.rows * partition // partitions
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
