"""Which rows train and which score: a holdout, or the folds of a cross-validation.

`groups` has a number for each row, as from `copy_groups`, and a group stays on one side.
"""

from collections.abc import Iterator

import numpy as np

from hotloop import _checks as checks
from hotloop._backends.memory import require_host_memory
from hotloop._errors import InputError
from hotloop._graph import random
from hotloop._model.arrays import Array
from hotloop._model.snapshot import LARGEST_SEED
from hotloop._sweep.copies import copy_groups

__all__ = ["MOST_FOLDS", "copy_groups", "fold_rows", "holdout_rows", "shuffled_places"]

MOST_FOLDS = 1000


def holdout_rows(
    name: str,
    rows: int,
    fraction: float,
    seed: int,
    labels: Array | None = None,
    groups: Array | None = None,
) -> tuple[Array, Array]:
    """The rows that train and those held out: stratified, if there are labels.

    `fraction` counts groups, not rows. `name` is the data's, for the error.
    """
    places, ordered_labels = shuffled_places(rows, seed, labels, groups)
    count = len(ordered_labels)
    # Every nth of each class in turn; never its first, so that training sees every class.
    is_held = np.diff(np.floor(np.arange(count + 1) * fraction + 0.5)) > 0
    is_held[:1] = False
    is_held[1:] &= ordered_labels[1:] == ordered_labels[:-1]
    if fraction and not is_held.any():
        raise InputError(
            f"{name} has too few rows ({_count(count, rows)}) to hold {fraction:.3g} of them out; "
            "set validation to 0, or to other data"
        )
    is_held = is_held[places]
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def fold_rows(
    rows: int,
    folds: int,
    split_seed: int,
    labels: Array | None,
    data_bytes: int,
    groups: Array | None = None,
) -> Iterator[tuple[Array, Array]]:
    """For each fold, the rows that train and those that score: stratified, if there are labels.

    The caller is about to copy `data_bytes` for each.
    """
    folds = checks.integer("folds", folds, low=2, high=MOST_FOLDS)
    seed = checks.integer("split_seed", split_seed, 0, LARGEST_SEED)
    places, ordered_labels = shuffled_places(rows, seed, labels, groups)
    if folds > (count := len(ordered_labels)):
        raise InputError(
            f"{folds} folds need at least as many rows, and there are {_count(count, rows)}"
        )
    require_host_memory(folds * data_bytes, f"a copy of the data for each of {folds:,} folds")
    places %= folds
    for fold in range(folds):
        yield np.flatnonzero(places != fold), np.flatnonzero(places == fold)


def shuffled_places(
    rows: int, seed: int, labels: Array | None, groups: Array | None
) -> tuple[Array, Array]:
    """Shuffles the groups. Gives the place of each row's group, and the label at each place.

    They go class by class and the largest first, so every nth is a sample stratified by both.
    """
    labels = np.zeros(rows, np.int8) if labels is None else labels
    if groups is None or len(np.unique(groups, return_counts=True)[1]) == rows:
        leaders = np.arange(rows)
        order = random.split_order(rows, seed, labels)
    else:
        _, firsts, inverse, sizes = np.unique(groups, True, True, True)
        leaders, shuffled = firsts[inverse], random.split_order(len(firsts), seed)
        order = firsts[shuffled[np.lexsort((-sizes[shuffled], labels[firsts[shuffled]]))]]
    places = np.empty(rows, np.intp)
    places[order] = np.arange(len(order))
    return places[leaders], labels[order]


def _count(distinct: int, rows: int) -> str:
    return f"{rows}" if distinct == rows else f"{distinct}, not counting copies"
