"""What the readers return."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from hotloop._data.large_arrays import large_array
from hotloop._errors import InputError

# What a file may unpack to. Its header is checked against this before anything is allocated.
MOST_UNPACKED_BYTES = 64 << 30


@dataclass(frozen=True)
class Part:
    """Rows, with their targets if the file has them. `name` says where they are from."""

    name: str
    x: NDArray[Any]
    y: NDArray[Any] | None
    files: Sequence[str] = ()  # that the rows were decoded from, if they were

    def __post_init__(self) -> None:
        if self.x.ndim == 0 or self.x.size == 0:
            raise InputError(f"{self.name} is empty: its inputs have shape {self.x.shape}")
        if self.x.dtype.kind not in "buif":
            raise InputError(f"the inputs in {self.name} are {self.x.dtype}, not real numbers")
        if self.y is not None and self.y.shape[:1] != self.x.shape[:1]:
            raise InputError(
                f"{self.name} has {len(self.x):,} rows of inputs, "
                f"but targets of shape {self.y.shape}"
            )

    @property
    def targets(self) -> NDArray[Any]:
        if self.y is None:
            raise InputError(f"{self.name} has inputs but no targets, which this needs")
        return self.y

    def take(self, rows: NDArray[np.intp]) -> "Part":
        files = [self.files[row] for row in rows] if self.files else ()
        if self.x.ndim < 3 or not self.x.flags.c_contiguous:
            return Part(self.name, self.x[rows], self.targets[rows], files)
        x = large_array((len(rows), *self.x.shape[1:]), self.x.dtype, f"the images of {self.name}")
        np.take(self.x, rows, 0, x, mode="clip")  # any mode but "raise" writes straight into it
        return Part(self.name, x, self.targets[rows], files)


def as_rows(x: NDArray[Any]) -> NDArray[Any]:
    """A list of numbers is a column: one feature a row."""
    return x[:, None] if x.ndim == 1 else x


class _MayHaveTargets(Protocol):
    @property
    def y(self) -> NDArray[Any] | None: ...


_Part = TypeVar("_Part", bound=_MayHaveTargets, covariant=True)


@dataclass(frozen=True)
class Dataset(Generic[_Part]):
    """`validation` and `test` are the parts that the data's makers set aside, if they did.

    `holds_pixels` is for formats that can only hold images, with values from 0 to 255.
    """

    main: _Part
    validation: _Part | None = None
    test: _Part | None = None
    holds_pixels: bool = False

    @property
    def to_predict(self) -> _Part:
        return self.test or self.validation or self.main

    @property
    def to_score(self) -> _Part:
        """Never the training rows, where others were set aside."""
        return _first_with_targets(self.test, self.validation) or self.to_predict

    @property
    def to_validate(self) -> _Part | None:
        return _first_with_targets(self.validation, self.test)


def _first_with_targets(*parts: _Part | None) -> _Part | None:
    return next((part for part in parts if part and part.y is not None), None)
