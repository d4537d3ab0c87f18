"""Chooses the ensemble from out-of-fold predictions: greedily, after Caruana and others (2004)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hotloop._model.arrays import Array
from hotloop._tables.split import PARTS
from hotloop._tables.train.outputs import Outputs
from hotloop._tables.train.scores import scores_of

_ROUNDS = 12
_MOST_SETTINGS = 8
_VALUES_THAT_CHOOSE, _FEWEST_ROWS_THAT_CHOOSE = 1 << 21, 5000
# What the deviations from the baseline may be multiplied by. The first of equals is taken.
_SCALES = np.array([1, *np.arange(0.95, 0.04, -0.05), 0.01, *np.arange(1.05, 2, 0.05)], np.float32)


class Selection(NamedTuple):
    weights: Array  # of each setting. They add up to the scale that calibrates the ensemble
    values: Array  # for each scored row, from an ensemble that was chosen without it


@dataclass(frozen=True)
class _Rows:
    deviations: Array  # (settings, rows, outputs)
    y: Array
    weights: Array
    outputs: Outputs

    def take(self, rows: Array) -> "_Rows":
        return _Rows(self.deviations[:, rows], self.y[rows], self.weights[rows], self.outputs)

    def losses(self, deviations: Array) -> Array:
        values = self.outputs.final(deviations)
        return np.asarray(self.outputs.row_losses(values, self.y) @ self.weights)

    def ranks(self, deviations: Array, metric: str) -> list[tuple[float, float]]:
        """The least is best. Of equal scores, that with the lower loss."""
        losses = self.losses(deviations).tolist()
        if metric == "loss" or not self.outputs.are_classes or not self.weights.any():
            return [(0, loss) for loss in losses]
        values = self.outputs.final(deviations)
        scores = (scores_of(each, self.y, self.weights, True).get(metric, 0) for each in values)
        return [(-score, loss) for score, loss in zip(scores, losses, strict=True)]


def select(
    deviations: Sequence[Array],
    y: Array,
    weights: Array | None,
    parts: Array,
    outputs: Outputs,
    metric: str,
) -> Selection:
    """`deviations` has each setting's for the rows of `y`."""
    most_rows = max(
        _FEWEST_ROWS_THAT_CHOOSE, _VALUES_THAT_CHOOSE // (len(deviations) * len(outputs.baseline))
    )
    sample = slice(None, None, -(-len(y) // most_rows))
    weights = np.ones(len(y), np.float32) if weights is None else weights[:, 0]
    stacked = np.stack([each[sample] for each in deviations])
    rows, total = _Rows(stacked, y[sample], weights[sample], outputs), np.zeros_like(deviations[0])
    for part in range(PARTS):
        own = _weights(rows.take(parts[sample] != part), metric)
        for setting in np.flatnonzero(own).tolist():
            total[parts == part] += own[setting] * deviations[setting][parts == part]
    return Selection(_weights(rows, metric), outputs.final(total))


def _weights(rows: _Rows, metric: str) -> Array:
    counts, total = np.zeros(len(rows.deviations)), np.zeros_like(rows.deviations[0])
    rounds = []
    for size in range(1, _ROUNDS + 1 if len(counts) > 1 else 2):
        is_full = np.count_nonzero(counts) == _MOST_SETTINGS
        allowed = np.flatnonzero(counts) if is_full else np.arange(len(counts))
        ranks = rows.ranks((total + rows.deviations[allowed]) / size, metric)
        best = allowed[ranks.index(min(ranks))]
        counts[best] += 1
        total += rows.deviations[best]
        rounds.append((min(ranks), counts / size))
    shares = min(rounds, key=lambda each: each[0])[1]
    mean = np.tensordot(shares.astype(np.float32), rows.deviations, 1)
    losses = [rows.losses(scale * mean) for scale in _SCALES]
    return np.asarray(shares * _SCALES[np.argmin(losses)])
