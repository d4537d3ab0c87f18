"""The endings by which a file is a table."""

from pathlib import Path

_TEXT = (".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".psv", ".test")
PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xlsm")
OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")


def is_table_name(path: Path) -> bool:
    name = path.name.lower()
    is_text = name.removesuffix(".gz").endswith(_TEXT)
    return is_text or name.endswith((*PARQUET, *WORKBOOKS, *OTHER_SPREADSHEETS))
