"""The ways in which commands print."""

import io
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TextIO

from hotloop._model.arrays import Array
from hotloop._terminal import printable, printable_lines

_CELLS_AT_ONCE = 1 << 18
# What a spreadsheet would run: text that starts like a formula, and is not just a number.
# Some strip spaces first, and some take the full-width signs too.
_FORMULA = re.compile(r"(?![-+][0-9.]*\Z)(\s*[-+=@\uff0d\uff0b\uff1d\uff20]|[\t\r\n])")
# Before Python 3.13, `csv` leaves a carriage return unquoted if lines end in a line feed alone.
# Some spreadsheets also split at semicolons and tabs.
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]|\A\Z')


def say(message: str) -> None:
    """Remarks go to standard error, so that standard output holds only the result."""
    print(printable_lines(message), file=sys.stderr)


def print_json(result: Mapping[str, Any]) -> None:
    """JSON has no NaN or infinity, so those become null."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(plain, value))
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(plain(result)))


def print_csv(columns: dict[str, Array]) -> None:
    """A terminal is shown control characters as escapes. A pipe or a file gets the text itself."""
    is_terminal = sys.stdout.isatty()
    if isinstance(sys.stdout, io.TextIOWrapper) and not is_terminal:
        sys.stdout.reconfigure(encoding="utf-8", newline="")
    write_csv(sys.stdout, columns, printable if is_terminal else _encodable)


def _encodable(text: str) -> str:
    """The bytes of a file name that is not UTF-8 become escapes."""
    return text.encode(errors="backslashreplace").decode()


def write_csv(
    file: TextIO, columns: dict[str, Array], escape: Callable[[str], str] = _encodable
) -> None:
    def text_cells(texts: Iterable[str]) -> Iterable[str]:
        return (_text_cell(escape(text)) for text in texts)

    def cells(column: Array) -> Iterable[str]:
        texts = column.astype(str).tolist()
        return texts if column.dtype.kind in "buif" else text_cells(texts)

    file.write(",".join(text_cells(columns)) + "\n")
    step = max(1, _CELLS_AT_ONCE // len(columns))
    for start in range(0, len(next(iter(columns.values()))), step):
        block = (cells(column[start : start + step]) for column in columns.values())
        file.writelines(",".join(row) + "\n" for row in zip(*block, strict=True))


def _text_cell(text: str) -> str:
    text = f"'{text}" if _FORMULA.match(text) else text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
