"""Encodes a few rows of plain cells one by one, as a server needs it.

The general path costs some NumPy calls a column, however few the rows. This one gives the same
inputs. It gives up at any cell whose meaning depends on other cells, or that would be an error
or a warning, except for that of unseen categories.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hotloop._model.arrays import Array
from hotloop._tables.encode.column_codes import ColumnCode
from hotloop._tables.encode.encoder import TableEncoder
from hotloop._tables.encode.new_rows import MANY_ROWS, warn_of_unseen
from hotloop._tables.read import dates, numerals
from hotloop._tables.read.cells import LARGEST_EXACT
from hotloop._tables.read.conventions import telling_dates
from hotloop._tables.read.markers import Markers, markers_of
from hotloop._tables.read.typed import cell_text

MOST_ROWS = MANY_ROWS - 1  # of more, a column of unseen categories may be refused
_WHOLE = re.compile(r"-?[1-9][0-9]{0,14}|[0-9]{1,15}")
_DECIMAL = re.compile(r"-?[0-9]{1,20}(?:\.[0-9]{1,20}|e-[0-9]{1,2})?")
_DIGIT = re.compile(r"\d")


class _NotPlainError(Exception):
    pass


def _require(is_plain: object) -> None:
    if not is_plain:
        raise _NotPlainError


def plain_inputs(
    encoder: TableEncoder, columns: Mapping[str, Sequence[Any]], real: Any
) -> Array | None:
    """Of up to `MOST_ROWS` rows. None leaves them to the general path."""
    markers, unseen = markers_of(encoder.missing), {}
    x = np.zeros((len(next(iter(columns.values()))), encoder.width), real)
    try:
        for code, start in encoder.starts:
            _require(code.name in columns)
            out = x[:, start : start + code.width]
            if code.kind == "category":
                unseen[code.name] = _write_categories(code, columns[code.name], markers, out)
            else:
                _write_measures(code, columns[code.name], markers, out)
    except _NotPlainError:
        return None
    warn_of_unseen(unseen)
    return x


def _text(cell: Any) -> str:
    text = cell_text(cell).strip()
    _require(text.isprintable() and "  " not in text and text != numerals.UNCALCULATED)
    return text


def _write_categories(code: ColumnCode, cells: Sequence[Any], markers: Markers, out: Array) -> int:
    """Returns how many were unseen."""
    unseen = 0
    for row, text in enumerate(map(_text, cells)):
        if _WHOLE.fullmatch(text):
            _require(float(text) not in markers.numbers)
        elif _DIGIT.search(text):  # other numbers depend on the column's decimal mark
            _require(text[-1].isalpha() or not numerals.is_number(text))
        if markers.is_missing_category(text, code.keys):
            _require(code.has_flag)
            out[row, -1], place = 1, -1
        elif (place := code.keys.place(text)) < 0:
            _require(numerals.is_number(text) in code.keys.are_numbers)
            unseen += 1
        if code.is_embedded:
            out[row, 0] = place + 1
        elif place >= 0:
            out[row, place] = 1
        else:
            out[row, : len(code.shares)] = code.shares
    return unseen


def _write_measures(code: ColumnCode, cells: Sequence[Any], markers: Markers, out: Array) -> None:
    values, bounds = [_measure(code, cell, markers) for cell in cells], code.bounds
    if bounds is None or (len(values) > 1 and bounds.other_unit(np.array(values))):
        raise _NotPlainError
    for row, value in enumerate(values):
        if math.isnan(value):
            _require(code.has_flag)
            out[row, -1] = 1
            continue
        drawn_in = value
        if not max(bounds.low, bounds.least) <= value <= min(bounds.high, bounds.most):
            _require(code.kind != "number" or not len(bounds.beyond(np.array([value]))))
            (drawn_in,) = bounds.apply(np.array([value]))
        out[row, 0] = (drawn_in - code.mean) / code.std
        for index, period in enumerate(code.periods):
            angle = value % period * (2 * math.pi / period)
            out[row, 2 * index + 1], out[row, 2 * index + 2] = np.sin(angle), np.cos(angle)


def _measure(code: ColumnCode, cell: Any, markers: Markers) -> float:
    """NaN if it is missing."""
    if code.kind == "number" and type(cell) in (float, int, np.float64, np.int64):
        number = cell
    elif markers.is_missing_value(text := _text(cell)):
        return math.nan
    elif code.kind == "number":
        _require(_DECIMAL.fullmatch(text) and numerals.form_of(text) not in numerals.DOUBTFUL)
        number = float(text)
    else:
        return _seconds(code, text)
    _require(not abs(number) >= LARGEST_EXACT and number not in markers.numbers)
    _require(code.unit != "%")
    return float(number)


def _seconds(code: ColumnCode, text: str) -> float:
    if code.kind == "date":
        readings = dates.parse_date(text, code.first_year)
        seconds = None if telling_dates({text: readings}) else readings.get("ymd")
    else:
        seconds = (dates.parse_time if code.kind == "time" else dates.parse_duration)(text)
    if seconds is None or (code.unit is not None and dates.zone_of(text) not in ("", code.unit)):
        raise _NotPlainError
    return seconds
