"""Dates and times of day as people write them, in seconds."""

import contextlib
import datetime
import functools
import re

from hotloop._data.tables.options import DATE_ORDERS

DAY = 86_400
_EPOCH = datetime.date(1970, 1, 1).toordinal()
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name[:length]: number
    for number, name in enumerate(_MONTHS.split(), 1)
    for length in (3, 4, len(name))
}
_CLOCK = (
    r"(?P<hour>[0-9]{1,2})(?::|\.(?=..\.))(?P<minute>[0-5][0-9])"
    r"(?:[:.](?P<second>[0-6][0-9](?:\.[0-9]+)?))? ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt|(?P<ahead>[-+][0-9]{2}):?(?P<minutes_ahead>[0-9]{2})?)?"
)
_TIME = re.compile(_CLOCK)
_DATE_AND_TIME = re.compile(rf"(?P<date>.{{6,40}}?)(?:,? +|t){_CLOCK}")
_IN_DIGITS = re.compile(r"([0-9]{1,4})([-/.]) ?([0-9]{1,2})\2 ?([0-9]{1,4})")
_YEAR_AND_MONTH = re.compile(r"([12][0-9]{3})[-/]([0-9]{2})|([0-9]{1,2})/([12][0-9]{3})")
_WEEKDAY = re.compile(r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_ORDINAL = re.compile(r"(?<=[0-9])(?:st|nd|rd|th)\b")
_LONGEST = 80


def parse_time(text: str) -> float | None:
    """Since midnight."""
    match = _TIME.fullmatch(text.lower())
    return _seconds(match) if match else None


def parse_date(text: str) -> dict[str, float]:
    """Since 1970 in UTC, for each order of day, month and year in which it is a date."""
    if len(text) > _LONGEST:
        return {}
    match = _DATE_AND_TIME.fullmatch(text := text.lower())
    seconds = _seconds(match) if match else 0
    if seconds is None:
        return {}
    return {order: day * DAY + seconds for order, day in _days(match["date"] if match else text)}


def _seconds(match: re.Match[str]) -> float | None:
    hour = int(match["hour"])
    if hour > (12 if match["half"] else 24):
        return None
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] == "pm")
    minutes = 60 * hour + int(match["minute"])
    if ahead := match["ahead"]:
        minutes -= 60 * int(ahead) + int(ahead[0] + (match["minutes_ahead"] or "0"))
    return 60 * minutes + float(match["second"] or 0)


@functools.lru_cache(maxsize=1 << 16)
def _days(text: str) -> list[tuple[str, int]]:
    found = []
    for order, (year, month, day) in _readings(text).items():
        with contextlib.suppress(ValueError):
            if len(year) in (2, 4):  # as POSIX has it, 69 is 1969 and 68 is 2068
                full = int(year) if len(year) == 4 else 1969 + (int(year) - 69) % 100
                found.append(
                    (order, datetime.date(full, int(month), int(day)).toordinal() - _EPOCH)
                )
    return found


def _readings(text: str) -> dict[str, tuple[str, str | int, str]]:
    """(year, month, day) in each order."""
    if match := _IN_DIGITS.fullmatch(text):
        a, _, b, c = match.groups()
        if len(a) == 4:
            return dict.fromkeys(DATE_ORDERS, (a, b, c))
        if match[2] == ".":  # nobody puts the month first with points, but 1.2.10 is a version
            return {"dmy": (c, b, a)} if len(c) == 4 or len(a + b) == 4 else {}
        return {"dmy": (c, b, a), "mdy": (c, a, b), "ymd": (a, b, c)}
    if match := _YEAR_AND_MONTH.fullmatch(text):
        return dict.fromkeys(DATE_ORDERS, (match[1] or match[4], match[2] or match[3], "1"))
    words = re.findall(r"[a-z]+|[0-9]+|[^-/., ]", _ORDINAL.sub("", _WEEKDAY.sub("", text, count=1)))
    months = [_MONTH_NUMBERS[word] for word in words if word in _MONTH_NUMBERS]
    digits = [word for word in words if word.isascii() and word.isdigit() and len(word) <= 4]
    if len(months) != 1 or len(digits) != len(words) - 1:
        return {}
    if len(digits) == 1 and len(digits[0]) == 4:
        digits.append("1")
    if len(digits) != 2:
        return {}
    year, day = digits if len(digits[0]) == 4 else digits[::-1]
    return dict.fromkeys(DATE_ORDERS, (year, months[0], day))
