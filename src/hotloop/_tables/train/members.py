"""All of a search as data: the rows, and each network that is to be trained on some of them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hotloop._graph.lowering.lowering import Source
from hotloop._graph.ops import ALIGNMENT
from hotloop._model.arrays import Array
from hotloop._model.learner import Where
from hotloop._model.steps import MEAN_WEIGHTS, ROW_WEIGHTS, Variant
from hotloop._tables.split import Fold, Folds
from hotloop._tables.train.features import Inputs
from hotloop._tables.train.outputs import Outputs
from hotloop._tables.train.settings import Setting


class Member(NamedTuple):
    number: int
    setting: Setting
    rows: Fold
    seed: int
    last_epoch: int = 0  # of one without validation rows

    @property
    def batch_size(self) -> int:
        """Even batches, so that no last one of a few rows takes a whole step."""
        return math.ceil(len(self.rows.training) / self.steps_per_epoch)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.rows.training) / self.setting.batch_size)


@dataclass(frozen=True)
class SearchSpec:
    """The arrays have the rows of `folds.order`. A class is its number, as a float."""

    x: Array
    y: Array
    weights: Array | None
    folds: Folds
    inputs: Inputs
    outputs: Outputs
    batch_size: int
    schedule: str | None
    patience: int | None
    where: Where
    precision: str

    @property
    def arrays(self) -> dict[str, Array]:
        weights = self.weights
        by_weight = {} if weights is None else {ROW_WEIGHTS: weights, MEAN_WEIGHTS: weights}
        return {"x0": self.x, "y0": self.y, **by_weight}

    @cached_property
    def variant(self) -> Variant:
        """A fold starts at any row."""
        sources = (
            Source(name, "real", array[0].nbytes % ALIGNMENT == 0)
            for name, array in (("x0", self.x), ("y0", self.y))
        )
        return Variant(tuple(sources), self.weights is not None)

    @property
    def watches_each_epoch(self) -> bool:
        return self.patience is not None or self.schedule == "plateau"


def alike(members: Iterable[Member]) -> list[Sequence[Member]]:
    """Those that can train side by side, in one program."""
    groups: dict[object, list[Member]] = {}
    for member in members:
        key = member.setting.architecture, member.setting.epochs, member.steps_per_epoch
        groups.setdefault(key, []).append(member)
    return list(groups.values())
