"""Primitives as ONNX nodes, in float32. A defined one needs no line here."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from hotloop._exchange.onnx_file import OnnxFile
from hotloop._graph.expr import Expr, Scalar, apply, copysign, equal, exp, log, where
from hotloop._graph.formula import trace

_BASIC = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negate": "Neg",
    "absolute": "Abs",
    "less": "Less",
    "less_equal": "LessOrEqual",
    "equal": "Equal",
    "where": "Where",
    "floor": "Floor",
    "rint": "Round",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "log": "Log",
    "power": "Pow",
    "tanh": "Tanh",
    "erf": "Erf",
    "sin": "Sin",
    "cos": "Cos",
}
# Defined primitives that ONNX has too.
_NAMED = {
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "softplus": "Softplus",
    "sign": "Sign",
    "maximum": "Max",
    "minimum": "Min",
    "tan": "Tan",
    "arcsin": "Asin",
    "arccos": "Acos",
    "arctan": "Atan",
    "sinh": "Sinh",
    "cosh": "Cosh",
    "arcsinh": "Asinh",
    "arccosh": "Acosh",
    "arctanh": "Atanh",
}


class Emitter:
    def __init__(self, file: OnnxFile) -> None:
        self._file = file
        self._operations: dict[str, Callable[..., str]] = {
            **{name: partial(file.node, kind) for name, kind in _BASIC.items()},
            "constant": file.constant,
            "fmod": partial(file.node, "Mod", fmod=1),
            "copysign": partial(self.computed, _copysign),
            "expm1": partial(self.computed, _expm1),
            "log1p": partial(self.computed, _log1p),
            "arctan2": self._arctan2,
        }

    def primitive(self, name: str, operands: Sequence[str]) -> str:
        if name in _NAMED:
            return self._file.node(_NAMED[name], *operands)
        if name == "silu":  # as runtimes know it
            return self._file.node("Mul", *operands, self.primitive("sigmoid", operands))
        return self.computed(partial(apply, name), *operands)

    def computed(self, function: Callable[..., Scalar], *operands: str) -> str:
        return trace(function, len(operands)).emit(self._operations, operands)[0]

    def _arctan2(self, y: str, x: str) -> str:
        acute = self._file.node("Atan", self.computed(_slope, y, x))
        return self.computed(_in_quadrant, acute, y, x)


def _has_sign_bit(x: Expr) -> Expr:
    return where(equal(x, 0), 1 / x, x) < 0


def _copysign(size: Expr, sign: Expr) -> Expr:
    return abs(size) * where(_has_sign_bit(sign), -1, 1)


def _expm1(x: Expr) -> Expr:
    """Near 0, the rounding of exp(x) cancels in the quotient (Kahan)."""
    u = exp(x)
    return where(abs(x) < 0.5, x * where(equal(u, 1), 1, (u - 1) / log(u)), u - 1)


def _log1p(x: Expr) -> Expr:
    """Near 0, the rounding of 1 + x cancels in the quotient (Kahan)."""
    u = 1 + x
    return where(abs(x) < 0.5, x * where(equal(u, 1), 1, log(u) / (u - 1)), log(u))


def _slope(y: Expr, x: Expr) -> Expr:
    """Also for two zeros, and for two infinities."""
    return where(equal(abs(y), abs(x)), abs(y) > 0, abs(y / x))


def _in_quadrant(acute: Expr, y: Expr, x: Expr) -> Expr:
    return copysign(where(_has_sign_bit(x), math.pi - acute, acute), y)
