"""Which of a table's rows train and which score: at random, by groups, or in the order of time."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hotloop import _checks as checks
from hotloop._errors import InputError
from hotloop._sweep.splits import holdout_rows, shuffled_places
from hotloop._tables.describe.training_table import TrainingTable
from hotloop._tables.read.table import Indices

USUAL_FOLDS, MOST_FOLDS = 5, 20
# What is chosen by out-of-fold scores is chosen again without each part, to score that part.
PARTS = 4


class Fold(NamedTuple):
    training: range
    validation: range


@dataclass(frozen=True)
class Folds:
    """Ranges of `order`, in which the first rows come again, so that no fold needs a copy."""

    order: Indices  # the table's rows
    count: int  # of the rows that differ
    folds: tuple[Fold, ...]
    parts: Indices  # of the `scored` rows
    is_by_time: bool = False

    @property
    def scored(self) -> slice:
        return slice(self.folds[0].validation.start, self.count)


def by_content(table: TrainingTable) -> Indices:
    """Its rows, in an order that follows from what they hold."""
    return np.asarray(table.rows[np.argsort(table.row_hashes(table.rows), kind="stable")])


def held_out(
    table: TrainingTable, rows: Indices, fraction: float, seed: int, by_copies: bool
) -> list[Indices]:
    """The rows that train, and those that only score."""
    name = table.table.name
    if not fraction:
        return [rows, rows[:0]]
    if table.times is not None:
        times = table.times[rows]
        is_held = times >= np.quantile(times, 1 - fraction, method="higher")
        if is_held.all():
            raise InputError(f"{name} has too few different times to hold the latest rows out")
        return [rows[~is_held], rows[is_held]]
    groups = table.groups(rows) if by_copies else None
    strata = table.y[rows] if table.classes else None
    return [rows[some] for some in holdout_rows(name, len(rows), fraction, seed, strata, groups)]


def in_folds(table: TrainingTable, rows: Indices, wanted: int | None, seed: int) -> Folds:
    if wanted is not None:
        wanted = checks.integer("folds", wanted, low=2, high=MOST_FOLDS)
    if table.times is not None:
        return _by_time(table, rows[np.argsort(table.times[rows], kind="stable")], wanted)
    strata = table.y[rows] if table.classes else None
    places, labels = shuffled_places(len(rows), seed, strata, table.groups(rows))
    units = f"values of {table.group_name}" if table.group_name else "rows that are no copies"
    count = _fold_count(wanted, len(labels), f"{table.table.name} has {len(labels):,} {units}")
    by_fold = np.argsort(places % count, kind="stable")
    ends = np.cumsum(np.bincount(places % count)).tolist()
    starts, rows = [0, *ends[:-1]], rows[by_fold]
    folds = (
        Fold(range(end, len(rows) + start), range(start, end))
        for start, end in zip(starts, ends, strict=True)
    )
    order = np.concatenate([rows, rows[: starts[-1]]])
    parts = (places // count + places % count) % PARTS
    return Folds(order, len(rows), tuple(folds), parts[by_fold])


def _fold_count(wanted: int | None, most: int, fact: str) -> int:
    if (count := wanted or max(2, min(USUAL_FOLDS, most))) > most:
        cure = f"; pass --folds {most}" if most > 1 else ""
        raise InputError(f"{fact}, which is too few for {count} folds{cure}")
    return count


def _by_time(table: TrainingTable, rows: Indices, wanted: int | None) -> Folds:
    """The later half is cut into folds, each of which trains on all that came before it."""
    assert table.times is not None
    changes = np.flatnonzero(np.diff(table.times[rows])) + 1
    fact = f"{table.table.name} has {len(changes):,} times after its first"
    count = _fold_count(wanted, len(changes), fact)
    even = np.searchsorted(changes, np.linspace(0.5, 1, count + 1)[:-1] * len(rows))
    # Each fold needs a time of its own.
    offsets = np.arange(count)
    picks = np.minimum(np.maximum.accumulate(even - offsets), len(changes) - count) + offsets
    starts = changes[picks].tolist()
    pairs = zip(starts, [*starts[1:], len(rows)], strict=True)
    folds = tuple(Fold(range(start), range(start, end)) for start, end in pairs)
    parts = [np.arange(len(fold.validation)) * PARTS // len(fold.validation) for fold in folds]
    return Folds(rows, len(rows), folds, np.concatenate(parts), is_by_time=True)
