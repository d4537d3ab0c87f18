"""Values far from the others: they must neither flatten their column nor give a wild answer."""

from typing import Any, NamedTuple, Self

import numpy as np

from hotloop import _checks as checks
from hotloop._errors import InputError
from hotloop._model.arrays import Array

_SAMPLE = 4096
_FEW = 8
_GAP = 5  # times the range of the values before it
_TARGET_GAP = 20
_MOST_TARGET_SHARE = 0.1
_UNIT_RATIO = 5
_FEWEST_ROWS_FOR_A_UNIT = 3


class Bounds(NamedTuple):
    """A column is clipped to `low` and `high`. Its training rows span `least` to `most`."""

    low: float
    high: float
    least: float
    most: float

    @classmethod
    def fit(cls, values: Array) -> Self:
        """One deviation beyond the rows that are no outliers."""
        least, most = float(values.min()), float(values.max())
        low, high = _usual_range(values, least, most, _GAP)
        usual = values if (low, high) == (least, most) else values[_within(values, low, high)]
        with np.errstate(over="ignore"):
            margin = float(usual.std(dtype=np.float64))
        return cls(low - margin, high + margin, least, most)

    @classmethod
    def restore(cls, stored: Any) -> Self:
        bounds = cls(*checks.vector("a column's bounds", stored))
        if bounds.low > bounds.high:
            raise InputError("a column's bounds are reversed")
        return bounds

    def beyond(self, values: Array) -> Array:
        """The rows that lie outside the training rows by more than half of their span."""
        reach = (self.most - self.least) / 2
        return np.flatnonzero((values < self.least - reach) | (values > self.most + reach))

    def other_unit(self, values: Array) -> str | None:
        """What is wrong, if most of them are many times too large or too small."""
        sizes = np.abs(values[~np.isnan(values)].astype(np.float64))
        if len(sizes) < _FEWEST_ROWS_FOR_A_UNIT or self.least == self.most:
            return None
        size, largest = float(np.median(sizes)), max(-self.least, self.most)
        if size > _UNIT_RATIO * largest or 0 < _UNIT_RATIO * size < max(self.least, -self.most):
            return (
                f"like most of its rows far from those of training, {self.least:.6g} to "
                f"{self.most:.6g}. If it is in another unit, convert it"
            )
        return None


def _within(values: Array, low: float, high: float) -> Array:
    return np.asarray((values >= low) & (values <= high))


def _usual_range(values: Array, least: float, most: float, gap: float) -> tuple[float, float]:
    """Without the few distinct values that a wide gap sets apart, however often they repeat."""
    distinct = np.unique(values[:: max(1, len(values) // _SAMPLE) | 1])
    distinct = (distinct if len(distinct) >= _FEW else np.unique(values)).astype(np.float64)
    if (count := len(distinct)) < 3:
        return least, most
    spare = max(1, min(count // 4, 3), count // 20)
    first = int((distinct[-spare - 1 :] - distinct[: spare + 1]).argmin())
    low, high = float(distinct[first]), float(distinct[first - spare - 1])

    def reach(sign: int, edge: float, end: float) -> float:
        if sign * (end - edge) <= gap * (high - low):
            return end
        tail = sign * values.astype(np.float64)
        tail = np.unique(tail[tail >= sign * edge])
        cuts = np.flatnonzero(np.diff(tail) > gap * (high - low + tail[:-1] - tail[0]))
        return sign * float(tail[cuts[0]]) if len(cuts) else end

    return reach(-1, low, least), reach(1, high, most)


def outlying_targets(values: Array) -> Array:
    """The few rows whose squared errors would drown all the others'."""
    low, high = _usual_range(values, float(values.min()), float(values.max()), _TARGET_GAP)
    rows = np.flatnonzero(~_within(values, low, high))
    return rows if len(rows) <= _MOST_TARGET_SHARE * len(values) else rows[:0]
