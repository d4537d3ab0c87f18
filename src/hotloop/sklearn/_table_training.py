"""From an estimator's X, y and weights to the table that the search trains on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils import _safe_indexing

from hotloop._errors import InputError
from hotloop._model.arrays import Array, checked_row_weights
from hotloop._tables.describe.training_table import Roles, TrainingTable
from hotloop._tables.encode.column_codes import ColumnCode
from hotloop._tables.read.meaning import Cells, Neighbours
from hotloop._tables.read.options import Reading
from hotloop._tables.read.table import Column, Indices, Table
from hotloop._tables.read.typed import read_frame
from hotloop.sklearn._arrays import as_dense
from hotloop.sklearn._table_features import columns_of

_MOST_COPIES = 1000  # in all; beyond that, copying rows would cost time that weights do not


class Samples(TrainingTable):
    def __init__(
        self, table: Table, reading: Reading, roles: Roles, task: str, weights: Array | None
    ) -> None:
        super().__init__(table, reading, roles, task, has_only_samples=True)
        if weights is not None:  # not as a column, which the pipeline would expect of arrays
            self.weights, self.rows = weights, self.rows[weights[self.rows] > 0]

    def _decide(self, place: int, rows: Indices) -> ColumnCode:
        """If no column varies, the first gives a constant, so that the model is the baseline.

        Feature selection fits an estimator to each column alone, whatever it holds.
        """
        decide, code = super()._decide, super()._decide(place, rows)
        inputs = (each for each, cells in self._cells.items() if not cells.is_label)
        if place != next(inputs) or not _is_constant(code):
            return code
        if not all(_is_constant(decide(other, rows)) for other in inputs):
            return code
        key = next(iter(self._cells[place].categories[1]), "")
        return ColumnCode(code.name, "category", code.remark, categories=(key,), shares=(1.0,))


def _is_constant(code: ColumnCode) -> bool:
    return code.kind == "unused" and code.remark in ("constant", "empty")


def samples_of(
    x: Any,
    names: Sequence[str] | None,
    y: Array,
    task: str,
    sample_weight: Any,
    places: Mapping[str, Sequence[int]],
    reading: Reading,
) -> Samples:
    """`y` is (rows, targets), and `places` has the columns of each role."""
    x, rows, weights = as_dense(x), np.arange(len(y)), _checked_weights(sample_weight, len(y))
    if task == "classification" and len(np.unique(y if weights is None else y[weights > 0])) < 2:
        among = "" if weights is None else " among the rows of a weight above 0"
        raise InputError(f"y has only one class{among}, and needs at least two")
    if weights is not None and weights.sum() <= _MOST_COPIES and not (weights % 1).any():
        rows, weights = np.repeat(rows, weights.astype(np.intp)), None
        x, y = _safe_indexing(x, rows), y[rows]
    count = x.shape[1]
    titles = [(names[place].strip() if names else "") or f"x{place}" for place in range(count)]
    titles += ["y"] if y.shape[1] == 1 else [f"y{place}" for place in range(y.shape[1])]
    table = read_frame("X", titles, [*columns_of(x), *y.T], reading)
    table = replace(table, lines=rows)  # so that a message counts the caller's rows, from 0
    roles = {**places, "target": range(count, len(titles))}
    if names is None:  # then no number is an ID, a row's number or a date
        taken = {place for role, some in roles.items() if role != "time" for place in some}
        free = (column for column in table.columns if column.place not in taken)
        numbers = [column.place for column in free if _has_numbers(table, column, reading)]
        roles["numeric"] = [*roles["numeric"], *numbers]
    named = {role: [table.columns[place].name for place in some] for role, some in roles.items()}
    return Samples(table, reading, Roles.of(**named), task, weights)


def _checked_weights(sample_weight: Any, rows: int) -> Array | None:
    if sample_weight is None:
        return None
    given = np.full(rows, sample_weight) if np.isscalar(sample_weight) else sample_weight
    return checked_row_weights(given, rows, np.dtype(float))[:, 0]


def _has_numbers(table: Table, column: Column, reading: Reading) -> bool:
    is_plain = len(column.texts) == 1 and not column.is_categorical
    return is_plain or Cells(table, column, reading, Neighbours()).kind == "number"
