"""Picks the reader for a table's file."""

from pathlib import Path

from hotloop._data.table_names import OTHER_SPREADSHEETS, PARQUET, WORKBOOKS
from hotloop._errors import FileError
from hotloop._tables.read import text, typed, workbook
from hotloop._tables.read.options import Reading
from hotloop._tables.read.table import Expected, Table


def inapplicable_options(path: Path) -> tuple[str, ...]:
    if (suffix := path.suffix.lower()) in PARQUET:
        return typed.INAPPLICABLE
    return workbook.INAPPLICABLE if suffix in WORKBOOKS else text.INAPPLICABLE


def read_table(path: Path, reading: Reading, expected: Expected) -> Table:
    """A file of no known kind is taken as text."""
    suffix = path.suffix.lower()
    if not path.is_file():
        raise FileError(f"{path} is a folder or a pipe; a table must be one file")
    if suffix in OTHER_SPREADSHEETS:
        raise FileError(f"hotloop does not read {suffix} files; save {path} as .xlsx or .csv")
    if suffix in PARQUET:
        return typed.read_parquet(path, reading)
    return (workbook.read_workbook if suffix in WORKBOOKS else text.read_text)(
        path, reading, expected
    )
