"""NumPy's ufuncs, on nodes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hotloop._errors import InputError
from hotloop._graph.traced.building import boolean, mapped, matmul, node_of, number_in
from hotloop._graph.traced.nodes import Node

_LARGEST_UNROLLED_POWER = 16

_SAME_NAME = (
    "subtract divide absolute copysign less less_equal equal floor rint trunc sign fmod remainder "
    "floor_divide square sqrt cbrt exp expm1 log log1p logaddexp hypot maximum minimum sin cos tan "
    "arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh"
)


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
    if not number or not number.is_integer() or abs(number) > _LARGEST_UNROLLED_POWER:
        return mapped("power", x, exponent)
    result = x = x if number > 0 else mapped("divide", 1, x)
    for bit in f"{int(abs(number)):b}"[1:]:
        result = mapped("square", result)
        result = mapped("multiply", result, x) if bit == "1" else result
    return result


def _ignoring_nan(primitive: str, a: Any, b: Any) -> Node:
    a, b = (mapped("where", mapped("equal", x, x), x, other) for x, other in ((a, b), (b, a)))
    return mapped(primitive, a, b)


def _scaled(factor: float, x: Any) -> Node:
    return mapped("multiply", x, factor)


def _heaviside(x: Any, at_zero: Any) -> Node:
    step = mapped("maximum", mapped("sign", x), 0)
    return mapped("where", mapped("equal", x, 0), at_zero, step)


UFUNCS: dict[str, Callable[..., Node]] = {
    **{name: partial(mapped, name) for name in _SAME_NAME.split()},
    "add": _on_booleans(_or, "add"),
    "multiply": _on_booleans(_and, "multiply"),
    "negative": partial(mapped, "negate"),
    "positive": node_of,
    "conjugate": node_of,
    "fabs": partial(mapped, "absolute"),
    "reciprocal": partial(mapped, "divide", 1),
    "power": power,
    "float_power": power,
    "ceil": lambda x: mapped("negate", mapped("floor", mapped("negate", x))),
    "exp2": partial(mapped, "power", 2),
    "log2": lambda x: _scaled(1 / math.log(2), mapped("log", x)),
    "log10": lambda x: _scaled(1 / math.log(10), mapped("log", x)),
    "fmax": partial(_ignoring_nan, "maximum"),
    "fmin": partial(_ignoring_nan, "minimum"),
    "heaviside": _heaviside,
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
    # SciPy's, which are ufuncs too.
    "erf": partial(mapped, "erf"),
    "expit": partial(mapped, "sigmoid"),
}
