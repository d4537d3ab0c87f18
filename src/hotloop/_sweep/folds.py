"""From the arrays that `sweep` is given to the checked rows that train and score its members."""

from collections.abc import Callable, Sequence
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


class SharedArrays:
    """Each model converts the data for itself. Of equal arrays, only the first is kept."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Any, ...], list[Array]] = {}

    def of(self, data: Data) -> Data:
        arrays = {name: self._first(name, array) for name, array in data.examples.arrays.items()}
        return data._replace(examples=Examples(data.examples.rows, arrays))

    def _first(self, name: str, array: Array) -> Array:
        kept = self._kept.setdefault((name, array.dtype, array.shape), [])
        for each in kept:
            if np.array_equal(each, array):
                return each
        kept.append(array)
        return array


def cross_validations(
    of_models: Sequence[Data], folds: int, split_seed: int, groups_copies: bool = True
) -> list[list[Fold]]:
    """The same rows for every model's data. An array that they share is split once."""
    leader = next((data for data in of_models if _labels(data) is not None), of_models[0])
    examples, groups = leader.examples, None
    if groups_copies:
        groups = copy_groups(*(_side_by_side(_arrays(leader, k), examples.rows) for k in "xy"))
    distinct = {id(array): array for data in of_models for array in data.examples.arrays.values()}
    nbytes = sum(array.nbytes for array in distinct.values())

    def picked(rows: Array) -> list[Data]:
        parts, of_rows = {key: array[rows] for key, array in distinct.items()}, []
        for objective, whole in of_models:
            arrays = {name: parts[id(array)] for name, array in whole.arrays.items()}
            of_rows.append(Data(objective, Examples(len(rows), arrays)))
        return of_rows

    pairs = fold_rows(examples.rows, folds, split_seed, _labels(leader), nbytes, groups)
    by_model: list[list[Fold]] = [[] for _ in of_models]
    for number, (rows, held) in enumerate(pairs):
        for own, training, validation in zip(by_model, picked(rows), picked(held), strict=True):
            own.append(Fold(training, validation, number))
    return by_model


def _arrays(data: Data, kind: str) -> list[Array]:
    """The inputs for "x", and the targets for "y"."""
    return [data.examples.arrays[name] for name in data.objective.shapes if name[0] == kind]


def _labels(data: Data) -> Array | None:
    targets = _arrays(data, "y")
    has_labels = data.objective.takes_labels and [each.shape[1] for each in targets] == [1]
    return targets[0][:, 0] if has_labels else None


def _side_by_side(arrays: list[Array], rows: int) -> Array:
    if len(arrays) < 2:
        return arrays[0] if arrays else np.zeros((rows, 1), np.uint8)
    width = sum(each.shape[1] for each in arrays)
    require_host_memory(rows * width * np.result_type(*arrays).itemsize, "a copy of the data")
    return np.hstack(arrays)
