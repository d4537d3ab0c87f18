"""The classes of `hotloop.nn.init`."""

import math
from dataclasses import dataclass
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from hotloop import _checks as checks


@final
@dataclass(frozen=True)
class Uniform:
    """Between -bound and bound."""

    bound: float

    def __post_init__(self) -> None:
        checks.assign(self, bound=checks.number("Uniform's bound", self.bound, low=0))

    def __call__(self, shape: tuple[int, ...], generator: np.random.Generator) -> NDArray[Any]:
        size = math.prod(shape)
        words = generator.bit_generator.random_raw((size + 1) // 2).view(np.uint32)
        values = (words[:size] >> 9).astype(np.float32)
        values -= np.float32(2**22 - 0.5)
        values *= np.float32(self.bound / 2**22)
        return values.reshape(shape)


@final
@dataclass(frozen=True)
class Normal:
    """With mean 0."""

    std: float = 1.0

    def __post_init__(self) -> None:
        checks.assign(self, std=checks.number("Normal's std", self.std, low=0))

    def __call__(self, shape: tuple[int, ...], generator: np.random.Generator) -> NDArray[Any]:
        return generator.standard_normal(shape, np.float32) * np.float32(self.std)
