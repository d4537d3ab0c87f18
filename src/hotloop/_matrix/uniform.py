"""Uniform random values, with the same bits on every device."""

import math
import secrets
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from hotloop import _checks as checks
from hotloop._backends.view import View
from hotloop._errors import InputError
from hotloop._graph.expr import Expr, where
from hotloop._graph.formula import trace
from hotloop._matrix import compute
from hotloop._matrix.queue import Queue, is_recording

_WORDS = 2**32
# A word times so many bits is exact, so it is the same whether or not a device fuses it with a sum.
_EXACT_BITS = 21


class Interval(NamedTuple):
    """One side of the gap: the least and the most of the values that the type has there."""

    least: float
    most: float


def _value(word: Expr, cut: Expr, coarse: Expr, fine: Expr, *ends: Expr) -> Expr:
    """The words below `cut` go to the first interval."""
    is_below = word < cut
    steps = where(is_below, word, word - cut)
    least, most = (where(is_below, ends[end], ends[2 + end]) for end in (0, 1))
    value = least + steps * coarse + steps * fine
    return where(value > most, most, value)


_VALUE = trace(_value, 8)


def fill_uniform(
    queue: Queue, out: View, low: object, high: object, exclude: Any, seed: object
) -> None:
    largest = float(np.finfo(out.dtype).max) / 4
    low = checks.number("low", low, -largest, largest)
    high = checks.number("high", high, low, largest)
    key = secrets.randbits(64) if seed is None else checks.integer("seed", seed, 0, 2**64 - 1)
    key -= key >> 63 << 64  # the same bits, with a sign
    if low == high and exclude is None:
        compute.fill(queue, out, low)
        return
    numbers = _numbers(_intervals(low, high, exclude, out.dtype.type))
    if seed is None and is_recording():
        replays = View.of_buffer(queue.backend.zeros((), np.float64))
        compute.draw(queue, out, _VALUE, numbers, key, replays)
        compute.apply(queue, compute.ADD, (replays, 1.0), replays)
    else:
        compute.draw(queue, out, _VALUE, numbers, key, None)


def _intervals(low: float, high: float, exclude: Any, kind: Any) -> list[Interval]:
    def beyond(value: float, direction: float) -> float:
        return float(np.nextafter(kind(value), kind(direction)))

    least = float(kind(low)) if float(kind(low)) >= low else beyond(low, math.inf)
    intervals = [whole := Interval(least, beyond(high, -math.inf))]
    if exclude is not None:
        start, stop = _gap(exclude)
        if start <= high and stop >= low:
            intervals = [
                whole._replace(most=beyond(max(start, low), -math.inf)),
                whole._replace(least=beyond(min(stop, high), math.inf)),
            ]
    intervals = [each for each in intervals if each.least <= each.most]
    if not intervals:
        outside = "" if exclude is None else f" outside {exclude!r}"
        raise InputError(f"there is no {kind.__name__} value from {low} up to {high}{outside}")
    return intervals


def _gap(exclude: Any) -> tuple[float, float]:
    ends = list(exclude) if isinstance(exclude, Iterable) else []
    if len(ends) != 2:
        raise InputError(f"exclude must be a pair of numbers (start, end), not {exclude!r}")
    start = checks.number("the start of exclude", ends[0])
    return start, checks.number("the end of exclude", ends[1], start)


def _numbers(intervals: list[Interval]) -> tuple[float, ...]:
    lengths = [most - least for least, most in intervals]
    cut = round(lengths[0] / sum(lengths) * _WORDS) if any(lengths) else _WORDS // 2
    step = sum(lengths) / _WORDS
    coarse = _shortened(step)
    return float(cut), coarse, _shortened(step - coarse), *intervals[0], *intervals[-1]


def _shortened(value: float) -> float:
    fraction, exponent = math.frexp(value)
    return math.ldexp(math.floor(fraction * 2**_EXACT_BITS), exponent - _EXACT_BITS)
