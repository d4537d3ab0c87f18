"""CSV, TSV and aligned text, gzipped or not."""

import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from hotloop._data.dataset import MOST_UNPACKED_BYTES
from hotloop._data.tables.cells import BETWEEN
from hotloop._data.tables.dialect import sniff, split_lines
from hotloop._data.tables.heading import MOST_TITLE_ROWS
from hotloop._data.tables.options import WHITESPACE, Reading
from hotloop._data.tables.rows import Row, Rows, read_rows, take_sample
from hotloop._data.tables.table import Expected, Table
from hotloop._errors import FileError
from hotloop._files import accessing

LONGEST_LINE = 1 << 23
_CHARACTERS_AT_ONCE = 1 << 20
_UNREADABLE = re.compile(f"[\0{BETWEEN}\udc80-\udcff]")
INAPPLICABLE = ("sheet",)


def read_text(path: Path, reading: Reading, expected: Expected) -> Table:
    reading.refuse("a text file", *INAPPLICABLE)
    name = str(path)
    with closing(_lines(path, reading)) as lines:
        sample = [line for _, line in take_sample(lines, lambda line: not line.strip(' \t,;|"'))]
    if not sample:
        raise FileError(f"{name} has no rows of data")
    uncommented = [line for _, line in _uncommented(enumerate(sample), "# ")]
    dialect = sniff(name, uncommented, reading, expected)
    # Before a cell without quotes, it may as well begin a name such as "# of rooms".
    comment = "# " if dialect.separator == WHITESPACE else '# "'

    def rows() -> Rows:
        with closing(_lines(path, reading)) as lines:
            yield from split_lines(name, _uncommented(lines, comment), dialect)

    return read_rows(name, "line", rows, reading, expected, dialect.separator)


def _uncommented(lines: Iterator[Row], start: str) -> Iterator[Row]:
    """NumPy writes a header as a comment."""
    first = itertools.islice(lines, MOST_TITLE_ROWS)
    blanked = ((n, f" {line[1:]}" if line.startswith(start) else line) for n, line in first)
    return itertools.chain(blanked, lines)


def _lines(path: Path, reading: Reading) -> Rows:
    """Numbered, and without their ends."""
    opened: Any = gzip.open if path.suffix.lower() == ".gz" else open
    count, size, rest, skipped = 0, 0, "", reading.skip or 0
    try:
        with accessing(path, "read"), opened(path, "rb") as file:
            encoding = reading.encoding or json.detect_encoding(file.peek(4)[:4])  # by its mark
            stream = io.TextIOWrapper(file, encoding, "surrogateescape")
            while (part := stream.read(_CHARACTERS_AT_ONCE)) or rest:
                text = rest + (part or "\n")
                text = text if size else text.removeprefix("\N{BYTE ORDER MARK}")
                size += len(part)
                _require_text(path, text, count, encoding)
                *lines, rest = text.split("\n")
                if len(rest) > LONGEST_LINE or size > MOST_UNPACKED_BYTES:
                    raise FileError(
                        f"{path}, line {count + len(lines) + 1} is past the limits: "
                        f"{LONGEST_LINE:,} characters a line, and {MOST_UNPACKED_BYTES >> 30} GiB"
                    )
                first = max(0, skipped - count)
                yield from enumerate(lines[first:], count + first + 1)
                count += len(lines)
    except (EOFError, zlib.error) as error:
        raise FileError(f"{path} is damaged or cut short after line {count}: {error}") from None
    except UnicodeError:
        raise FileError(
            f"{path} is not {encoding} text after line {count}; pass --encoding"
        ) from None


def _require_text(path: Path, text: str, lines_before: int, encoding: str) -> None:
    is_plain = text.isascii() and "\0" not in text and BETWEEN not in text
    if not is_plain and (match := _UNREADABLE.search(text)):
        line = lines_before + text.count("\n", 0, match.start()) + 1
        raise FileError(
            f"{path}, line {line} is not {encoding.removesuffix('-sig')} text. If it is text, pass "
            "its --encoding, such as cp1252 for Excel's Western CSV, or save it as UTF-8"
        )
