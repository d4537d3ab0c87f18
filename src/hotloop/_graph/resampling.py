"""Which pixels of an image make each pixel of a resized one, along one axis."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop._graph.values import FrozenArray

MODES = ("nearest", "bilinear")


@dataclass(frozen=True)
class Stencil:
    """Position p of the result is the sum over t of weights[p, t] times source firsts[p] + t.

    A tap of weight zero adds nothing, not even a NaN, and may lie past the last source.
    """

    sources: int
    firsts: FrozenArray  # int32
    weights: FrozenArray  # float64

    @property
    def positions(self) -> int:
        return len(self.firsts.array)

    @property
    def taps(self) -> int:
        return int(self.weights.array.shape[1])

    @property
    def places(self) -> NDArray[Any]:
        """The source of each position's taps, or else the last."""
        return np.asarray(
            np.minimum(self.firsts.array[:, None] + np.arange(self.taps), self.sources - 1)
        )

    def transposed(self) -> "Stencil":
        """The gradient's. The positions that read one source are neighbours."""
        positions, taps = np.nonzero(self.weights.array)
        sources = self.places[positions, taps]
        firsts = np.full(self.sources, self.positions - 1)
        np.minimum.at(firsts, sources, positions)
        offsets = positions - firsts[sources]
        weights = np.zeros((self.sources, offsets.max() + 1))
        weights[sources, offsets] = self.weights.array[positions, taps]
        return _stencil(self.positions, firsts, weights)


def _stencil(sources: int, firsts: NDArray[Any], weights: NDArray[Any]) -> Stencil:
    return Stencil(sources, FrozenArray(firsts, np.int32), FrozenArray(weights, np.float64))


@lru_cache(maxsize=64)
def stencil_for(sources: int, positions: int, mode: str, align_corners: bool) -> Stencil:
    """As PyTorch's `interpolate`, but in whole numbers, so that no rounding picks another pixel."""
    index = np.arange(positions)
    if mode == "nearest" or sources == positions:
        return _stencil(sources, index * sources // positions, np.ones((positions, 1)))
    if align_corners:
        numerators, denominator = index * (sources - 1), max(1, positions - 1)
    else:
        numerators, denominator = (2 * index + 1) * sources - positions, 2 * positions
    firsts, rest = np.divmod(np.clip(numerators, 0, (sources - 1) * denominator), denominator)
    return _stencil(sources, firsts, np.stack([denominator - rest, rest], axis=1) / denominator)
