"""An update's formulas as the functions that step.cuh calls."""

from dataclasses import dataclass
from functools import cached_property

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.job import Scratch
from hotloop._backends.memory import round_up
from hotloop._graph import ops
from hotloop._graph.formula import new_arguments, record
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
    first_norm = 2 + rule.state_size
    first_coefficient = first_norm + len(update.norms)
    operands = (*(n for step in rule.formula.steps for n in step.operands), *rule.formula.results)
    used = [number for number in dict.fromkeys(operands) if first_norm <= number]
    norms = [number for number in used if number < first_coefficient]
    coefficients = [number for number in used if first_coefficient <= number < rule.formula.arity]
    arguments = new_arguments(rule.formula.arity)
    own = [arguments[number] for number in (*range(first_norm), *norms, *coefficients)]
    state = [f"state[{slot}]" for slot in range(rule.state_size)]
    names = ["weight", "gradient", *state, *(f"norm{n}" for n in range(len(norms)))]
    names += [f"coefficients[{n}]" for n in range(len(coefficients))]
    results = ["const Real overflowed", "weight", *state]
    formula = record(own, rule.formula(*arguments))
    lines = emitter.statements(formula, names, results, is_update=True)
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
    )
