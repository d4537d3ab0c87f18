from collections.abc import Sequence
from typing import Any

from hotloop._extras import require_extra
from hotloop._model.model import Model
from hotloop._model.network import checked_shape


def from_torch(sequential: Any, input_shape: int | Sequence[int], **model_options: Any) -> Model:
    """A `Model` with the layers of a `torch.nn.Sequential`, and a copy of its weights.

    `input_shape` is one row's, and `model_options` are `Model`'s. A module that hotloop has no
    layer for is named in an error.
    """
    require_extra("torch")
    from hotloop._exchange.from_torch import layers_of

    layers, weights = layers_of(sequential, checked_shape(input_shape))
    if any(weight.dtype == "float64" for weight in weights.values()):
        model_options.setdefault("precision", "float64")
    model = Model(layers, input_shape, **model_options)
    model.set_weights(weights)
    return model
