"""Formulas as LLVM vector code.

LLVM would call the C library once a lane for exp and the like. Exp, and in float32 the others too,
are polynomials instead: good to a few units in the last place, and they let NaN through.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hotloop._backends.cpu.code import FLOAT32, FLOAT64, INT32, INT64, Code, Value
from hotloop._graph.formula import Formula

_EXPENSIVE = {"exp", "log1p", "tanh", "erf", "cos", "sqrt"}
_FLOAT32_MANTISSA_BITS = 23
_FLOAT32_BIAS = 127
# For float64 and float32. The first part is so short that its product with an exponent is exact.
_LOG2_PARTS = (
    (float.fromhex("0x1.62e42feep-1"), 1.9082149292705877e-10),
    (355 / 512, math.log(2) - 355 / 512),
)


def emit(code: Code, formula: Formula, arguments: Sequence[Value]) -> list[Value]:
    """The results, of the same type as the arguments."""
    element, lanes = arguments[0].element, max(argument.lanes for argument in arguments)
    operations: dict[str, Callable[..., Value]] = {
        "constant": lambda value: code.constant(value, element, lanes),
        "add": operator.add,
        "subtract": operator.sub,
        "multiply": operator.mul,
        "divide": operator.truediv,
        "negate": operator.neg,
        "absolute": operator.abs,
        "less": operator.lt,
        "less_equal": operator.le,
        "where": code.where,
        "sqrt": functools.partial(code.intrinsic, "sqrt"),
        "cos": functools.partial(code.intrinsic, "cos"),
        "floor": functools.partial(code.intrinsic, "floor"),
        "exp": exp,
        "log1p": log1p,
        "tanh": tanh,
        "erf": erf,
    }
    return formula.emit(operations, [argument.spread(lanes) for argument in arguments])


def is_long(formula: Formula) -> bool:
    """Whether copies of it for a whole tile would take long to compile, and gain nothing."""
    return len(formula.steps) > 12 or any(step.operation in _EXPENSIVE for step in formula.steps)


def _float32_only(polynomial_form: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """In float64, call the C library's function of the same name."""

    def function(x: Value) -> Value:
        if x.element == FLOAT32:
            return polynomial_form(x)
        code, name = x.code, polynomial_form.__name__
        if not x.lanes:
            return code.call(name, FLOAT64, [x.raw])
        results = code.stack(FLOAT64, x.lanes)
        results[0] = x
        with code.loop(0, x.lanes) as lane:
            results[lane] = code.call(name, FLOAT64, [results[lane].raw])
        return results.vector()

    return function


def _polynomial(
    x: Value, function: Callable[[float], float], low: float, high: float, degree: int
) -> Value:
    """`function`, interpolated at the Chebyshev points of [low, high]."""
    series: Any = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return _horner(x, series.convert(kind=np.polynomial.Polynomial).coef[::-1])


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    highest, *others = coefficients
    result = x.code.constant(highest, x.element, x.lanes)
    for coefficient in others:
        result = result * x + coefficient
    return result


def exp(x: Value) -> Value:
    code, is_single = x.code, x.element == FLOAT32
    kind = np.finfo(np.float32 if is_single else np.float64)
    least, most = (-104, 89) if is_single else (-746, 710)
    x = code.where(x < least, least, code.where(x > most, most, x))
    # Adding this leaves the nearest whole number in the low bits of the mantissa.
    rounder = 1.5 * 2 ** int(kind.nmant)
    shifted = x * (1 / math.log(2)) + rounder
    twos = shifted - rounder
    coarse_log2, fine_log2 = _LOG2_PARTS[is_single]
    rest = x - twos * coarse_log2 - twos * fine_log2
    if is_single:
        quotient = _polynomial(rest, lambda r: math.expm1(r) / r, -0.35, 0.35, 5)
    else:  # Taylor's series, since an interpolation is computed in float64 and loses digits
        quotient = _horner(rest, [1 / math.factorial(n) for n in range(13, 0, -1)])
    mantissa: Value = 1 + rest * quotient
    # 2^twos may itself overflow or underflow, so it is applied in two halves.
    bits, bias = shifted.cast("bitcast", INT32 if is_single else INT64), int(kind.maxexp) - 1
    biased = (bits + 2 * bias) & (4 * bias + 3)
    for half in (biased >> 1, biased - (biased >> 1)):
        mantissa = mantissa * (half << int(kind.nmant)).cast("bitcast", x.element)
    return mantissa


@_float32_only
def log1p(x: Value) -> Value:
    """For x >= 0."""
    whole = x + 1
    scaled_bits = (whole * math.sqrt(2)).cast("bitcast", INT32)
    twos = (scaled_bits >> _FLOAT32_MANTISSA_BITS) - _FLOAT32_BIAS
    mantissa = (whole.cast("bitcast", INT32) - (twos << _FLOAT32_MANTISSA_BITS)).cast(
        "bitcast", FLOAT32
    )
    ratio = (mantissa - 1) / (mantissa + 1)
    series = _polynomial(ratio * ratio, lambda s: 2 * math.atanh(s**0.5) / s**0.5, 0, 0.03, 3)
    lost_in_rounding = (x - (whole - 1)) / whole
    return twos.cast("sitofp", FLOAT32) * math.log(2) + (ratio * series + lost_in_rounding)


@_float32_only
def tanh(x: Value) -> Value:
    near = x * _polynomial(x * x, lambda s: math.tanh(s**0.5) / s**0.5, 0, 0.36, 5)
    far = 1 - 2 / (exp(2 * x) + 1)
    return x.code.where(abs(x) < 0.6, near, far)


@_float32_only
def erf(x: Value) -> Value:
    code = x.code
    near = x * _polynomial(x * x, lambda s: math.erf(s**0.5) / s**0.5, 0, 1, 6)
    centred = code.where(abs(x) > 4, 4, abs(x)) - 2.5
    tail = exp(_polynomial(centred, lambda c: math.log(math.erfc(c + 2.5)), -1.5, 1.5, 8))
    return code.where(abs(x) < 1, near, code.where(x < 0, tail - 1, 1 - tail))
