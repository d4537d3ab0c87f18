"""From rows of text to columns. DuckDB reads the plain numbers, and the rest stays text."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import numpy as np

from hotloop._backends.memory import CHECKED_BYTES, require_host_memory
from hotloop._backends.workers import workers
from hotloop._data.tables.engine import as_file, database
from hotloop._data.tables.table import Floats, Indices, boxed

BETWEEN = "\x1f"  # the cells of a row, which hold no line break either
_BLOCK_CHARACTERS = 2 << 20
_THREADS = 2
_LARGEST_EXACT = 2**53  # longer digits stay text, since they may be labels
# DuckDB gets a line for each cell. It would read 1_2 as 12; and with a decimal comma, a point is
# left to a closer look.
_FOR_DUCKDB = {
    ".": bytes.maketrans(f"{BETWEEN}_".encode(), b"\nx"),
    ",": bytes.maketrans(f"{BETWEEN}_,.".encode(), b"\nx.x"),
}
_NUMBERS = """
    SELECT try_cast(cell AS DOUBLE) AS number FROM read_csv($path, columns = {'cell': 'VARCHAR'},
        auto_detect = false, header = false, delim = chr(31), quote = '', escape = '',
        new_line = '\\n', compression = 'none', hive_partitioning = false,
        max_line_size = $size, buffer_size = $size)
"""
_UNPRINTABLE = str.maketrans(dict.fromkeys(f"{BETWEEN}\r\n\0", " "))


def joined(cells: Iterable[str]) -> str:
    listed = list(cells)
    row = BETWEEN.join(listed)
    if row.count(BETWEEN) < len(listed) and not ("\n" in row or "\r" in row or "\0" in row):
        return row
    return BETWEEN.join(cell.translate(_UNPRINTABLE) for cell in listed)


def _parse(connection: Any, rows: list[str], decimal: str) -> tuple[bytes, Floats]:
    """A cell before and one after them keep DuckDB from passing over empty ones."""
    text = BETWEEN.join(["0", *rows, "0", ""]).encode(errors="replace")
    plain = text.translate(_FOR_DUCKDB[decimal])
    plain = plain.replace(b"+-", b"xx") if b"+" in plain else plain
    with as_file(plain) as path, connection.cursor() as cursor:
        # In DuckDB 2.0 it moves the cast into the reader, where a word is an error.
        cursor.execute("PRAGMA disable_optimizer")
        found = cursor.execute(_NUMBERS, {"path": path, "size": len(text) + 1024}).fetchnumpy()
    numbers = np.ma.filled(found["number"], np.nan)[1:-1]
    assert len(numbers) == len(rows) * (rows[0].count(BETWEEN) + 1)
    numbers[~(np.abs(numbers) < _LARGEST_EXACT)] = np.nan
    return text, numbers


def _blocks(rows: Iterable[str]) -> Iterator[list[str]]:
    block, size = [], 0
    for row in rows:
        block.append(row)
        if (size := size + len(row) + 2) >= _BLOCK_CHARACTERS:
            yield block
            block, size = [], 0
    if block:
        yield block


class _Columns:
    def __init__(self, name: str, width: int) -> None:
        self._name, self._rows = name, 0
        self._cells = [np.empty(0) for _ in range(width)]
        self._codes: list[dict[bytes, int]] = [{b"": 0} for _ in range(width)]

    def add(self, text: bytes, numbers: Floats) -> None:
        width = len(self._cells)
        require_host_memory(CHECKED_BYTES + 32 * len(text), f"more rows of {self._name}")
        by_column, start = numbers.reshape(-1, width).T, self._rows
        self._rows += by_column.shape[1]
        if self._rows > len(self._cells[0]):
            self._grow(start, 2 * self._rows)
        is_text = np.isnan(by_column)
        if is_text.any():
            marks = np.flatnonzero(np.frombuffer(text, np.uint8) == ord(BETWEEN))
            starts, ends = marks[:-2] + 1, marks[1:-1]
            is_text &= (ends > starts).reshape(-1, width).T
            for place in np.flatnonzero(is_text.any(axis=1)).tolist():
                cells = np.flatnonzero(is_text[place]) * width + place
                numbers[cells] = boxed(self._code(place, text, starts[cells], ends[cells]))
        for column, values in zip(self._cells, by_column, strict=True):
            column[start : self._rows] = values

    def _code(self, place: int, text: bytes, starts: Indices, ends: Indices) -> Indices:
        codes, bounds = self._codes[place], zip(starts.tolist(), ends.tolist(), strict=True)
        return np.array([codes.setdefault(text[a:b].strip(), len(codes)) for a, b in bounds])

    def _grow(self, kept: int, rows: int) -> None:
        """Memory that is not yet written costs nothing."""
        for place, column in enumerate(self._cells):
            self._cells[place] = np.empty(rows)
            self._cells[place][:kept] = column[:kept]

    def finish(self) -> list[tuple[Floats, list[str]]]:
        texts = ([text.decode().strip() for text in codes] for codes in self._codes)
        return list(zip((cells[: self._rows] for cells in self._cells), texts, strict=True))


def read_columns(
    name: str, rows: Iterable[str], width: int, decimal: str | None
) -> list[tuple[Floats, list[str]]]:
    """Each row is `joined` from `width` cells."""
    columns, parsing = _Columns(name, width), deque[Future[tuple[bytes, Floats]]]()
    with database() as connection:
        try:
            for block in itertools.chain(_blocks(rows), [None]):
                if block:
                    task = partial(_parse, connection, block, decimal or ".")
                    parsing.append(workers("tables").submit(task, _THREADS))
                while len(parsing) > (_THREADS if block else 0):
                    columns.add(*parsing[0].result())
                    parsing.popleft()
        finally:
            wait(parsing)
    return columns.finish()
