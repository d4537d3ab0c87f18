"""Scalar formulas: written once in Python, traced, and then emitted as NumPy, LLVM IR or CUDA."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Expr:
    """One traced scalar. A comparison with NaN is false."""

    operation: str
    operands: tuple[Expr, ...] = ()
    constant: float = 0.0

    def __add__(self, other: Scalar) -> Expr:
        return _apply("add", self, other)

    def __radd__(self, other: Scalar) -> Expr:
        return _apply("add", other, self)

    def __sub__(self, other: Scalar) -> Expr:
        return _apply("subtract", self, other)

    def __rsub__(self, other: Scalar) -> Expr:
        return _apply("subtract", other, self)

    def __mul__(self, other: Scalar) -> Expr:
        return _apply("multiply", self, other)

    def __rmul__(self, other: Scalar) -> Expr:
        return _apply("multiply", other, self)

    def __truediv__(self, other: Scalar) -> Expr:
        return _apply("divide", self, other)

    def __rtruediv__(self, other: Scalar) -> Expr:
        return _apply("divide", other, self)

    def __neg__(self) -> Expr:
        return _apply("negate", self)

    def __abs__(self) -> Expr:
        return _apply("absolute", self)

    def __lt__(self, other: Scalar) -> Expr:
        return _apply("less", self, other)

    def __le__(self, other: Scalar) -> Expr:
        return _apply("less_equal", self, other)

    def __gt__(self, other: Scalar) -> Expr:
        return _apply("less", other, self)

    def __ge__(self, other: Scalar) -> Expr:
        return _apply("less_equal", other, self)

    def __bool__(self) -> bool:
        raise TypeError("a traced value has no truth value: use where()")


Scalar = Expr | float


def _lift(value: Scalar) -> Expr:
    return value if isinstance(value, Expr) else Expr("constant", constant=float(value))


def _apply(operation: str, *operands: Scalar) -> Expr:
    return Expr(operation, tuple(map(_lift, operands)))


where = partial(_apply, "where")
sqrt = partial(_apply, "sqrt")
exp = partial(_apply, "exp")
log1p = partial(_apply, "log1p")
tanh = partial(_apply, "tanh")
erf = partial(_apply, "erf")
cos = partial(_apply, "cos")
floor = partial(_apply, "floor")


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


@dataclass(frozen=True)
class Step:
    operation: str
    operands: tuple[int, ...]
    constant: float


@dataclass(frozen=True)
class Formula:
    """Straight-line code. Values are numbered: the arguments first, then one for each step.

    Formulas that compute the same thing in the same way are equal, so they can key a cache.
    """

    arity: int
    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def emit(self, operations: Mapping[str, Callable[..., T]], arguments: Sequence[T]) -> list[T]:
        """Compute the results, with one function for each operation and one for `constant`."""
        assert len(arguments) == self.arity
        values = list(arguments)
        for step in self.steps:
            operands: list[Any] = [values[index] for index in step.operands] or [step.constant]
            values.append(operations[step.operation](*operands))
        return [values[index] for index in self.results]

    def __call__(self, *arguments: Expr, **replaced: Callable[..., Expr]) -> list[Expr]:
        """Use this formula inside another, with some of its operations `replaced`."""
        tracers = {step.operation: partial(_apply, step.operation) for step in self.steps}
        return self.emit({**tracers, "constant": _lift, **replaced}, arguments)

    def uses(self, argument: int) -> bool:
        return argument in self.results or any(argument in step.operands for step in self.steps)

    def tests_only_sign(self, argument: int) -> bool:
        zeros = {
            self.arity + index
            for index, step in enumerate(self.steps)
            if step == Step("constant", (), 0.0)
        }
        return argument not in self.results and all(
            step.operation in ("less", "less_equal") and zeros.intersection(step.operands)
            for step in self.steps
            if argument in step.operands
        )


def trace(function: Callable[..., Scalar | Sequence[Scalar]], arity: int) -> Formula:
    """Record what `function` does to `arity` scalars, without dead or repeated steps."""
    arguments = [Expr("argument") for _ in range(arity)]
    numbers = {argument: index for index, argument in enumerate(arguments)}
    steps: dict[Step, int] = {}

    def number(value: Expr) -> int:
        if value not in numbers:
            step = Step(value.operation, tuple(map(number, value.operands)), value.constant)
            numbers[value] = steps.setdefault(step, arity + len(steps))
        return numbers[value]

    returned = function(*arguments)
    results = returned if isinstance(returned, Sequence) else [returned]
    result_numbers = tuple(number(_lift(result)) for result in results)
    return Formula(arity, tuple(steps), result_numbers)


IDENTITY = trace(lambda x: x, 1)
