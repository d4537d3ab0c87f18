"""A kernel, and a call of it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop._backends.cpu.code import Code

# A kernel gets an array's address.
Arguments = dict[str, int | NDArray[Any]]


@dataclass(frozen=True)
class Kernel(ABC):
    """Its fields are what the code depends on. Sizes and addresses are run-time arguments.

    A tensor's rows lie `stride` apart, and the `pixels` of a row `pixel_stride` apart. Each pixel
    has `width` values, then zeros up to `padded`.
    """

    @abstractmethod
    def emit(self, code: Code) -> None: ...


Call = tuple[Kernel, Arguments]


def float_argument(value: float) -> int:
    """For `Code.number`."""
    return int(np.float64(value).view(np.int64))
