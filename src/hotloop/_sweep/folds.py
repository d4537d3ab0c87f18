"""The rows of each fold of a cross-validation."""

from collections.abc import Iterator

import numpy as np

from hotloop import _checks as checks
from hotloop._backends.memory import require_host_memory
from hotloop._errors import InputError
from hotloop._graph import random
from hotloop._model.arrays import Array
from hotloop._model.snapshot import LARGEST_SEED

MOST_FOLDS = 1000


def fold_rows(
    rows: int, folds: int, split_seed: int, labels: Array | None, data_bytes: int
) -> Iterator[tuple[Array, Array]]:
    """For each fold, the rows that train and those that score: stratified, if there are labels.

    The caller is about to copy `data_bytes` for each.
    """
    folds = checks.integer("folds", folds, low=2, high=MOST_FOLDS)
    if folds > rows:
        raise InputError(f"{folds} folds need at least as many rows, and there are {rows}")
    seed = checks.integer("split_seed", split_seed, 0, LARGEST_SEED)
    require_host_memory(folds * data_bytes, f"a copy of the data for each of {folds:,} folds")
    places = np.empty(rows, np.intp)
    places[random.split_order(rows, seed, labels)] = np.arange(rows) % folds
    for fold in range(folds):
        yield np.flatnonzero(places != fold), np.flatnonzero(places == fold)
