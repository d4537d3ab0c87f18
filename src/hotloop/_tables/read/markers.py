"""What stands for a missing value: the usual words, and those of `--missing`."""

import functools
from dataclasses import dataclass

from hotloop._tables.read import numerals
from hotloop._tables.read.keys import KnownKeys, key_of
from hotloop._tables.read.table import folded

_LONGEST_USUAL = max(map(len, numerals.MISSING_VALUE))


@dataclass(frozen=True)
class Markers:
    """Its texts are `folded`."""

    words: frozenset[str]  # of `--missing`
    numbers: tuple[float, ...]  # those words that are numbers
    keys: frozenset[str]  # the words, and the numbers as categories spell them
    values: frozenset[str]  # of `--not-missing`

    def is_missing_value(self, text: str) -> bool:
        """Among numbers or dates, where no such word can be a value."""
        if len(text) > _LONGEST_USUAL and not self.words:
            return False
        return (word := folded(text)) in numerals.MISSING_VALUE or word in self.words

    def is_missing_category(self, key: str, known: KnownKeys) -> bool:
        """In a column of which a model has the `known` categories."""
        if not key or (self.keys and folded(key) in self.keys):
            return True
        if not self.is_missing_value(key):
            return False
        if (word := folded(key)) in self.values or word in known.folded:
            return False
        return word in numerals.MISSING or (len(known) > 1 and known.are_numbers == {True})


@functools.lru_cache(maxsize=64)
def markers_of(missing: tuple[str, ...], not_missing: tuple[str, ...] = ()) -> Markers:
    values = frozenset(map(folded, not_missing)) - {""}
    words = frozenset(map(folded, missing)) - values
    parsed = (numerals.parse_number(word.replace(",", "."), ".") for word in words)
    numbers = tuple(number for number in parsed if number is not None)
    keys = words | {key_of(word) for word in words if numerals.is_number(word)}
    return Markers(words, numbers, keys, values)
