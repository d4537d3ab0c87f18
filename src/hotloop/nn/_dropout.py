from dataclasses import dataclass
from typing import final

from hotloop import _checks as checks
from hotloop._graph.builder import Builder
from hotloop._graph.values import Tensor
from hotloop.nn._layer import Layer


@final
@dataclass(frozen=True)
class Dropout(Layer):
    """In training, zeroes each element with probability `p` and scales the rest by 1 / (1 - p).

    In evaluation it is the identity.
    """

    p: float = 0.5

    def __post_init__(self) -> None:
        checks.assign(self, p=checks.number("Dropout's p", self.p, 0, 1))

    def _emit(self, builder: Builder, x: Tensor) -> Tensor:
        if not builder.training or self.p == 0:
            return x
        scale = 1 / (1 - self.p) if self.p < 1 else 0.0
        # The mask is an output too, so that a backward pass that runs later reads the same one.
        return builder.map(
            lambda x, mask: (x * (mask * scale), mask),
            [x, builder.mask(self.p, x)],
            [lambda x, mask, y, saved_mask, dy: dy * (saved_mask * scale)],
        )
