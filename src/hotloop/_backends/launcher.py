"""A step on one small batch after another, with all that stays the same prepared once."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotloop._backends.records import RUN, field_offset

ROWS, DATASET_ROWS, BATCH_SIZE, DIVERGED, OVERFLOWED, SOURCES = (
    field_offset(RUN, name) // 8
    for name in ("rows", "dataset_rows", "batch_size", "diverged", "overflowed", "sources")
)


class Port(NamedTuple):
    """One of a graph's arrays, of (rows, width) values of the type that its kernels take.

    `bounds` has three rows: each column's least value, its greatest, and 1 if it must be whole.
    """

    source: str
    width: int
    dtype: np.dtype[Any]
    is_result: bool = False
    bounds: NDArray[Any] | None = None
    is_placed: bool = False  # each call brings an array on the device
    copied_from: np.dtype[Any] | None = None  # that array's type, unless kernels read it in place


class Outcome(Enum):
    DONE = auto()
    REFUSED = auto()  # a value was out of bounds, and nothing has changed
    STOPPED = auto()  # by such a value or by its loss. Only the gradients have changed
    OVERFLOWED = auto()  # in the update, which still counts


class Launcher(ABC):
    arrays: list[NDArray[Any] | None]  # on the host, for each port that is not placed
    totals: Sequence[float]  # of the last step, if it trains or has ids to check
    checks_first = False  # so that a value out of bounds is REFUSED, and not STOPPED

    @abstractmethod
    def configure(self, record: NDArray[Any]) -> None:
        """Takes the seed and the settings of later steps from a `RUN` record."""

    @abstractmethod
    def launch(self, rows: int, given: Sequence[Any]) -> Outcome:
        """Runs a step and waits for it. `given` has a `View` at the index of each placed port."""
