"""Dates, times of day and durations as people write them, in seconds."""

import contextlib
import datetime
import functools
import re

from hotloop._tables.read.options import DATE_ORDERS

DAY = 86_400
_EPOCH = datetime.date(1970, 1, 1).toordinal()
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name[:length]: number
    for number, name in enumerate(_MONTHS.split(), 1)
    for length in (3, 4, len(name))
}
# Hours ahead of UTC. CST and IST are not here, since each names several zones.
_ZONES = {
    **{"z": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "bst": 1, "cet": 1, "cest": 2},
    **{"eet": 2, "eest": 3, "msk": 3, "jst": 9, "kst": 9, "aest": 10, "aedt": 11},
    **{"edt": -4, "est": -5, "cdt": -5, "mdt": -6, "mst": -7, "pdt": -7, "pst": -8},
}
_CLOCK = (
    r"(?P<hour>[0-9]{1,2})(?::|\.(?=..\.))(?P<minute>[0-5][0-9])"
    r"(?:[:.](?P<second>[0-6][0-9](?:\.[0-9]+)?))? ?(?P<half>[ap]m)?"
    rf" ?(?:(?P<zone>{'|'.join(_ZONES)})|"
    r"(?P<ahead>[-+][0-9]{2}):?(?P<minutes_ahead>[0-9]{2})?)?"
)
_TIME = re.compile(_CLOCK)
_DATE_AND_TIME = re.compile(rf"(?P<date>.{{6,40}}?)(?:,? +|t| at ){_CLOCK}")
_YEAR_LAST = re.compile(r"(.*?) +([0-9]{1,2}:.*) ([0-9]{4})")  # as C's ctime writes it
_DURATION = re.compile(
    r"(?:(?P<days>-?[0-9]{1,9}) days?,? ?)?"
    r"(?:(?P<sign>[-+]?)(?P<hours>[0-9]{1,9}):([0-5][0-9]):([0-5][0-9](?:\.[0-9]+)?))?"
)
_COMPACT = re.compile(r"((?:19|20)[0-9]{2})([0-9]{2})([0-9]{2})")
_IN_DIGITS = re.compile(r"([0-9]{1,4})([-/.]) ?([0-9]{1,2})\2 ?([0-9]{1,4})")
_YEAR_AND_MONTH = re.compile(r"([12][0-9]{3})[-/]([0-9]{2})|([0-9]{1,2})/([12][0-9]{3})")
_WEEKDAY = re.compile(r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_ORDINAL = re.compile(r"(?<=[0-9])(?:st|nd|rd|th)\b")
_ZONE = re.compile(rf"[:.][0-9]+ ?(?:[ap]m)? ?(?:{'|'.join(_ZONES)}|[-+][0-9:]+)(?: [0-9]{{4}})?$")
_VERSION = re.compile(r"(?:[1-9][0-9]?|[0-9]{4})(?:\.[1-9][0-9]?){2}")
_EAST_ASIAN = str.maketrans("年月년월", "----", "日일")
_LONGEST = 80
FIRST_YEAR = 1969  # that two digits can mean, as POSIX has it


def parse_time(text: str) -> float | None:
    """Since midnight."""
    match = _TIME.fullmatch(text.lower())
    return _seconds(match) if match else None


def parse_duration(text: str) -> float | None:
    """25:10 is none, since it may be hours or minutes."""
    if not text or not (match := _DURATION.fullmatch(text.lower())):
        return None
    days, sign, hours, minutes, seconds = match.groups("0")
    clock = 3600 * int(hours) + 60 * int(minutes) + float(seconds)
    return int(days) * DAY + (-clock if sign == "-" else clock)


def duration_text(span: datetime.timedelta) -> str:
    return f"{span.days} days {datetime.timedelta(0, span.seconds, span.microseconds)}"


def parse_compact_date(number: float) -> float | None:
    """Such as 20240304."""
    match = _COMPACT.fullmatch(repr(number).removesuffix(".0"))
    return parse_date("-".join(match.groups())).get("ymd") if match else None


def has_points(text: str) -> bool:
    match = _IN_DIGITS.match(text)
    return match is not None and match[2] == "."


def may_be_version(text: str) -> bool:
    return bool(_VERSION.fullmatch(text))


def zone_of(text: str) -> str:
    """ "UTC" if it can be taken to that, "local" for a bare clock, and empty without a clock."""
    return "UTC" if _ZONE.search(text.lower()) else "local" if ":" in text else ""


def parse_date(text: str, first_year: int = FIRST_YEAR) -> dict[str, float]:
    """Since 1970 in UTC, for each order of day, month and year in which it is a date."""
    if len(text) > _LONGEST:
        return {}
    if (text := text.lower())[-5:-4] == " " and (match := _YEAR_LAST.fullmatch(text)):
        text = match.expand(r"\1 \3 \2")
    match = _DATE_AND_TIME.fullmatch(text)
    seconds = _seconds(match) if match else 0
    if seconds is None:
        return {}
    days = _days(match["date"] if match else text, first_year)
    return {order: day * DAY + seconds for order, day in days}


def _seconds(match: re.Match[str]) -> float | None:
    hour = int(match["hour"])
    if hour > (12 if match["half"] else 24):
        return None
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] == "pm")
    minutes = 60 * (hour - _ZONES[match["zone"] or "utc"]) + int(match["minute"])
    if ahead := match["ahead"]:
        minutes -= 60 * int(ahead) + int(ahead[0] + (match["minutes_ahead"] or "0"))
    return 60 * minutes + float(match["second"] or 0)


@functools.lru_cache(maxsize=1 << 16)
def _days(text: str, first_year: int) -> list[tuple[str, int]]:
    found = []
    for order, (year, month, day) in _readings(text).items():
        with contextlib.suppress(ValueError):
            if len(year) in (2, 4):
                full = int(year) if len(year) == 4 else first_year + (int(year) - first_year) % 100
                date = datetime.date(full, int(month), int(day))
                found.append((order, date.toordinal() - _EPOCH))
    return found


def _readings(text: str) -> dict[str, tuple[str, str | int, str]]:
    """(year, month, day) in each order."""
    if match := _IN_DIGITS.fullmatch(text.translate(_EAST_ASIAN).removesuffix(".")):
        a, _, b, c = match.groups()
        if len(a) == 4:
            return dict.fromkeys(DATE_ORDERS, (a, b, c))
        if match[2] == ".":  # with a short year, other orders would fit times and versions
            return {"dmy": (c, b, a)} | ({"mdy": (c, a, b)} if len(c) == 4 else {})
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
