"""The optimizer's kernels."""

import operator
from dataclasses import dataclass

from hotloop._backends.cpu.code import FLOAT64, INT64, Code, Value, Variable
from hotloop._backends.cpu.emitter import emit
from hotloop._backends.cpu.kernel import Kernel
from hotloop._graph.formula import Formula

_PREFETCH_BYTES = 1024


@dataclass(frozen=True)
class Coefficients(Kernel):
    formula: Formula

    def emit(self, code: Code) -> None:
        settings = code.pointer("settings", FLOAT64)
        arguments = [code.chunk("step")[0].to_float(FLOAT64)]
        arguments += [settings[index] for index in range(self.formula.arity - 1)]
        for index, value in enumerate(emit(code, self.formula, arguments)):
            code.pointer("coefficients")[index] = value.to_float(code.real)


class Updater:
    """Applies an update rule to vectors of the arguments `weights`, `state0`, ..."""

    def __init__(self, code: Code, rule: Formula, is_bias: bool) -> None:
        self._code, self._rule = code, rule
        state_arrays = len(rule.results) - 2
        self._arrays = [
            code.pointer("weights"),
            *(code.pointer(f"state{i}") for i in range(state_arrays)),
        ]
        coefficients = code.pointer("coefficients")
        self._coefficients = [coefficients[index] for index in range(rule.arity - 3 - state_arrays)]
        self._is_bias = code.constant(float(is_bias), code.real)
        self._overflows = Variable(code, code.real_vector(0))

    def prefetch(self, offset: Value) -> None:
        for array in self._arrays:
            (array + offset).prefetch(to_write=True)

    def apply(self, offset: Value, gradient: Value) -> None:
        # Or else "store the new value or the loaded one" becomes a masked store, which AMD's
        # processors take twenty cycles over.
        weight, *state = (array.vector(offset).opaque() for array in self._arrays)
        arguments = [weight, gradient, self._is_bias, *state, *self._coefficients]
        overflowed, *new = emit(self._code, self._rule, arguments)
        self._overflows.value += overflowed
        for array, value in zip(self._arrays, new, strict=True):
            array[offset] = value

    def finish(self) -> None:
        code = self._code
        with code.when(self._overflows.value.reduce(operator.add).lane(0) > 0):
            code.pointer("overflowed", INT64)[0] = code.integer(1)


@dataclass(frozen=True)
class Update(Kernel):
    """Updates `count` weights. Their gradient is the sum of `parts` arrays, `part_stride` apart."""

    rule: Formula
    is_bias: bool

    def emit(self, code: Code) -> None:
        updater, gradients = Updater(code, self.rule, self.is_bias), code.pointer("gradients")
        count, ahead = code.argument("count"), _PREFETCH_BYTES // code.itemsize
        # Other cores hold these cache lines. The loop starts early to ask for the first ones, and
        # never asks for one past the end, which is another partition's.
        with code.loop(-ahead, count, code.lanes) as offset:
            with code.when(offset + ahead < count):
                updater.prefetch(offset + ahead)
                with code.loop(0, code.argument("parts")) as part:
                    (gradients + (part * code.argument("part_stride") + offset + ahead)).prefetch()
            with code.when(offset >= 0):
                total = Variable(code, gradients.vector(offset))
                with code.loop(1, code.argument("parts")) as part:
                    total.value += gradients.vector(part * code.argument("part_stride") + offset)
                updater.apply(offset, total.value)
        updater.finish()
