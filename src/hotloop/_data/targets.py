"""What an array of targets holds: labels or values, and so which task it sets."""

from typing import Any

import numpy as np

from hotloop._errors import InputError
from hotloop._model import arrays
from hotloop._model.arrays import Array

TASKS = ("classification", "regression")
FEW_CLASSES = 20
MOST_CLASSES = 100_000


def real_targets(y: Array) -> Array:
    values = arrays.numeric("a regression target", y)
    arrays.require_finite("the target", values)
    return values.reshape(len(values), -1)


def labels(y: Array) -> Array:
    """One label a row, from a list, a column or one-hot rows."""
    if _is_one_hot(y):
        return np.asarray(y.argmax(axis=1))
    if y.size != len(y):
        raise InputError(
            f"classification takes one label a row, but the targets have shape {y.shape}"
        )
    if y.dtype.kind == "S":
        y = np.char.decode(y, "utf-8", "replace")
    elif y.dtype.kind == "O":
        if not all(isinstance(label, str) for label in y.flat):
            return labels(arrays.numeric("a target that is not all text", y))
        y = y.astype(str)
    elif y.dtype.kind not in "buifU":
        raise InputError(f"labels must be numbers or text, not {y.dtype}")
    arrays.require_finite("the target", y)
    return y.reshape(-1)


def _is_one_hot(y: Array) -> bool:
    if y.ndim != 2 or y.shape[1] < 2 or y.dtype.kind not in "buif":
        return False
    return bool(((y == 0) | (y == 1)).all() and (y.sum(axis=1) == 1).all())


def guess_task(y: Array) -> str:
    """Text is classes. So are whole numbers, if they repeat and are few or count from 0 or 1."""
    if y.size != len(y) and not _is_one_hot(y):
        return "regression"
    distinct = np.unique(labels(y))
    if distinct.dtype.kind in "Ub":
        return "classification"
    if (distinct != np.floor(distinct)).any():
        return "regression"
    counts_up = distinct[0] in (0, 1) and distinct[-1] - distinct[0] == len(distinct) - 1
    is_few = len(distinct) <= min(FEW_CLASSES, max(2, len(y) / 2))
    is_classes = is_few or (counts_up and len(distinct) <= len(y) / 5)
    return "classification" if is_classes else "regression"


def find_classes(y: Array) -> tuple[Any, ...]:
    distinct = np.unique(labels(y)).tolist()
    if not 2 <= len(distinct) <= MOST_CLASSES:
        hint = (
            f"only {distinct[0]!r}; images need a subfolder for each class"
            if len(distinct) == 1
            else ""
        )
        raise InputError(
            f"classification needs 2 to {MOST_CLASSES:,} different labels, "
            f"and the data has {hint or format(len(distinct), ',')}"
        )
    return tuple(distinct)
