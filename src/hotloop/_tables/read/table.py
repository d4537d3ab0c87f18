"""What every reader of tables returns."""

import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotloop._data.wording import quoted
from hotloop._errors import FileError, InputError
from hotloop._tables.read.numerals import BARE

MOST_COLUMNS = 100_000
NO_HEADER = "It has no header, so columns go by their order. If it has one, pass --header."
Floats = NDArray[np.float64]
Indices = NDArray[Any]
_UNMARKED = re.compile(r"(?<=[$£¥€])-?[0-9]+e-[0-9]+$|^-?[0-9]+e-[0-9]+(?=%$)")  # from a workbook
_QUIET_NAN = np.array(np.nan).view(np.int64)
_CODE_BITS = (1 << 32) - 1


def boxed(codes: Indices) -> Floats:
    return np.asarray(codes.astype(np.int64) | _QUIET_NAN).view(np.float64)


class Contents(NamedTuple):
    """As in a `Column`."""

    cells: Floats
    texts: list[str]
    mark: str = "."
    forms: frozenset[str] = frozenset()
    is_typed: bool = False
    is_categorical: bool = False


class Expected(list[str]):
    """The names that a header should have; and from a model, what else tells how a table is cut."""

    categories: frozenset[str] = frozenset()  # `folded`
    is_headerless: bool = False
    may_be_one_column: bool = False
    encoding: str | None = None
    answers_each_row: bool = False


@dataclass(eq=False)
class Column:
    """A cell is a number, or a NaN whose low bits say which of `texts` it is. The first is blank.

    So a column takes 8 bytes a row, whatever it holds and however late a word turns up in it.
    """

    name: str
    cells: Floats
    texts: list[str]
    mark: str = "."  # with which its plain numbers were read, on trial
    forms: frozenset[str] = frozenset()  # of those, up to the first that needs the mark
    is_typed: bool = False  # its source has nulls of its own, so no word stands for one
    is_categorical: bool = False  # by its type
    is_named: bool = True
    place: int = 0  # in the source

    @staticmethod
    def blank(name: str, rows: int) -> "Column":
        return Column(name, np.full(rows, np.nan), [""])

    def release(self) -> None:
        self.cells = np.empty(0)

    def text_rows(self) -> tuple[Indices, Indices]:
        """The rows that are no plain number, and their places in `texts`."""
        rows = np.flatnonzero(np.isnan(self.cells))
        return rows, self.cells[rows].view(np.int64) & _CODE_BITS

    def shown(self, row: int) -> str:
        if np.isnan(cell := self.cells[row]):
            text = self.texts[int(cell.view(np.int64)) & _CODE_BITS]
            return _UNMARKED.sub(lambda digits: number_text(float(digits[0])), text)
        return number_text(float(cell))

    @property
    def is_empty(self) -> bool:
        return len(self.texts) == 1 and bool(np.isnan(self.cells).all())


@dataclass(frozen=True)
class Table:
    """It has at least one row. Columns that have neither a name nor a value are not in it."""

    name: str
    columns: list[Column]
    width: int  # of the source
    length: int
    # (place, rows) gives those cells as the source has them: its own objects, or their spelling.
    originals: Callable[[int, Indices], list[Any]]
    texts_at: Callable[[int], Iterable[str]]  # a place's cells, read once more
    lines: Indices | None = None  # each row's number in a file
    line_word: str = "row"
    separator: str | None = None
    notes: list[str] = field(default_factory=list)
    encoding: str | None = None  # of text that is not Unicode

    def __len__(self) -> int:
        return self.length

    @property
    def has_header(self) -> bool:
        return any(column.is_named for column in self.columns)

    def spell_out(self, column: Column, even_if_whole: bool = False) -> None:
        """Turns its plain numbers back into text, where their values do not tell enough."""
        if column.forms - {BARE} or (column.forms and even_if_whole):
            codes = {"": 0}
            texts = itertools.islice(self.texts_at(column.place), len(self))
            cells = [codes.setdefault(text.strip(), len(codes)) for text in texts]
            column.cells, column.texts = boxed(np.array(cells)), list(codes)
            column.forms = frozenset()

    def where(self, row: int) -> str:
        return f"{self.line_word} {row + 1 if self.lines is None else self.lines[row]}"

    def fault(self, column: Column, row: int, problem: str) -> InputError:
        cell = f"{quoted(column.name)} has {quoted(column.shown(row))}"
        return InputError(f"{self.name}, {self.where(row)}: {cell}, {problem}")


def make_table(
    name: str,
    names: Sequence[str] | None,
    contents: Sequence[Contents],
    **details: Any,
) -> Table:
    columns, taken = list[Column](), set()
    for place, content in enumerate(contents):
        given = " ".join(names[place].split()) if names else ""
        unique = given or f"column {len(columns) + 1}"
        while unique in taken:
            unique += f" ({len(columns) + 1})"
        column = Column(unique, *content, bool(given), place)
        if given or not column.is_empty:
            columns.append(column)
            taken.add(unique)
    if not columns or not len(columns[0].cells):
        raise FileError(f"{name} has no rows of data")
    return Table(name, columns, len(contents), len(columns[0].cells), **details)


def require_few_columns(name: str, count: int) -> None:
    if count > MOST_COLUMNS:
        raise FileError(f"{name} has {count:,} columns; the limit is {MOST_COLUMNS:,}")


def folded(text: str) -> str:
    """What is left of it after NFKC, without letter case and padding."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def bare_name(name: str) -> str:
    """`folded`, and without the # that NumPy puts before a header."""
    return folded(name).removeprefix("# ")


def number_text(number: float) -> str:
    return repr(number + 0.0).removesuffix(".0")
