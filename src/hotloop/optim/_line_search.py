"""A line search for the strong Wolfe conditions: Nocedal and Wright's algorithms 3.5 and 3.6."""

import math
from collections.abc import Callable
from typing import NamedTuple

_DECREASE = 1e-4
_CURVATURE = 0.9
_MOST_TRIALS = 25
_ROUNDING = 1e-6  # of a loss in float32
_MARGIN = 0.1  # of a bracket, which a trial keeps from its ends


class Trial(NamedTuple):
    """The loss and its slope, so far along the line. Where they are not finite, the loss is inf."""

    length: float
    loss: float
    slope: float


def search(start: Trial, length: float, evaluate: Callable[[float], Trial]) -> Trial:
    """The best trial, beginning at `length`. It is `start` if none lowers the loss."""
    best, before, beyond = start, start, None  # a minimum lies between `best` and `beyond`
    for _ in range(_MOST_TRIALS):
        trial = evaluate(length)
        is_unchanged = abs(trial.loss - start.loss) <= _ROUNDING * abs(start.loss)
        if is_unchanged and beyond is None and trial.slope < _CURVATURE * start.slope:
            before, best = (best, trial) if trial.loss < best.loss else (before, best)
            length *= 10  # too short for the loss to show a gain, but the slope promises one
            continue
        if trial.loss > start.loss + _DECREASE * length * start.slope or trial.loss >= best.loss:
            beyond = trial
        elif abs(trial.slope) <= -_CURVATURE * start.slope:
            return trial
        else:
            if trial.slope * (trial.length - best.length) >= 0:
                beyond = best
            before, best = best, trial
        if beyond is None:
            length = _cubic_minimum(before, best, 2 * best.length, 10 * best.length)
        else:
            low, high = sorted((best.length, beyond.length))
            margin = _MARGIN * (high - low)
            length = _cubic_minimum(best, beyond, low + margin, high - margin)
    return best


def _cubic_minimum(a: Trial, b: Trial, low: float, high: float) -> float:
    """Of the cubic with their losses and slopes, within those bounds."""
    if math.isinf(b.loss):
        return low if a.length < b.length else high
    span = b.length - a.length
    first = a.slope + b.slope - 3 * (b.loss - a.loss) / span if span else math.nan
    if (square := first * first - a.slope * b.slope) >= 0:
        second = math.copysign(math.sqrt(square), span)
        if divisor := b.slope - a.slope + 2 * second:
            length = b.length - span * (b.slope + second - first) / divisor
            if math.isfinite(length):
                return min(max(length, low), high)
    return (low + high) / 2
