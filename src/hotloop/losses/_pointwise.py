"""Losses that compare each output with its own target."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from hotloop import _checks as checks
from hotloop._graph import ops
from hotloop._graph.builder import Builder
from hotloop._graph.formula import Expr, Scalar, exp, log1p, sigmoid, trace, where
from hotloop._graph.numpy_emitter import evaluate
from hotloop._graph.values import Tensor
from hotloop.losses._loss import ClassifierLoss, Loss, TargetRule


@dataclass(frozen=True)
class PointwiseLoss(Loss):
    @abstractmethod
    def _loss_and_gradient(self, y: Expr, target: Expr) -> tuple[Expr, Expr]: ...

    def _hit(self, y: Expr, target: Expr) -> Scalar:
        return 0.0

    def _on_host(self, predictions: NDArray[Any], targets: NDArray[Any]) -> float:
        losses = evaluate(trace(self._loss_and_gradient, 2), predictions.astype(float), targets)[0]
        return float(losses.mean() if self._is_mean else losses.sum())

    def _emit(
        self,
        builder: Builder,
        prediction: Tensor,
        target: Tensor,
        row_weights: Tensor | None,
        gradient: Tensor | None,
    ) -> None:
        formula = trace(lambda y, t: (*self._loss_and_gradient(y, t), self._hit(y, t)), 2)
        builder.ops.append(
            ops.PointwiseLoss(formula, prediction, target, row_weights, self._is_mean, gradient)
        )


@dataclass(frozen=True)
class SquaredDifference(PointwiseLoss):
    def _loss_and_gradient(self, y: Expr, target: Expr) -> tuple[Expr, Expr]:
        difference = y - target
        return difference * difference, 2 * difference


@final
@dataclass(frozen=True)
class MSE(SquaredDifference):
    """The mean of (y - target)^2 over the batch and the outputs."""

    _name = "mse"


@final
@dataclass(frozen=True)
class SumOfSquares(SquaredDifference):
    """The sum of (y - target)^2 over the batch and the outputs, with gradient 2(y - target)."""

    _name = "sum_of_squares"
    _is_mean = False


@final
@dataclass(frozen=True)
class MAE(PointwiseLoss):
    """The mean of |y - target|."""

    _name = "mae"

    def _loss_and_gradient(self, y: Expr, target: Expr) -> tuple[Expr, Expr]:
        difference = y - target
        return abs(difference), where(difference > 0, 1, where(difference < 0, -1, difference))


@final
@dataclass(frozen=True)
class Huber(PointwiseLoss):
    """For d = y - target, the mean of d^2 / 2 if |d| <= delta, else delta * (|d| - delta / 2)."""

    delta: float = 1.0

    _name = "huber"

    def __post_init__(self) -> None:
        checks.assign(self, delta=checks.number("Huber's delta", self.delta, low=1e-30))

    def _loss_and_gradient(self, y: Expr, target: Expr) -> tuple[Expr, Expr]:
        difference, delta = y - target, self.delta
        clipped = where(difference > delta, delta, where(difference < -delta, -delta, difference))
        return clipped * (difference - 0.5 * clipped), clipped


@final
@dataclass(frozen=True)
class BinaryCrossEntropy(PointwiseLoss, ClassifierLoss):
    """The mean cross-entropy of sigmoid(logit) against a target from 0 to 1, for each output."""

    _name = "binary_cross_entropy"
    _folded_layer = "Sigmoid"
    _target_rule = TargetRule(
        trace(lambda target, _: where(target < 0, 1, where(target > 1, 1, 0)), 2),
        "a binary_cross_entropy label must be from 0 to 1",
    )

    def _loss_and_gradient(self, y: Expr, target: Expr) -> tuple[Expr, Expr]:
        loss = where(y < 0, -target, 1 - target) * y + log1p(exp(-abs(y)))
        return loss, sigmoid(y) - target

    def _hit(self, y: Expr, target: Expr) -> Scalar:
        positive = where(target > 0.5, 1, 0)
        return where(y > 0, positive, where(y <= 0, 1 - positive, 0))

    def _probabilities(self, logits: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(evaluate(trace(sigmoid, 1), logits)[0], logits.dtype)

    def _classes(self, outputs: NDArray[Any], are_probabilities: bool) -> NDArray[Any]:
        classes = (outputs > (0.5 if are_probabilities else 0)).astype(np.int64)
        return classes[:, 0] if classes.shape[1:] == (1,) else classes

    def _probability_gradient(
        self, probabilities: NDArray[Any], targets: NDArray[Any]
    ) -> NDArray[Any]:
        targets = targets.reshape(probabilities.shape)
        from_ones = np.where(targets == 0, 0, targets / probabilities)
        from_zeros = np.where(targets == 1, 0, (1 - targets) / (1 - probabilities))
        return np.asarray((from_zeros - from_ones) / probabilities.size)
