"""Refuses (n,) with (n, 1) in an objective, where NumPy would pair every row with every other.

A batch never broadcasts so. Fixed rows, such as random points, get the same guard here. Inside a
module, which is also traced for a batch, a vector can only be meant for the columns.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from hotloop._graph.traced.nodes import Shape, ShapeError

_is_guarded = ContextVar("is_guarded", default=False)


@contextmanager
def guarded(is_guarded: bool) -> Iterator[None]:
    token = _is_guarded.set(is_guarded)
    try:
        yield
    finally:
        _is_guarded.reset(token)


def check(shapes: Iterable[Shape]) -> None:
    given = set(shapes) if _is_guarded.get() else set()
    for rows in (shape[0] for shape in given if len(shape) == 1):
        if rows and rows > 1 and (rows, 1) in given:
            raise ShapeError(
                f"shapes ({rows},) and ({rows}, 1) would broadcast to ({rows}, {rows}); add "
                "[:, None] to the first to go row by row, or [None, :] if that is meant"
            )
