"""Columns that say something of the rows themselves: their weights, their groups, their times."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hotloop import _checks as checks
from hotloop._data.wording import quoted, quoted_list
from hotloop._errors import InputError
from hotloop._tables.describe.targets import Classes
from hotloop._tables.encode.column_codes import MEASURED, measured
from hotloop._tables.read.meaning import Cells
from hotloop._tables.read.table import Floats, Indices

NO_CLASSES_TO_WEIGH = "class_weight is for classes, and this is a regression"


def row_weights(cells: Cells, rows: Indices) -> Floats:
    """Of every row, though only `rows` need one."""
    weights = cells.numbers()
    if len(wrong := rows[~(weights[rows] >= 0) | np.isinf(weights[rows])]):
        problem = "but each row needs a finite weight of at least 0"
        raise cells.table.fault(cells.column, int(wrong[0]), problem)
    if not weights[rows].any():
        raise InputError(f"in {cells.table.name}, every weight in {quoted(cells.column.name)} is 0")
    return weights


def row_groups(cells: Cells) -> Indices:
    """A row without one is a group of its own."""
    codes, keys = cells.categories
    return np.where(codes < 0, len(keys) + np.arange(len(codes)), codes)


def row_times(cells: Cells, rows: Indices) -> Floats:
    if cells.kind not in MEASURED:
        problem = "but --time takes a column of dates or numbers"
        raise cells.table.fault(cells.column, int(rows[0]), problem)
    times = measured(cells, cells.kind)
    if len(missing := rows[np.isnan(times[rows])]):
        raise cells.table.fault(cells.column, int(missing[0]), "but each row needs its time")
    return times


def with_mean_of_1(weights: Floats) -> Floats | None:
    """None if all are equal. Only `class_weight` can have made them all zero."""
    if not weights.any():
        raise InputError(
            f"class_weight is 0 for all {len(weights):,} rows on one side of the split between "
            "training and validation; give their classes a weight above 0"
        )
    return weights / weights.mean() if np.ptp(weights) else None


def class_weights(given: Any, classes: Classes, totals: Floats) -> Floats:
    """For each class. `totals` has the weight of its rows. A label that is not named has 1."""
    if isinstance(given, str) and given == "balanced":
        return np.asarray(totals.sum() / np.where(totals > 0, totals, np.inf))
    if not isinstance(given, Mapping):
        raise InputError(f'class_weight is "balanced" or a dict by label, not {given!r:.60}')
    places = {key: place for place, label in enumerate(classes) for key in (str(label), label)}
    weights = np.ones(len(classes))
    for label, weight in given.items():
        if (place := places.get(label, places.get(str(label)))) is None:
            known = quoted_list(classes)
            raise InputError(f"class_weight names {quoted(label)}, but the classes are {known}")
        weights[place] = checks.number(f"the weight of {quoted(label)}", weight, low=0)
    if not weights @ totals:
        raise InputError("class_weight is 0 for every class")
    return weights
