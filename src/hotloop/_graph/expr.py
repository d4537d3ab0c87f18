"""Traced scalars, of which formulas are written. `primitives.py` lists their operations."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

COMPARISONS = frozenset({"less", "less_equal", "equal"})


@dataclass(frozen=True, eq=False)
class Expr:
    """One traced scalar. A comparison with NaN is false, and counts as 0 or 1 in arithmetic."""

    operation: str
    operands: tuple[Expr, ...] = ()
    constant: float = 0.0

    def __add__(self, other: Scalar) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: Scalar) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Scalar) -> Expr:
        return apply("subtract", self, other)

    def __rsub__(self, other: Scalar) -> Expr:
        return apply("subtract", other, self)

    def __mul__(self, other: Scalar) -> Expr:
        return apply("multiply", self, other)

    def __rmul__(self, other: Scalar) -> Expr:
        return apply("multiply", other, self)

    def __truediv__(self, other: Scalar) -> Expr:
        return apply("divide", self, other)

    def __rtruediv__(self, other: Scalar) -> Expr:
        return apply("divide", other, self)

    def __neg__(self) -> Expr:
        return apply("negate", self)

    def __abs__(self) -> Expr:
        return apply("absolute", self)

    def __lt__(self, other: Scalar) -> Expr:
        return apply("less", self, other)

    def __le__(self, other: Scalar) -> Expr:
        return apply("less_equal", self, other)

    def __gt__(self, other: Scalar) -> Expr:
        return apply("less", other, self)

    def __ge__(self, other: Scalar) -> Expr:
        return apply("less_equal", other, self)

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no truth value: use where()")

    def is_constant(self, value: float) -> bool:
        return self.operation == "constant" and self.constant == value


Scalar = Expr | float


def as_number(value: Scalar) -> Expr:
    if isinstance(value, Expr):
        is_boolean = value.operation in COMPARISONS
        return Expr("where", (value, as_number(1), as_number(0))) if is_boolean else value
    if value == 0 and math.copysign(1, value) < 0:  # as a constant, it would compare equal to 0
        return Expr("negate", (as_number(0),))
    return Expr("constant", constant=float(value))


def apply(operation: str, *operands: Scalar) -> Expr:
    """Only `where` takes a comparison, so emitters need no conversions."""
    first, *rest = numbers = tuple(map(as_number, operands))
    if operation == "where":
        match first:
            case Expr("where", (condition, one, zero)) if one.is_constant(1) and zero.is_constant(
                0
            ):
                return Expr("where", (condition, *rest))
        return Expr("where", (Expr("equal", (first, as_number(0))), *reversed(rest)))
    if operation == "multiply" and (first.is_constant(1) or rest[0].is_constant(1)):
        return rest[0] if first.is_constant(1) else first
    return Expr(operation, numbers)


where = partial(apply, "where")
equal = partial(apply, "equal")
sqrt = partial(apply, "sqrt")
exp = partial(apply, "exp")
expm1 = partial(apply, "expm1")
log = partial(apply, "log")
log1p = partial(apply, "log1p")
power = partial(apply, "power")
tanh = partial(apply, "tanh")
erf = partial(apply, "erf")
sin = partial(apply, "sin")
cos = partial(apply, "cos")
arctan2 = partial(apply, "arctan2")
floor = partial(apply, "floor")
fmod = partial(apply, "fmod")
copysign = partial(apply, "copysign")
sigmoid = partial(apply, "sigmoid")
