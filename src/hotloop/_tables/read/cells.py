"""From rows of text to columns. Plain numbers are read, and the rest stays text."""

import contextlib
import itertools
import math
import mmap
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import numpy as np

from hotloop._backends.memory import CHECKED_BYTES, require_host_memory
from hotloop._backends.workers import workers
from hotloop._tables.read import numerals
from hotloop._tables.read.engine import database
from hotloop._tables.read.table import Contents, Floats, Indices, boxed

BETWEEN = "\x1f"  # the cells of a row, which hold no line break either
_BLOCK_CHARACTERS = 1 << 20
FEW_CELLS = 20_000  # which Python reads in the time that DuckDB takes to connect
_THREADS = 2
_BYTES_A_TEXT = 128
_FEWEST_MAPPED_ROWS, _FEWEST_HUGE_PAGE_ROWS = 1 << 17, 1 << 20
LARGEST_EXACT = 2**53  # longer digits stay text, since they may be labels
# A cast would read 1_2 as 12; and with a decimal comma, a point is left to a closer look.
_FOR_CASTING = {".": bytes.maketrans(b"_", b"x"), ",": bytes.maketrans(b"_,.", b"x.x")}
# Without the subquery, each cast that fails is thirty times slower.
_NUMBERS = """
    SELECT try_cast(cell AS DOUBLE) AS number
    FROM (SELECT unnest(string_split($cells, chr(31))) AS cell)
"""
_NUMBER_START = re.compile(rb"\s*[-+.0-9]")
_UNPRINTABLE = str.maketrans(dict.fromkeys(f"{BETWEEN}\r\n\0", " "))


def joined(cells: Iterable[str]) -> str:
    listed = list(cells)
    row = BETWEEN.join(listed)
    if row.count(BETWEEN) < len(listed) and not ("\n" in row or "\r" in row or "\0" in row):
        return row
    return BETWEEN.join(cell.translate(_UNPRINTABLE) for cell in listed)


def _cast_in_duckdb(connection: Any, cells: str) -> Floats:
    with connection.cursor() as cursor:
        cursor.execute("PRAGMA disable_optimizer")  # it would split the text while planning, slowly
        found = cursor.execute(_NUMBERS, {"cells": cells}).fetchnumpy()
    return np.asarray(np.ma.filled(found["number"], np.nan))


def _cast_in_python(cells: str) -> Floats:
    """As bytes, in which only ASCII's digits and blanks count, as they do for DuckDB."""
    listed = cells.encode().split(BETWEEN.encode())
    numbers = dict.fromkeys(listed, math.nan)
    for cell in filter(_NUMBER_START.match, numbers):
        with contextlib.suppress(ValueError):
            numbers[cell] = float(cell)
    return np.fromiter(map(numbers.__getitem__, listed), float, len(listed))


def _parse(cast: Callable[[str], Floats], rows: list[str], decimal: str) -> tuple[bytes, Floats]:
    """A cell before and one after them give every cell two bounds."""
    text = BETWEEN.join(["0", *rows, "0", ""]).encode(errors="replace")
    plain = bytearray(text)
    plain = plain.translate(_FOR_CASTING[decimal]) if decimal == "," or b"_" in text else plain
    plain = plain.replace(b"+-", b"xx") if b"+" in plain else plain
    letters = np.frombuffer(plain, np.uint8)
    is_padded = (letters[:-2] <= ord(" ")) & (letters[1:-1] == ord("0"))
    is_padded &= letters[2:] - ord("0") < 10
    letters[1:-1][is_padded] = ord("x")  # 007 stays text
    numbers = cast(plain.decode())[1:-2]
    assert len(numbers) == len(rows) * (rows[0].count(BETWEEN) + 1)
    numbers[~(np.abs(numbers) < LARGEST_EXACT)] = np.nan
    return text, numbers


def _cell_bounds(text: bytes, deleted: bytes, width: int) -> tuple[Indices, Indices, Indices]:
    """The letters that are left, and by row and column each cell's start and end among them."""
    letters = np.frombuffer(text.translate(None, deleted), np.uint8)
    bounds = np.flatnonzero(letters == ord(BETWEEN))
    return letters, bounds[:-2].reshape(-1, width) + 1, bounds[1:-1].reshape(-1, width)


def _forms(text: bytes, numbers: Floats, mark: str, places: list[int]) -> dict[str, Indices]:
    """For each of `numerals`' forms, which of those columns have a plain number of it."""
    width, sizes = numbers.shape[1], np.abs(numbers[:, places])
    others = bytes(set(range(256)) - {ord(mark), ord(BETWEEN)})
    has_mark = is_doubtful = np.zeros(sizes.shape, bool)
    if ord(mark) in text:
        _, starts, ends = _cell_bounds(text, others, width)
        has_mark = (ends > starts)[:, places] & ~np.isnan(sizes)
    if has_mark.any():
        letters, starts, ends = _cell_bounds(text, b" \t", width)
        before_three = ends[:, places] - 4
        is_doubtful = has_mark & (sizes >= 1) & (sizes < 1000) & (before_three > starts[:, places])
        is_doubtful &= letters[before_three] == ord(mark)
    doubtful = numerals.POINT_OR_THOUSANDS if mark == "." else numerals.COMMA_OR_THOUSANDS
    found = {mark: has_mark & ~is_doubtful, doubtful: is_doubtful}
    found[numerals.BARE] = ~has_mark & (sizes > 0)
    return {form: np.array(places)[cells.any(axis=0)] for form, cells in found.items()}


def _blocks(rows: Iterable[str]) -> Iterator[list[str]]:
    block, size = [], 0
    for row in rows:
        block.append(row)
        if (size := size + len(row) + 2) >= _BLOCK_CHARACTERS:
            yield block
            block, size = [], 0
    if block:
        yield block


def _reserve(rows: int) -> Floats:
    """Memory that is not yet written costs nothing. Unlike malloc, mmap also gives it back."""
    if rows < _FEWEST_MAPPED_ROWS:
        return np.empty(rows)
    memory = mmap.mmap(-1, 8 * rows, access=mmap.ACCESS_COPY)
    if rows >= _FEWEST_HUGE_PAGE_ROWS:
        with contextlib.suppress(AttributeError, OSError):  # only Linux has them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory)


class _Columns:
    def __init__(self, name: str, width: int, mark: str, spare_bytes: int = 0) -> None:
        self._name, self._rows, self._mark, self._spare_bytes = name, 0, mark, spare_bytes
        self._forms = [set[str]() for _ in range(width)]
        self._cells = [np.empty(0) for _ in range(width)]
        self._codes: list[dict[bytes, int]] = [{b"": 0} for _ in range(width)]

    def add(self, text: bytes, numbers: Floats) -> None:
        width = len(self._cells)
        is_text = np.isnan(numbers).reshape(-1, width).T
        self._spare_bytes -= numbers.nbytes + _BYTES_A_TEXT * int(np.count_nonzero(is_text))
        if self._spare_bytes < 0:  # asking the system for each block would take a tenth of the time
            require_host_memory(CHECKED_BYTES - self._spare_bytes, f"more rows of {self._name}")
            self._spare_bytes = CHECKED_BYTES
        by_column, start = numbers.reshape(-1, width).T, self._rows
        self._rows += by_column.shape[1]
        if self._rows > len(self._cells[0]):
            self._grow(start, 2 * self._rows)
        self._note_forms(text, by_column.T)
        if is_text.any():
            marks = np.flatnonzero(np.frombuffer(text, np.uint8) == ord(BETWEEN))
            starts, ends = marks[:-2] + 1, marks[1:-1]
            is_text &= (ends > starts).reshape(-1, width).T
            for place in np.flatnonzero(is_text.any(axis=1)).tolist():
                cells = np.flatnonzero(is_text[place]) * width + place
                numbers[cells] = boxed(self._code(place, text, starts[cells], ends[cells]))
        for column, values in zip(self._cells, by_column, strict=True):
            column[start : self._rows] = values

    def _note_forms(self, text: bytes, numbers: Floats) -> None:
        if places := [place for place, forms in enumerate(self._forms) if self._mark not in forms]:
            for form, found in _forms(text, numbers, self._mark, places).items():
                for place in found.tolist():
                    self._forms[place].add(form)

    def _code(self, place: int, text: bytes, starts: Indices, ends: Indices) -> Indices:
        codes, bounds = self._codes[place], zip(starts.tolist(), ends.tolist(), strict=True)
        return np.array([codes.setdefault(text[a:b].strip(), len(codes)) for a, b in bounds])

    def _grow(self, kept: int, rows: int) -> None:
        for place, column in enumerate(self._cells):
            self._cells[place] = _reserve(rows)
            self._cells[place][:kept] = column[:kept]

    def finish(self) -> list[Contents]:
        texts = ([text.decode().strip() for text in codes] for codes in self._codes)
        return [
            Contents(cells[: self._rows], own, self._mark, frozenset(forms))
            for cells, own, forms in zip(self._cells, texts, self._forms, strict=True)
        ]


def read_columns(name: str, rows: Iterable[str], width: int, mark: str) -> list[Contents]:
    """Each row is `joined` from `width` cells. Numbers with another decimal `mark` stay text."""
    blocks = _blocks(rows)
    first = list(itertools.islice(blocks, 2))
    if len(first) > 1 or width * sum(map(len, first)) > FEW_CELLS:
        return _read_blocks(name, itertools.chain(first, blocks), width, mark)
    columns = _Columns(name, width, mark, CHECKED_BYTES)
    for block in first:
        columns.add(*_parse(_cast_in_python, block, mark))
    return columns.finish()


def _read_blocks(name: str, blocks: Iterable[list[str]], width: int, mark: str) -> list[Contents]:
    columns, parsing = _Columns(name, width, mark), deque[Future[tuple[bytes, Floats]]]()
    # Once it has freed a block of this size, glibc stops unmapping DuckDB's after each query.
    np.empty(8 * _BLOCK_CHARACTERS, np.uint8)
    with database() as connection:
        try:
            for block in itertools.chain(blocks, [None]):
                if block:
                    task = partial(_parse, partial(_cast_in_duckdb, connection), block, mark)
                    parsing.append(workers("tables").submit(task, _THREADS))
                while len(parsing) > (_THREADS if block else 0):
                    columns.add(*parsing[0].result())
                    parsing.popleft()
        finally:
            wait(parsing)
    return columns.finish()
