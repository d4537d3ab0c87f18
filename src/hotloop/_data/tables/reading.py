"""Picks the reader for a table's file."""

from pathlib import Path

from hotloop._data.tables import text, typed, workbook
from hotloop._data.tables.options import Reading
from hotloop._data.tables.table import Expected, Table
from hotloop._errors import FileError

_TEXT = (".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".psv", ".test")
_PARQUET = (".parquet", ".pq")
_WORKBOOKS = (".xlsx", ".xlsm")
_OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")


def is_table_name(path: Path) -> bool:
    name = path.name.lower()
    is_text = name.removesuffix(".gz").endswith(_TEXT)
    return is_text or name.endswith((*_PARQUET, *_WORKBOOKS, *_OTHER_SPREADSHEETS))


def inapplicable_options(path: Path) -> tuple[str, ...]:
    if (suffix := path.suffix.lower()) in _PARQUET:
        return typed.INAPPLICABLE
    return workbook.INAPPLICABLE if suffix in _WORKBOOKS else text.INAPPLICABLE


def read_table(path: Path, reading: Reading, expected: Expected) -> Table:
    """A file of no known kind is taken as text."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise FileError(f"{path} is a folder or a pipe; a table must be one file")
    if suffix in _OTHER_SPREADSHEETS:
        raise FileError(f"hotloop does not read {suffix} files; save {path} as .xlsx or .csv")
    if suffix in _PARQUET:
        return typed.read_parquet(path, reading)
    return (workbook.read_workbook if suffix in _WORKBOOKS else text.read_text)(
        path, reading, expected
    )
