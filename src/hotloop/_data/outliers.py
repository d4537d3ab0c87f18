"""Values far from the others: they must neither flatten their column nor give a wild answer."""

import re
from typing import Any, NamedTuple, Self

import numpy as np

from hotloop import _checks as checks
from hotloop._errors import InputError
from hotloop._model.arrays import Array

_SAMPLE = 4096
_FEW = 8
_GAP = 5  # times the range of the values before it
_TARGET_GAP = 20
_NINES = re.compile(r"-?99+\.[09]")  # as missing values are often marked
_MOST_OUTLYING_FRACTION = 0.1
_MOST_FLATTENING = 100
UNIT_RATIO = 5
_FEWEST_ROWS_FOR_A_UNIT = 3


class Bounds(NamedTuple):
    """How a column's values are drawn in. Its training rows span `least` to `most`.

    They are clipped to that and a `margin`. Beyond `low` and `high` lie the outliers, whose
    distance then counts only by its logarithm, so that they still differ.
    """

    low: float
    high: float
    least: float
    most: float
    margin: float

    @classmethod
    def fit(cls, values: Array) -> Self:
        """The margin is the deviation of the rows that are no outliers."""
        least, most = float(values.min()), float(values.max())
        low, high = _usual_range(values, least, most, _GAP)
        usual = values if (low, high) == (least, most) else values[_within(values, low, high)]
        with np.errstate(over="ignore"):
            margin = float(usual.std(dtype=np.float64))
        # Many rows of several values are a real part of the column, unless they quite flatten it.
        is_common = len(usual) < (1 - _MOST_OUTLYING_FRACTION) * len(values)
        if is_common and len(np.unique(values[~_within(values, low, high)])) > 1:
            deviation = float(values.std(dtype=np.float64))
            if deviation < _MOST_FLATTENING * margin:
                low, high, margin = least, most, deviation
        return cls(low - margin, high + margin, least, most, margin)

    @classmethod
    def restore(cls, stored: Any) -> Self:
        bounds = cls(*checks.vector("a column's bounds", stored))
        if (
            bounds.low > bounds.high
            or bounds.margin < 0
            or (bounds.has_outliers and not bounds.margin)
        ):
            raise InputError("a column's bounds are out of order")
        return bounds

    @property
    def has_outliers(self) -> bool:
        return self.least < self.low or self.most > self.high

    @property
    def limits(self) -> tuple[float, float]:
        return self.least - self.margin, self.most + self.margin

    def apply(self, values: Array) -> Array:
        """In float64."""
        clipped = np.clip(values, *self.limits, dtype=np.float64)
        if not self.has_outliers:
            return np.asarray(clipped)
        usual = np.clip(clipped, self.low, self.high)
        excess = (clipped - usual) / self.margin
        return np.asarray(usual + self.margin * np.sign(excess) * np.log1p(np.abs(excess)))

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
        if size > UNIT_RATIO * largest or 0 < UNIT_RATIO * size < max(self.least, -self.most):
            return (
                f"like most of its rows far from those of training, {self.least:.6g} to "
                f"{self.most:.6g}. If it is in another unit, convert it"
            )
        return None


def _within(values: Array, low: float, high: float) -> Array:
    return np.asarray((values >= low) & (values <= high))


def _usual_range(values: Array, least: float, most: float, gap: float) -> tuple[float, float]:
    """Without up to a quarter of the distinct values, if a wide gap sets them apart."""
    distinct = np.unique(values[:: max(1, len(values) // _SAMPLE) | 1])
    distinct = (distinct if len(distinct) >= _FEW else np.unique(values)).astype(np.float64)
    if (count := len(distinct)) < 3:
        return least, most
    spare = max(1, count // 4)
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
    least, most = float(values.min()), float(values.max())
    is_marked = any(_NINES.fullmatch(f"{end:.1f}") for end in (least, most))
    low, high = _usual_range(values, least, most, _GAP if is_marked else _TARGET_GAP)
    rows = np.flatnonzero(~_within(values, low, high))
    return rows if len(rows) <= _MOST_OUTLYING_FRACTION * len(values) else rows[:0]
