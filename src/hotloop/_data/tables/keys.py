"""What the spellings of a category or a label have in common."""

import re
from collections.abc import Iterable

from hotloop._data.tables import numerals
from hotloop._data.tables.table import number_text

_LAST_ZEROS = re.compile(r"[.,][0-9]*[1-9](0+)\Z")
_PADDED_FRACTION = re.compile(r"-?[0-9]+\.[0-9]+0")


def key_of(value: object, mark: str | None = None) -> str:
    """`mark` settles 1,234 and 1.234, which without it are fractions.

    One letter keeps its case, as in an alphabet; and a fraction its last zeros, as in version 1.10.
    """
    text = " ".join(str(value).split())
    is_long = text.isascii() and text.lstrip("-").isdigit() and len(text) > 15
    if text and not is_long and text[-1] in ".0123456789" and text[0] in "+-.0123456789":
        form = numerals.form_of(text) or ""
        own = mark if mark and form in numerals.DOUBTFUL else "," if "," in form else "."
        if (number := numerals.parse_number(text, own)) is not None:
            key, zeros = number_text(number), _LAST_ZEROS.search(text)
            return key + zeros[1] if zeros and "." in key and "e" not in key else key
    return text if len(text) == 1 else text.casefold()


def _loosened(key: str) -> str:
    if len(key) == 1:
        return key.casefold()
    return key.rstrip("0") if _PADDED_FRACTION.fullmatch(key) else key


def find_keys(known: Iterable[str], keys: Iterable[str]) -> list[int]:
    """Each one's place, or -1. A letter's case and last zeros count only if both are known."""
    exact = {key: place for place, key in enumerate(known)}
    loose = {_loosened(key): place for key, place in reversed(exact.items())}
    return [exact[key] if key in exact else loose.get(_loosened(key), -1) for key in keys]


def sorting(key: str) -> tuple[int, float, str, str]:
    """Numbers come first, by their values."""
    number = numerals.parse_number(key, ".")
    return (1, 0, key.casefold(), key) if number is None else (0, number, key, key)
