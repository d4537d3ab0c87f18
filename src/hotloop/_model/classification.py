"""From a classifier's outputs to probabilities and classes."""

import numpy as np

from hotloop import _hints as hints
from hotloop._errors import InputError
from hotloop._model.arrays import Array
from hotloop._model.network import Network


class Classifier:
    """`call` is what is refused, for a network that is none."""

    def __init__(self, network: Network, call: str) -> None:
        if network.classifier is None:
            loss = getattr(network.loss.built_in, "_name", network.loss.name)
            raise InputError(
                f"{call} is for classifiers, and this model's loss is {loss!r}"
                f"{', of several outputs' * (network.packing is not None)}. {hints.OWN_CLASSES}"
            )
        self._loss, self._gives_probabilities = network.classifier, network.gives_probabilities

    def probabilities(self, outputs: Array) -> Array:
        return outputs if self._gives_probabilities else self._loss._probabilities(outputs)

    def classes(self, outputs: Array, are_probabilities: bool = False) -> Array:
        if np.isnan(outputs).any():
            row = np.argwhere(np.isnan(outputs))[0, 0]
            raise InputError(f"row {row} has no class: its output is NaN, as NaN in x makes it")
        return self._loss._classes(outputs, are_probabilities or self._gives_probabilities)
