"""One sheet of an Excel workbook."""

import functools
import itertools
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hotloop._backends.memory import require_host_memory
from hotloop._data.listing import abridged
from hotloop._data.tables.cells import joined
from hotloop._data.tables.heading import MOST_TITLE_ROWS
from hotloop._data.tables.options import Reading
from hotloop._data.tables.rows import Rows, read_rows
from hotloop._data.tables.table import Table, folded, number_text, quoted
from hotloop._errors import FileError, HotloopError

MOST_UNPACKED_BYTES = 4 << 30
MOST_CELLS = 100_000_000
_BYTES_A_CELL = 96  # in calamine's grid, and then as an object
_PART_BYTES = 1 << 24
_CELL_NAME = re.compile(rb"""\sr\s*=\s*["']\$?([A-Za-z]*)\$?([0-9]+)""")
_CLAIM = re.compile(rb"""(?:uniqueCount|count)\s*=\s*["']([0-9]{10,})""")


def read_workbook(path: Path, reading: Reading, names: Collection[str]) -> Table:
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    reading.refuse("a workbook", "separator", "quote", "encoding")
    with _damage_reported(path):
        _check_size(path)
        with CalamineWorkbook.from_path(path) as workbook:
            sheets = [s for s in workbook.sheets_metadata if s.typ == SheetTypeEnum.WorkSheet]
            titles = [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
            if reading.sheet is not None:
                titles = [_named_sheet(path, [sheet.name for sheet in sheets], reading.sheet)]
            title = _choose_sheet(path, workbook, titles, names)
            cells = workbook.get_sheet_by_name(title).to_python(skip_empty_area=False)

    def rows() -> Rows:
        for number, row in itertools.islice(enumerate(cells, 1), reading.skip, None):
            yield number, joined(_text(cell, reading.decimal) for cell in row)

    name = f"{path}, sheet {quoted(title)}" if len(sheets) > 1 else str(path)
    return read_rows(name, "row", rows, reading, names)


def _text(cell: Any, decimal: str | None) -> str:
    if not isinstance(cell, float):
        return str(cell)
    text = number_text(cell)
    if text[-4:-3] == "." and "e" not in text:
        text += "0"  # or 1.234 could pass for thousands
    return text.replace(".", decimal or ".")


def _named_sheet(path: Path, titles: list[str], wanted: str) -> str:
    by_key = {str(number): title for number, title in enumerate(titles, 1)}
    by_key |= {folded(title): title for title in titles}
    if folded(wanted) not in by_key:
        raise FileError(f"{path} has no sheet {quoted(wanted)}, but {_listed(titles)}")
    return by_key[folded(wanted)]


def _listed(titles: list[str]) -> str:
    return abridged(list(map(quoted, titles)))


def _choose_sheet(path: Path, workbook: Any, titles: list[str], names: Collection[str]) -> str:
    """The only one that is not empty, or the only one with the columns that are wanted."""
    if len(titles) == 1:
        return titles[0]
    tops = {t: workbook.get_sheet_by_name(t).to_python(nrows=MOST_TITLE_ROWS + 1) for t in titles}
    used, wanted = [title for title in titles if tops[title]], set(map(folded, names))
    if not used:
        raise FileError(f"{path} has no rows of data")
    fitting = [t for t in used if any(wanted <= {folded(str(c)) for c in row} for row in tops[t])]
    if 1 not in (len(used), len(fitting)):
        raise FileError(f"{path} has the sheets {_listed(used)}; choose one with --sheet")
    return (used if len(used) == 1 else fitting)[0]


def _check_size(path: Path) -> None:
    """calamine allocates the whole rectangle round a sheet's cells, however few they are."""
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MOST_UNPACKED_BYTES:
            raise FileError(
                f"{path} unpacks to more than {MOST_UNPACKED_BYTES >> 30} GiB, the limit"
            )
        for entry in archive.infolist():
            rows = columns = 0
            with archive.open(entry) as file:
                tail = b""
                for part in iter(functools.partial(file.read, _PART_BYTES), b""):
                    text, tail = tail + part, part[-100:]
                    if _CLAIM.search(text):
                        raise FileError(f"{path} is damaged: it claims billions of entries")
                    for letters, digits in _CELL_NAME.findall(text):
                        rows, columns = max(rows, int(digits[:20])), max(columns, _column(letters))
            if rows * max(1, columns) > MOST_CELLS:
                raise FileError(
                    f"{path} has a sheet of {rows:,} rows by {columns:,} columns, and the limit is "
                    f"{MOST_CELLS:,} cells; delete any stray cells far from the table"
                )
            require_host_memory(rows * columns * _BYTES_A_CELL, str(path))


@functools.lru_cache(maxsize=1 << 15)
def _column(letters: bytes) -> int:
    return functools.reduce(lambda n, letter: 26 * n + letter - ord("@"), letters[:9].upper(), 0)


@contextmanager
def _damage_reported(path: Path) -> Iterator[None]:
    from python_calamine import CalamineError

    known = (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, ValueError, OverflowError)
    try:
        yield
    except HotloopError:
        raise
    except BaseException as error:
        is_panic = type(error).__name__ == "PanicException"
        if not (is_panic or isinstance(error, (*known, RuntimeError))):
            raise
        raise FileError(
            f"{path} is damaged, has a password, or is not an .xlsx workbook: {error}"
        ) from None
