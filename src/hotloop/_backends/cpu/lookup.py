"""Look-ups in a table, and the table's gradient.

A table is stored as a weight is, in panels of rows. Unless a matmul reads it too, a panel is a
single row without padding.
"""

import math
from dataclasses import dataclass

from hotloop._backends.cpu.code import FLOAT64, INT64, Code, Value
from hotloop._backends.cpu.kernel import Kernel
from hotloop._backends.cpu.pointwise import Pointwise
from hotloop._backends.cpu.sums import accumulates, sum_so_far


def _table_row(code: Code, row: Value, pixel: Value) -> tuple[Value, Value]:
    """The id in the argument `input`, or 0 for a bad one; and whether it is good."""
    stride, count = code.argument("input_stride"), code.argument("table_rows")
    value = code.tensor("input", "input_stride")[row * stride + pixel].to_float(FLOAT64)
    is_inside = (value >= 0) & (value < count.to_float(FLOAT64))
    index = code.where(is_inside, value, 0).cast("fptosi", INT64)
    return index, is_inside & index.cast("sitofp", FLOAT64).equals(value)


def _offset(code: Code, index: Value, column: Value, panel: int) -> Value:
    within = index % panel
    return (index - within) * code.argument("weight_inputs") + column * panel + within


@dataclass(frozen=True)
class Lookup(Kernel):
    panel: int
    epilogue: Pointwise

    def emit(self, code: Code) -> None:
        with code.each_pixel() as (row, pixel):
            index, is_good = _table_row(code, row, pixel)
            with code.each_vector() as column:
                place = code.pointer("weight") + _offset(code, index, column, self.panel)
                values = place.masked_vector(code.inside(column), self.panel)
                self.epilogue.apply(code, row, column, code.where(is_good, values, math.nan), pixel)


@dataclass(frozen=True)
class LookupGradient(Kernel):
    """The table's rows from `first_row` to `last_row`. Each is summed in the order of the ids."""

    panel: int
    is_long: bool

    def emit(self, code: Code) -> None:
        first, last = code.argument("first_row"), code.argument("last_row")
        gradients, inputs = code.pointer("gradients"), code.argument("weight_inputs")
        with (
            code.when(accumulates(code) ^ 1),
            code.loop(first * inputs, last * inputs, code.lanes) as offset,
        ):
            gradients[offset] = code.real_vector(0)
        with code.each_pixel() as (row, pixel):
            index, is_good = _table_row(code, row, pixel)
            grad = code.tensor("grad") + code.pixel_offset(row, pixel)
            with (
                code.when(is_good & (index >= first) & (index < last)),
                code.loop(0, code.argument("width"), code.lanes) as column,
            ):
                offset = _offset(code, index, column, self.panel)
                self._add(code, offset, grad.vector(column), code.inside(column))

    def _add(self, code: Code, offset: Value, term: Value, inside: Value) -> None:
        gradient = code.pointer("gradients") + offset
        value = gradient.masked_vector(inside, self.panel)
        if self.is_long:
            total = code.pointer("totals", FLOAT64) + offset
            value = sum_so_far(value, total.masked_vector(inside, self.panel))
            total.store_masked(value := value + term.to_float(FLOAT64), inside, self.panel)
        else:
            value += term
        gradient.store_masked(value.to_float(code.real), inside, self.panel)
