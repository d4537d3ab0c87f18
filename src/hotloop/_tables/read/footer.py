"""Rows that sum up the others, and so are no data."""

import functools
import math
import re
from collections.abc import Callable, Set
from dataclasses import replace
from typing import Any

import numpy as np

from hotloop._data.wording import quoted
from hotloop._tables.read import numerals
from hotloop._tables.read.table import Column, Floats, Table, folded

_MOST_ROWS = 12
_MANY_SUMMANDS = 8
_SEARCHED_ROWS, _SEARCHED_COLUMNS = 2000, 20
_TOTAL = r"(?:grand |sub-?)?tota+l[es]?|sum(?:me|a|ma)?|somme|gesamt\w*|итого|合[計计]|总计"
_STATISTICS: dict[str, Callable[[Floats], Any]] = {
    "average|avg|mean|mittelwert|durchschnitt|moyenne|promedio": np.mean,
    "median": np.median,
    "min(?:imum)?": np.min,
    "max(?:imum)?": np.max,
    "count": len,
    r"std?\.?(?: ?dev)?|sd|standard deviation": functools.partial(np.std, ddof=1),
}


def without_footer(table: Table, categories: Set[str] = frozenset()) -> Table:
    """A row that begins with one of a model's `categories` is data."""
    values = functools.cache(_values)
    _refuse_subtotals(table)
    rows = range(max(len(table) - _MOST_ROWS, 1), len(table))
    rows_after = (row for row in rows if _label(table, row) not in categories)
    if (end := next((row for row in rows_after if _sums_up(table, row, values)), None)) is None:
        return table
    for row in range(end + 1, len(table)):
        is_note = all(np.isnan(values(column)[row]) for column in table.columns)
        is_named = re.search("|".join([_TOTAL, *_STATISTICS]), _label(table, row))
        if not (is_note or is_named or _sums_up(table, row, values, end)):
            problem = "but its row sums up others, and data follows it. Remove that row"
            raise table.fault(_filled(table, end)[0], end, problem)
    shown = quoted(_filled(table, end)[0].shown(end))
    for column in table.columns:
        column.cells = column.cells[:end]
        used = set(np.unique(column.text_rows()[1]).tolist())
        column.texts = [text * (code in used) for code, text in enumerate(column.texts)]
    note = f"Left out the summary from {table.where(end)}: {shown}."
    return replace(table, length=end, notes=[*table.notes, note])


def _filled(table: Table, row: int) -> list[Column]:
    return [each for each in table.columns if folded(each.shown(row)) not in numerals.MISSING_VALUE]


def _label(table: Table, row: int) -> str:
    cells = (folded(column.shown(row)[:80]).rstrip(": ") for column in table.columns)
    return next((cell for cell in cells if cell not in numerals.MISSING_VALUE), "")


def _values(column: Column, rows: slice = slice(None)) -> Floats:
    """NaN for what is no number."""
    part = replace(column, cells=column.cells[rows])
    values, (places, codes) = part.cells.copy(), part.text_rows()
    used, codes = np.unique(codes, return_inverse=True)
    bare = (numerals.split_unit(column.texts[code])[0] for code in used.tolist())
    marks = (column.mark, ".,".replace(column.mark, ""))
    readings = ((numerals.parse_number(text, mark) for mark in marks) for text in bare)
    found = [next((number for number in each if number is not None), None) for each in readings]
    values[places] = np.array(found, float)[codes]
    return values


def _is_near(computed: float, written: float) -> bool:
    return math.isclose(computed, written, rel_tol=1e-4) or written == round(computed, 2)


def _sums_up(
    table: Table, row: int, values: Callable[[Column], Floats], end: int | None = None
) -> bool:
    """A label alone is not enough, since Max and Total are also names."""

    def above(column: Column) -> Floats:
        some = values(column)[: end or row]
        return np.asarray(some[~np.isnan(some)])

    def equals(column: Column, statistic: Callable[[Floats], Any], fewest: int = 1) -> bool:
        some = above(column)
        return len(some) >= fewest and _is_near(float(statistic(some)), values(column)[row])

    def is_new() -> bool:
        return all(_label(table, other) != label for other in range(min(row, _SEARCHED_ROWS)))

    label = _label(table, row)
    numbers = (
        column for column in table.columns if abs(_values(column, slice(row, row + 1))[0]) > 0
    )
    if re.search(rf"\b(?:{_TOTAL})\b", label):
        is_bare = re.fullmatch(_TOTAL, label) and len(_filled(table, row)) < len(table.columns)
        is_bare = is_bare and is_new()
        return bool(is_bare) or any(equals(column, np.sum) for column in numbers)
    for name, statistic in _STATISTICS.items():
        if re.fullmatch(name, label) and is_new():
            matches = [equals(column, statistic, _MANY_SUMMANDS) for column in numbers]
            return bool(matches) and all(matches)
    summands = 0
    for column in numbers:
        if equals(column, np.sum) and abs(values(column)[row]) > np.abs(above(column)).max():
            summands += int(np.count_nonzero(above(column))) - 1
        elif not equals(column, np.mean):
            return False
    return summands >= _MANY_SUMMANDS


def _refuse_subtotals(table: Table) -> None:
    """Two rows that each hold the sum of the three or more before them, whatever their labels."""

    def next_sum(values: Floats, start: int, summands: int) -> int | None:
        some = values[start:]
        is_sum = np.isclose(np.cumsum(some)[2:-1], some[3:], rtol=1e-9, atol=0)
        is_sum &= np.cumsum(some > 0)[2:-1] >= summands
        is_sum &= some[3:] > 1.001 * np.maximum.accumulate(np.abs(some))[2:-1]
        return start + 3 + int(is_sum.argmax()) if is_sum.any() else None

    for column in table.columns[-_SEARCHED_COLUMNS:] if len(table) >= _MANY_SUMMANDS else ():
        values = np.nan_to_num(_values(column, slice(_SEARCHED_ROWS)))
        # Among a few distinct values, such as counts, chance gives short sums.
        summands = 3 if len(np.unique(values)) > len(values) / 2 else _MANY_SUMMANDS
        first = next_sum(values, 0, summands)
        if first and next_sum(values, first + 1, summands):
            problem = "the sum of the rows above it. Remove the subtotals between the rows of data"
            raise table.fault(column, first, problem)
