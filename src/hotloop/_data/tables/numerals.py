"""Numbers as people write them, and the words for a missing value."""

import math
import re
from collections import Counter
from collections.abc import Iterable

MISSING = frozenset(["", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "?", "\\n"])
# These may well be categories, and are missing only among numbers or dates.
MISSING_VALUE = MISSING | {"none", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}"}
INFINITIES = frozenset(sign + word for sign in ("", "+", "-") for word in ("inf", "infinity"))
UNCALCULATED = "=formula"  # stands for one whose value a workbook does not hold

# A number's form is the decimal mark that it needs, or one of these.
BARE, POINT_OR_THOUSANDS, COMMA_OR_THOUSANDS = "950", "1.234", "1,234"
MARKS = frozenset(".,")
DOUBTFUL = frozenset([POINT_OR_THOUSANDS, COMMA_OR_THOUSANDS])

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
_IN_BRACKETS = re.compile(rf"({_CURRENCY}) ?\( ?([^()]+?) ?\) ?({_CURRENCY})")


def _match(text: str, mark: str) -> re.Match[str] | None:
    if ")" in text and (negative := _IN_BRACKETS.fullmatch(text)):  # as accountants write it
        text = "-" + "".join(negative.groups())
    return _PATTERNS[mark].fullmatch(text)


def parse_number(text: str, mark: str) -> float | None:
    if not (match := _match(text, mark)):
        return None
    digits = f"{match['whole'].translate(_UNGROUPED)}.{match['part'] or 0}{match['power'] or ''}"
    number = float(digits) / (100 if match["share"] else 1)
    if not math.isfinite(number):
        return None
    return number if (match["sign"] or match["late"] or "+") == "+" else -number


def is_number(text: str) -> bool:
    return bool(_match(text, ".") or _match(text, ","))


def form_of(text: str) -> str | None:
    """None if it is no number."""
    with_point = _match(text, ".")
    if "," not in text and "." not in text:
        return BARE if with_point else None
    if not (with_comma := _match(text, ",")) or not with_point:
        return "." if with_point else "," if with_comma else None
    if with_point["power"]:  # nobody marks thousands before an exponent
        return "." if "." in text else ","
    return POINT_OR_THOUSANDS if "." in text else COMMA_OR_THOUSANDS


def commonest_mark(texts: Iterable[str]) -> str:
    forms = Counter(form_of(text) for text in texts if "," in text or "." in text)
    return "," if forms[","] > forms["."] else "."


def without_mark(number: float) -> str:
    """For a number that was never text, and so reads the same with either decimal mark."""
    digits, _, power = repr(float(number)).removesuffix(".0").partition("e")
    whole, _, part = digits.partition(".")
    return f"{whole}{part}e{int(power or 0) - len(part)}" if part or power else whole
