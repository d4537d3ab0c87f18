"""Sums over the batch for each column: every share tallies its own rows, and `Reduce` joins them.

A share's tally is three arrays of float64, each of `padded` values: the sums, the sums of squares,
and the pivots. For moments, both sums are of the distance from the pivot, which is the first value
that the share saw. So the variance does not cancel.
"""

import math
from dataclasses import dataclass

from hotloop._backends.cpu.code import FLOAT64, Code, Pointer, Value, Variable
from hotloop._backends.cpu.emitter import emit
from hotloop._backends.cpu.kernel import Kernel
from hotloop._graph.formula import Formula

TALLY_ARRAYS = 3


def _arrays(code: Code, tally: Pointer) -> list[Pointer]:
    return [tally + index * code.argument("padded") for index in range(TALLY_ARRAYS)]


def add_to_tally(code: Code, name: str, column: Value, value: Value, has_moments: bool) -> None:
    sums, squares, pivots = _arrays(code, code.pointer(name, FLOAT64) + column)
    value = value.to_float(FLOAT64)
    if has_moments:
        old = pivots.vector().opaque()
        pivots[0] = pivot = code.where(old.is_nan(), value, old)
        value = value - pivot
        squares[0] = squares.vector() + value * value
    sums[0] = sums.vector() + value


@dataclass(frozen=True)
class ClearTally(Kernel):
    def emit(self, code: Code) -> None:
        arrays = _arrays(code, code.pointer("tally", FLOAT64))
        with code.when(code.chunk("accumulates")[0].equals(0)), code.each_vector() as column:
            for array, value in zip(arrays, (0, 0, math.nan), strict=True):
                array[column] = code.constant(value, FLOAT64, code.lanes)


@dataclass(frozen=True)
class Reduce(Kernel):
    """The columns from `first` to `last`, in float64. The chunk is the whole batch."""

    formula: Formula
    tallies: int
    has_moments: bool

    def emit(self, code: Code) -> None:
        count = (code.rows * code.argument("pixels")).to_float(FLOAT64)
        with code.loop(code.argument("first"), code.argument("last"), code.lanes) as column:
            tallies = [code.pointer(f"tally{i}", FLOAT64) + column for i in range(self.tallies)]
            if self.has_moments:
                found = _moments(code, tallies[0], count)
            else:
                found = [_sum(code, tally) for tally in tallies]
            vectors = [
                code.pointer(f"vector{index}").vector(column).to_float(FLOAT64)
                for index in range(self.formula.arity - 1 - len(found))
            ]
            for index, result in enumerate(emit(code, self.formula, [count, *found, *vectors])):
                stored = code.where(code.inside(column), result.to_float(code.real), 0)
                code.pointer(f"output{index}")[column] = stored


def _zeros(code: Code) -> Variable:
    return Variable(code, code.constant(0, FLOAT64, code.lanes))


def _sum(code: Code, tally: Pointer) -> Value:
    total = _zeros(code)
    with code.loop(0, code.argument("shares")) as share:
        total.value += tally.vector(share * code.argument("share_stride"))
    return total.value


def _moments(code: Code, tally: Pointer, count: Value) -> list[Value]:
    """The shares' sums are moved to the pivot of the last one, which always has rows."""
    shares, stride = code.argument("shares"), code.argument("share_stride")
    pivot = _arrays(code, tally + (shares - 1) * stride)[2].vector()
    total, square_total = _zeros(code), _zeros(code)
    with code.loop(0, shares) as share:
        rows = code.rows * (share + 1) // shares - code.rows * share // shares
        with code.when(rows > 0):
            sums, squares, pivots = (a.vector() for a in _arrays(code, tally + share * stride))
            lines, shift = (rows * code.argument("pixels")).to_float(FLOAT64), pivots - pivot
            total.value += sums + lines * shift
            square_total.value += squares + shift * (2 * sums + lines * shift)
    distance = total.value / count
    variance = square_total.value / count - distance * distance
    return [pivot + distance, code.where(variance < 0, 0, variance)]
