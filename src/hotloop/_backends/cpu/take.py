"""Kernels that move values by a table. `take_tables.py` makes the tables.

Each vector of the result is made of pieces, and a piece fills some lanes from one input. Vector v
has the pieces from `starts[v]` to `starts[v + 1]`.
"""

import math
from dataclasses import dataclass
from typing import Literal

from hotloop._backends.cpu.code import FLOAT64, INT64, Code, Pointer, Value, Variable, larger
from hotloop._backends.cpu.kernel import Kernel
from hotloop._backends.cpu.pointwise import Pointwise
from hotloop._backends.cpu.sums import accumulates, write_or_add

# A piece reads a "run" of neighbours, or "repeats" one value, or "gathers" with an offset a lane.
Access = Literal["run", "repeat", "gather"]
Combination = Literal["move", "sum", "long sum", "max"]


@dataclass(frozen=True)
class Reader:
    """A row of `pieces` is an input's number, a bit for each lane it fills, and its offsets.

    A row of `inputs` is an address, and the steps from there for each row and each pixel.
    """

    access: Access
    combination: Combination

    def vector(self, code: Code, number: Value, row: Value, pixel: Value) -> Value:
        starts, piece_size = code.pointer("starts", INT64), 2 + self._offsets(code)
        element = FLOAT64 if self.combination == "long sum" else code.real
        nothing = -math.inf if self.combination == "max" else 0
        result = Variable(code, code.constant(nothing, element, code.lanes))
        with code.loop(starts[number], starts[number + 1]) as index:
            piece = code.pointer("pieces", INT64) + index * piece_size
            source = code.pointer("inputs", INT64) + piece[0] * 3
            unit = code.pointer(source[0]) + (row * source[1] + pixel * source[2])
            values, old = self._load(code, unit, piece).to_float(element), result.value
            if self.combination != "move":
                values = larger(old, values) if self.combination == "max" else old + values
            result.value = code.where(code.lane_mask(piece[1]), values, old)
        return result.value.to_float(code.real)

    def _offsets(self, code: Code) -> int:
        return code.lanes if self.access == "gather" else 1

    def _load(self, code: Code, unit: Pointer, piece: Pointer) -> Value:
        if self.access == "repeat":
            return unit[piece[2]].spread(code.lanes)
        mask = code.lane_mask(piece[1])
        if self.access == "gather":
            return unit.gathered(piece.vector(2), mask)
        # Only some processors have a quick masked load.
        run, is_full = unit + piece[2], piece[1].equals(2**code.lanes - 1)
        values = Variable(code, code.real_vector(0))
        with code.when(is_full):
            values.value = run.vector()
        with code.when(is_full ^ 1):
            values.value = run.masked_vector(mask)
        return values.value


@dataclass(frozen=True)
class Take(Kernel):
    """A row's vectors start `row_vectors` after the last row's, and a pixel's `pixel_vectors`."""

    reader: Reader
    epilogue: Pointwise

    def emit(self, code: Code) -> None:
        batch_row, tensor_row = code.chunk("batch_row")[0], code.chunk("tensor_row")[0]
        with code.each_pixel() as (row, pixel):
            first = (batch_row + row) * code.argument("row_vectors")
            first += pixel * code.argument("pixel_vectors")
            with code.each_vector() as column:
                number = first + column // code.lanes
                values = self.reader.vector(code, number, tensor_row + row, pixel)
                self.epilogue.apply(code, row, column, values, pixel)


@dataclass(frozen=True)
class TakeGradient(Kernel):
    """Writes, or adds to, a gradient's storage from `first` to `last`."""

    reader: Reader
    is_long: bool

    def emit(self, code: Code) -> None:
        zero, adds = code.integer(0), accumulates(code)
        with code.loop(code.argument("first"), code.argument("last"), code.lanes) as offset:
            values = self.reader.vector(code, offset // code.lanes, zero, zero)
            write_or_add(code, offset, values, adds, self.is_long)
