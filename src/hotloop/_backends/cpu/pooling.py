"""Poolings and their gradients. A gradient visits the windows that cover each pixel."""

import math
from abc import abstractmethod
from dataclasses import dataclass

from hotloop._backends.cpu.code import Code, Pointer, Value, Variable
from hotloop._backends.cpu.emitter import emit
from hotloop._backends.cpu.kernel import Kernel
from hotloop._backends.cpu.pointwise import Pointwise
from hotloop._backends.cpu.sums import RunningSum
from hotloop._backends.cpu.windows import Counts, Position, each_position, source_offset
from hotloop._graph.formula import Formula


@dataclass(frozen=True)
class Pooling(Kernel):
    epilogue: Pointwise
    counts: Counts

    def emit(self, code: Code) -> None:
        with (
            code.loop(0, code.rows) as row,
            each_position(code) as position,
            code.each_vector() as column,
        ):
            produced = self._produce(code, row, position, column)
            self.epilogue.apply(code, row, column, produced, position.pixel)

    @abstractmethod
    def _produce(self, code: Code, row: Value, position: Position, column: Value) -> Value: ...


def _source(code: Code, name: str, row: Value, column: Value) -> Pointer:
    return code.tensor(name, "input_stride") + (row * code.argument("input_stride") + column)


def _seen(code: Code, formula: Formula, value: Value, column: Value) -> Value:
    vectors = [code.pointer(f"vector{i}").vector(column) for i in range(formula.arity - 1)]
    return emit(code, formula, [value, *vectors])[0]


def _divisor(code: Code, y: Value, x: Value) -> Value:
    return code.pointer("y_divisors")[y] * code.pointer("x_divisors")[x]


@dataclass(frozen=True)
class MaxPool(Pooling):
    formula: Formula
    has_choices: bool

    def _produce(self, code: Code, row: Value, position: Position, column: Value) -> Value:
        image = _source(code, "input", row, column)
        largest, chosen = (Variable(code, code.real_vector(-math.inf)) for _ in range(2))
        choice = Variable(code, code.real_vector(0))
        for y, x, tap in position.each_tap(self.counts):
            value = image.vector(source_offset(code, y, x))
            key = _seen(code, self.formula, value, column)
            wins = (key > largest.value) | key.is_nan() | tap.equals(position.first_tap)
            for best, new in ((largest, key), (chosen, value), (choice, tap.to_float(code.real))):
                best.value = code.where(wins, new, best.value)
        if self.has_choices:
            code.tensor("choices")[code.pixel_offset(row, position.pixel) + column] = choice.value
        return chosen.value


@dataclass(frozen=True)
class MaxPoolGradient(Pooling):
    is_long: bool

    def _produce(self, code: Code, row: Value, position: Position, column: Value) -> Value:
        grad, choices = (_source(code, name, row, column) for name in ("input", "choices"))
        total = RunningSum(code, self.is_long)
        for y, x, tap in position.each_tap(self.counts):
            offset = source_offset(code, y, x)
            is_chosen = choices.vector(offset).equals(tap.to_float(code.real))
            total.add(code.where(is_chosen, grad.vector(offset), 0))
        return total.value


@dataclass(frozen=True)
class AveragePool(Pooling):
    formula: Formula
    is_long: bool

    def _produce(self, code: Code, row: Value, position: Position, column: Value) -> Value:
        image, total = _source(code, "input", row, column), RunningSum(code, self.is_long)
        for y, x, _ in position.each_tap(self.counts):
            value = image.vector(source_offset(code, y, x))
            total.add(_seen(code, self.formula, value, column))
        return total.value / _divisor(code, position.y, position.x)


@dataclass(frozen=True)
class AveragePoolGradient(Pooling):
    """Its sums are short, since a large window is averaged one axis at a time."""

    def _produce(self, code: Code, row: Value, position: Position, column: Value) -> Value:
        grad, total = _source(code, "input", row, column), Variable(code, code.real_vector(0))
        for y, x, _ in position.each_tap(self.counts):
            total.value += grad.vector(source_offset(code, y, x)) / _divisor(code, y, x)
        return total.value
