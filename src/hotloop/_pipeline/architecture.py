"""What `model=` names: layers that still wait for the data's shapes."""

from collections.abc import Callable
from dataclasses import dataclass

from hotloop import nn
from hotloop._model.comparison import RowShape


@dataclass(frozen=True)
class Architecture:
    """`layers` takes the shape of a row and the number of outputs."""

    name: str
    layers: Callable[[RowShape, int], list[nn.Layer]]
    takes_images: bool = False
    input_shape: RowShape | None = None  # if it is not the data's to decide
    takes_ids: bool = False  # which must not be scaled
