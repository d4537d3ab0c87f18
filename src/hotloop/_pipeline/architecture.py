"""What `model=` names: layers that still wait for the data's shapes."""

from collections.abc import Callable
from dataclasses import dataclass

from hotloop import nn
from hotloop._errors import InputError
from hotloop._model.comparison import RowShape


@dataclass(frozen=True)
class Architecture:
    """`layers` takes the shape of a row and the number of outputs."""

    name: str
    layers: Callable[[RowShape, int], list[nn.Layer]]
    takes_images: bool = False
    input_shape: RowShape | None = None  # if it is not the data's to decide
    takes_ids: bool = False  # which must not be scaled


def lacks_ids(architecture: Architecture, reason: str) -> InputError:
    return InputError(
        f"{architecture.name} has an Embedding, which takes ids, but {reason}; "
        "give it arrays of whole numbers, such as x and y in an .npz file"
    )
