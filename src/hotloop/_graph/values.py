"""The things that ops read and write."""

import math
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Any

from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Tensor:
    """An array of `shape` for each row of the batch. Exactly one op writes it.

    It is stored as a matrix of `width` columns. An image takes a matrix row for each of its
    `pixels`, with the channels as the columns (NHWC), and stays so when it is flattened.
    """

    shape: tuple[int, ...]
    pixels: int = 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        return self.size // self.pixels

    def like(self) -> "Tensor":
        return Tensor(self.shape, self.pixels)

    def from_matrix(self, matrix: NDArray[Any]) -> NDArray[Any]:
        """A copy in `shape`, from an array of (rows, pixels, at least `width`)."""
        return (
            matrix[:, :, : self.width].transpose(0, 2, 1).copy().reshape(len(matrix), *self.shape)
        )


@dataclass(frozen=True, eq=False)
class Statistic:
    """A value for each column, which a step computes anew."""

    width: int


@dataclass(frozen=True, eq=False)
class PartialSums:
    """Stands for a tensor of which only each column's sum is kept, or its mean and variance."""

    width: int
    pixels: int
    has_moments: bool


class Role(IntEnum):
    """What a parameter is for, in the order in which they are stored."""

    WEIGHT = 0
    BIAS = 1
    RUNNING = 2  # saved with the weights, but not trained
    CONSTANT = 3


@dataclass(frozen=True)
class Parameter:
    """An array that belongs to the model, named and shaped as in PyTorch's `state_dict`.

    A weight that multiplies an image has a value for each output, channel and tap, in that order.
    """

    name: str
    shape: tuple[int, ...]
    role: Role
    taps: int = 1

    @property
    def channels(self) -> int:
        return math.prod(self.shape[1:]) // self.taps

    @property
    def is_trained(self) -> bool:
        return self.role <= Role.BIAS

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Gradient:
    """The loss's gradient by a parameter."""

    parameter: Parameter


@dataclass(frozen=True)
class Mask:
    """Random zeros and ones, `width` a pixel: 0 where a 32-bit random word is below `threshold`."""

    stream: int
    threshold: int
    width: int
    pixels: int = 1


class Source(Enum):
    """An array with a row for each row of the data set. Each is bound when a program runs."""

    INPUTS = 0
    TARGETS = 1  # labels, target values, or a caller's gradient
    WEIGHTS = 2  # what each row's loss is multiplied by
    MEAN_WEIGHTS = 3  # what each row adds to the divisor of a mean loss
    RESULTS = 4


Vector = Parameter | Statistic
Operand = Tensor | Vector | Mask
Value = Operand | Gradient | PartialSums
