"""Numbers as people write them, and the words for a missing value."""

import math
import re
from collections.abc import Iterable

MISSING = frozenset(["", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "?", "\\n"])
# These may well be categories, and are missing only among numbers or dates.
MISSING_VALUE = MISSING | {"none", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}"}
INFINITIES = frozenset(sign + word for sign in ("", "+", "-") for word in ("inf", "infinity"))

_CURRENCY = "[$£¥€₹]?"
_GROUPING = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_SIGN = "[-+\N{MINUS SIGN}]?"


def _pattern(mark: str, thousands: str) -> re.Pattern[str]:
    whole = rf"[1-9][0-9]{{0,2}}(?:[{thousands}{_GROUPING}][0-9]{{3}})+|[0-9]+|(?=[{mark}][0-9])"
    return re.compile(
        rf"(?:(?P<sign>{_SIGN}){_CURRENCY} ?|{_CURRENCY} ?(?P<late>{_SIGN}))(?P<whole>{whole})"
        rf"(?:[{mark}](?P<part>[0-9]*))?(?P<power>[eE][-+]?[0-9]+)?\s?(?:(?P<share>%)|{_CURRENCY})"
    )


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_UNGROUPED = str.maketrans("", "", _GROUPING + ".,")


def parse_number(text: str, mark: str) -> float | None:
    if not (match := _PATTERNS[mark].fullmatch(text)):
        return None
    digits = f"{match['whole'].translate(_UNGROUPED)}.{match['part'] or 0}{match['power'] or ''}"
    number = float(digits) / (100 if match["share"] else 1)
    if not math.isfinite(number):
        return None
    return number if (match["sign"] or match["late"] or "+") == "+" else -number


def is_number(text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern in _PATTERNS.values())


def decimal_marks(texts: Iterable[str]) -> set[str]:
    """Those that one of the texts needs, to be a number. 1,234 needs neither."""
    needed: set[str] = set()
    for text in texts:
        if "," in text or "." in text:
            marks = [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(text)]
            needed.update(marks if len(marks) == 1 else ())
    return needed
