"""Look-up tables of a column's spellings, for a runtime that can only put ASCII in lower case.

A model keeps its categories case-folded, so the spellings that fold to them are listed here.
Each one's meaning is that which `predict` gives it.
"""

import itertools
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hotloop._tables.encode.column_codes import ColumnCode
from hotloop._tables.read import numerals
from hotloop._tables.read.keys import TRUTHS, key_of
from hotloop._tables.read.markers import markers_of

UNKNOWN, MISSING = 0, -1  # a category is its position from 1
# These keep the tables small for long names, and for categories by the thousand.
_MOST_PADDINGS, _PADDINGS_A_COLUMN = 100, 40_000
_MOST_COMBINATIONS = 81
_FEWEST_COMBINATIONS = 16
_COMBINATIONS_A_COLUMN = 200_000
_WORD = re.compile(r"((?:[^\W\d_]|[\u0300-\u036f])+)")
_DECIMAL = re.compile(r"(-?)([0-9]+)(?:\.([0-9]+))?")
_FOLDED_LETTERS = {"ss": "ß", "\N{GREEK SMALL LETTER MU}": "\N{MICRO SIGN}"}


class Spellings(NamedTuple):
    """What is in neither is `UNKNOWN`."""

    exact: dict[str, int]  # these come first
    lowered: dict[str, int]  # for a text whose ASCII letters are in lower case


def spellings_of(code: ColumnCode, missing: tuple[str, ...]) -> Spellings:
    markers, known = markers_of(missing), code.keys

    def meaning(text: str, ignores_case: bool) -> int:
        key = text if text in known else key_of(text, code.decimal or ".")
        is_missing = markers.is_missing_category(key, known)
        return MISSING if is_missing else known.place(key, ignores_case) + 1

    words = [*known, *missing, *sorted({*markers.keys, *numerals.MISSING_VALUE, *TRUTHS})]
    most = min(_MOST_COMBINATIONS, max(_FEWEST_COMBINATIONS, _COMBINATIONS_A_COLUMN // len(known)))
    paddings, texts = min(_MOST_PADDINGS, _PADDINGS_A_COLUMN // len(known)), list[str]()
    for word in words:
        forms = list(dict.fromkeys((*_cased(word, most), *_numerals(word, code))))
        texts += [*forms, *itertools.islice(_padded(forms), paddings)]
    exact, lowered = dict[str, int](), dict[str, int]()
    for text in dict.fromkeys(texts):
        lower = text.encode().lower().decode()
        if lower not in lowered:
            lowered[lower] = meaning(text, ignores_case=True)
        if (own := meaning(text, ignores_case=False)) != lowered[lower]:
            exact[text] = own
    return Spellings(exact, {text: place for text, place in lowered.items() if place != UNKNOWN})


def _cased(key: str, most: int) -> Iterator[str]:
    """Each word in lower case, capitalised, or in upper case; and composed or not."""
    yield key
    if key.isascii() and "ss" not in key:
        return
    parts = [_word_forms(part) for part in _WORD.split(key)]
    if math.prod(map(len, parts)) > most:  # then without single words in upper case
        parts = [[form for form in forms if not _is_shouted(form)] or forms for forms in parts]
    combined = map("".join, itertools.islice(itertools.product(*parts), most))
    for text in (key.capitalize(), key.title(), key.upper(), *combined):
        yield from (unicodedata.normalize(form, text) for form in ("NFC", "NFD"))


def _is_shouted(word: str) -> bool:
    return len(word) > 1 and word.isupper()


def _word_forms(word: str) -> list[str]:
    """Case folding also turns ß into ss, and a final sigma into the usual one."""
    lower = [word, word[:-1] + word.upper().lower()[-1:]]
    for folded, letter in _FOLDED_LETTERS.items():
        starts = [match.start() for match in re.finditer(f"(?={folded})", word)]
        lower += [word[:start] + letter + word[start + len(folded) :] for start in starts]
        lower.append(word.replace(folded, letter))
    forms = [*lower, *map(str.capitalize, lower), word.upper()]
    # Forms that differ only in ASCII's case are one.
    return list({form.encode().lower(): form for form in reversed(forms)}.values())[::-1]


def _numerals(key: str, code: ColumnCode) -> Sequence[str]:
    """As programs and the training table write the number."""
    if not (match := _DECIMAL.fullmatch(key)):
        return ()
    sign, whole, part = match.groups("")
    bare, mark = whole.lstrip("0") or "0", code.decimal or "."
    thousands = "," if mark == "." else "."
    wholes = [whole, bare]
    wholes += [re.sub(r"\B(?=(...)+$)", thousands, bare)] * code.has_thousands
    parts = [part, part.rstrip("0"), part.ljust(1, "0"), part.ljust(2, "0")]
    return [
        sign + digits + (point + fraction if fraction else "")
        for digits, point, fraction in itertools.product(wholes, (".", mark), parts)
    ]


def _padded(texts: Sequence[str]) -> Iterator[str]:
    """With one blank too many, as in files with a blank after each comma; and then with two."""
    for count, text in itertools.product((1, 2), texts):
        gaps = (0, len(text), *(match.start() for match in re.finditer(" ", text)))
        for places in map(sorted, itertools.combinations(gaps, count)):
            yield " ".join(text[a:b] for a, b in itertools.pairwise([0, *places, len(text)]))
