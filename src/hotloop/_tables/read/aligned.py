"""Text whose columns are lined up with blanks, so that a cell may be empty or hold a blank."""

import itertools
import operator
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from hotloop._tables.read.heading import MOST_TITLE_ROWS, body_of

_TWO_NUMBERS = re.compile(r"(?:^|\s)[-+]?[0-9.,]*[0-9]\s+[-+]?[0-9.,]*[0-9](?:\s|$)|\S\s{3,}\S")
_MOST_CHARACTERS = 1 << 22


class Alignment:
    def __init__(self, spans: Sequence[tuple[int, int]]) -> None:
        cuts = [stop for _, stop in spans[:-1]]
        self._cells = operator.itemgetter(*map(slice, [0, *cuts], [*cuts, None]))
        self._gaps = operator.itemgetter(*(slice(cut, cut + 1) for cut in cuts))

    def split(self, line: str) -> Sequence[str] | None:
        """None if it does not keep to the columns."""
        if "".join(self._gaps(line)).strip():
            return None
        cells: Sequence[str] = self._cells(line)
        return cells


def find_alignment(lines: Sequence[str]) -> Alignment | None:
    """Only where splitting at each run of blanks would not do."""
    longest = max(map(len, lines))
    if (
        any('"' in line or "\t" in line for line in lines)
        or longest * len(lines) > _MOST_CHARACTERS
    ):
        return None
    letters = np.array([line.ljust(longest) for line in lines]).view(np.uint32)
    is_inked = letters.reshape(len(lines), -1) != ord(" ")
    for start in range(min(len(lines) - len(body_of(lines)), MOST_TITLE_ROWS) + 1):
        spans = _spans(is_inked[start:])
        if len(spans) < 2:
            continue
        alignment = Alignment(spans)
        rows = [[cell.strip() for cell in alignment.split(line) or ()] for line in lines[start:]]
        if all(rows[0][1:]) and not any(map(_TWO_NUMBERS.search, itertools.chain(*rows[1:]))):
            is_plain = all(
                row == line.split() for row, line in zip(rows, lines[start:], strict=True)
            )
            return None if is_plain else alignment
    return None


def _spans(is_inked: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """A word of the first line that has nothing below it belongs to the name beside it."""
    edges = np.flatnonzero(np.diff(is_inked.any(axis=0), prepend=False, append=False))
    has_data, spans = np.asarray(is_inked[1:].any(axis=0)), list[tuple[int, int]]()
    for start, stop in edges.reshape(-1, 2).tolist():
        is_next_word = bool(spans) and start == spans[-1][1] + 1
        if is_next_word and not (has_data[start:stop].any() and has_data[slice(*spans[-1])].any()):
            start = spans.pop()[0]
        spans.append((start, stop))
    return spans
