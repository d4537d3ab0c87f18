"""Scalar formulas: written once in Python, traced, and then emitted as NumPy, LLVM IR or CUDA."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeVar

from hotloop._graph.expr import Expr, Scalar, apply, as_number
from hotloop._graph.primitives import COSTS, PRIMITIVES

T = TypeVar("T")


class Step(NamedTuple):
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
        """Compute the results, with one function for each basic primitive and for `constant`."""
        assert len(arguments) == self.arity
        basic, values = expanded(self), list(arguments)
        for step in basic.steps:
            operands: list[Any] = [values[index] for index in step.operands] or [step.constant]
            values.append(operations[step.operation](*operands))
        return [values[index] for index in basic.results]

    def __call__(self, *arguments: Expr) -> list[Expr]:
        """Use this formula inside another."""
        values = self.values(arguments)
        return [values[index] for index in self.results]

    def values(self, arguments: Sequence[Expr], known: Mapping[int, Expr] = {}) -> list[Expr]:
        """Every numbered value. Steps that are `known` are not computed."""
        assert len(arguments) == self.arity
        values = list(arguments)
        for number, step in enumerate(self.steps, self.arity):
            if number in known:
                values.append(known[number])
            elif step.operands:
                values.append(apply(step.operation, *(values[index] for index in step.operands)))
            else:
                values.append(as_number(step.constant))
        return values

    @cached_property
    def cost(self) -> int:
        """About its instructions in float32 on a GPU."""
        steps = expanded(self).steps
        return sum(COSTS[step.operation] for step in steps if step.operands)

    @property
    def basic_steps(self) -> tuple[Step, ...]:
        return expanded(self).steps

    def uses(self, argument: int) -> bool:
        return argument in self.results or any(argument in step.operands for step in self.steps)

    def made_only_of(self, arguments: Collection[int]) -> set[int]:
        """The numbers of the values that depend on some of these arguments, and on no other."""
        constants: set[int] = set()
        made = set(arguments)
        for number, step in enumerate(self.steps, self.arity):
            if constants.issuperset(step.operands):
                constants.add(number)
            elif all(index in made or index in constants for index in step.operands):
                made.add(number)
        return made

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


def new_arguments(count: int) -> list[Expr]:
    return [Expr("argument") for _ in range(count)]


def record(arguments: Sequence[Expr], results: Sequence[Scalar]) -> Formula:
    """How `results` follow from `arguments`, without dead or repeated steps."""
    numbers = {argument: index for index, argument in enumerate(arguments)}
    steps: dict[Step, int] = {}
    wanted = [as_number(result) for result in results]
    pending = wanted[::-1]
    while pending:  # not by recursion, since a formula can be deep
        value = pending[-1]
        if missing := [each for each in value.operands if each not in numbers]:
            pending += reversed(missing)
            continue
        pending.pop()
        if value not in numbers:
            assert value.operation != "argument", "it depends on an argument of another formula"
            operands = tuple(numbers[each] for each in value.operands)
            step = Step(value.operation, operands, value.constant)
            numbers[value] = steps.setdefault(step, len(arguments) + len(steps))
    return Formula(len(arguments), tuple(steps), tuple(numbers[value] for value in wanted))


def record_used(arguments: Mapping[T, Expr], results: Sequence[Scalar]) -> tuple[Formula, list[T]]:
    """As `record`, but of only the arguments that it uses, whose keys it returns too."""
    formula = record(list(arguments.values()), results)
    read = {*formula.results, *(index for step in formula.steps for index in step.operands)}
    used = [key for index, key in enumerate(arguments) if index in read]
    if len(used) < len(arguments):
        formula = record([arguments[key] for key in used], results)
    return formula, used


def trace(function: Callable[..., Scalar | Sequence[Scalar]], arity: int) -> Formula:
    """Record what `function` does to `arity` scalars."""
    arguments = new_arguments(arity)
    returned = function(*arguments)
    return record(arguments, returned if isinstance(returned, Sequence) else [returned])


@lru_cache(maxsize=1024)
def expanded(formula: Formula, but: tuple[str, ...] = ()) -> Formula:
    """In basic primitives alone, `but` for those."""
    arguments = new_arguments(formula.arity)
    values: list[Scalar] = list(arguments)
    is_basic = True
    for step in formula.steps:
        operands = [as_number(values[index]) for index in step.operands]
        if not operands:
            values.append(step.constant)
        elif (
            (primitive := PRIMITIVES.get(step.operation))
            and primitive.definition
            and step.operation not in but
        ):
            values.append(primitive.definition(*operands))
            is_basic = False
        else:
            values.append(apply(step.operation, *operands))
    if is_basic:
        return formula
    return expanded(record(arguments, [values[index] for index in formula.results]), but)


IDENTITY = trace(lambda x: x, 1)
