"""An update's formulas as the functions that step.cuh calls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.job import Scratch
from hotloop._backends.memory import round_up
from hotloop._graph import ops
from hotloop._graph.expr import Scalar
from hotloop._graph.formula import Formula, new_arguments, record
from hotloop._graph.values import Parameter

_PREPARED_HEAD_BYTES = 16


@dataclass(frozen=True)
class RuleCode:
    """Each rule has its own `Coefficients`, so rules that differ only in those share their code."""

    index: int
    state_size: int
    function: str  # for `apply_rule`
    norms: tuple[int, ...]  # of the update's. It needs each as a variable: norm0, norm1, ...
    coefficients: tuple[int, ...]  # of the update's, in the order of its own
    rescales: bool  # then it needs the variable `rescaling`
    direction: "RuleCode | None" = None  # which computes only that, if it is orthogonalized


class Rules:
    def __init__(self, update: ops.Update, itemsize: int) -> None:
        self._update = update
        self._codes = [_code(update, index) for index in range(len(update.rules))]
        self._by_parameter = {
            parameter: code
            for rule, code in zip(update.rules, self._codes, strict=True)
            for parameter in rule.parameters
        }
        self.most_coefficients = max((len(code.coefficients) for code in self._codes), default=0)
        # The size of `Coefficients`; and of those of all the rules.
        self.rule_bytes = round_up(max(1, self.most_coefficients) * itemsize, 16)
        self.step_bytes = max(1, len(update.rules)) * self.rule_bytes
        self.prepared = Scratch(_PREPARED_HEAD_BYTES + self.step_bytes)

    def __getitem__(self, parameter: Parameter) -> RuleCode:
        return self._by_parameter[parameter]

    def prepared_offset(self, code: RuleCode) -> int:
        """Of its coefficients in `Prepared`, in bytes."""
        return _PREPARED_HEAD_BYTES + code.index * self.rule_bytes

    @cached_property
    def coefficient_function(self) -> str:
        """For `compute_coefficients`."""
        formula, rate_count = self._update.coefficients, self._update.rate_count
        rates = [f"rates[{index}]" for index in range(rate_count)]
        settings = [f"settings[{index}]" for index in range(formula.arity - 1 - rate_count)]
        if self._update.loss_scale:
            settings[-1] = "double(counters->skipped)"
        results = [f"const double c{index}" for index in range(len(formula.results))]
        lines = emitter.statements(formula, ["step", *rates, *settings], results, "double")
        lines += [
            f"by_rule[{code.index}].values[{own}] = c{index};"
            for code in self._codes
            for own, index in enumerate(code.coefficients)
        ]
        parameters = (
            "double step, const double* rates, const double* settings, Coefficients* by_rule"
        )
        return emitter.function(parameters, lines)


def _code(update: ops.Update, index: int) -> RuleCode:
    rule = update.rules[index]
    first_norm = len(rule.formula.results)
    first_coefficient = first_norm + len(update.norms)
    end = rule.formula.arity - bool(rule.orthogonalize)
    used = [number for number in _arguments_read(rule.formula) if first_norm <= number]
    coefficients = [number for number in used if first_coefficient <= number < end]
    arguments = new_arguments(rule.formula.arity)
    state = [f"state[{slot}]" for slot in range(first_norm - 2)]

    def code_for(values: Sequence[Scalar], results: Sequence[str]) -> RuleCode:
        read = _arguments_read(record(arguments, values))
        norms = [number for number in read if first_norm <= number < first_coefficient]
        rescaling = [end] * (end in read)
        own = [arguments[n] for n in (*range(first_norm), *norms, *coefficients, *rescaling)]
        names = ["weight", "gradient", *state, *(f"norm{n}" for n in range(len(norms)))]
        names += [f"coefficients[{n}]" for n in range(len(coefficients))]
        names += ["rescaling"] * len(rescaling)
        results = ["const Real overflowed", *results]
        lines = emitter.statements(record(own, values), names, results, is_update=True)
        function = emitter.function(
            "Real& weight, Real gradient, Real* state, const Real* coefficients",
            [*lines, "return overflowed > 0;"],
        )
        return RuleCode(
            index,
            rule.state_size,
            function,
            tuple(number - first_norm for number in norms),
            tuple(number - first_coefficient for number in coefficients),
            bool(rescaling),
        )

    values = rule.formula(*arguments)
    code = code_for(values, ["weight", *state])
    if not rule.orthogonalize:
        return code
    return replace(code, direction=code_for([0, values[-1]], state[-1:]))


def _arguments_read(formula: Formula) -> list[int]:
    operands = (*(n for step in formula.steps for n in step.operands), *formula.results)
    return [number for number in dict.fromkeys(operands) if number < formula.arity]
