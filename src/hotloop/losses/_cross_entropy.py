from dataclasses import KW_ONLY, dataclass
from typing import Any, final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hotloop import _checks as checks
from hotloop._errors import InputError
from hotloop._graph import ops
from hotloop._graph.builder import Builder
from hotloop._graph.formula import floor, trace, where
from hotloop._graph.values import Tensor
from hotloop.losses._loss import ClassifierLoss, TargetRule


@final
@dataclass(frozen=True)
class CrossEntropy(ClassifierLoss):
    """The mean of -log(softmax(logits)[label]), for labels from 0 to classes - 1.

    Smoothing and class weights are as in PyTorch: the mean divides by the labels' total weight.
    """

    _: KW_ONLY
    label_smoothing: float = 0.0
    class_weights: ArrayLike | None = None

    _name = "cross_entropy"
    _folded_layer = "Softmax"
    _target_rule = TargetRule(
        trace(
            lambda t, outputs: where(t < 0, 1, where(floor(t) < t, 1, where(t < outputs, 0, 1))), 2
        ),
        "a label must be a whole number from 0 to {last}, one for each output",
    )

    def __post_init__(self) -> None:
        smoothing = checks.number("label_smoothing", self.label_smoothing, 0, 1)
        checks.assign(self, label_smoothing=smoothing)
        if self.class_weights is not None:
            weights = checks.vector("class_weights", self.class_weights, low=0)
            if not any(weights):
                raise InputError("class_weights are all zero")
            checks.assign(self, class_weights=weights)

    def _target_shape(self, output_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (1,)

    @property
    def _weighs_rows(self) -> bool:
        return self.class_weights is not None

    def _mean_weights(self, targets: NDArray[Any]) -> NDArray[Any] | float:
        if self.class_weights is None:
            return 1.0
        return np.take(self.class_weights, targets.astype(np.intp))

    def _emit(
        self,
        builder: Builder,
        prediction: Tensor,
        target: Tensor,
        row_weights: Tensor | None,
        gradient: Tensor | None,
    ) -> None:
        if len(prediction.shape) != 1 or prediction.width < 2:
            raise InputError(
                f"cross_entropy needs one output for each of at least 2 classes, but the model's "
                f"output has shape {prediction.shape}; for one output use binary_cross_entropy"
            )
        class_weights = None
        if self.class_weights is not None:
            values = np.asarray(self.class_weights, np.float64)
            if values.size != prediction.width:
                raise InputError(
                    f"there are {values.size} class_weights, "
                    f"but the model has {prediction.width} outputs"
                )
            class_weights = builder.constant("class_weights", values)
        builder.ops.append(
            ops.CrossEntropy(
                prediction, target, row_weights, class_weights, self.label_smoothing, gradient
            )
        )

    def _probabilities(self, logits: NDArray[Any]) -> NDArray[Any]:
        powers: NDArray[Any] = np.exp(logits - logits.max(axis=1, keepdims=True))
        powers /= powers.sum(axis=1, keepdims=True)
        return powers

    def _classes(self, outputs: NDArray[Any], are_probabilities: bool) -> NDArray[Any]:
        return np.asarray(outputs.argmax(axis=1))

    def _probability_gradient(
        self, probabilities: NDArray[Any], targets: NDArray[Any]
    ) -> NDArray[Any]:
        classes = probabilities.shape[1]
        weights = np.ones(classes) if self.class_weights is None else np.array(self.class_weights)
        chosen = weights * (np.arange(classes) == targets)
        wanted = (1 - self.label_smoothing) * chosen + self.label_smoothing / classes * weights
        return np.where(wanted == 0, 0, -wanted / probabilities / chosen.sum())
