"""A kernel, and a call of it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotloop._backends.cpu.code import Code


@dataclass(frozen=True)
class Kernel(ABC):
    """Its fields are what the code depends on. Sizes and addresses are run-time arguments.

    A tensor's rows lie `stride` apart, and the `pixels` of a row `pixel_stride` apart. Each pixel
    has `width` values, then zeros up to `padded`.
    """

    @abstractmethod
    def emit(self, code: Code) -> None: ...


class Callee(NamedTuple):
    """A call that a kernel makes. It gets the address of the function's and the arguments'."""

    kernel: Kernel
    arguments: dict[str, Any]


Arguments = dict[str, int | NDArray[Any] | Callee]  # a kernel gets an array's address
Call = tuple[Kernel, Arguments]


def float_argument(value: float) -> int:
    """For `Code.number`."""
    return int(np.float64(value).view(np.int64))
