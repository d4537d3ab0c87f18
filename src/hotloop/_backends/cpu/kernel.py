"""What the thread pool and the vector kernels agree on."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from hotloop._backends.cpu.code import Code

# A kernel gets an array's address.
Arguments = dict[str, int | NDArray[Any]]

# The rows that one partition is working on. The pool fills it in before each call.
CHUNK = np.dtype(
    [
        ("rows", "i8"),  # may be 0
        ("batch_row", "i8"),  # the first one's place in the batch
        ("tensor_row", "i8"),  # and in the tensors
        ("accumulates", "i8"),  # whether an earlier chunk has written the gradients
        ("indices", "i8"),  # the address of the rows' numbers in the data set, as int64
        ("seed", "u8"),
        ("draws", "i8"),
        ("step", "i8"),
        ("inverse_weight_sum", "f8"),  # of the whole batch
        ("loss", "f8"),  # these three are the partition's sums, which kernels add to
        ("hits", "f8"),
        ("weight_sum", "f8"),
        ("claimed", "i8"),  # for `matrix.threads`, whose threads share one record
        ("padding", "i8", (3,)),  # to two cache lines
    ]
)


@dataclass(frozen=True)
class Kernel(ABC):
    """Its fields are what the code depends on. Sizes and addresses are run-time arguments.

    A tensor's rows lie `stride` apart, and the `pixels` of a row `pixel_stride` apart. Each pixel
    has `width` values, then zeros up to `padded`.
    """

    @abstractmethod
    def emit(self, code: Code) -> None: ...


Call = tuple[Kernel, Arguments]
