"""What the networks see of a table's encoded rows. Nothing here is trained."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from hotloop import nn
from hotloop._model.arrays import Array
from hotloop._tables.encode.column_codes import MEASURED, ColumnCode

_SAMPLED_VALUES, _FEWEST_SAMPLED_ROWS = 1 << 22, 2000
_SOFT_LIMIT = 3  # in interquartile ranges
_RAMPS_A_BIN = 12  # so a table of more numbers than this has fewer bins in each
_MOST_NUMBERS_WITH_RAMPS = 256
_NARROWEST_BIN = 1e-5  # in deviations
_MOST_OF_A_BIN = 0.5  # that one value fills


class Ramps(NamedTuple):
    """Each rises from 0 to 1 across one bin of one input."""

    inputs: list[int]
    starts: Array
    slopes: Array
    means: Array


@dataclass(frozen=True)
class Inputs:
    """A model's inputs are ids of categories, and `values`, of which some are `numbers`."""

    width: int
    values: list[int]
    centres: Array
    scales: Array
    ids: list[int]
    id_counts: list[int]
    ramps: dict[int, Ramps]  # by the bins that were asked for

    @classmethod
    def of(cls, placed: Sequence[tuple[ColumnCode, int]], x: Array, bins: Set[int]) -> Self:
        """`placed` has each column with the place of its first input."""
        ids = {start: len(code.categories) + 1 for code, start in placed if code.is_embedded}
        rows = max(_FEWEST_SAMPLED_ROWS, _SAMPLED_VALUES // x.shape[1])
        sample = x[:: -(-len(x) // rows)].T.astype(np.float64, order="C")
        centres, scales, numbers = np.zeros(len(sample)), np.ones(len(sample)), {}
        for place in (start for code, start in placed if code.kind in MEASURED):
            distinct, counts = np.unique(sample[place], return_counts=True)
            if len(distinct) > 2:
                low, centres[place], high = np.quantile(sample[place], [0.25, 0.5, 0.75])
                scales[place] = high - low if high - low > _NARROWEST_BIN else 1
                numbers[place] = distinct, counts
            elif len(distinct) == 2:
                scales[place] = np.ptp(distinct) / 2
        values = [place for place in range(len(sample)) if place not in ids]
        has_ramps = 0 < len(numbers) <= _MOST_NUMBERS_WITH_RAMPS
        ramps = {count: _ramps(numbers, count) for count in bins if count and has_ramps}
        ramps = {count: each for count, each in ramps.items() if each.inputs}
        scaling = centres[values], scales[values]
        return cls(len(sample), values, *scaling, list(ids), list(ids.values()), ramps)

    def ramp_count(self, bins: int) -> int:
        return len(self.ramps[bins].inputs) if bins in self.ramps else 0


def _ramps(numbers: dict[int, tuple[Array, Array]], bins: int) -> Ramps:
    """`numbers` has each input's distinct values and their counts."""
    bins = max(2, min(bins, bins * _RAMPS_A_BIN // len(numbers)))
    found = []
    for place, (distinct, counts) in numbers.items():
        edges = _edges(distinct, counts, bins)
        for start, width in zip(edges, np.diff(edges), strict=False):
            if width > _NARROWEST_BIN:
                heights = np.clip((distinct - start) / width, 0, 1)
                found.append((place, start, 1 / width, heights @ counts / counts.sum()))
    starts, slopes, means = np.reshape([each[1:] for each in found], (-1, 3)).T
    return Ramps([each[0] for each in found], starts, slopes, means)


def _edges(distinct: Array, counts: Array, bins: int) -> Array:
    """Quantiles, but a common value such as 0 or 999 does not use up the bins of the others."""
    if len(distinct) <= bins + 1:
        return distinct
    shares = np.minimum(counts, max(1, _MOST_OF_A_BIN * counts.sum() / bins))
    ranks = np.cumsum(shares) - shares / 2
    return np.unique(distinct[np.searchsorted(ranks, np.linspace(ranks[0], ranks[-1], bins + 1))])


class Features(nn.Module):
    """A dict of robustly scaled `values`, piecewise-linear `ramps` and `ids`, if it has such."""

    def __init__(self, inputs: Inputs, bins: int) -> None:
        self._inputs, self._bins = inputs, bins

    def forward(self, x: Any) -> Any:
        inputs, found = self._inputs, {}
        if inputs.values:
            z = ((x[:, inputs.values] if inputs.ids else x) - inputs.centres) * (1 / inputs.scales)
            found["values"] = z / np.sqrt(1 + z * z * _SOFT_LIMIT**-2)
        if ramps := inputs.ramps.get(self._bins):
            heights = np.clip((x[:, ramps.inputs] - ramps.starts) * ramps.slopes, 0, 1)
            found["ramps"] = heights - ramps.means
        if inputs.ids:  # into one table for all columns
            found["ids"] = x[:, inputs.ids] + np.cumsum([0, *inputs.id_counts[:-1]])
        return found
