"""What a column looks like: numbers, dates, times of day, durations or categories."""

import math
from collections import Counter
from collections.abc import Callable

import numpy as np

from hotloop._tables.read import dates, numerals
from hotloop._tables.read.keys import PADDED
from hotloop._tables.read.table import Column, Floats

_MOST_EXAMINED_TEXTS = 5000
_NEARLY_ALL = 0.8
_FEW = 10


def apparent_kind(column: Column, numbers: Floats, is_missing: Callable[[str], bool]) -> str:
    """A column that is nearly all numbers is one of numbers, so that a typo is an error."""
    texts, numbers = column.texts, numbers[~np.isnan(numbers)]
    counts = np.bincount(column.text_rows()[1], minlength=len(texts)).tolist()
    step = math.ceil(len(texts) / _MOST_EXAMINED_TEXTS)
    examined = zip(texts[::step], counts[::step], strict=True)
    present = {text: count * step for text, count in examined if not is_missing(text)}
    if _are_padded_codes(list(present), numbers):
        return "category"
    by_text, total = (
        {text: _kind_of(text) for text in present},
        len(numbers) + sum(present.values()),
    )
    if _are_quantities([text for text, kind in by_text.items() if kind == "text"], total // step):
        by_text |= {text: "number" for text in present if _word_unit(text)}
    kinds, words = Counter({"number": len(numbers)}), list(by_text.values()).count("text")
    for text, kind in by_text.items():
        kinds[kind] += present[text]
    others = total - kinds["number"]
    if kinds["number"] == len(numbers) and _are_compact_dates(numbers):
        kinds["date"] += len(numbers)
    if total and kinds["date"] and kinds["date"] + kinds["time"] >= _NEARLY_ALL * total:
        could_be_versions = present and all(map(dates.may_be_version, present))
        if could_be_versions and (
            len(present) <= 2 * _FEW or all(int(text.partition(".")[0]) <= 12 for text in present)
        ):
            return "version"
        is_clock = kinds["time"] > kinds["date"] and all(
            is_missing(text) or dates.parse_time(text) is not None for text in texts
        )
        return "time" if is_clock else "date"
    if total and kinds["time"] + kinds["duration"] >= _NEARLY_ALL * total:
        has_durations = kinds["duration"] or "duration" in map(_clock_kind, texts)
        is_scale = words and len(texts) <= _FEW  # "1 day", "2 days", "never"
        return "time" if not has_durations else "category" if is_scale else "duration"
    if not others:
        return "number" if total else "category"
    spelled = {*numbers[:_MOST_EXAMINED_TEXTS].tolist()}
    spelled |= {text for text, kind in by_text.items() if kind == "number"}
    has_fractions, proportion = bool((numbers != np.floor(numbers)).any()), kinds["number"] / total
    is_mostly = proportion >= _NEARLY_ALL or (
        words <= (_FEW if has_fractions else 2) and proportion >= 1 - _NEARLY_ALL
    )
    return "number" if is_mostly and (len(spelled) > _FEW or has_fractions) else "category"


def _are_padded_codes(texts: list[str], numbers: Floats) -> bool:
    """Many are codes only if they have one width, and more than a stray one is padded."""
    if not (widths := {len(text) for text in texts if PADDED.fullmatch(text)}):
        return False
    distinct, padded = np.unique(numbers), sum(bool(PADDED.fullmatch(text)) for text in texts)
    is_whole = not any(numerals.is_number(text) and not text.isdigit() for text in texts)
    if not (is_whole and (distinct >= 0).all() and (distinct == np.floor(distinct)).all()):
        return False
    has_width = {len(f"{number:.0f}") for number in (*distinct[:1], *distinct[-1:])} <= widths
    return len(distinct) <= 2 * _FEW or (has_width and padded > 1)


def _word_unit(text: str) -> str:
    number, unit = numerals.split_unit(text)
    return unit if unit and numerals.is_number(number) else ""


def _are_quantities(texts: list[str], rows: int) -> bool:
    """Such as 12 kg. Several units make them categories, as 10A and 10B are, if they repeat."""
    units = Counter(filter(None, map(_word_unit, texts)))
    if len(units) == 1:
        return units.total() > _FEW
    return 1 < len(units) <= 3 and units.total() > max(2 * _FEW, rows / 2)


def _are_compact_dates(numbers: Floats) -> bool:
    if not len(numbers) or dates.parse_compact_date(float(numbers[0])) is None:
        return False
    return None not in map(dates.parse_compact_date, np.unique(numbers).tolist())


def _kind_of(text: str) -> str:
    if numerals.is_number(text) or text.lower() in numerals.INFINITIES:
        return "number"
    return "date" if dates.parse_date(text) else _clock_kind(text)


def _clock_kind(text: str) -> str:
    if dates.parse_time(text) is not None and not _is_past_midnight(text):
        return "time"
    return "text" if dates.parse_duration(text) is None else "duration"


def _is_past_midnight(text: str) -> bool:
    return text.startswith("24") and (dates.parse_duration(text) or 0) > dates.DAY
