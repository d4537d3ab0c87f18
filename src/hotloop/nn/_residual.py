from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import final

from hotloop import _checks as checks
from hotloop._errors import InputError
from hotloop._graph.builder import Builder
from hotloop._graph.values import Tensor
from hotloop.nn._layer import Layer, checked_layers, emit_layers

MOST_NESTING = 16


@final
@dataclass(frozen=True)
class Residual(Layer):
    """body(x) + shortcut(x), for two lists of layers. An empty shortcut passes x on.

    As layer 3 of a model, its weights are named "3.body.0.weight", "3.shortcut.0.weight" and so on.
    """

    body: Sequence[Layer]
    shortcut: Sequence[Layer] = ()

    def __post_init__(self) -> None:
        checks.assign(
            self,
            body=checked_layers("Residual's body", self.body),
            shortcut=checked_layers("Residual's shortcut", self.shortcut, fewest=0),
        )
        if self._depth > MOST_NESTING:
            raise InputError(f"Residual layers nest at most {MOST_NESTING} deep")

    @cached_property
    def _depth(self) -> int:
        inner = (layer for layer in (*self.body, *self.shortcut) if isinstance(layer, Residual))
        return 1 + max((layer._depth for layer in inner), default=0)

    @cached_property
    def _count(self) -> int:
        return 1 + sum(layer._count for layer in (*self.body, *self.shortcut))

    def _emit(self, builder: Builder, x: Tensor) -> Tensor:
        name = builder.scope
        body = emit_layers(builder, self.body, x, f"{name}.body.")[-1]
        shortcut = emit_layers(builder, self.shortcut, x, f"{name}.shortcut.")[-1]
        if body.shape != shortcut.shape:
            cure = "" if self.shortcut else "; give it a shortcut that makes the same shape"
            raise InputError(
                f"its body gives shape {body.shape}, and its shortcut {shortcut.shape}{cure}"
            )
        pixels = min(body.pixels, shortcut.pixels)
        terms = [builder.with_pixels(term, pixels) for term in (body, shortcut)]
        return builder.map(lambda a, b: a + b, terms, [lambda a, b, y, dy: dy] * 2)
