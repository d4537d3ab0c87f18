"""The optimizer's kernels."""

import functools
import itertools
import operator
from dataclasses import dataclass

from hotloop._backends.cpu.code import FLOAT64, INT64, Code, Value, Variable
from hotloop._backends.cpu.emitter import emit
from hotloop._backends.cpu.kernel import Kernel
from hotloop._graph.formula import Formula, new_arguments, record

_PREFETCH_BYTES = 1024


@functools.lru_cache(maxsize=256)
def compacted(rule: Formula) -> tuple[Formula, tuple[int, ...]]:
    """A rule of only those norms and coefficients that it uses, and their numbers.

    So rules that differ only in which ones they use, as a weight's and a bias's do, share a kernel.
    """
    own = len(rule.results)  # the weight, the gradient and the state
    read = itertools.chain(*(step.operands for step in rule.steps), rule.results)
    used = list(dict.fromkeys(number for number in read if own <= number < rule.arity))
    arguments = new_arguments(rule.arity)
    formula = record([*arguments[:own], *(arguments[n] for n in used)], rule(*arguments))
    return formula, tuple(number - own for number in used)


@dataclass(frozen=True)
class Coefficients(Kernel):
    """Writes the squared norms, which it sums over the partitions, and then the coefficients."""

    formula: Formula
    rate_count: int
    norm_count: int

    def emit(self, code: Code) -> None:
        step, settings = code.chunk("step")[0], code.pointer("settings", FLOAT64)
        arguments = [step.to_float(FLOAT64), *self._rates(code, step)]
        arguments += [settings[index] for index in range(self.formula.arity - len(arguments))]
        norms = [self._norm(code, index) for index in range(self.norm_count)]
        for index, value in enumerate([*norms, *emit(code, self.formula, arguments)]):
            code.pointer("coefficients")[index] = value.to_float(code.real)

    def _rates(self, code: Code, step: Value) -> list[Value]:
        table, origin, shift, rows = (
            code.pointer(name, INT64)[0]
            for name in ("rates", "rate_origin", "rate_shift", "rate_rows")
        )
        row = code.intrinsic("umin", (step - origin) >> shift, rows - 1)
        rates = code.pointer(table, FLOAT64) + row * self.rate_count
        return [rates[column] for column in range(self.rate_count)]

    def _norm(self, code: Code, index: int) -> Value:
        total, partial = Variable(code, code.constant(0, FLOAT64)), code.pointer("partial", FLOAT64)
        with code.loop(0, code.argument("partitions")) as partition:
            total.value += partial[partition * code.argument("partition_stride") + index]
        return total.value


class Updater:
    """Applies a `compacted` rule to vectors of the arguments `weights`, `state0`, ..."""

    def __init__(self, code: Code, rule: Formula) -> None:
        self._code, self._rule = code, rule
        state_arrays = len(rule.results) - 2
        self._arrays = [
            code.pointer("weights"),
            *(code.pointer(f"state{i}") for i in range(state_arrays)),
        ]
        self._shared = [code.pointer(f"shared{i}")[0] for i in range(rule.arity - 2 - state_arrays)]
        self._overflows = Variable(code, code.real_vector(0))

    def prefetch(self, offset: Value) -> None:
        for array in self._arrays:
            (array + offset).prefetch(to_write=True)

    def results(self, offset: Value, gradient: Value) -> list[Value]:
        # Or else "store the new value or the loaded one" becomes a masked store, which AMD's
        # processors take twenty cycles over.
        weight, *state = (array.vector(offset).opaque() for array in self._arrays)
        arguments = [weight, gradient, *state, *self._shared]
        return emit(self._code, self._rule, arguments, uses_fma=True)

    def apply(self, offset: Value, gradient: Value) -> None:
        overflowed, *new = self.results(offset, gradient)
        self._overflows.value += overflowed
        for array, value in zip(self._arrays, new, strict=True):
            array[offset] = value

    def finish(self) -> None:
        code = self._code
        with code.when(self._overflows.value.reduce(operator.add).lane(0) > 0):
            code.pointer("overflowed", INT64)[0] = code.integer(1)


def summed_gradient(code: Code, offset: Value) -> Value:
    """The sum of `parts` arrays, which lie `part_stride` apart from `gradients` on."""
    gradients = code.pointer("gradients")
    total = Variable(code, gradients.vector(offset))
    with code.loop(1, code.argument("parts")) as part:
        total.value += gradients.vector(part * code.argument("part_stride") + offset)
    return total.value


@dataclass(frozen=True)
class SumSquares(Kernel):
    """Of `count` gradients. It writes them to `total`, unless it `adds` them."""

    def emit(self, code: Code) -> None:
        squares = Variable(code, code.constant(0, FLOAT64, code.lanes))
        with code.loop(0, code.argument("count"), code.lanes) as offset:
            gradient = summed_gradient(code, offset).to_float(FLOAT64)
            squares.value += gradient * gradient
        total = code.pointer("total", FLOAT64)
        before = code.where(code.argument("adds") > 0, total[0], 0)
        total[0] = before + squares.value.reduce(operator.add).lane(0)


@dataclass(frozen=True)
class Update(Kernel):
    """Updates `count` weights."""

    rule: Formula

    def emit(self, code: Code) -> None:
        updater, gradients = Updater(code, self.rule), code.pointer("gradients")
        count, ahead = code.argument("count"), _PREFETCH_BYTES // code.itemsize
        # Other cores hold these cache lines. The loop starts early to ask for the first ones, and
        # never asks for one past the end, which is another partition's.
        with code.loop(-ahead, count, code.lanes) as offset:
            with code.when(offset + ahead < count):
                updater.prefetch(offset + ahead)
                with code.loop(0, code.argument("parts")) as part:
                    (gradients + (part * code.argument("part_stride") + offset + ahead)).prefetch()
            with code.when(offset >= 0):
                updater.apply(offset, summed_gradient(code, offset))
        updater.finish()
