"""scikit-learn's losses and update rules, where they differ from PyTorch's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hotloop import losses, nn
from hotloop._graph.expr import Expr, floor, where
from hotloop.optim._optimizers import AdaptiveMoments, Method


def poisson(output: Any, y: Any) -> Any:
    """On the logarithm of the mean, and without the terms of the target alone."""
    return np.exp(output) - y * output


class Head(NamedTuple):
    """The end of a network. scikit-learn's gradient and loss are ours times the two factors."""

    layers: list[nn.Layer]
    loss: Callable[[Any, Any], Any]
    gradient_factor: float
    loss_factor: float


def head_for(out_activation: str, outputs: int) -> Head:
    """Its gradients sum over the outputs, where ours average."""
    return {
        "softmax": Head([nn.Softmax()], losses.CrossEntropy(), 1, 1),
        "logistic": Head([nn.Sigmoid()], losses.BinaryCrossEntropy(), outputs, outputs),
        "identity": Head([], losses.MSE(), outputs / 2, 1 / 2),
        "exp": Head([], poisson, outputs, outputs),
    }[out_activation]


class Scales(NamedTuple):
    """The penalty is divided by the batch's weight, so an epoch's short last batch has its own."""

    gradient_factor: float = 1
    first_step: float = 0
    steps_per_epoch: float = 1
    weight_sum: float = 1
    last_weight_sum: float = 1

    @staticmethod
    def coefficients(step: Expr, settings: Sequence[Expr]) -> list[Expr]:
        gradient_factor, first_step, steps_per_epoch, weight_sum, last_weight_sum = settings
        epochs = (step - first_step) / steps_per_epoch
        return [gradient_factor, 1 / where(floor(epochs) < epochs, weight_sum, last_weight_sum)]


_SCALES = len(Scales._fields)


@dataclass(frozen=True)
class Adam(AdaptiveMoments):
    """Its `eps` is added before the correction for the first steps, and not after."""

    scales: Scales = field(default_factory=Scales)

    _decouples_decay = False

    @property
    def _own_settings(self) -> tuple[float, ...]:
        return (*self.scales, *super()._own_settings)

    def _coefficients(self, step: Expr, lr: Expr, settings: Sequence[Expr]) -> list[Expr]:
        lr, step_size, correction, *gains, eps = super()._coefficients(step, lr, settings[_SCALES:])
        scales = Scales.coefficients(step, settings[:_SCALES])
        return [*scales, lr, step_size, correction, *gains, eps * correction]

    def _rule(
        self,
        weight: Expr,
        gradient: Expr,
        decay: Expr,
        state: Sequence[Expr],
        coefficients: Sequence[Expr],
    ) -> list[Expr]:
        factor, decay_scale, *rest = coefficients
        return super()._rule(weight, gradient * factor, decay * decay_scale, state, rest)


@dataclass(frozen=True)
class SGD(Method):
    """The rate is inside the velocity, so a new rate takes effect gradually."""

    lr: float
    momentum: float
    nesterov: bool
    weight_decay: float
    decay_biases: bool = False
    clip_norm: float | None = None
    scales: Scales = field(default_factory=Scales)

    @property
    def _state_names(self) -> tuple[str, ...]:
        return ("velocity",)

    @property
    def _own_settings(self) -> tuple[float, ...]:
        return (*self.scales, self.momentum)

    def _coefficients(self, step: Expr, lr: Expr, settings: Sequence[Expr]) -> list[Expr]:
        return [*Scales.coefficients(step, settings[:_SCALES]), lr, settings[_SCALES]]

    def _rule(
        self,
        weight: Expr,
        gradient: Expr,
        decay: Expr,
        state: Sequence[Expr],
        coefficients: Sequence[Expr],
    ) -> list[Expr]:
        factor, decay_scale, lr, momentum = coefficients
        push = lr * (gradient * factor + decay * decay_scale * weight)
        velocity = momentum * state[0] - push
        return [weight + (momentum * velocity - push if self.nesterov else velocity), velocity]
