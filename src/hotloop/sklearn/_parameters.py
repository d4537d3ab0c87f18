"""The MLPs' parameters, and their checks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from sklearn.base import BaseEstimator

from hotloop import _checks as checks
from hotloop import nn
from hotloop._backends.selection import PRECISIONS
from hotloop._errors import InputError
from hotloop.sklearn import _objective as objective

ACTIVATIONS: dict[str, list[nn.Layer]] = {
    "identity": [],
    "logistic": [nn.Sigmoid()],
    "tanh": [nn.Tanh()],
    "relu": [nn.ReLU()],
}
_TINY = 1e-30


class _Positional(BaseEstimator):
    """No dataclass, since each estimator has its own order for them."""

    hidden_layer_sizes: Any
    activation: str


@dataclass(eq=False, repr=False, kw_only=True)
class Parameters(_Positional):
    solver: str = "adam"
    alpha: float = 0.0001
    batch_size: int | str = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 0.001
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: Any = None
    tol: float = 1e-4
    verbose: bool | int = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float = 10
    max_fun: int = 15000
    device: str = "auto"
    precision: str = "auto"
    dropout: float = 0.0

    def _check_parameters(self) -> None:
        if self.solver == "lbfgs":
            raise InputError(
                'hotloop has no solver="lbfgs": use "adam" or "sgd", or scikit-learn\'s own MLP'
            )
        for name, choices in (
            ("solver", ("adam", "sgd")),
            ("activation", ACTIVATIONS),
            ("learning_rate", ("constant", "invscaling", "adaptive")),
            ("precision", PRECISIONS),
        ):
            checks.choice(name, getattr(self, name), choices)
        for name in ("shuffle", "warm_start", "nesterovs_momentum", "early_stopping"):
            checks.flag(name, getattr(self, name))
        for name in ("validation_fraction", "beta_1", "beta_2", "dropout"):
            checks.fraction(name, getattr(self, name))
        for name in ("alpha", "power_t", "tol"):
            checks.number(name, getattr(self, name), low=0)
        for name in ("learning_rate_init", "epsilon"):
            checks.number(name, getattr(self, name), low=_TINY)
        checks.number("momentum", self.momentum, 0, 1)
        unlimited = {"batch_size": "auto", "n_iter_no_change": math.inf}
        for name in ("batch_size", "n_iter_no_change", "max_iter", "max_fun"):
            if name not in unlimited or getattr(self, name) != unlimited[name]:
                checks.integer(name, getattr(self, name), high=2**63)

    def _hidden_sizes(self) -> list[int]:
        sizes = self.hidden_layer_sizes
        listed = sizes if isinstance(sizes, Iterable) else [sizes]
        return [checks.integer("each of hidden_layer_sizes", size) for size in listed]

    def _optimizer(self) -> objective.Adam | objective.SGD:
        lr, alpha = float(self.learning_rate_init), float(self.alpha)
        if self.solver == "sgd":
            return objective.SGD(lr, float(self.momentum), bool(self.nesterovs_momentum), alpha)
        betas = self.beta_1, self.beta_2
        return objective.Adam(lr, betas, self.epsilon, alpha, decay_biases=False)
