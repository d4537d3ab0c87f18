"""Numbers as people write them, and the words for a missing value."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

MISSING = frozenset(["", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "?", "\\n"])
# These may well be categories, and are missing only among numbers or dates.
MISSING_VALUE = MISSING | {"none", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}"}
# Among words these may be North America, sodium or a name, unless spelled as programs write them.
ALSO_WORDS = re.compile("(?!NaN|nan|NaT)(?i:na|nan|nat)")
INFINITIES = frozenset(sign + word for sign in ("", "+", "-") for word in ("inf", "infinity"))
UNCALCULATED = "=formula"  # stands for one whose value a workbook does not hold

# A number's form is the decimal mark that it needs, or one of these.
BARE, POINT_OR_THOUSANDS, COMMA_OR_THOUSANDS = "950", "1.234", "1,234"
MARKS = frozenset(".,")
DOUBTFUL = frozenset([POINT_OR_THOUSANDS, COMMA_OR_THOUSANDS])
# Makes most digits alike, and keeps the form. 2 may still end a unit, as in m2.
SHAPE = str.maketrans("13456789", "22222222")

_SYMBOL = r"(?:[A-Z]{1,3}\$|[$£¥€฿\u20a0-\u20c0])"
_CURRENCY = f"{_SYMBOL}?"
_GROUPING = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_SIGN = "[-+\N{MINUS SIGN}]?"
# Before a number, other letters make it a code, such as INV 1200. After it, any word is a unit.
_CURRENCY_WORDS = (
    "aed|ars|aud|brl|cad|chf|clp|cny|cop|czk|dkk|egp|eur|gbp|hkd|huf|idr|ils|inr|jpy|kes|krw|mxn"
    "|myr|ngn|nok|nzd|php|pkr|pln|ron|rub|sar|sek|sgd|thb|try|twd|uah|usd|vnd|zar|fr|kr|ksh|rm|rp|rs"
    r"|zł|kč|r(?= |[0-9 ,]+[.,][0-9]{2}$)|(?-i:[A-Z]{3})(?= [-0-9 ,.']+[.,][0-9]{2}\)?$)"
)
_WORD_UNIT = re.compile(
    rf"(?i:^[-+(]?({_CURRENCY_WORDS})\.?)(?=\s*[-(0-9])|(?<=[0-9)])(?![eE][23])\s?"
    r"((?:sq\.? |[°‰/]|[^\W\d_])(?:[^\W\d_]|[/.°]){0,9}[23²³]?)(?=\)?$)"
)
_LETTER = re.compile(r"[^-0-9., $€£%]")
_SIGN_UNIT = re.compile(f"{_SYMBOL}|%")


def _pattern(mark: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{thousands}{_GROUPING}][0-9]{{3}})+"
    in_lakhs = rf"[1-9][0-9]?(?:[{thousands}][0-9]{{2}})+,[0-9]{{3}}"
    return re.compile(
        rf"(?:(?P<sign>{_SIGN}){_CURRENCY}\s*|{_CURRENCY}\s*(?P<late>{_SIGN}))"
        rf"(?P<whole>{grouped}|{in_lakhs}|[0-9]+|(?=[{mark}][0-9]))(?:[{mark}](?P<part>[0-9]*))?"
        rf"(?P<power>[eE][-+]?[0-9]+)?\s?(?:(?P<percent>%)|{_CURRENCY})"
    )


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_UNGROUPED = str.maketrans("", "", _GROUPING + ".,")
_FULL_WIDTH = {code + 0xFEE0: code for code in b"0123456789+-.,%"}
# As accountants write a negative amount, and zero.
_IN_BRACKETS = re.compile(rf"({_CURRENCY})\s*\( ?([^()]+?) ?\) ?({_CURRENCY})")
_DASH = re.compile(rf"{_SYMBOL}\s*[-\N{{EN DASH}}]|[-\N{{EN DASH}}]\s*{_SYMBOL}")
_NO_CENTS = re.compile(r"(?<=[0-9])[.,]--?(?![0-9])")
_LATE_MINUS = re.compile(r"^([0-9., ]*[0-9])-$")
_LONGEST = 400


def _plain(text: str) -> str:
    """In ASCII's digits. 12,- has no cents, and 12.50- is negative."""
    text = text if text.isascii() else text.translate(_FULL_WIDTH)
    return _LATE_MINUS.sub(r"-\1", _NO_CENTS.sub("", text)) if "-" in text[1:] else text


def _match(text: str, mark: str) -> re.Match[str] | None:
    if len(text) > _LONGEST:
        return None
    text = _plain(text)
    if ")" in text and (negative := _IN_BRACKETS.fullmatch(text)):
        text = "-" + "".join(negative.groups())
    return _PATTERNS[mark].fullmatch("0" if _DASH.fullmatch(text) else text)


def split_unit(text: str) -> tuple[str, str]:
    """`text` in a form that `parse_number` takes, and its currency, percent sign or other unit."""
    sign = "".join(_SIGN_UNIT.findall(text)[:1])
    word = len(text) <= _LONGEST and _LETTER.search(text) and _WORD_UNIT.search(text)
    if not word or (sign and word[1]):
        return text, sign
    if word[1]:
        return f"{text[: word.start(1)]}${text[word.end() :]}", word[1].upper()
    unit = unicodedata.normalize("NFKC", word[2]).rstrip(".")
    is_currency = re.fullmatch(_CURRENCY_WORDS, unit.lower())
    singular = unit.removesuffix("s") if len(unit) > 2 else unit
    unit = unit.upper() if is_currency else singular
    return text[: word.start()] + text[word.end() :], sign + unit


def is_currency(unit: str) -> bool:
    return bool(re.fullmatch(f"{_SYMBOL}|(?i:{_CURRENCY_WORDS})", unit))


def parse_number(text: str, mark: str) -> float | None:
    if not (match := _match(text, mark)):
        return None
    digits = f"{match['whole'].translate(_UNGROUPED)}.{match['part'] or 0}{match['power'] or ''}"
    number = float(digits) / (100 if match["percent"] else 1)
    if not math.isfinite(number):
        return None
    return number if (match["sign"] or match["late"] or "+") == "+" else -number


def is_number(text: str) -> bool:
    return bool(_match(text, ".") or _match(text, ","))


def form_of(text: str) -> str | None:
    """None if it is no number."""
    with_point = _match(text := _plain(text), ".")
    if "," not in text and "." not in text:
        return BARE if with_point else None
    if not (with_comma := _match(text, ",")) or not with_point:
        return "." if with_point else "," if with_comma else None
    if with_point["power"]:  # nobody marks thousands before an exponent
        return "." if "." in text else ","
    return POINT_OR_THOUSANDS if "." in text else COMMA_OR_THOUSANDS


def commonest_mark(texts: Iterable[str]) -> str:
    marked = [text for text in texts if "," in text or "." in text]
    if not any("," in text for text in marked):
        return "."
    forms = Counter(map(form_of, marked))
    return "," if forms[","] > forms["."] else "."


def without_mark(number: float) -> str:
    """For a number that was never text, and so reads the same with either decimal mark."""
    digits, _, power = repr(float(number)).removesuffix(".0").partition("e")
    whole, _, part = digits.partition(".")
    return f"{whole}{part}e{int(power or 0) - len(part)}" if part or power else whole
