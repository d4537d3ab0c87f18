import glob
from collections.abc import Sequence
from typing import Any

from hotloop._extras import require_extra
from hotloop._model.model import Model
from hotloop._model.network import checked_input_shapes


def from_torch(
    sequential: Any,
    input_shape: int | Sequence[int] | Sequence[Sequence[int]],
    **model_options: Any,
) -> Model:
    """A `Model` that computes what a `torch.nn.Module` does, with a copy of its weights.

    `sequential` is any module that is made of hotloop's operations. The weights keep their names
    and their sharing, and those without `requires_grad` are frozen. `input_shape` and
    `model_options` are `Model`'s. Whatever cannot be converted is named in an error.
    """
    require_extra("torch")
    from hotloop._exchange.from_torch import network_of

    shapes, has_several_inputs = checked_input_shapes(input_shape)
    network, weights = network_of(sequential, shapes)
    if any(array.dtype == "float64" for array in weights.arrays.values()):
        model_options.setdefault("precision", "float64")
    model = Model(network, list(shapes) if has_several_inputs else shapes[0], **model_options)
    model.set_weights(weights.arrays)
    return model.freeze(*map(glob.escape, weights.frozen)) if weights.frozen else model
