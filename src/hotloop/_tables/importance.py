"""How much a model relies on each of a table's columns: by permutation (Breiman, 2001)."""

from collections.abc import Callable, Sequence

import numpy as np

from hotloop._model.arrays import Array
from hotloop._tables.encode.column_codes import ColumnCode

_FEWEST_ROWS, _MOST_ROWS = 2000, 10_000  # fewer are shuffled several times
_MOST_VALUES = 2 * 10**9  # that all columns' turns go through


def importances(
    codes: Sequence[ColumnCode], x: Array, y: Array, error: Callable[[Array, Array], float]
) -> dict[str, float]:
    """What `error` rises by when a column's cells are shuffled among the rows. The most first."""
    generator = np.random.default_rng(0)
    affordable = max(100, _MOST_VALUES // (x.shape[1] * len(codes)))
    repeats = -(-min(_FEWEST_ROWS, affordable) // len(x))
    rows = generator.permutation(len(x))[: min(_MOST_ROWS, affordable)]
    others = np.concatenate([generator.permutation(rows) for _ in range(repeats)])
    rows = np.tile(rows, repeats)
    sample, targets, start, rises = x[rows], y[rows], 0, {}
    usual = error(sample, targets)
    for code in (code for code in codes if code.kind != "target"):
        own, start = slice(start, start + code.width), start + code.width
        sample[:, own] = x[others, own]
        rises[code.name] = error(sample, targets) - usual if code.width else 0.0
        sample[:, own] = x[rows, own]
    return most_first(rises)


def most_first(values: dict[str, float]) -> dict[str, float]:
    return dict(sorted(values.items(), key=lambda item: -item[1]))
