"""What a column's cells mean: numbers, dates, times of day or categories."""

import math
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from hotloop._data.tables import dates, numerals
from hotloop._data.tables.options import DATE_ORDERS, Reading
from hotloop._data.tables.table import Column, Floats, Indices, Table, folded, number_text, quoted

Kind = Literal["number", "date", "time", "text"]
_MOST_EXAMINED_TEXTS = 5000
_NEARLY_ALL = 0.8
_FEW_NUMBERS = 10
_ROWS_A_STRAY = 1000  # a rarer unreadable cell gets a warning, and a commoner one an error


def key_of(value: object) -> str:
    """The same for all spellings of a category. One letter keeps its case, as in an alphabet."""
    text = " ".join(str(value).split())
    if not (text.isascii() and text.lstrip("-").isdigit() and len(text) > 15):
        number = numerals.parse_number(text, ".") if "," not in text and " " not in text else None
        if number is not None and text[-1] in ".0123456789" and text[0] in "+-.0123456789":
            return number_text(number)
    return text if len(text) == 1 else text.casefold()


def find_key(places: dict[str, int], key: str) -> int:
    """-1 if it is not there."""
    return places.get(key, places.get(key.swapcase(), -1))


@dataclass
class Cells:
    """`fallback` has the choices made in training, for where a column cannot tell."""

    table: Table
    column: Column
    reading: Reading
    fallback: Reading = field(default_factory=Reading)
    cure: str = ""  # a further way out of a cell that is of the wrong kind
    date_order: str | None = None  # once `dates` has had to choose one
    decimal: str | None = None  # likewise
    _has_warned: bool = False

    @cached_property
    def _markers(self) -> frozenset[str]:
        return frozenset(map(folded, (*self.reading.missing, *self.fallback.missing)))

    @cached_property
    def _marker_numbers(self) -> list[float]:
        found = (numerals.parse_number(m.replace(",", "."), ".") for m in self._markers)
        return [number for number in found if number is not None]

    def _is_missing(self, text: str, usual: frozenset[str] = numerals.MISSING_VALUE) -> bool:
        return (key := folded(text)) in usual or key in self._markers

    def _plain_numbers(self) -> Floats:
        """A copy."""
        cells = self.column.cells
        if not self._marker_numbers:
            return cells.copy()
        return np.where(np.isin(cells, self._marker_numbers), np.nan, cells)

    def kind(self) -> Kind:
        """A column that is nearly all numbers is one of numbers, so that a typo is an error."""
        texts, numbers = self.column.texts, self._plain_numbers()
        numbers, codes = numbers[~np.isnan(numbers)], self.column.text_rows()[1]
        counts = np.bincount(codes, minlength=len(texts))
        step = math.ceil(len(texts) / _MOST_EXAMINED_TEXTS)
        kinds, words = Counter({"number": len(numbers)}), 0
        spelled = set(numbers[:_MOST_EXAMINED_TEXTS].tolist())
        for text, count in zip(texts[::step], counts[::step].tolist(), strict=True):
            if not self._is_missing(text):
                kinds[kind := _kind_of(text)] += count * step
                words += kind == "text"
                spelled |= {text} if kind == "number" else set()
        total, others = kinds.total(), kinds["text"] + kinds["date"] + kinds["time"]
        if total and kinds["date"] and kinds["date"] + kinds["time"] >= _NEARLY_ALL * total:
            is_clock = kinds["time"] > kinds["date"] and all(
                self._is_missing(text) or dates.parse_time(text) is not None for text in texts
            )
            return "time" if is_clock else "date"
        if total and kinds["time"] >= _NEARLY_ALL * total:
            return "time"
        if not others:
            has_words = any(not self._is_missing(text, numerals.MISSING) for text in texts[:99])
            return "text" if has_words and not total else "number"
        is_measured = len(spelled) > _FEW_NUMBERS or bool((numbers != np.floor(numbers)).any())
        share = kinds["number"] / total
        is_mostly = share >= _NEARLY_ALL or (words <= 2 and share >= 1 - _NEARLY_ALL)
        return "number" if is_measured and is_mostly else "text"

    def _converted(self, parse: Callable[[str], float | None], what: str) -> Floats:
        """With NaN for what is missing."""
        values, (rows, codes) = self._plain_numbers(), self.column.text_rows()
        is_wrong = np.zeros(len(values), bool) if what == "a number" else ~np.isnan(values)
        parsed = [math.nan if self._is_missing(t) else parse(t) for t in self.column.texts]
        is_wrong[rows] = np.array([each is None for each in parsed])[codes]
        values[rows] = np.array(parsed, float)[codes]
        if count := int(is_wrong.sum()):
            self._report_strays(int(is_wrong.argmax()), count, what)
            values[is_wrong] = np.nan
        return values

    def _report_strays(self, row: int, count: int, what: str) -> None:
        marker, more = quoted(self.column.shown(row)), f", nor are {count - 1:,} more" * (count > 1)
        problem = f"which is not {what}{more}"
        cures = f"Correct it, or pass --missing {marker} if it stands for a missing value"
        if count * _ROWS_A_STRAY > len(self.table):
            raise self.table.fault(self.column, row, f"{problem}. {cures}{self.cure}")
        if not self._has_warned:
            self._has_warned = True
            fault = self.table.fault(self.column, row, f"{problem}; taken as missing. {cures}")
            warnings.warn(str(fault), stacklevel=1)

    def _first_row(self, text: str) -> int:
        rows, codes = self.column.text_rows()
        return int(rows[(codes == self.column.texts.index(text)).argmax()])

    @property
    def has_decimal_commas(self) -> bool:
        cells = self.column.cells
        is_comma_table = self.table.decimal == "," and bool((cells > np.floor(cells)).any())
        return is_comma_table or (self.decimal == "," and any("," in t for t in self.column.texts))

    def numbers(self) -> Floats:
        """Not cached like the other kinds, which would double a large table's memory."""
        mark = self._decimal_mark()
        values = self._converted(lambda text: numerals.parse_number(text, mark), "a number")
        for marker in self._marker_numbers:
            values[values == marker] = np.nan
        return values

    def _decimal_mark(self) -> str:
        texts = [text for text in self.column.texts if "," in text or "." in text]
        marks = numerals.decimal_marks(texts)
        if self.reading.decimal or len(marks) == 1:
            self.decimal = self.reading.decimal or marks.pop()
            return self.decimal
        if marks or not texts:
            return self.table.decimal or "."
        cells = self.column.cells
        own = "." if (cells > np.floor(cells)).any() else None
        mark = self.table.decimal or own or self.fallback.decimal
        unclear = [
            t for t in texts if "," in t and numerals.is_number(t) and not self._is_missing(t)
        ]
        if unclear and not mark:
            raise self.table.fault(
                self.column,
                self._first_row(unclear[0]),
                "whose comma may mark decimals or thousands. Pass --decimal , or --decimal .",
            )
        self.decimal = mark if unclear else None
        return mark or "."

    @cached_property
    def times(self) -> Floats:
        return self._converted(dates.parse_time, "a time of day")

    @cached_property
    def dates(self) -> Floats:
        readings = {text: dates.parse_date(text) for text in self.column.texts}
        order = self._order({text: each for text, each in readings.items() if each})
        what = f"a date in the order {order}" if self.date_order else "a date"
        return self._converted(lambda text: readings[text].get(order), what)

    def _order(self, readings: dict[str, dict[str, float]]) -> str:
        """The year goes first in two digits only where nothing else fits."""
        telling = {t: r for t, r in readings.items() if len(r) < 3 or len(set(r.values())) > 1}
        if not telling:
            return DATE_ORDERS[0]
        fits = Counter(order for each in telling.values() for order in each)
        best = [order for order in DATE_ORDERS if fits[order] == max(fits.values())]
        best = [self.fallback.dates] if self.fallback.dates in best else best
        best = [self.reading.dates] if self.reading.dates else best
        if "dmy" in best and "mdy" in best:
            for text, each in telling.items():
                if each.get("dmy") != each.get("mdy"):
                    raise self.table.fault(
                        self.column,
                        self._first_row(text),
                        "and nothing shows whether the day or the month comes first. "
                        "Pass --dates dmy or --dates mdy",
                    )
        self.date_order = best[0]
        return self.date_order

    @cached_property
    def categories(self) -> tuple[Indices, list[str]]:
        """Each row's place among the sorted keys, or -1 if it is missing."""
        numbers, (rows, text_codes) = self._plain_numbers(), self.column.text_rows()
        is_number = ~np.isnan(numbers)
        found, number_codes = np.unique(numbers[is_number], return_inverse=True)
        texts = self.column.texts
        keys = [None if self._is_missing(t, numerals.MISSING) else key_of(t) for t in texts]
        keys += map(number_text, found.tolist())
        ordered = sorted({key for key in keys if key is not None}, key=_sorting)
        places = {key: place for place, key in enumerate(ordered)}
        codes = np.zeros(len(numbers), np.intp)
        codes[rows], codes[is_number] = text_codes, number_codes + len(texts)
        return np.array([-1 if key is None else places[key] for key in keys])[codes], ordered


def _kind_of(text: str) -> Kind:
    if numerals.is_number(text) or text.lower() in numerals.INFINITIES:
        return "number"
    if dates.parse_date(text):
        return "date"
    return "text" if dates.parse_time(text) is None else "time"


def _sorting(key: str) -> tuple[int, float, str, str]:
    """Numbers come first, by their values."""
    number = numerals.parse_number(key, ".")
    return (1, 0, key.casefold(), key) if number is None else (0, number, key, key)
