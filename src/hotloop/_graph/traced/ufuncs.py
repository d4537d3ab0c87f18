"""NumPy's ufuncs, on nodes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hotloop._errors import InputError
from hotloop._graph import expr
from hotloop._graph.expr import Expr, apply, equal, where
from hotloop._graph.formula import trace
from hotloop._graph.traced.building import (
    boolean,
    expand_dims,
    mapped,
    matmul,
    node_of,
    number_in,
    reduce,
    reshape,
    swap_axes,
)
from hotloop._graph.traced.nodes import Node, ShapeError, text

_LARGEST_UNROLLED_POWER = 16

_SAME_NAME = (
    "subtract divide copysign less less_equal equal floor rint trunc sign fmod remainder "
    "floor_divide square sqrt cbrt exp expm1 log log2 log10 log1p logaddexp hypot sin cos tan "
    "arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh"
)


def from_formula(function: Callable[..., Expr]) -> Callable[..., Node]:
    """A function of scalars, for each element of nodes. It is differentiated step by step."""

    def on_nodes(*operands: Any) -> Node:
        formula, values = trace(function, len(operands)), list(map(node_of, operands))
        for step in formula.steps:
            inputs = [values[index] for index in step.operands]
            values.append(mapped(step.operation, *inputs) if inputs else node_of(step.constant))
        return values[formula.results[0]]

    return on_nodes


def truth(x: Any) -> Node:
    node = node_of(x)
    return node if node.is_boolean else boolean(mapped("where", node, 1, 0))


def _not(x: Any) -> Node:
    return mapped("equal", x, 0)


def _and(a: Any, b: Any) -> Node:
    return boolean(mapped("where", a, truth(b), 0))


def _or(a: Any, b: Any) -> Node:
    return boolean(mapped("where", a, 1, truth(b)))


def _not_equal(a: Any, b: Any) -> Node:
    return _not(mapped("equal", a, b))


def _xor(a: Any, b: Any) -> Node:
    return _not_equal(truth(a), truth(b))


def _on_booleans(logical: Callable[..., Node], primitive: str = "") -> Callable[..., Node]:
    def function(*operands: Any) -> Node:
        nodes = list(map(node_of, operands))
        if all(node.is_boolean for node in nodes):
            return logical(*nodes)
        if not primitive:
            raise InputError("&, |, ^ and ~ take comparisons; put each in parentheses")
        return mapped(primitive, *nodes)

    return function


def power(base: Any, exponent: Any) -> Node:
    x, number = node_of(base), number_in(exponent := node_of(exponent))
    if number == 0.5:
        return mapped("sqrt", x)
    if number == -0.5:
        return mapped("divide", 1, mapped("sqrt", x))
    if number == 1:
        return boolean(reshape(x, x.shape), False)
    if not number or not number.is_integer() or abs(number) > _LARGEST_UNROLLED_POWER:
        return mapped("power", x, exponent)
    result = x = x if number > 0 else mapped("divide", 1, x)
    for bit in f"{int(abs(number)):b}"[1:]:
        result = mapped("square", result)
        result = mapped("multiply", result, x) if bit == "1" else result
    return result


def _first_unless(loses: Callable[[Expr, Expr], Expr]) -> Callable[..., Node]:
    """NaN loses too. As in PyTorch, the first of two equals gets all of the gradient."""
    return from_formula(lambda a, b: where(equal(a, a), where(loses(a, b), b, a), b))


def _scaled(factor: float, x: Any) -> Node:
    return mapped("multiply", x, factor)


def _heaviside(x: Expr, at_zero: Expr) -> Expr:
    return where(equal(x, 0), at_zero, apply("maximum", apply("sign", x), 0))


def _logaddexp2(a: Expr, b: Expr) -> Expr:
    return apply("logaddexp", a * math.log(2), b * math.log(2)) * (1 / math.log(2))


def _modf(x: Any) -> tuple[Node, Node]:
    fraction = mapped("where", UFUNCS["isinf"](x), 0, mapped("fmod", x, 1))
    return fraction, mapped("trunc", x)


def _logit(p: Expr) -> Expr:
    """Near a half, the logarithm of the odds would lose its digits."""
    is_central = abs(p - 0.5) < 0.25
    central = 2 * apply("arctanh", where(is_central, 2 * p - 1, 0))
    return where(is_central, central, expr.log(p) - expr.log1p(-p))


def _times_logarithm(name: str, root: float) -> Callable[..., Node]:
    """Zero where x is, with finite gradients, unless y is NaN."""

    def product(x: Expr, y: Expr) -> Expr:
        has_no_logarithm = (y <= root - 1) + equal(y, math.inf)
        return x * apply(name, where(equal(x, 0) * has_no_logarithm, root, y))

    return from_formula(product)


def vecdot(left: Any, right: Any) -> Node:
    a, b = node_of(left), node_of(right)
    if not a.shape or a.shape[-1:] != b.shape[-1:]:
        raise ShapeError(f"{text(a.shape)} and {text(b.shape)} have no common last axis")
    return reduce("sum", mapped("multiply", a, b), -1)


def _matvec(left: Any, right: Any) -> Node:
    return _vecmat(right, swap_axes(node_of(left), -1, -2))


def _vecmat(left: Any, right: Any) -> Node:
    vector, matrix = node_of(left), node_of(right)
    if len(matrix.shape) == 2:
        return matmul(vector, matrix)
    return vecdot(swap_axes(matrix, -1, -2), expand_dims(vector, -2))


UFUNCS: dict[str, Callable[..., Any]] = {
    **{name: partial(mapped, name) for name in _SAME_NAME.split()},
    "add": _on_booleans(_or, "add"),
    "multiply": _on_booleans(_and, "multiply"),
    "maximum": _on_booleans(_or, "maximum"),
    "minimum": _on_booleans(_and, "minimum"),
    "absolute": _on_booleans(truth, "absolute"),
    "negative": partial(mapped, "negate"),
    "positive": node_of,
    "conjugate": node_of,
    "fabs": partial(mapped, "absolute"),
    "reciprocal": partial(mapped, "divide", 1),
    "power": power,
    "float_power": power,
    "ceil": lambda x: mapped("negate", mapped("floor", mapped("negate", x))),
    "exp2": partial(mapped, "power", 2),
    "logaddexp2": from_formula(_logaddexp2),
    "divmod": lambda a, b: (mapped("floor_divide", a, b), mapped("remainder", a, b)),
    "modf": _modf,
    "fmax": _first_unless(lambda a, b: a < b),
    "fmin": _first_unless(lambda a, b: a > b),
    "heaviside": from_formula(_heaviside),
    "signbit": lambda x: mapped("less", mapped("copysign", 1, x), 0),
    "clip": partial(mapped, "clip"),
    **dict.fromkeys(("deg2rad", "radians"), partial(_scaled, math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), partial(_scaled, 180 / math.pi)),
    "greater": lambda a, b: mapped("less", b, a),
    "greater_equal": lambda a, b: mapped("less_equal", b, a),
    "not_equal": _not_equal,
    "isnan": lambda x: _not_equal(x, x),
    "isinf": lambda x: mapped("equal", mapped("absolute", x), np.inf),
    "isfinite": lambda x: mapped("less", mapped("absolute", x), np.inf),
    "logical_not": _not,
    "logical_and": _and,
    "logical_or": _or,
    "logical_xor": _xor,
    "invert": _on_booleans(_not),
    "bitwise_and": _on_booleans(_and),
    "bitwise_or": _on_booleans(_or),
    "bitwise_xor": _on_booleans(_xor),
    "matmul": matmul,
    "vecdot": vecdot,
    "matvec": _matvec,
    "vecmat": _vecmat,
    # SciPy's, which are ufuncs too.
    "erf": partial(mapped, "erf"),
    "expit": partial(mapped, "sigmoid"),
    "log_expit": from_formula(lambda x: -apply("softplus", -x)),
    "logit": from_formula(_logit),
    "xlogy": _times_logarithm("log", 1),
    "xlog1py": _times_logarithm("log1p", 0),
}
