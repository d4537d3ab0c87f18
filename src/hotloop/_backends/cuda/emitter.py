"""Formulas and records as CUDA C++. Only numbers and fixed names ever reach the source."""

import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hotloop._backends.cuda.limits import Limits
from hotloop._backends.records import COUNTERS, HISTORY_LENGTH, RUN, TOTALS
from hotloop._graph.formula import Formula

_PATTERNS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negate": "-{}",
    "absolute": "fabs({})",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "where": "{} ? {} : {}",
    **{name: name + "({})" for name in ("sqrt", "exp", "log1p", "tanh", "erf", "cos", "floor")},
}
_APPROXIMATE_PATTERNS = {"divide": "divide_approx({}, {})", "sqrt": "sqrt_approx({})"}
_TYPES = {"int64": "long long", "uint64": "unsigned long long", "float64": "double"}


def literal(value: float, kind: str = "Real") -> str:
    if math.isinf(value):
        return f"({'-' if value < 0 else ''}infinity<{kind}>())"
    return f"{kind}({value!r})"


def statements(
    formula: Formula,
    arguments: Sequence[str],
    results: Sequence[str],
    kind: str = "Real",
    is_approximate: bool = False,
) -> list[str]:
    """Lines that compute a formula from the expressions `arguments`, and assign its `results`."""
    lines: list[str] = []

    def define(expression: str) -> str:
        lines.append(f"const auto v{len(lines)} = {expression};")
        return f"v{len(lines) - 1}"

    def operation(pattern: str) -> Callable[..., str]:
        return lambda *operands: define(pattern.format(*operands))

    patterns = _PATTERNS | (_APPROXIMATE_PATTERNS if is_approximate else {})
    operations = {name: operation(pattern) for name, pattern in patterns.items()}
    operations["constant"] = lambda value: literal(value, kind)
    values = formula.emit(operations, [define(argument) for argument in arguments])
    return lines + [f"{result} = {value};" for result, value in zip(results, values, strict=True)]


def call(function: str, template: Sequence[object], *arguments: object) -> str:
    constants = [str(c).lower() if isinstance(c, bool) else str(c) for c in template]
    specialised = f"{function}<{', '.join(constants)}>" if constants else function
    return f"{specialised}({', '.join(map(str, arguments))})"


def function(parameters: str, lines: Sequence[str]) -> str:
    return braced(f"[&]({parameters})", lines)


def braced(head: str, lines: Sequence[str]) -> str:
    return "\n".join([f"{head} {{", *(textwrap.indent(line, "  ") for line in lines), "}"])


def preamble(
    precision: str, limits: Limits, threads: int, coefficients: int, admits_next: bool
) -> str:
    """`coefficients` counts the update's, and is 0 without one."""
    return "\n".join(
        [
            f"#define CAPABILITY {limits.capability}",  # less than the target's, in an emulation
            f"using Real = {'double' if precision == 'float64' else 'float'};",
            f"constexpr int kThreads = {threads};",
            f"constexpr int kHistoryLength = {HISTORY_LENGTH};",
            f"constexpr int kCoefficients = {max(1, coefficients)};",
            f"constexpr bool kAdmitsNextKernel = {str(admits_next).lower()};",
            f"constexpr bool kTrains = {str(coefficients > 0).lower()};",
            f"constexpr bool kHasWarpgroups = {str(limits.has_warpgroups).lower()};",
            _struct("Run", RUN),
            _struct("Counters", COUNTERS),
            _struct("Totals", TOTALS),
        ]
    )


def _struct(name: str, record: np.dtype[Any]) -> str:
    fields = []
    for field in record.names or ():
        lengths = "".join(f"[{length}]" for length in record[field].shape)
        fields.append(f"  {_TYPES[record[field].base.name]} {field}{lengths};")
    return "\n".join([f"struct {name} {{", *fields, "};"])
