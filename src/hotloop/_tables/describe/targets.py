"""A table's targets: the task, the classes, and each row's label or values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hotloop._data.outliers import outlying_targets
from hotloop._data.targets import FEW_CLASSES, MOST_CLASSES, guess_task
from hotloop._data.wording import quoted, quoted_list
from hotloop._errors import InputError
from hotloop._model.arrays import Array
from hotloop._tables.read.keys import distinct_keys, find_keys
from hotloop._tables.read.meaning import Cells
from hotloop._tables.read.table import Indices, folded
from hotloop._terminal import warn

Classes = tuple[Any, ...]
_RAREST_CLASS = 0.1  # of an even share, among many that are numbered


def find_table_classes(targets: Sequence[Cells], task: str | None) -> Classes | None:
    """As the table spells them. None for regression."""
    cells, name = targets[0], quoted(targets[0].column.name)
    if len(targets) > 1 and task == "classification":
        raise InputError("classification takes one --target; several are for regression")
    if len(targets) > 1 or (task or _guessed_task(cells)) == "regression":
        return None
    codes, keys = cells.categories
    is_free_text = len(keys) > max(FEW_CLASSES, np.count_nonzero(codes >= 0) / 2)
    is_free_text &= not (task or cells.column.is_categorical)
    if not 2 <= len(keys) <= MOST_CLASSES or is_free_text:
        raise InputError(
            f"the target {name} of {cells.table.name} has {len(keys):,} different "
            f"label{'s' * (len(keys) != 1)} in {len(codes):,} rows, which is too "
            f"{'few' if len(keys) < 2 else 'many'} to learn; choose another with --target, or "
            "pass --task regression if it holds amounts"
        )
    # The first row of each label's commonest spelling.
    _, firsts, counts = np.unique(cells.spellings[0], return_index=True, return_counts=True)
    firsts = firsts[np.lexsort((firsts, -counts))]
    found, places = np.unique(codes[firsts], return_index=True)
    labels = cells.table.originals(cells.column.place, firsts[places][found >= 0])
    return tuple(map(str, labels) if cells.has_thousands else labels)  # 1.234 is then no float


def label_keys(classes: Classes, decimal: str | None, has_thousands: bool) -> list[str]:
    return distinct_keys(classes, decimal if has_thousands else None)


def _guessed_task(cells: Cells) -> str:
    kind = cells.kind
    if kind in ("date", "time", "duration"):
        raise InputError(
            f"the target {quoted(cells.column.name)} of {cells.table.name} holds {kind}s; choose "
            "another with --target, or pass --task classification to take them as labels"
        )
    if kind == "category":
        return "classification"
    values = cells.numbers()
    if not len(values := values[~np.isnan(values)]):
        return "classification"
    counts = np.unique(values, return_counts=True)[1]
    # Ages and counts run up from 0 or 1 too, but thin out.
    is_uneven = len(counts) > FEW_CLASSES and counts.min() < _RAREST_CLASS * counts.mean()
    return "regression" if is_uneven else guess_task(values)


def target_values(targets: Sequence[Cells], classes: Classes | None) -> tuple[Array, Indices]:
    """For each row, its class's number or its values; and the rows that have them."""
    table = targets[0].table
    if classes is None:
        y = np.column_stack([cells.numbers() for cells in targets])
        is_missing = np.isnan(y).any(axis=1)
    else:
        y = _class_numbers(targets[0], classes)
        is_missing = y < 0
    names = " or ".join(quoted(cells.column.name) for cells in targets)
    if is_missing.all():
        raise InputError(f"{table.name} has no row with a value for {names}")
    if count := int(is_missing.sum()):
        warn(
            f"{table.name} has {count:,} row{'s' * (count > 1)} with no value for {names}, which "
            f"cannot be used; the first is {table.where(int(is_missing.argmax()))}"
        )
    return y, np.flatnonzero(~is_missing)


def refuse_outliers(targets: Sequence[Cells], y: Array, rows: Indices) -> None:
    """Clipping would hide a real extreme, and keeping a mistaken one would spoil every answer."""
    for cells, values in zip(targets, y.T, strict=True):
        outliers = rows[outlying_targets(values[rows])]
        shown = {folded(cells.column.shown(row)) for row in outliers.tolist()}
        if len(outliers) and not shown & set(map(folded, cells.reading.not_missing)):
            value = quoted(" ".join(cells.column.shown(int(outliers[0])).split()))
            raise cells.table.fault(
                cells.column,
                int(outliers[0]),
                "so far from the other targets that it would outweigh them all. Correct it, or "
                f"pass --missing {value} to leave such rows out, "
                f"or --not-missing {value} if it is right",
            )


def _class_numbers(cells: Cells, classes: Classes) -> Indices:
    codes, keys = cells.categories
    if cells.trained is None:  # the classes are these very keys
        return codes
    numbers = np.array([*find_keys(cells.trained.categories, keys), -1])[codes]
    if (is_new := (numbers < 0) & (codes >= 0)).any():
        known = quoted_list(classes)
        problem = f"a label that the model has never seen; its classes are {known}"
        raise cells.table.fault(cells.column, int(is_new.argmax()), problem)
    return np.asarray(numbers)
