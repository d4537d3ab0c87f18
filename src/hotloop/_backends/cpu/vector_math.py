"""The C library's functions as vector code, since LLVM would call that library once a lane.

They are polynomials, good to a few units in the last place, with C's results for zeros, infinities
and NaN. In float64 only the exponentials and logarithms are: the others do call the library.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from hotloop._backends.cpu.code import FLOAT32, FLOAT64, INT32, INT64, Value, Variable

Function = Callable[..., Value]

# For float64 and float32. The first part is so short that its product with an exponent is exact.
_LOG2_PARTS = (
    (float.fromhex("0x1.62e42feep-1"), 1.9082149292705877e-10),
    (355 / 512, math.log(2) - 355 / 512),
)
# Three float32s that add up to pi closely enough for the angles up to _LARGEST_ANGLE.
_PI_PARTS = tuple(map(float.fromhex, ("0x1.921fb6p+1", "-0x1.777a5cp-24", "-0x1.ee59dap-49")))
_LARGEST_ANGLE = 2.0**20
# In float64, a smaller quotient of float32s has the right whole part, and an exact product.
_LARGEST_QUOTIENT = 2.0**27


def _format(x: Value) -> np.finfo[Any]:
    return np.finfo(np.float32 if x.element == FLOAT32 else np.float64)


def _bits(x: Value) -> Value:
    return x.cast("bitcast", INT32 if x.element == FLOAT32 else INT64)


def _constant(value: float, like: Value) -> Value:
    return like.code.constant(value, like.element, like.lanes)


def _copysign(magnitude: Value, sign: Value) -> Value:
    return sign.code.intrinsic("copysign", magnitude, sign)


def _clamp(x: Value, least: float, most: float) -> Value:
    return x.code.where(x < least, least, x.code.where(x > most, most, x))


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    highest, *others = coefficients
    result = _constant(highest, x)
    for coefficient in others:
        result = result * x + coefficient
    return result


def _polynomial(
    function: Callable[[float], float], low: float, high: float, degree: int
) -> Callable[[Value], Value]:
    """`function`, interpolated at the Chebyshev points of [low, high]. It is for float32."""

    @functools.cache
    def coefficients() -> list[float]:
        interpolate = np.polynomial.Chebyshev.interpolate
        series: Any = interpolate(np.vectorize(function), degree, [low, high])
        return list(series.convert(kind=np.polynomial.Polynomial).coef[::-1])

    return lambda x: _horner(x, coefficients())


_expm1_over_x = _polynomial(lambda x: math.expm1(x) / x, -0.35, 0.35, 5)
_log_erfc = _polynomial(lambda x: math.log(math.erfc(x + 2.5)), -1.5, 1.5, 8)
# These take the square of x.
_log_over_ratio = _polynomial(lambda s: 2 * math.atanh(s**0.5 / 2) / s**0.5, 0, 0.12, 3)
_tanh_over_x = _polynomial(lambda s: math.tanh(s**0.5) / s**0.5, 0, 0.36, 5)
_erf_over_x = _polynomial(lambda s: math.erf(s**0.5) / s**0.5, 0, 1, 6)
_sin_tail = _polynomial(lambda s: (math.sin(s**0.5) / s**0.5 - 1) / s, 0, 2.8, 4)
_arctan_tail = _polynomial(lambda s: (math.atan(s**0.5) / s**0.5 - 1) / s, 0, 1, 8)


def _from_library(name: str, *operands: Value) -> Value:
    """The C library's float64 function, lane by lane."""
    code, element, lanes = operands[0].code, operands[0].element, operands[0].lanes
    places = [code.stack(FLOAT64, lanes or 1) for _ in operands]
    for place, operand in zip(places, operands, strict=True):
        place[0] = operand if element == FLOAT64 else operand.to_float(FLOAT64)
    with code.loop(0, lanes or 1) as lane:
        places[0][lane] = code.call(name, FLOAT64, [place[lane].raw for place in places])
    result = places[0].vector(0, lanes) if lanes else places[0][0]
    return result if element == FLOAT64 else result.to_float(element)


def _in_float64_call(name: str) -> Callable[[Function], Function]:
    def decorator(in_float32: Function) -> Function:
        @functools.wraps(in_float32)
        def function(*operands: Value) -> Value:
            is_single = operands[0].element == FLOAT32
            return in_float32(*operands) if is_single else _from_library(name, *operands)

        return function

    return decorator


def _unless_rare(usual: Value, is_rare: Value, rare: Callable[[], Value]) -> Value:
    """`rare` runs only if some lane needs it. No lane's result depends on its neighbours."""
    code = usual.code
    mask = Value(code, code.builder.bitcast(is_rare.raw, ir.IntType(usual.lanes or 1)))
    result = Variable(code, usual)
    with code.builder.if_then((mask.cast("zext", INT64) > 0).raw, likely=False):
        result.value = code.where(is_rare, rare(), usual)
    return result.value


def _nearest_whole(x: Value) -> tuple[Value, Value]:
    """As a float, and in the low bits of an integer."""
    rounder = 1.5 * 2 ** int(_format(x).nmant)
    shifted = x + rounder
    return shifted - rounder, _bits(shifted)


def _exp_parts(x: Value) -> tuple[Value, Value, Value]:
    """exp(x) is 2^twos (1 + rest * quotient), with `twos` in the low bits of an integer."""
    is_single = x.element == FLOAT32
    twos, twos_bits = _nearest_whole(x * (1 / math.log(2)))
    coarse_log2, fine_log2 = _LOG2_PARTS[is_single]
    rest = x - twos * coarse_log2 - twos * fine_log2
    if is_single:
        return twos_bits, rest, _expm1_over_x(rest)
    # Taylor's series, since an interpolation is computed in float64 and loses digits.
    return twos_bits, rest, _horner(rest, [1 / math.factorial(n) for n in range(13, 0, -1)])


def exp(x: Value) -> Value:
    least, most = (-104, 89) if x.element == FLOAT32 else (-746, 710)
    twos, rest, quotient = _exp_parts(_clamp(x, least, most))
    result: Value = 1 + rest * quotient
    # 2^twos may itself overflow or underflow, so it is applied in two halves.
    bias = int(_format(x).maxexp) - 1
    biased = (twos + 2 * bias) & (4 * bias + 3)
    for half in (biased >> 1, biased - (biased >> 1)):
        result = result * (half << int(_format(x).nmant)).cast("bitcast", x.element)
    return result


def expm1(x: Value) -> Value:
    twos, rest, quotient = _exp_parts(_clamp(x, -40, 89 if x.element == FLOAT32 else 710))
    # Half of 2^twos, which may itself overflow.
    biased = twos + (int(_format(x).maxexp) - 2)
    half = (biased << int(_format(x).nmant)).cast("bitcast", x.element)
    far = 2 * (half * (rest * quotient) + (half - 0.5))
    return x.code.where(abs(x) < 0.34, x * quotient, far)


def _normalizer(x: Value) -> Value:
    """What to add to the bits of x, to scale it by a power of two into (sqrt(1/2), sqrt(2)]."""
    return (_bits(_constant(math.sqrt(2), x)) - _bits(x)) & -(1 << int(_format(x).nmant))


def _scaled(x: Value, normalizer: Value) -> Value:
    return (_bits(x) + normalizer).cast("bitcast", x.element)


def _log_from_parts(rest: Value, normalizer: Value) -> Value:
    """The logarithm of what the normalizer scales to 1 + rest."""
    ratio = rest / (1 + 0.5 * rest)  # log(1 + rest) is 2 arctanh(ratio / 2)
    square = ratio * ratio
    if rest.element == FLOAT32:
        near = ratio * _log_over_ratio(square)
        return near - normalizer.cast("sitofp", FLOAT32) * (math.log(2) / 2**23)
    near = ratio * _horner(square, [1 / (4**n * (2 * n + 1)) for n in range(10, -1, -1)])
    high_bits = (normalizer >> 32).cast("trunc", INT32)
    return near - high_bits.cast("sitofp", FLOAT64) * (math.log(2) / 2**20)


def _log_at_limits(x: Value, usual: Value) -> Value:
    """`usual` is log(x) where x is positive and finite."""
    where = x.code.where
    result = where(x < math.inf, usual, x)
    return where(x > 0, result, where(x.equals(0), _constant(-math.inf, x), math.nan))


def log(x: Value) -> Value:
    where, digits = x.code.where, int(_format(x).nmant)
    is_denormal = x < float(_format(x).smallest_normal)
    normal = where(is_denormal, x * 2.0**digits, x)
    normalizer = _normalizer(normal)
    result = _log_from_parts(_scaled(normal, normalizer) - 1, normalizer)
    return _log_at_limits(x, where(is_denormal, result - digits * math.log(2), result))


def log1p(x: Value) -> Value:
    whole = x + 1
    normalizer = _normalizer(whole)
    # x and 1 are scaled apart, so that no digit of x is lost. The 4 keeps a tiny scale normal.
    shortfall = 1 - 0.25 * _scaled(_constant(4, x), normalizer)
    usual = _log_from_parts(_scaled(x, normalizer) - shortfall, normalizer)
    # On the bits, LLVM makes one comparison of the two.
    is_rare = (_bits(whole) <= 0) | (_bits(whole) >= _bits(_constant(math.inf, x)))
    return _unless_rare(usual, is_rare, lambda: _log_at_limits(whole.opaque(), usual))


@_in_float64_call("pow")
def power(base: Value, exponent: Value) -> Value:
    """By way of float64, since exp multiplies the logarithm's error by up to 88."""
    code, size = base.code, abs(base)
    magnitude = exp(exponent.to_float(FLOAT64) * log(size.to_float(FLOAT64))).to_float(FLOAT32)
    is_one = exponent.equals(0) | base.equals(1) | (size.equals(1) & abs(exponent).equals(math.inf))
    whole, half = code.intrinsic("floor", exponent), 0.5 * exponent
    is_odd = whole.equals(exponent) & (code.intrinsic("floor", half) < half)
    is_complex = (base < 0) & (size < math.inf) & (whole < exponent)
    signed = code.where(is_odd, _copysign(magnitude, base), magnitude)
    return code.where(is_one, 1, code.where(is_complex, math.nan, signed))


@_in_float64_call("fmod")
def fmod(a: Value, b: Value) -> Value:
    code, wide_a, wide_b = a.code, abs(a).to_float(FLOAT64), abs(b).to_float(FLOAT64)
    quotient = code.intrinsic("floor", wide_a / wide_b)
    rest = _copysign((wide_a - quotient * wide_b).to_float(FLOAT32), a)
    is_rare = (quotient >= _LARGEST_QUOTIENT) & (quotient < math.inf)
    usual = code.where(abs(a) < abs(b), a, rest)
    return _unless_rare(usual, is_rare, lambda: _from_library("fmod", a, b))


@_in_float64_call("tanh")
def tanh(x: Value) -> Value:
    near = x * _tanh_over_x(x * x)
    far = 1 - 2 / (exp(2 * x) + 1)
    return x.code.where(abs(x) < 0.6, near, far)


@_in_float64_call("erf")
def erf(x: Value) -> Value:
    where = x.code.where
    near = x * _erf_over_x(x * x)
    tail = exp(_log_erfc(where(abs(x) > 4, 4, abs(x)) - 2.5))
    return where(abs(x) < 1, near, where(x < 0, tail - 1, 1 - tail))


def _shifted_sin(x: Value, is_cos: bool) -> Value:
    """The nearest zero of the function is subtracted by FMAs, so that it keeps its digits."""
    half_turns = x * (1 / math.pi)
    nearest, nearest_bits = _nearest_whole(half_turns + 0.5 if is_cos else half_turns)
    zero, rest = nearest - 0.5 if is_cos else nearest, x
    for part in _PI_PARTS:
        rest = x.code.intrinsic("fma", zero, -part, rest)
    square = rest * rest
    result = _clamp(rest * (1 + square * _sin_tail(square)), -1, 1)
    signed = (_bits(result) ^ (nearest_bits << 31)).cast("bitcast", FLOAT32)
    name = "cos" if is_cos else "sin"
    return _unless_rare(signed, abs(x) > _LARGEST_ANGLE, lambda: _from_library(name, x))


@_in_float64_call("sin")
def sin(x: Value) -> Value:
    return _shifted_sin(x, is_cos=False)


@_in_float64_call("cos")
def cos(x: Value) -> Value:
    return _shifted_sin(x, is_cos=True)


@_in_float64_call("atan2")
def arctan2(y: Value, x: Value) -> Value:
    where, rise, run = x.code.where, abs(y), abs(x)
    is_steep = rise > run
    ratio = where(is_steep, run, rise) / where(is_steep, rise, run)
    ratio = where(rise.equals(run), where(rise > 0, 1, rise), ratio)  # not 0/0 or inf/inf
    square = ratio * ratio
    angle = ratio + ratio * square * _arctan_tail(square)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    return _copysign(where(_bits(x) < 0, math.pi - angle, angle), y)
