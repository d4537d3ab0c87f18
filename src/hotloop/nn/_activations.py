"""The activations, as layers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from hotloop import _checks as checks
from hotloop._graph.traced.tensor import Tensor
from hotloop.nn._dense import SIREN_OMEGA, require_features
from hotloop.nn._functions import gelu, leaky_relu, relu, sigmoid, silu, softmax
from hotloop.nn._module import Layer


@dataclass(frozen=True)
class ReLU(Layer):
    """max(x, 0)"""

    def forward(self, x: Tensor) -> Any:
        return relu(x)


@dataclass(frozen=True)
class Sigmoid(Layer):
    """1 / (1 + exp(-x))"""

    def forward(self, x: Tensor) -> Any:
        return sigmoid(x)


@dataclass(frozen=True)
class Tanh(Layer):
    """tanh(x)"""

    def forward(self, x: Tensor) -> Any:
        return np.tanh(x)


@dataclass(frozen=True)
class GELU(Layer):
    """x * P(X <= x) for a standard normal X: the exact form, with erf."""

    def forward(self, x: Tensor) -> Any:
        return gelu(x)


@dataclass(frozen=True)
class SiLU(Layer):
    """x * sigmoid(x)"""

    def forward(self, x: Tensor) -> Any:
        return silu(x)


@dataclass(frozen=True)
class LeakyReLU(Layer):
    """x where x > 0, else slope * x"""

    slope: float = 0.01

    def __post_init__(self) -> None:
        checks.assign(self, slope=checks.number("LeakyReLU's slope", self.slope))

    def forward(self, x: Tensor) -> Any:
        return leaky_relu(x, self.slope)


@dataclass(frozen=True)
class Sine(Layer):
    """sin(omega * x), which with `Dense(init="siren")` makes a SIREN."""

    omega: float = SIREN_OMEGA

    def __post_init__(self) -> None:
        checks.assign(self, omega=checks.number("Sine's omega", self.omega))

    def forward(self, x: Tensor) -> Any:
        return np.sin(self.omega * x)


@dataclass(frozen=True)
class Softmax(Layer):
    """exp(x) / sum(exp(x)) over the features."""

    def forward(self, x: Tensor) -> Any:
        require_features(x)
        return softmax(x)
