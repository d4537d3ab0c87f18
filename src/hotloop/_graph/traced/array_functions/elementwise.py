"""Functions of each element that are not ufuncs."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from hotloop._errors import InputError
from hotloop._graph import expr
from hotloop._graph.expr import Expr
from hotloop._graph.traced import building as build
from hotloop._graph.traced.array_functions.common import Table, as_numbers
from hotloop._graph.traced.building import boolean, mapped, node_of
from hotloop._graph.traced.nodes import Node
from hotloop._graph.traced.ufuncs import UFUNCS, from_formula, truth

FUNCTIONS = Table()
_implements = FUNCTIONS.implements

# Bfloat16's, which every precision holds.
_LARGEST_FLOAT = float.fromhex("0x1.fep127")


@_implements(np.where)
def _where(condition: Any, x: Any, y: Any) -> Node:
    x, y = node_of(x), node_of(y)
    return boolean(mapped("where", condition, x, y), x.is_boolean and y.is_boolean)


@_implements(np.select)
def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Node:
    if len(condlist) != len(choicelist):
        raise InputError("np.select takes as many choices as conditions")
    result = node_of(default)
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        result = _where(condition, choice, result)
    return result


@_implements(np.clip)
def _clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Node:
    low = next(bound for bound in (a_min, min, -math.inf) if bound is not None)
    high = next(bound for bound in (a_max, max, math.inf) if bound is not None)
    return mapped("clip", a, low, high)


@_implements(np.round, np.around)
def _round(a: Node, decimals: int = 0) -> Node:
    if not (decimals := operator.index(decimals)):
        return mapped("rint", a)
    there, back = ("multiply", "divide") if decimals > 0 else ("divide", "multiply")
    scale = 10.0 ** abs(decimals)
    return mapped(back, mapped("rint", mapped(there, a, scale)), scale)


@_implements(np.nan_to_num)
def _nan_to_num(x: Node, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Node:
    result = mapped("where", mapped("equal", x, x), x, nan)
    for sign, given in ((1, posinf), (-1, neginf)):
        finite = sign * _LARGEST_FLOAT if given is None else given
        result = mapped("where", mapped("equal", x, sign * math.inf), finite, result)
    return result


@_implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8) -> Node:
    def is_close(a: Expr, b: Expr, rtol: Expr, atol: Expr) -> Expr:
        return (abs(a - b) <= atol + rtol * abs(b)) * (abs(b) < math.inf) + expr.equal(a, b)

    return truth(from_formula(is_close)(a, b, rtol, atol))


def _sinc(x: Expr) -> Expr:
    """Near zero it is Taylor's series, since the quotient's derivatives lose their digits."""
    angle = math.pi * x
    is_small = abs(angle) < 0.5
    small, large = expr.where(is_small, angle, 0), expr.where(is_small, 1, angle)
    square, series = small * small, expr.as_number(1)
    for n in range(14, 0, -2):
        series = 1 - series * square * (1 / (n * (n + 1)))
    return expr.where(is_small, series, expr.sin(large) / large)


@_implements(np.polyval)
def _polyval(p: Any, x: Any) -> Node:
    coefficients, x = node_of(p), node_of(x)
    if len(coefficients.shape) != 1 or coefficients.has_batch:
        raise InputError("np.polyval takes one vector of coefficients")
    terms = [
        build.indexed(coefficients, n) if isinstance(p, Node) else p[n]
        for n in range(coefficients.size)
    ]
    result = build.broadcast(terms[0], x.shape)
    for term in terms[1:]:
        result = mapped("add", mapped("multiply", result, x), term)
    return result


@_implements(np.astype)
def _astype(x: Node, dtype: Any) -> Node:
    """Every tensor has the model's float type, so only the values can change."""
    kind = np.dtype(dtype).kind
    if kind not in "buif":
        raise InputError(f"a tensor holds real numbers, not {np.dtype(dtype)}")
    if kind == "b":
        return truth(x)
    return as_numbers(x) if kind == "f" else mapped("trunc", x)


@_implements(np.full_like)
def _full_like(a: Node, fill_value: Any, dtype: Any = None) -> Node:
    kind = (bool if a.is_boolean else float) if dtype is None else dtype
    value = _astype(node_of(fill_value), kind)
    is_plain = not isinstance(fill_value, Node | list | tuple)
    return build.broadcast(np.asarray(fill_value).astype(kind) if is_plain else value, a.shape)


_implements(np.zeros_like)(lambda a, dtype=None: _full_like(a, 0, dtype))
_implements(np.ones_like)(lambda a, dtype=None: _full_like(a, 1, dtype))
_implements(np.sinc)(lambda x: from_formula(_sinc)(x))
_implements(np.isposinf)(lambda x: UFUNCS["equal"](x, math.inf))
_implements(np.isneginf)(lambda x: UFUNCS["equal"](x, -math.inf))
_implements(np.copy)(lambda a: build.reshape(a, a.shape))  # a node of its own, for `hl.grad`
_implements(np.real)(lambda val: val)
