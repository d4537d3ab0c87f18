import math
from dataclasses import KW_ONLY, dataclass
from typing import final

import numpy as np

from hotloop import _checks as checks
from hotloop._graph import ops
from hotloop._graph.builder import Builder
from hotloop._graph.formula import Expr, sqrt, trace, where
from hotloop._graph.values import Role, Statistic, Tensor
from hotloop.nn._layer import Layer


@final
@dataclass(frozen=True)
class BatchNorm(Layer):
    """(x - mean) / sqrt(variance + eps) * weight + bias, for each feature or channel.

    In training these are the batch's mean and variance, and `running_mean` and `running_var` move
    by `momentum` towards them, the variance unbiased. Evaluation uses the running ones. A batch
    with a single value for each feature has no variance: its output is `bias`, and it leaves the
    running statistics alone.
    """

    _: KW_ONLY
    eps: float = 1e-5
    momentum: float = 0.1

    def __post_init__(self) -> None:
        checks.assign(
            self,
            # Float32 must not round it to zero, or a constant feature would give 0 / 0.
            eps=checks.number("BatchNorm's eps", self.eps, low=1e-30),
            momentum=checks.number("BatchNorm's momentum", self.momentum, 0, 1),
        )

    def _emit(self, builder: Builder, x: Tensor) -> Tensor:
        x = builder.as_image(x)
        # They take no memory, so a file that claims huge layers can still be refused.
        ones, zeros = (np.broadcast_to(value, x.width) for value in (1.0, 0.0))
        weight = builder.parameter("weight", ones.shape, Role.WEIGHT, ones)
        bias = builder.parameter("bias", ones.shape, Role.BIAS, zeros)
        running = (
            builder.parameter("running_mean", ones.shape, Role.RUNNING, zeros),
            builder.parameter("running_var", ones.shape, Role.RUNNING, ones),
        )
        statistics = tuple(Statistic(x.width) for _ in range(6))
        mean, scale, shift, _, variance, count = statistics
        builder.ops.append(
            ops.Reduce(
                trace(self._statistics, 5),
                (x,) if builder.training else (),
                (weight, bias) if builder.training else (*running, weight, bias),
                statistics,
                has_moments=builder.training,
                derivative=trace(_gradients, 9),
            )
        )
        if builder.training:
            vectors = (*running, mean, variance, count)
            builder.closing_ops.append(ops.Reduce(trace(self._tracked, 6), (), vectors, running))
        return builder.map(
            lambda x, scale, shift, mean: (x - mean) * scale + shift,
            [x, scale, shift, mean],
            [
                lambda x, scale, shift, mean, y, dy: dy * scale,
                lambda x, scale, shift, mean, y, dy: dy * (x - mean),
                lambda x, scale, shift, mean, y, dy: dy,
            ],
        )

    def _statistics(
        self, count: Expr, mean: Expr, variance: Expr, weight: Expr, bias: Expr
    ) -> list[Expr]:
        inverse_deviation = 1 / sqrt(variance + self.eps)
        return [mean, weight * inverse_deviation, bias, inverse_deviation, variance, count]

    def _tracked(
        self, _: Expr, old_mean: Expr, old_variance: Expr, mean: Expr, variance: Expr, count: Expr
    ) -> list[Expr]:
        pairs = (old_mean, mean), (old_variance, variance * (count / (count - 1)))
        new = [(1 - self.momentum) * old + self.momentum * now for old, now in pairs]
        # A single value makes the unbiased variance NaN, and so does NaN in `forward`'s input.
        is_finite = abs(new[0] + new[1]) < math.inf
        return [where(is_finite, new[0], old_mean), where(is_finite, new[1], old_variance)]


def _gradients(_: Expr, by_scale: Expr, by_shift: Expr, *statistics: Expr) -> list[Expr]:
    _, scale, _, inverse_deviation, _, count = statistics
    by_weight, factor = by_scale * inverse_deviation, -scale / count
    return [by_weight, by_shift, factor * by_shift, factor * by_weight * inverse_deviation]
