"""Tables whose columns have types of their own: DataFrames, arrays and Parquet files."""

import datetime
import decimal
import numbers
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop._backends.memory import require_host_memory
from hotloop._data.dataset import MOST_UNPACKED_BYTES
from hotloop._errors import FileError, InputError
from hotloop._tables.read import dates, numerals
from hotloop._tables.read.arrow_schema import arrow_types
from hotloop._tables.read.cells import BETWEEN, FEW_CELLS, LARGEST_EXACT, joined, read_columns
from hotloop._tables.read.engine import database, literal_path
from hotloop._tables.read.options import Reading
from hotloop._tables.read.rows import SAMPLE_ROWS
from hotloop._tables.read.table import (
    Contents,
    Floats,
    Indices,
    Table,
    make_table,
    require_few_columns,
)

Array = NDArray[Any]
INAPPLICABLE = ("separator", "quote", "encoding", "header", "skip", "sheet", "empty_rows")
_PLAIN_TYPE = re.compile(r"U?(TINY|SMALL|BIG)INT|U?INTEGER|FLOAT|DOUBLE|BOOLEAN")
_CELLS_AT_ONCE = 1 << 22
_SCALARS = (
    str,
    bytes,
    numbers.Number,
    np.generic,
    datetime.date,
    datetime.time,
    datetime.timedelta,
)
_NULLS = frozenset(["None", "nan", "NaN", "<NA>", "NaT", "--"])  # as Python prints them


def is_frame(data: Any) -> bool:
    """A table of pandas, Polars or Arrow, or a dict."""
    signs = ("collect_schema", "column_names", "columns")
    return isinstance(data, Mapping) or any(hasattr(data, sign) for sign in signs)


def frame_columns(data: Any) -> list[tuple[Any, Any]]:
    """Each name and column. A dict of single values is one row."""
    if isinstance(data, Mapping) and all(map(_is_single_value, data.values())):
        return [(name, [value]) for name, value in data.items()]
    if hasattr(data, "collect_schema") and hasattr(data, "collect"):
        data = data.collect()
    if hasattr(data, "column_names"):
        return list(zip(data.column_names, data.columns, strict=True))
    if hasattr(data, "get_columns"):
        return [(column.name, column) for column in data.get_columns()]
    if not hasattr(data, "items"):
        kind = type(data).__name__
        raise InputError(f"hotloop does not read a {kind}; convert it to pandas, Polars or Arrow")
    return list(data.items())


def _is_single_value(value: Any) -> bool:
    return isinstance(value, _SCALARS) or (not hasattr(value, "__len__") and str(value) in _NULLS)


def columns_of_dicts(rows: list[Any]) -> list[tuple[Any, Any]]:
    """Each name and column, if every row is a dict."""
    if not all(isinstance(row, dict) for row in rows):
        return []
    names = dict.fromkeys(name for row in rows for name in row)
    return [(name, [row.get(name) for row in rows]) for name in names]


def read_frame(
    name: str, names: Sequence[Any] | None, columns: Sequence[Any], reading: Reading
) -> Table:
    reading.refuse("a DataFrame or an array", *INAPPLICABLE)
    require_few_columns(name, len(columns))
    arrays = [as_array(column) for column in columns]
    if len(shapes := {array.shape for array in arrays}) != 1 or arrays[0].ndim != 1:
        raise InputError(f"{name} needs columns of one length, but has the shapes {sorted(shapes)}")
    require_host_memory(8 * len(arrays) * len(arrays[0]), name)
    contents = _contents(name, arrays, reading, list(map(is_categorical, columns)))
    titles = None if names is None else list(map(str, names))
    return make_table(name, titles, contents, **_sources(arrays.__getitem__))


def is_categorical(column: Any) -> bool:
    """By its type in pandas, Polars or Arrow."""
    return str(_type_of(column)).lower().startswith(("categor", "enum", "dictionary"))


def _type_of(column: Any) -> Any:
    return getattr(column, "dtype", getattr(column, "type", None))


def as_array(column: Any) -> Array:
    if isinstance(column, list | tuple):  # NumPy would turn None or a number among text into text
        return np.fromiter(column, object, len(column))
    if hasattr(kind := _type_of(column), "index_type"):  # NumPy would fill in Arrow's nulls
        column = column.cast(kind.value_type)
    if type(kind).__name__ in ("Int128", "UInt128"):  # of Polars, which NumPy lacks
        return as_array(column.to_list())
    array = column if isinstance(column, np.ma.MaskedArray) else np.asarray(column)
    if array.dtype.kind == "M" and (getattr(kind, "tz", None) or getattr(kind, "time_zone", None)):
        return np.where(np.isnat(array), "", np.datetime_as_string(array, "us", "UTC"))
    return array


def _contents(
    name: str, arrays: Sequence[Array], reading: Reading, are_categorical: Sequence[bool]
) -> list[Contents]:
    """Short columns are read together, since each reading has a fixed cost."""
    found, by_mark = dict[int, Contents](), defaultdict[str, list[int]](list)
    for place, array in enumerate(arrays):
        if (exact := _exact_numbers(array)) is not None:
            found[place] = Contents(exact, [""])
        else:
            mark = reading.decimal or numerals.commonest_mark(texts_of(array[:SAMPLE_ROWS]))
            by_mark[mark].append(place)
    for mark, places in by_mark.items():
        step = max(1, FEW_CELLS // max(1, *(len(arrays[place]) for place in places)))
        for some in (places[first : first + step] for first in range(0, len(places), step)):
            texts = [texts_of(arrays[place]) for place in some]
            rows = map(BETWEEN.join, zip(*texts, strict=True))
            found.update(zip(some, read_columns(name, rows, len(some), mark), strict=True))
    return [
        found[place]._replace(is_typed=True, is_categorical=is_categorical)
        for place, is_categorical in enumerate(are_categorical)
    ]


def _exact_numbers(array: Array) -> Floats | None:
    if array.dtype == object and not np.ma.is_masked(array) and _are_plain_numbers(array):
        array = array.astype(np.float64)
    if array.dtype.kind not in "iuf":
        return None
    values = np.ma.filled(array.astype(np.float64), np.nan)
    values[np.isnan(values)] = np.nan  # whatever bits it had
    return None if (np.abs(values) >= LARGEST_EXACT).any() else values


def _are_plain_numbers(array: Array) -> bool:
    return all(
        cell is None or type(cell) is float or (type(cell) is int and abs(cell) < LARGEST_EXACT)
        for cell in array.flat
    )


def texts_of(array: Array) -> Iterator[str]:
    if array.dtype.kind == "m":
        array = array.astype("m8[us]")  # which gives Python's own
    return map(cell_text, (array.astype(str) if array.dtype.kind in "MS" else array).tolist())


def cell_text(value: Any) -> str:
    if isinstance(value, str):
        return value if type(value) is str and value.isprintable() else joined([value])
    if str(value) in _NULLS:
        return ""
    if isinstance(value, float):
        return numerals.without_mark(value)
    if isinstance(value, np.timedelta64):
        value = value.astype("m8[us]").item()
    if isinstance(value, datetime.timedelta):
        return dates.duration_text(value)
    if isinstance(value, decimal.Decimal | np.floating) and "." in str(value):
        return numerals.without_mark(float(str(value)))
    return joined([str(value)])


def _sources(column_at: Callable[[int], Array]) -> dict[str, Any]:
    """A `Table`'s ways back to its cells."""

    def originals(place: int, rows: Indices) -> list[Any]:
        picked = column_at(place)[rows]
        values = picked.astype(str).tolist() if picked.dtype.kind in "MS" else picked.tolist()
        values = [each.item() if isinstance(each, np.generic) else each for each in values]
        kinds = set(map(type, values))
        if kinds in ({bool}, {int}, {float}, {int, float}) and np.array(values).dtype != object:
            return list(np.array(values).tolist())
        return list(map(str, values))

    return {"originals": originals, "texts_at": lambda place: texts_of(column_at(place))}


def read_parquet(path: Path, reading: Reading) -> Table:
    import duckdb

    reading.refuse("a Parquet file", *INAPPLICABLE)
    name, file = str(path), {"path": literal_path(path)}
    source = "read_parquet($path, hive_partitioning = false)"

    def ask(query: str) -> Any:
        try:
            with database() as connection:
                return list(connection.execute(query, file).fetchnumpy().values())
        except (duckdb.Error, UnicodeError) as error:
            reason = str(error).partition("\n")[0]
            raise FileError(f"{path} is damaged, or is not a Parquet file: {reason}") from None

    def fetch(places: Sequence[int]) -> list[Array]:
        found = ask(f"SELECT {', '.join(_selected(p, kinds[p]) for p in places)} FROM {source}")
        return [
            array.astype(types[place])
            if types.get(place, "").startswith("m8") and kinds[place] == "BIGINT"
            else array
            for place, array in zip(places, found, strict=True)
        ]

    names, kinds, *_ = ask(f"DESCRIBE SELECT * FROM {source}")
    require_few_columns(name, len(names))
    (schemas,) = ask("SELECT value FROM parquet_kv_metadata($path) WHERE key = 'ARROW:schema'")
    try:
        types = arrow_types(bytes(schemas[0]), len(names)) if len(schemas) else {}
    except (ValueError, TypeError, IndexError, struct.error):
        raise FileError(f"{path} is damaged: its Arrow schema cannot be read") from None
    rows, unpacked = (
        float(np.ma.filled(each, 0)[0])
        for each in ask(
            "SELECT sum(abs(row_group_num_rows::DOUBLE)) FILTER (column_id = 0), "
            "sum(abs(total_uncompressed_size::DOUBLE)) FROM parquet_metadata($path)"
        )
    )
    if max(unpacked, 8 * rows * len(names)) > MOST_UNPACKED_BYTES:
        raise FileError(f"{path} claims to unpack to more than {MOST_UNPACKED_BYTES >> 30} GiB")
    require_host_memory(int(8 * rows * len(names)), name)
    places, step = range(len(names)), max(1, int(_CELLS_AT_ONCE // max(1, rows)))
    contents = list[Contents]()
    for some in (places[first : first + step] for first in places[::step]):
        are_categorical = [types.get(place) == "category" for place in some]
        contents += _contents(name, fetch(some), reading, are_categorical)
    if len({len(each.cells) for each in contents}) > 1:
        raise FileError(f"{path} is damaged: its columns differ in length")
    return make_table(name, list(names), contents, **_sources(lambda p: fetch([p])[0]))


def _selected(place: int, kind: str) -> str:
    """By its number, so that no name gets into the query."""
    cast = (
        "" if _PLAIN_TYPE.fullmatch(kind) else "::DOUBLE" if kind[:7] == "DECIMAL" else "::VARCHAR"
    )
    cast = "::VARCHAR" if kind.endswith("]") else cast
    return f"#{place + 1}{cast} AS c{place}"
