"""The cells of a few rows in memory, as Python's values. They are not yet read in any way."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hotloop._tables.read.table import MOST_COLUMNS
from hotloop._tables.read.typed import as_array, columns_of_dicts, frame_columns, texts_of

# Types of pandas and Polars whose values are the same in a list as in a NumPy array.
_TEXT_TYPES = frozenset(["object", "str", "string", "string[pyarrow]"])
_PLAIN_TYPES = _TEXT_TYPES | {"bool", "boolean", "float64", "int8", "int16", "int32", "int64"}
_OBJECTS = np.dtype(object)


def few_rows(data: Any, most: int) -> dict[str, Sequence[Any]] | None:
    """By the columns' names. None for other data, or if the names or lengths need a closer look."""
    named = _named_columns(data, most)
    if not 0 < len(named) <= MOST_COLUMNS:
        return None
    rows, found = operator.length_hint(named[0][1]), dict[str, Sequence[Any]]()
    for given, column in named:
        name = " ".join(str(given).split())  # as `make_table` has it
        if not (name and name not in found and 0 < operator.length_hint(column) == rows <= most):
            return None
        if (cells := _cells(column)) is None:
            return None
        found[name] = cells
    return found


def _named_columns(data: Any, most: int) -> list[tuple[Any, Any]]:
    if isinstance(data, Mapping):
        return frame_columns(data)
    if not 0 < operator.length_hint(data) <= most:
        return []
    if isinstance(data, list):
        return columns_of_dicts(data)
    if type(data).__module__.startswith("pandas") and data.ndim == 2:
        return _row_of_pandas(data) if len(data) == 1 else frame_columns(data)
    is_frame = hasattr(data, "get_columns") or hasattr(data, "column_names")
    return frame_columns(data) if is_frame else []


def _row_of_pandas(frame: Any) -> list[tuple[Any, Any]]:
    """pandas gives a row far sooner than its columns. Without text, it casts them to one type."""
    types = frame.dtypes.tolist()
    if not (any(map(_holds_text, types)) or all(dtype.kind in "biuf" for dtype in types)):
        return frame_columns(frame)
    named = list[tuple[Any, Any]]()
    for name, cell, dtype in zip(
        frame.columns.tolist(), frame.iloc[0].tolist(), types, strict=True
    ):
        column: Any = [cell]
        if type(cell) is str or dtype is _OBJECTS:
            pass
        elif isinstance(cell, np.generic) and dtype.kind in "biuf":
            column = [cell.item()]
        elif not (dtype.kind in "biuf" or _holds_text(dtype)):
            column = frame.iloc[:, len(named)]
        named.append((name, column))
    return named


def _holds_text(dtype: Any) -> bool:
    if dtype.kind not in "OU":  # a NumPy type's name is slow
        return False
    return (dtype.categories.dtype if dtype.name == "category" else dtype).name in _TEXT_TYPES


def _cells(column: Any) -> Sequence[Any] | None:
    if isinstance(column, (list, tuple)):
        return column
    if hasattr(column, "to_list") and str(getattr(column, "dtype", "")).lower() in _PLAIN_TYPES:
        return list(column.to_list())
    if (array := as_array(column)).ndim != 1:
        return None
    return list(texts_of(array) if array.dtype.kind in "mMS" else array.tolist())
