"""Formulas as LLVM vector code."""

import operator
from collections.abc import Callable, Sequence
from functools import partial

from hotloop._backends.cpu import vector_math
from hotloop._backends.cpu.code import Code, Value
from hotloop._graph.formula import Formula

_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "fmod": vector_math.fmod,
    "exp": vector_math.exp,
    "expm1": vector_math.expm1,
    "log": vector_math.log,
    "log1p": vector_math.log1p,
    "power": vector_math.power,
    "tanh": vector_math.tanh,
    "erf": vector_math.erf,
    "sin": vector_math.sin,
    "cos": vector_math.cos,
    "arctan2": vector_math.arctan2,
}
_EXPENSIVE = {"sqrt", *_FUNCTIONS}


def emit(
    code: Code, formula: Formula, arguments: Sequence[Value], uses_fma: bool = False
) -> list[Value]:
    """The results, of the same type as the arguments. Without any, they are real vectors."""
    element = arguments[0].element if arguments else code.real
    lanes = max((argument.lanes for argument in arguments), default=code.lanes)
    operations: dict[str, Callable[..., Value]] = {
        "constant": lambda value: code.constant(value, element, lanes),
        "add": operator.add,
        "subtract": operator.sub,
        "multiply": operator.mul if uses_fma else Value.multiply_rounded,
        "divide": operator.truediv,
        "negate": operator.neg,
        "absolute": operator.abs,
        "copysign": partial(code.intrinsic, "copysign"),
        "less": operator.lt,
        "less_equal": operator.le,
        "equal": Value.equals,
        "where": code.where,
        "floor": partial(code.intrinsic, "floor"),
        "rint": partial(code.intrinsic, "rint"),
        "sqrt": partial(code.intrinsic, "sqrt"),
        **_FUNCTIONS,
    }
    return formula.emit(operations, [argument.spread(lanes) for argument in arguments])


def is_long(formula: Formula) -> bool:
    """Whether copies of it for a whole tile would take long to compile, and gain nothing."""
    steps = formula.basic_steps
    return len(steps) > 12 or any(step.operation in _EXPENSIVE for step in steps)
