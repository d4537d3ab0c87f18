"""One sheet of an Excel workbook."""

import datetime
import functools
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from hotloop._backends.memory import require_host_memory
from hotloop._data.wording import quoted, quoted_list
from hotloop._errors import FileError, HotloopError
from hotloop._tables.read import dates, numerals
from hotloop._tables.read.cells import joined
from hotloop._tables.read.heading import MOST_TITLE_ROWS
from hotloop._tables.read.options import Reading
from hotloop._tables.read.rows import Rows, read_rows
from hotloop._tables.read.sheet_marks import column_number, find_marks, parts_of
from hotloop._tables.read.table import Expected, Table, folded, number_text

MOST_UNPACKED_BYTES = 4 << 30
MOST_CELLS = 100_000_000
INAPPLICABLE = ("separator", "quote", "encoding")
_BYTES_A_CELL = 96  # in calamine's grid, and then as an object
_CELL_NAME = re.compile(rb"""\sr\s*=\s*["']\$?([A-Za-z]*)\$?([0-9]+)""")
_CLAIM = re.compile(rb"""(?:uniqueCount|count)\s*=\s*["']([0-9]{10,})""")


def read_workbook(path: Path, reading: Reading, expected: Expected) -> Table:
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    reading.refuse("a workbook", *INAPPLICABLE)
    with _damage_reported(path):
        _check_size(path)
        with CalamineWorkbook.from_path(path) as workbook:
            sheets = [s for s in workbook.sheets_metadata if s.typ == SheetTypeEnum.WorkSheet]
            titles = [each.name for each in sheets if each.visible == SheetVisibleEnum.Visible]
            if reading.sheet is not None:
                titles = [_named_sheet(path, [sheet.name for sheet in sheets], reading.sheet)]
            title = _choose_sheet(path, workbook, titles, expected)
            sheet = workbook.get_sheet_by_name(title, load_merged_cells=True)
            cells = sheet.to_python(skip_empty_area=False)
        faults, formats = find_marks(path, title)
        _fill_merged(cells, sheet.merged_cell_ranges or [])
    height = max([len(cells), *faults])
    width = max([len(cells[0]) if cells else 0, *map(max, faults.values())])
    _require_few_cells(path, height, width)

    def rows(spell: Callable[[float], str]) -> Rows:
        for number in range((reading.skip or 0) + 1, height + 1):
            row = cells[number - 1] if number <= len(cells) else []
            texts = [_text(cell, spell) for cell in row] + [""] * (width - len(row))
            for column, style in formats.get(number, {}).items():
                if column <= len(row) and type(row[column - 1]) in (int, float):
                    texts[column - 1] = _styled(row[column - 1], style, spell)
            for column, text in faults.get(number, {}).items():
                texts[column - 1] = text
            yield number, joined(texts)

    name = f"{path}, sheet {quoted(title)}" if len(sheets) > 1 else str(path)
    exact, shown = partial(rows, numerals.without_mark), partial(rows, number_text)
    return read_rows(name, "row", exact, reading, expected, shown_rows=shown)


def _fill_merged(cells: list[list[Any]], ranges: list[Any]) -> None:
    """A value holds for each cell that it spans; but a title, or a wide column, stays one cell."""
    has_values = functools.cache(lambda column: any(row[column] != "" for row in cells))
    for (top, left), (bottom, right) in ranges:
        for row in cells[top : bottom + 1]:
            is_data = any(isinstance(cell, float | int) for cell in row)
            for column in range(left, min(right + 1, len(row))):
                if column == left or (is_data and has_values(column)):
                    row[column] = cells[top][left]


def _text(cell: Any, spell: Callable[[float], str]) -> str:
    if isinstance(cell, datetime.timedelta):
        return dates.duration_text(cell)
    return spell(cell) if isinstance(cell, float) else str(cell)


def _styled(number: Any, style: str, spell: Callable[[float], str]) -> str:
    """As the sheet shows it, but with all its digits."""
    if style == "%":
        return spell(float(f"{100 * number:.15g}")) + style
    if style.isdigit():
        return spell(number).zfill(len(style) * (number >= 0 and number % 1 == 0))
    return style + spell(number)


def _named_sheet(path: Path, titles: list[str], wanted: str) -> str:
    by_key = {str(number): title for number, title in enumerate(titles, 1)}
    by_key |= {folded(title): title for title in titles}
    if folded(wanted) not in by_key:
        raise FileError(f"{path} has no sheet {quoted(wanted)}, but {quoted_list(titles)}")
    return by_key[folded(wanted)]


def _choose_sheet(path: Path, workbook: Any, titles: list[str], names: Collection[str]) -> str:
    """The only one that is not empty, or the only one with the columns that are wanted."""
    if len(titles) == 1:
        return titles[0]
    sheets = (workbook.get_sheet_by_name(title, load_merged_cells=False) for title in titles)
    tops = {sheet.name: sheet.to_python(nrows=MOST_TITLE_ROWS + 1) for sheet in sheets}
    used, wanted = [title for title in titles if tops[title]], set(map(folded, names))
    if not used:
        raise FileError(f"{path} has no rows of data")
    fitting = [t for t in used if any(wanted <= {folded(str(c)) for c in row} for row in tops[t])]
    if 1 not in (len(used), len(fitting)):
        raise FileError(f"{path} has the sheets {quoted_list(used)}; choose one with --sheet")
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
            for text in parts_of(archive, entry):
                if _CLAIM.search(text):
                    raise FileError(f"{path} is damaged: it claims billions of entries")
                for letters, digits in _CELL_NAME.findall(text):
                    rows, columns = (
                        max(rows, int(digits[:20])),
                        max(columns, column_number(letters)),
                    )
            _require_few_cells(path, rows, columns)
            require_host_memory(rows * columns * _BYTES_A_CELL, str(path))


def _require_few_cells(path: Path, rows: int, columns: int) -> None:
    if rows * max(1, columns) > MOST_CELLS:
        raise FileError(
            f"{path} has a sheet of {rows:,} rows by {columns:,} columns, and the limit is "
            f"{MOST_CELLS:,} cells; delete any stray cells far from the table"
        )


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
        if not (is_panic or isinstance(error, (*known, RuntimeError, LookupError, SyntaxError))):
            raise
        raise FileError(
            f"{path} is damaged, has a password, or is not an .xlsx workbook: {error}"
        ) from None
