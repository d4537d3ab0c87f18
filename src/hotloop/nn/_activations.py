"""Pointwise activations.

A derivative written in terms of `y` alone saves memory, since `x` is then never stored.
Comparisons are arranged so that NaN passes through.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import final

from hotloop import _checks as checks
from hotloop._graph.builder import Builder
from hotloop._graph.formula import Expr, erf, exp, sigmoid, tanh, where
from hotloop._graph.values import Tensor
from hotloop.nn._layer import Layer


@dataclass(frozen=True)
class Activation(Layer):
    @abstractmethod
    def _forward(self, x: Expr) -> Expr: ...

    @abstractmethod
    def _backward(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        """The gradient by `x`, from `dy`, the gradient by `y`."""

    def _emit(self, builder: Builder, x: Tensor) -> Tensor:
        return builder.map(self._forward, [x], [self._backward])


@final
@dataclass(frozen=True)
class ReLU(Activation):
    """max(x, 0)"""

    def _forward(self, x: Expr) -> Expr:
        return where(x < 0, 0, x)

    def _backward(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        return where(y <= 0, 0, dy)


@final
@dataclass(frozen=True)
class LeakyReLU(Activation):
    """x where x > 0, else slope * x"""

    slope: float = 0.01

    def __post_init__(self) -> None:
        checks.assign(self, slope=checks.number("LeakyReLU's slope", self.slope))

    def _forward(self, x: Expr) -> Expr:
        return where(x > 0, x, self.slope * x)

    def _backward(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        same_sign_as_x = y if self.slope >= 0 else x
        return where(same_sign_as_x > 0, dy, self.slope * dy)


@final
@dataclass(frozen=True)
class Sigmoid(Activation):
    """1 / (1 + exp(-x))"""

    def _forward(self, x: Expr) -> Expr:
        return sigmoid(x)

    def _backward(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        return dy * y * (1 - y)


@final
@dataclass(frozen=True)
class Tanh(Activation):
    """tanh(x)"""

    def _forward(self, x: Expr) -> Expr:
        return tanh(x)

    def _backward(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        return dy * (1 - y * y)


@final
@dataclass(frozen=True)
class GELU(Activation):
    """x * P(X <= x) for a standard normal X: the exact form, with erf."""

    def _forward(self, x: Expr) -> Expr:
        return x * _normal_distribution(x)

    def _backward(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        density = exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
        return dy * (_normal_distribution(x) + x * density)


def _normal_distribution(x: Expr) -> Expr:
    return 0.5 + 0.5 * erf(x * math.sqrt(0.5))


@final
@dataclass(frozen=True)
class SiLU(Activation):
    """x * sigmoid(x)"""

    def _forward(self, x: Expr) -> Expr:
        return x * sigmoid(x)

    def _backward(self, x: Expr, y: Expr, dy: Expr) -> Expr:
        gate = sigmoid(x)
        return dy * gate * (1 + x * (1 - gate))
