"""What the cells of a single row mean, where that takes more than a glance.

The general path reads such a cell as a column of its own, and its answer is remembered. Numbers
and dates seldom repeat, so the usual ones go straight to the `conventions` that it would ask.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from hotloop._tables.encode.column_codes import ColumnCode, measured
from hotloop._tables.encode.encoder import TableEncoder
from hotloop._tables.read import conventions, dates, numerals
from hotloop._tables.read.markers import markers_of
from hotloop._tables.read.meaning import Cells, Neighbours
from hotloop._tables.read.options import DATE_ORDERS, Reading
from hotloop._tables.read.typed import cell_text, read_frame

_T = TypeVar("_T")
_MOST_REMEMBERED, _LONGEST_REMEMBERED = 256, 100  # cells of a column; characters of a cell
# What `read_columns` may cast; and of that, what it gives the same form as `form_of` does.
_CASTABLE = re.compile(r"[-+.,0-9eE]+")
_USUAL = re.compile(r"[-+]?(?:[0-9]+|(?:0|[1-9][0-9]*)(?:[.,][0-9]+)+)(?:[eE][-+][0-9]{1,2})?")


def remember(code: ColumnCode, key: tuple[Any, ...], text: str, meaning: _T) -> _T:
    if len(text) <= _LONGEST_REMEMBERED:
        if len(code.memo) >= _MOST_REMEMBERED:
            code.memo.clear()
        code.memo[key] = meaning
    return meaning


class LoneRow(Neighbours):
    """Its columns are each other's neighbours. A cell that is refused raises an `InputError`."""

    def __init__(self, encoder: TableEncoder, columns: Mapping[str, Sequence[Any]]) -> None:
        super().__init__()
        self._encoder, self._columns = encoder, columns
        self._markers = markers_of(encoder.missing)
        self._questions = 0  # that cells have asked of their neighbours

    def key(self, code: ColumnCode) -> str:
        """Of a category. It is empty if the cell is missing."""
        return self._read(code, "key", lambda cells: "".join(cells.categories[1]))

    def measure(self, code: ColumnCode) -> float:
        """NaN if it is missing."""
        text, value = self._text(code), None
        if text.isprintable() and not self._markers.is_missing_value(text):
            value = self._number(code, text) if code.kind == "number" else self._date(code, text)
        if value is not None:
            return value
        return self._read(code, "measure", lambda cells: float(measured(cells, code.kind)[0]))

    def _text(self, code: ColumnCode) -> str:
        return cell_text(self._columns[code.name][0]).strip()

    def _read(self, code: ColumnCode, what: str, ask: Callable[[Cells], _T]) -> _T:
        """By the general path. What the other cells have settled holds for this row alone."""
        encoder, cell = self._encoder, self._columns[code.name][0]
        key = what, encoder.missing, encoder.decimal, type(cell), (text := cell_text(cell))
        known: _T | None = code.memo.get(key)
        if known is not None:
            return known
        before = self._questions
        meaning = ask(self._cells(code, cell))
        return remember(code, key, text, meaning) if self._questions == before else meaning

    def _cells(self, code: ColumnCode, cell: Any) -> Cells:
        table = read_frame("the data", [code.name], [[cell]], Reading())
        (cells,) = self._encoder._cells(
            table, {code.name: table.columns[0]}, Reading(), None
        ).values()
        cells.neighbours = self
        return cells

    def _trained(self, code: ColumnCode) -> conventions.Trained | None:
        key = "trained", self._encoder.missing, self._encoder.decimal
        return code.memo.get(key) or remember(code, key, "", self._cells(code, None).trained)

    def _number(self, code: ColumnCode, text: str) -> float | None:
        """None unless it is a usual one, in the unit of training."""
        form = _usual_form(code, text)
        bare, unit = (text, "") if code.unit is None else numerals.split_unit(text)
        if form is None or unit != (code.unit or ""):
            return None
        mark: str | None = "," if form == "," else "."
        if form in numerals.DOUBTFUL:
            trained = self._trained(code)
            mark = conventions.settled_mark(
                {form}, [text], self.marks, None, trained, lambda: [bare]
            )
        number = numerals.parse_number(bare, mark) if mark else None
        return math.nan if number in self._markers.numbers else number

    def _date(self, code: ColumnCode, text: str) -> float | None:
        """None unless it is one whose order is settled, in the zone of training."""
        if code.kind != "date" or not (telling := _telling(code, text)):
            return None
        orders = conventions.possible_orders(telling, lambda: self.date_orders, code.date_order)
        if conventions.open_date(telling, orders) or dates.zone_of(text) not in ("", code.unit):
            return None
        return telling[text].get(orders[0])

    def _codes(self, kind: str) -> list[ColumnCode]:
        return [code for code, _ in self._encoder.starts if code.kind == kind]

    @property
    def marks(self) -> set[str]:
        self._questions += 1
        return self._marks

    @functools.cached_property
    def _marks(self) -> set[str]:
        forms = set[str]()
        for code in self._codes("number"):
            if type(self._columns[code.name][0]) in (float, int):  # which have no spelling
                continue
            text = self._text(code)
            if self._markers.is_missing_value(text) or not (form := _usual_form(code, text)):
                forms |= self._read(code, "forms", lambda cells: cells.forms)
            else:
                forms.add(form)
        return forms & numerals.MARKS

    @property
    def date_orders(self) -> set[str]:
        self._questions += 1
        return self._date_orders

    @functools.cached_property
    def _date_orders(self) -> set[str]:
        tellings = (_telling(code, self._text(code)) for code in self._codes("date"))
        return set(DATE_ORDERS).intersection(*map(conventions.fitting_orders, tellings))


def _telling(code: ColumnCode, text: str) -> conventions.DateReadings:
    return conventions.telling_dates({text: dates.parse_date(text, code.first_year)})


def _usual_form(code: ColumnCode, text: str) -> str | None:
    if len(text) > _LONGEST_REMEMBERED:
        return None
    return _form_of_shape(text.translate(numerals.SHAPE), code.unit is not None)


@functools.lru_cache(maxsize=4096)
def _form_of_shape(shape: str, has_units: bool) -> str | None:
    if _CASTABLE.fullmatch(shape) and not _USUAL.fullmatch(shape):
        return None
    return numerals.form_of(numerals.split_unit(shape)[0] if has_units else shape)
