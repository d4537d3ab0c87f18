"""From the arrays that `sweep` is given to the checked rows that train and score its members."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hotloop._backends.memory import require_host_memory
from hotloop._errors import InputError
from hotloop._model.arrays import Array, Examples
from hotloop._model.examples import Data
from hotloop._model.learner import Learner
from hotloop._model.running import Prepared, data_to_fit, data_to_minimize
from hotloop._sweep.splits import copy_groups, fold_rows


class Fold(NamedTuple):
    training: Data
    validation: Data | None  # None for an objective without data
    number: int | None = None


def prepared_data(
    learner: Learner, x: Any, y: Any, validation: Any, objective: Callable[..., Any] | None
) -> Prepared:
    """On the host, from where it is split and sent."""
    if objective is None:
        if x is None or y is None:
            raise InputError("sweep needs x and y, or else an objective= as for minimize")
        prepared = data_to_fit(learner, x, y, None, validation)
    else:
        if isinstance(validation, tuple):
            validation = _flattened(*validation)
        arrays = _flattened(x, y)
        prepared = data_to_minimize(learner, objective, arrays, None, validation)
    held_out = prepared.validation and _on_host(learner, prepared.validation)
    return prepared._replace(data=_on_host(learner, prepared.data), validation=held_out)


def _flattened(*given: Any) -> tuple[Any, ...]:
    parts = (each if isinstance(each, tuple) else (each,) for each in given if each is not None)
    return tuple(array for part in parts for array in part)


def _on_host(learner: Learner, data: Data) -> Data:
    rows, placed = data.examples.rows, data.examples.placed
    require_host_memory(sum(buffer.nbytes for buffer in placed.values()), "the data set")
    download = learner.engine.backend.download
    arrays = {name: download(buffer).reshape(rows, -1) for name, buffer in placed.items()}
    return data._replace(examples=Examples(rows, arrays | dict(data.examples.arrays)))


def cross_validation(data: Data, folds: int, split_seed: int, groups_copies: bool) -> list[Fold]:
    objective, examples = data
    inputs, targets = (
        [examples.arrays[name] for name in objective.shapes if name[0] == kind] for kind in "xy"
    )
    has_labels = objective.takes_labels and [each.shape[1] for each in targets] == [1]
    labels, groups = targets[0][:, 0] if has_labels else None, None
    if groups_copies:
        groups = copy_groups(*(_side_by_side(some, examples.rows) for some in (inputs, targets)))
    pairs = fold_rows(examples.rows, folds, split_seed, labels, examples.nbytes, groups)
    return [
        Fold(Data(objective, examples.picked(rows)), Data(objective, examples.picked(held)), number)
        for number, (rows, held) in enumerate(pairs)
    ]


def _side_by_side(arrays: list[Array], rows: int) -> Array:
    if len(arrays) < 2:
        return arrays[0] if arrays else np.zeros((rows, 1), np.uint8)
    width = sum(each.shape[1] for each in arrays)
    require_host_memory(rows * width * np.result_type(*arrays).itemsize, "a copy of the data")
    return np.hstack(arrays)
