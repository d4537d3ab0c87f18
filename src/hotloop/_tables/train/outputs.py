"""From a network's outputs to logits or standardised targets, and the loss that it trains by."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from hotloop._model.arrays import Array
from hotloop._tables.split import Folds

_LEAST_SKEW = 1
_FLOOR_MARGIN = 0.05  # in deviations, below the least target
_HEADROOM = 2


@dataclass(frozen=True)
class Outputs:
    """Zero stands for the `baseline`, so that a network starts from it.

    A target with a long upper tail has a `floor`, and may be learned as a power above that.
    """

    baseline: Array  # the logarithms of the classes' shares, or the targets' means
    limits: tuple[Array, Array] | None = None  # of a regression's targets
    floor: float | None = None
    is_clipped: bool = False  # to the limits

    @classmethod
    def of(cls, y: Array, classes: int, weights: Array | None, folds: Folds) -> Self:
        """By time, no answer may draw on the range or the mean of later rows."""
        known = slice(folds.scored.start if folds.is_by_time else None)
        if weights is not None:
            weights = weights[known] if weights[known].any() else None
        if classes:
            totals = np.bincount(y[known, 0].astype(np.intp), weights, classes)
            shares = np.maximum(totals / totals.sum(), 0.01 / len(y))  # of one without a row here
            return cls(np.log(shares).astype(y.dtype))
        mean = np.average(y[known].astype(np.float64), axis=0, weights=weights)
        is_skewed = y.shape[1] == 1 and np.mean(y.astype(np.float64) ** 3) > _LEAST_SKEW
        floor = float(y.min()) - _FLOOR_MARGIN if is_skewed else None
        limits = y.min(axis=0), y.max(axis=0)
        return cls(mean.astype(y.dtype), limits, floor, not folds.is_by_time)

    @property
    def are_classes(self) -> bool:
        return self.limits is None

    def deviations(self, raw: Any, is_exponential: bool) -> Any:
        """From the baseline. `raw` is an array or a tensor."""
        if not is_exponential:
            return raw
        assert self.floor is not None and self.limits
        height = float(self.baseline[0]) - self.floor
        most = np.log(_HEADROOM * (float(self.limits[1][0]) - self.floor) / height)
        return height * (np.exp(np.minimum(raw / height, most)) - 1)

    def final(self, deviations: Any) -> Any:
        values = deviations + self.baseline
        return np.clip(values, *self.limits) if self.limits and self.is_clipped else values

    def poisson_deviance(self, raw: Any, y: Any) -> Any:
        """Least at the mean, and near it the squared error; but large targets do not rule it."""
        assert self.floor is not None
        height = float(self.baseline[0]) - self.floor
        ratio, exponent = (y - self.floor) / height, raw / height
        power = np.exp(np.minimum(exponent, 10)) + np.maximum(exponent - 10, 0) * np.exp(10)
        return 2 * height**2 * (ratio * (np.log(ratio) - exponent - 1) + power)

    def row_losses(self, values: Array, y: Array) -> Array:
        """Cross-entropy, or the mean squared error. `values` is (..., rows, outputs)."""
        if not self.are_classes:
            return np.asarray(np.square(values - y).mean(axis=-1))
        # NumPy reduces slowly over a short last axis.
        logits = np.ascontiguousarray(np.moveaxis(values, -1, 0))
        logits = logits - logits.max(axis=0)
        own = logits[y[:, 0].astype(np.intp), ..., np.arange(len(y))]
        return np.asarray(np.log(np.exp(logits).sum(axis=0)) - np.moveaxis(own, 0, -1))
