"""Sums whose rounding error does not grow with their length.

A kernel with `is_long` keeps its totals in float64. Other sums are short enough for float32.
"""

from hotloop._backends.cpu.code import FLOAT64, Code, Value, Variable
from hotloop._backends.cpu.machine import Target

# In one float32 running sum. Equal terms drift the most: so many, by up to 8e-5 of their sum.
MOST_TERMS = 4096


def is_long(terms: int, target: Target) -> bool:
    return target.itemsize == 4 and terms > MOST_TERMS


class RunningSum:
    """Of vectors."""

    def __init__(self, code: Code, is_long: bool) -> None:
        self._real, self._element = code.real, FLOAT64 if is_long else code.real
        self._total = Variable(code, code.constant(0, self._element, code.lanes))

    def add(self, term: Value) -> None:
        self._total.value += term.to_float(self._element)

    @property
    def value(self) -> Value:
        return self._total.value.to_float(self._real)
