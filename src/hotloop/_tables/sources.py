"""What callers pass as a table: a path, a DataFrame, a dict of columns, or rows."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from hotloop._data.dataset import Part
from hotloop._data.table_names import is_table_name
from hotloop._data.wording import quoted, quoted_list
from hotloop._errors import FileError, InputError
from hotloop._files import accessing
from hotloop._reading import holds_other_data
from hotloop._tables.describe.matching import Names
from hotloop._tables.describe.training_table import Roles
from hotloop._tables.encode.encoder import TableEncoder
from hotloop._tables.encode.plain_rows import MOST_ROWS, plain_inputs
from hotloop._tables.read.few_rows import few_rows
from hotloop._tables.read.footer import without_footer
from hotloop._tables.read.options import Reading
from hotloop._tables.read.reading import inapplicable_options, read_table
from hotloop._tables.read.table import Expected, Table
from hotloop._tables.read.typed import (
    INAPPLICABLE,
    columns_of_dicts,
    frame_columns,
    is_categorical,
    is_frame,
    read_frame,
)


def as_table(data: Any, reading: Reading, expected: Expected) -> Table:
    if not isinstance(data, str | os.PathLike):
        return read_frame("the data", *_named_columns("the data", data), reading)
    with accessing(data, "read") as path:
        if not path.exists():
            raise FileError(f"{data} does not exist")
        if holds_other_data(path):
            raise FileError(f"{data} is not a table, such as a CSV, xlsx or Parquet file")
        return read_table(path, reading, expected)


def reading_for(data: Any, other: Any, reading: Reading) -> Reading:
    """Without the options that can only be meant for the `other` table."""
    own, others = (
        set(
            inapplicable_options(Path(each))
            if isinstance(each, str | os.PathLike)
            else INAPPLICABLE
        )
        for each in (data, other)
    )
    cleared: dict[str, Any] = dict.fromkeys(own - others)
    return replace(reading, **cleared)


def table_to_predict(data: Any, encoder: TableEncoder, reading: Reading) -> Table:
    """Every row of a DataFrame gets an answer, even one that looks like a total."""
    expected = encoder.expected_names
    expected.answers_each_row = True
    table = as_table(data, reading, expected)
    return table if table.lines is None else without_footer(table, expected.categories)


def part_to_predict(data: Any, encoder: TableEncoder, reading: Reading, real: Any) -> Part:
    """The model's inputs."""
    if getattr(data, "ndim", None) == 1 and encoder.starts[0][0].name in getattr(data, "index", ()):
        data = [data.to_dict()]  # a row of a pandas table
    columns = few_rows(data, MOST_ROWS) if encoder.has_header and reading == Reading() else None
    if columns and (x := plain_inputs(encoder, columns, real)) is not None:
        return Part("the data", x, None)
    return encoder.rows_to_predict(table_to_predict(data, encoder, reading), reading, real)


def tables_to_score(
    data: Any, encoder: TableEncoder, reading: Reading
) -> tuple[Table, Table | None]:
    """The second has the targets, if they come apart from the inputs, as in a pair (x, y)."""
    expected, names = encoder.expected_names, encoder.target_names
    if not _is_pair(data):
        expected.may_be_one_column = False
        return without_footer(as_table(data, reading, expected), expected.categories), None
    table, columns = table_to_predict(data[0], encoder, reading), _target_columns(data[1], encoder)
    targets = read_frame("y", names, columns, Reading())
    if len(targets) != len(table):
        raise InputError(f"{table.name} has {len(table):,} rows, and y has {len(targets):,}")
    return table, targets


def _target_columns(y: Any, encoder: TableEncoder) -> list[Any]:
    """By name. A lone one may have another, and unnamed ones go by their order."""
    (given, columns), names = _named_columns("y", y), encoder.target_names
    if given and encoder.has_header and len(columns) > 1:
        places = list(map(Names("y", map(str, given), set(names)).place, names))
        if not (absent := [name for name, p in zip(names, places, strict=True) if p is None]):
            return [columns[place] for place in places if place is not None]
        if given != list(range(len(given))):
            raise InputError(
                f"y lacks the model's targets {quoted_list(absent)}. "
                "Rename its columns, or pass an array with the targets in their order"
            )
    if len(columns) != len(names):
        raise InputError(
            f"y has {len(columns):,} columns, but the model has {len(names):,} targets"
        )
    return columns


def _is_pair(data: Any) -> bool:
    return isinstance(data, tuple) and len(data) == 2


def table_to_train_on(
    data: Any, reading: Reading, roles: Roles, is_asked: bool
) -> tuple[Table, Roles] | None:
    """None for other data. The y of a pair (x, y) becomes the last columns.

    A table `is_asked` for by an option that only tables have, as the roles and the reading are.
    """
    is_asked = is_asked or roles != Roles() or reading != Reading()
    if isinstance(data, str | os.PathLike):
        with accessing(data, "read") as path:
            is_asked = is_asked or (is_table_name(path) and not holds_other_data(path))
    elif _is_pair(data):
        return (
            _from_pair(data[0], data[1], reading, roles) if is_asked or is_frame(data[0]) else None
        )
    elif data is None and is_asked:
        raise InputError("the options for a table need a table; give one as the data")
    is_table = is_asked or is_frame(data)
    return (as_table(data, reading, roles.names), roles) if is_table else None


def _from_pair(x: Any, y: Any, reading: Reading, roles: Roles) -> tuple[Table, Roles]:
    if roles.target:
        raise InputError("give either a pair (x, y) or a table with its target, and not both")
    (names, columns), (y_names, targets) = _named_columns("x", x), _named_columns("y", y)
    y_names = y_names or [getattr(y, "name", None) or "target"] * len(targets)
    if names:
        pairs = zip(y_names, targets, strict=True)
        targets_too = {place for each in pairs for place in _places_among(*each, names, columns)}
        kept = [place for place in range(len(columns)) if place not in targets_too]
        names, columns = [names[place] for place in kept], [columns[place] for place in kept]
    table = read_frame("the data", names and [*names, *y_names], [*columns, *targets], reading)
    return table, replace(roles, target=[each.name for each in table.columns[-len(targets) :]])


def _places_among(name: Any, target: Any, names: list[Any], columns: list[Any]) -> list[int]:
    """Of the columns of x that are this target itself, and so no inputs."""
    values = np.asarray(target).ravel()
    places = [
        place
        for place, column in enumerate(columns)
        if np.shape(column) == values.shape and _are_equal(np.asarray(column), values)
    ]
    if isinstance(name, str) and name in names and names.index(name) not in places:
        raise InputError(
            f"x has a column {quoted(name)} too, with other values than y. Drop it from x if y was "
            "made of it, or else rename y"
        )
    return places


def _are_equal(first: Any, second: Any) -> bool:
    """By their spellings, in which a null equals itself."""
    if first.dtype.kind in "biuf" and second.dtype.kind in "biuf":
        return np.array_equal(first, second, equal_nan=True)
    return all(str(a) == str(b) for a, b in zip(first, second, strict=True))


def _named_columns(name: str, data: Any) -> tuple[list[Any] | None, list[Any]]:
    if is_frame(data) and (named := frame_columns(data)):
        return [title for title, _ in named], [column for _, column in named]
    if is_categorical(data):
        return None, [data]
    if isinstance(data, list) and data and all(isinstance(row, dict) for row in data):
        named = columns_of_dicts(data)
        return [title for title, _ in named], [column for _, column in named]
    if isinstance(data, list | tuple):  # NumPy would drop the masks; None is a missing value
        data = [row.tolist() if isinstance(row, np.ma.MaskedArray) else row for row in data]
    try:
        array = np.array(data, object) if isinstance(data, list | tuple) else np.asanyarray(data)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} is not a table: {error}") from error
    is_ragged = array.dtype == object and any(isinstance(x, list | tuple) for x in array.flat)
    if array.ndim not in (1, 2) or is_ragged or not array.size:
        raise InputError(f"{name} must be a path, a DataFrame, or rows of one length")
    return None, list(array.reshape(len(array), -1).T)
