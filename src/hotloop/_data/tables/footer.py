"""Rows at the foot of a table that sum up the others, and so are no data."""

import functools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from hotloop._data.tables import numerals
from hotloop._data.tables.table import Column, Floats, Table, folded
from hotloop._data.wording import quoted

_MOST_ROWS = 12
_FEWEST_SUMMANDS = 5
_TOTAL = r"(?:sub|zwischen|gesamt)?(?:tota+l[es]?|sum(?:me|a)?|somme|gesamt)|итого|合[計计]|总计"
_MEAN = "average|avg|mean|mittelwert|durchschnitt|moyenne|promedio"
_STATISTICS: dict[str, Callable[[Floats], Any]] = {
    _TOTAL: np.sum,
    _MEAN: np.mean,
    "median": np.median,
    "min(?:imum)?": np.min,
    "max(?:imum)?": np.max,
    "count": len,
    "std?(?: ?dev)?|sd": functools.partial(np.std, ddof=1),
}


def without_footer(table: Table) -> Table:
    rows = range(max(len(table) - _MOST_ROWS, 2), len(table))
    values = functools.cache(_values)
    if (end := next((row for row in rows if _sums_up(table, row, values)), None)) is None:
        return table
    for row in range(end + 1, len(table)):
        cells = list(_filled(table, row))
        has_numbers = any(_number(*cell) is not None for cell in cells)
        if has_numbers and not (_statistic(cells[0][1]) or _sums_up(table, row, values, end)):
            problem = "but its row sums up others, and data follows it. Remove that row"
            raise table.fault(next(_filled(table, end))[0], end, problem)
    note = f"Left out the summary from {table.where(end)}: {quoted(next(_filled(table, end))[1])}."
    for column in table.columns:
        column.cells = column.cells[:end]
        used = set(np.unique(column.text_rows()[1]).tolist())
        column.texts = [text * (code in used) for code, text in enumerate(column.texts)]
    return replace(table, length=end, notes=[*table.notes, note])


def _filled(table: Table, row: int) -> Iterator[tuple[Column, str]]:
    cells = ((column, column.shown(row)) for column in table.columns)
    return (cell for cell in cells if folded(cell[1]) not in numerals.MISSING_VALUE)


def _number(column: Column, text: str) -> float | None:
    bare = numerals.split_unit(text)[0]
    found = numerals.parse_number(bare, column.mark)
    return numerals.parse_number(bare, ".") if found is None else found


def _values(column: Column) -> Floats:
    values, (rows, codes) = column.cells.copy(), column.text_rows()
    values[rows] = np.array([_number(column, text) for text in column.texts], float)[codes]
    return values


def _statistic(label: str) -> str | None:
    """As "Total:", "Grand total" or "Total sales" name it."""
    label = folded(label[:40])
    named = (each for each in _STATISTICS if re.fullmatch(rf"(?:\w+ )?(?:{each})\b.*", label))
    return next(named, None)


def _sums_up(
    table: Table, row: int, values: Callable[[Column], Floats], end: int | None = None
) -> bool:
    """A label is not enough, since Max and Total are also names."""

    def above(column: Column) -> Floats:
        some = values(column)[: end or row]
        return np.asarray(some[~np.isnan(some)])

    def equals(column: Column, statistic: str) -> bool:
        number, some = values(column)[row], above(column)
        if len(some) < 2 or np.isnan(number):
            return False
        found = float(_STATISTICS[statistic](some))
        return math.isclose(found, number, rel_tol=1e-4) or number == round(found, 2)

    if not (first := next(_filled(table, row), None)):
        return False
    if not (statistic := _statistic(first[1])):
        cells = _filled(table, row)
        return (
            all(_number(*cell) is not None for cell in _filled(table, row))
            and all(equals(column, _TOTAL) or equals(column, _MEAN) for column, _ in cells)
            and any(
                np.count_nonzero(above(column)) >= _FEWEST_SUMMANDS and equals(column, _TOTAL)
                for column, _ in _filled(table, row)
            )
        )
    label, others = first[0], list(_filled(table, row))[1:]
    if any(_number(*cell) is None and cell[1] != numerals.UNCALCULATED for cell in others):
        return False
    rows, codes = label.text_rows()
    alike = [code for code, text in enumerate(label.texts) if _statistic(text) == statistic]
    for earlier in rows[np.isin(codes, alike) & (rows < (end or row))][:1].tolist():
        if statistic == _TOTAL and _sums_up(table, earlier, values):
            problem = "but its row sums up others. Remove the subtotals between the rows of data"
            raise table.fault(label, earlier, problem)
        return False
    matches = [equals(column, statistic) for column, _ in others if values(column)[row]]
    has_gaps = statistic in (_TOTAL, _MEAN) and len(others) < len(table.columns) - 1
    return has_gaps or (any(matches) and (statistic == _TOTAL or all(matches)))
