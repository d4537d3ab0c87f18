from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from hotloop._errors import InputError
from hotloop._final import Final
from hotloop._graph.builder import Builder
from hotloop._graph.values import Tensor

MOST_LAYERS = 1000
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layer(Final, ABC):
    """The base of the layers, for annotations and `isinstance`; not for subclassing.

    A layer is a description. Its weights belong to the model, so one layer object can be reused.
    """

    @abstractmethod
    def _emit(self, builder: Builder, x: Tensor) -> Tensor:
        """Declare the layer's parameters, emit its forward ops and return its output."""

    @cached_property
    def _count(self) -> int:
        """With the layers inside it."""
        return 1


def checked_layers(name: str, layers: Iterable[Layer], fewest: int = 1) -> tuple[Layer, ...]:
    if not isinstance(layers, Iterable):
        raise InputError(f"{name} needs a list of layers such as [nn.Dense(10)], not {layers!r}")
    checked = tuple(layers)
    for index, layer in enumerate(checked):
        if not isinstance(layer, Layer):
            raise InputError(
                f"layer {index} is {layer!r}, not a layer of hotloop.nn such as nn.ReLU()"
            )
    if not fewest <= (count := sum(layer._count for layer in checked)) <= MOST_LAYERS:
        raise InputError(f"{name} has {fewest} to {MOST_LAYERS:,} layers, not {count:,}")
    return checked


def emit_layers(
    builder: Builder, layers: Sequence[Layer], x: Tensor, prefix: str = ""
) -> list[Tensor]:
    """Returns `x`, and then each layer's output."""
    activations = [x]
    for index, layer in enumerate(layers):
        builder.scope = f"{prefix}{index}"
        try:
            activations.append(layer._emit(builder, activations[-1]))
        except InputError as error:
            raise InputError(
                f"layer {prefix}{index}, {type(layer).__name__}, does not fit its input of shape "
                f"{activations[-1].shape}: {error}"
            ) from None
    return activations


def shape_after(layer: Layer, shape: Shape) -> Shape:
    return layer._emit(Builder(training=False), Tensor(shape)).shape


def require_flat(x: Tensor) -> None:
    if len(x.shape) != 1:
        raise InputError(f"it needs a flat input such as ({x.size},); put a Flatten before it")
