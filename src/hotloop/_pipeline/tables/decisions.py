"""Decides, from the training rows, what becomes of each column."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from hotloop._data.tables.dates import DAY
from hotloop._data.tables.meaning import Cells
from hotloop._data.tables.table import Floats, Indices
from hotloop._pipeline.encoder import Scaling
from hotloop._pipeline.tables.column_codes import ColumnCode, measured

MOST_CATEGORIES = 256
_PERIODS = {"year": 365.2425 * DAY, "week": 7.0 * DAY, "day": 1.0 * DAY}
_ORDERS = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
# Where no capital sets "id" apart, only the word before it tells an ID from a grid or a bid.
_IDENTIFIED = (
    "account|case|client|customer|device|employee|item|member|movie|order|passenger|patient|person"
    "|product|record|row|sample|session|shop|store|student|subject|transaction|user"
)
_ID_NAME = re.compile(
    rf"(?i:(?:^|[^a-z]|{_IDENTIFIED})(?:id|uuid)$|^id[^a-z]|^index$|^unnamed: 0$)|[a-z](?:Id|ID)$"
)
_YEARS = range(1500, 2200)
_FEW_CATEGORIES = 20
_MOST_ID_CATEGORIES = 50
_ROWS_A_CATEGORY = 2000  # one that is rarer than that is not worth an input
_FEWEST_ID_ROWS = 8
_LARGEST = 1e150


def unused(cells: Cells, why: str) -> ColumnCode:
    return ColumnCode(cells.column.name, "unused", why)


def decide(cells: Cells, rows: Indices, wanted: str | None) -> ColumnCode:
    """`wanted` is "number" or "category", if the user has said which."""
    kind = wanted or cells.kind
    if kind == "category":
        return _categories(cells, rows, is_wanted=bool(wanted))
    values = measured(cells, kind)[rows]
    present = values[~np.isnan(values)]
    missing = len(values) - len(present)
    if not len(present):
        return unused(cells, "empty")
    low, high = present.min(), present.max()
    if low == high and not missing:
        return unused(cells, "constant")
    if max(-low, high) > _LARGEST:
        row = int(rows[np.nanargmax(np.abs(values))])
        raise cells.table.fault(cells.column, row, f"which is beyond {_LARGEST:g}")
    if kind == "number" and not wanted and (code := _as_id(cells, rows, present)):
        return code
    scaling, periods = Scaling.fit(present[:, None]), _periods(kind, present)
    remarks = [_ORDERS[cells.date_order]] if cells.date_order else []
    remarks += [f"with its place in the {', '.join(periods)}"] * (kind == "date" and bool(periods))
    remarks += ["with a decimal comma"] * (cells.decimal == ",")
    has_fractions = kind == "number" and (cells.decimal or (present != np.floor(present)).any())
    return ColumnCode(
        cells.column.name,
        kind,
        "; ".join([*remarks, *_missing_remark(missing)]),
        scaling.mean[0],
        scaling.std[0],
        tuple(periods.values()),
        cells.date_order,
        has_flag=missing > 0,
        decimal=(cells.decimal or ".") if has_fractions else None,
        has_thousands=cells.has_thousands,
    )


def _missing_remark(missing: int) -> list[str]:
    return [f"{missing:,} missing, filled and flagged"] if missing else []


def _periods(kind: str, seconds: Floats) -> dict[str, float]:
    """Those that the training rows go round."""
    if kind != "date":
        return {"day": _PERIODS["day"]} if kind == "time" and np.ptp(seconds) else {}
    return {
        name: period
        for name, period in _PERIODS.items()
        if np.ptp(seconds) >= 0.9 * period and np.ptp(seconds % period)
    }


def _as_id(cells: Cells, rows: Indices, present: Floats) -> ColumnCode | None:
    """Whole numbers that are named as an ID, or that count the rows."""
    low, high, count = present.min(), present.max(), len(present)
    is_named = bool(_ID_NAME.search(cells.column.name))
    could_count = count >= _FEWEST_ID_ROWS and count - 1 <= high - low < 1.25 * len(cells.table)
    could_count &= not (_YEARS.start <= low and high < _YEARS.stop)
    if not (is_named or could_count) or (present != np.floor(present)).any():
        return None
    distinct = len(np.unique(present))
    if is_named and distinct <= min(_MOST_ID_CATEGORIES, count / 2):
        return _categories(cells, rows, is_wanted=True)
    return unused(cells, "an ID") if is_named or distinct == count else None


def _is_free_text(distinct: int, filled: int) -> bool:
    return distinct > max(_FEW_CATEGORIES, filled / 2) or distinct == filled >= _FEWEST_ID_ROWS


def _categories(cells: Cells, rows: Indices, is_wanted: bool) -> ColumnCode:
    free_text = unused(cells, "free text or an ID")
    # Before the work of comparing spellings, which matters only among a few.
    if not is_wanted and len(cells.column.texts) > max(_ROWS_A_CATEGORY, 0.9 * len(cells.table)):
        return free_text
    codes, keys = cells.categories
    missing, *counts = np.bincount(codes[rows] + 1, minlength=len(keys) + 1).tolist()
    seen = [place for place, count in enumerate(counts) if count]
    if len(seen) + bool(missing) < 2:
        return unused(cells, "constant" if seen else "empty")
    if not is_wanted and _is_free_text(len(seen), sum(counts)):
        return free_text
    least = 1 if len(seen) <= _FEW_CATEGORIES else max(2, math.ceil(len(rows) / _ROWS_A_CATEGORY))
    common = [place for place in seen if counts[place] >= least or is_wanted]
    kept = sorted(sorted(common, key=lambda place: -counts[place])[:MOST_CATEGORIES])
    if not kept:
        return free_text
    remarks = [f"{len(seen) - len(kept):,} rarer ones count as unknown"] * (len(kept) < len(seen))
    return ColumnCode(
        cells.column.name,
        "category",
        "; ".join([*remarks, *_missing_remark(missing)]),
        categories=tuple(keys[place] for place in kept),
        shares=tuple(counts[place] / len(rows) for place in kept),
        has_flag=missing > 0,
        decimal=cells.decimal,
        has_thousands=cells.has_thousands,
    )


def with_an_input(
    codes: list[ColumnCode], cells: Mapping[int, Cells], rows: Indices
) -> list[ColumnCode]:
    """Where x runs from 1 to n and there is nothing else, it is no ID."""
    if any(code.width for code in codes):
        return codes
    return [
        replace(decide(cells[place], rows, "number"), remark="the only input")
        if code.remark == "an ID" and not _ID_NAME.search(code.name)
        else code
        for place, code in enumerate(codes)
    ]
