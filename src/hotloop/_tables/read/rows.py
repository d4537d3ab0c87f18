"""From a file's rows of text to a `Table`: what text files and workbooks share."""

import array
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from hotloop._data.wording import quoted
from hotloop._errors import FileError
from hotloop._tables.read import numerals
from hotloop._tables.read.cells import BETWEEN, read_columns
from hotloop._tables.read.heading import Record, body_of, find_heading
from hotloop._tables.read.options import Reading
from hotloop._tables.read.table import (
    NO_HEADER,
    Expected,
    Indices,
    Table,
    make_table,
    require_few_columns,
)

SAMPLE_ROWS = 1000
SAMPLE_CHARACTERS = 1 << 20
_FEWEST_SAMPLE_ROWS = 4
_WIDE = 4  # columns, of which real rows do not lack all
Row = tuple[int, str]  # its line, and its `joined` cells
Rows = Generator[Row, None, None]


def take_sample(rows: Iterator[Row], is_blank: Callable[[str], bool]) -> list[Row]:
    """The first that are not blank."""
    sample, size = [], 0
    for row in rows:
        if not is_blank(row[1]):
            sample.append(row)
            size += len(row[1])
            is_large = size > SAMPLE_CHARACTERS and len(sample) >= _FEWEST_SAMPLE_ROWS
            if is_large or len(sample) == SAMPLE_ROWS:
                break
    return sample


def _is_blank(row: str) -> bool:
    return not row or row.isspace()  # which `BETWEEN` is


def _record(line: int, row: str) -> Record:
    return Record(line, [cell.strip() for cell in row.split(BETWEEN)])


def read_rows(
    name: str,
    line_word: str,
    rows: Callable[[], Rows],
    reading: Reading,
    expected: Expected,
    separator: str | None = None,
    shown_rows: Callable[[], Rows] | None = None,
) -> Table:
    """`shown_rows` spell the same cells for people, if `rows` do not."""
    where, shown_rows = f"{name}, {line_word}", shown_rows or rows
    with closing(shown_rows()) as first_rows:
        sample = take_sample(first_rows, _is_blank)
    if not sample:
        raise FileError(f"{name} has no rows of data")
    require_few_columns(name, max(row.count(BETWEEN) + 1 for _, row in sample))
    records = list(itertools.starmap(_record, sample))
    heading = find_heading(where, records, reading, expected)
    width, header = heading.width, heading.header
    cells = (cell for record in body_of(records) for cell in record.cells)
    mark = reading.decimal or numerals.commonest_mark(cells)
    last_above = header.line if header else max((each.line for each in heading.title), default=0)
    has_words = header and width > 1 and not all(map(numerals.is_number, header.cells))
    header_row = dict(sample)[header.line] if header and has_words else None
    lines, may_keep_empty = array.array("q"), expected.answers_each_row
    may_keep_empty &= reading.empty_rows != "skip"

    def kept(gaps: list[int]) -> Iterator[str]:
        if not reading.empty_rows:
            raise FileError(
                f"{where} {gaps[0]} is empty, and may be a row whose values are all missing. "
                "Pass --empty-rows keep to predict for such rows, or --empty-rows skip"
            )
        lines.extend(gaps)
        return itertools.repeat(BETWEEN * (width - 1), len(gaps))

    def data(all_rows: Iterable[Row]) -> Iterator[str]:
        gaps = list[int]()
        for line, row in all_rows:
            if line <= last_above:
                continue
            count = row.count(BETWEEN) + 1
            if _is_blank(row):
                gaps += [line] * (may_keep_empty and count == width)
                continue
            if count != width:
                is_first = not lines and header is None
                raise FileError(f"{where} {line} {_wrong_width(line, count, width, is_first)}")
            if row == header_row:
                raise FileError(f"{where} {line} repeats the header; remove it")
            if gaps:
                yield from kept(gaps)
                gaps = []
            lines.append(line)
            yield row
        # Editors leave blank lines at the end, and spreadsheets runs of empty rows.
        is_padding = width == 1 or (width >= _WIDE and len(gaps) > 1)
        if gaps and (reading.empty_rows or not is_padding):
            yield from kept(gaps)

    with closing(rows()) as all_rows:
        contents = read_columns(name, data(all_rows), width, mark)
    notes = [f"Skipped the title {quoted(' '.join(each.cells).strip())}." for each in heading.title]
    notes = notes if len(notes) <= 3 else [f"Skipped {len(notes)} {line_word}s above the table."]
    notes += [NO_HEADER] * (header is None and reading.header is None)
    numbers = np.array(lines)
    return make_table(
        name,
        header and (header.cells + [""] * width)[:width],
        contents,
        originals=lambda place, some: _as_python(
            _spellings(name, shown_rows, numbers[some], place)
        ),
        texts_at=partial(_spellings, name, rows, numbers),
        lines=numbers,
        line_word=line_word,
        separator=separator,
        notes=notes,
    )


def _wrong_width(line: int, count: int, width: int, is_first: bool) -> str:
    problem = f"has {count:,} field{'s' * (count != 1)}, but the other rows have {width:,}"
    if is_first:
        return f"{problem}. Correct it; or, if it is a title, pass --skip {line}"
    return f"{problem}. Correct or remove it; or, if all are split wrongly, pass --separator"


def _spellings(name: str, rows: Callable[[], Rows], lines: Indices, place: int) -> list[str]:
    """Reads the file again, as far as the last of those lines."""
    found: dict[int, str | None] = dict.fromkeys(lines.tolist())
    last = max(found)
    with closing(rows()) as all_rows:
        for line, row in itertools.takewhile(lambda each: each[0] <= last, all_rows):
            if line in found and len(cells := row.split(BETWEEN, place + 1)) > place:
                found[line] = cells[place].strip()
    if None in found.values():
        raise FileError(f"{name} changed while it was being read")
    return [found[line] or "" for line in lines.tolist()]


def _as_python(texts: list[str]) -> list[Any]:
    """Numbers or booleans, if Python spells them all just so."""
    for kind in (int, float, {"True": True, "False": False}.__getitem__):
        try:
            values = list(map(kind, texts))
        except (ValueError, KeyError):
            continue
        if list(map(str, values)) == texts and np.array(values).dtype.kind in "bif":
            return values
    return texts
