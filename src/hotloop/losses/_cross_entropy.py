from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hotloop import _checks as checks
from hotloop import nn
from hotloop._errors import InputError
from hotloop.losses._loss import ClassifierLoss, TargetRule

_BLOCK_LABELS = 1 << 22


def softmax(logits: NDArray[Any]) -> NDArray[Any]:
    """Of plain arrays, along axis 1."""
    powers: NDArray[Any] = np.exp(logits - logits.max(axis=1, keepdims=True))
    powers /= powers.sum(axis=1, keepdims=True)
    return powers


@dataclass(frozen=True)
class CrossEntropy(ClassifierLoss):
    """The mean of -log(softmax(logits)[label]), for labels from 0 to classes - 1.

    Smoothing and class weights are as in PyTorch: the mean divides by the labels' total weight.
    Logits of (C, H, W) or (C, L) take a label for each pixel, in rows of (H, W) or (L,).
    """

    _: KW_ONLY
    label_smoothing: float = 0.0
    class_weights: ArrayLike | None = None

    _name = "cross_entropy"
    _target_rule = TargetRule(
        lambda outputs: outputs - 1,
        True,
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
        return output_shape[1:] or (1,)

    def _class_count(self, output_shape: tuple[int, ...]) -> int:
        return output_shape[0]

    @property
    def _weighs_rows(self) -> bool:
        return self.class_weights is not None

    def _mean_weights(self, targets: NDArray[Any]) -> NDArray[Any] | float:
        if self.class_weights is None:
            return 1.0
        # The mean over a row's pixels. In blocks, since an index takes eight times a mask's memory.
        blocks = np.array_split(targets, 1 + targets.size // _BLOCK_LABELS)
        weights = (np.take(self.class_weights, block.astype(np.intp)) for block in blocks)
        return np.concatenate([each.mean(axis=1, keepdims=True) for each in weights])

    def forward(self, output: Any, y: Any) -> Any:
        losses = self._term(output, y)
        if self.class_weights is None:
            return losses
        # Any positions become an image's, whose sum over the classes runs along its stored rows.
        sides = (-1, np.shape(output)[-1]) if np.ndim(output) > 2 else ()
        labels = np.reshape(y, (np.shape(output)[0], 1, *sides))
        weights = np.reshape(self.class_weights, (-1, *[1] * len(sides)))
        chosen = (labels == np.arange(weights.size).reshape(weights.shape)) * weights
        return losses / chosen.sum(axis=1, keepdims=True).mean()

    def _term(self, output: Any, y: Any) -> Any:
        return nn.cross_entropy(
            output, y, label_smoothing=self.label_smoothing, class_weights=self.class_weights
        )

    def _probabilities(self, logits: NDArray[Any]) -> NDArray[Any]:
        return softmax(logits)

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
