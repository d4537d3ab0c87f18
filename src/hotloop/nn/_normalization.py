from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hotloop import _checks as checks
from hotloop._errors import InputError
from hotloop._graph import ops
from hotloop._graph.builder import Builder
from hotloop._graph.formula import Expr, sqrt, trace, where
from hotloop._graph.values import Tensor
from hotloop.nn._layer import Layer, require_flat

QUATERNION_EPSILON = 1e-8


@final
@dataclass(frozen=True)
class Normalize(Layer):
    """(x - mean) / std, with fixed values: one for all, or one for each feature or channel."""

    mean: ArrayLike
    std: ArrayLike

    def __post_init__(self) -> None:
        mean = checks.vector("Normalize's mean", self.mean)
        std = checks.vector("Normalize's std", self.std, low=0)
        if 0 in std:
            raise InputError(
                f"Normalize's std is 0 at index {std.index(0)}; use 1 for a constant feature"
            )
        checks.assign(self, mean=mean, std=std)

    def _emit(self, builder: Builder, x: Tensor) -> Tensor:
        if max(np.size(self.mean), np.size(self.std)) > x.shape[0] or len(x.shape) == 1:
            x = builder.as_flat(x)
        mean = builder.constant("mean", _by_column("mean", self.mean, x))
        scale = builder.constant("scale", _by_column("std", 1 / np.array(self.std), x))
        return builder.map(
            lambda x, mean, scale: (x - mean) * scale,
            [x, mean, scale],
            [lambda x, mean, scale, y, dy: dy * scale],
        )


def _by_column(name: str, values: ArrayLike, x: Tensor) -> NDArray[np.float64]:
    array = np.asarray(values, np.float64)
    if array.size not in (1, x.shape[0], x.size):
        unit = "feature" if len(x.shape) == 1 else "channel"
        raise InputError(
            f"its {name} has {array.size} values, but needs 1, "
            f"or one for each {unit} ({x.shape[0]})"
        )
    return (
        np.broadcast_to(array, x.width) if array.size == 1 else array.repeat(x.width // array.size)
    )


@final
@dataclass(frozen=True)
class Softmax(Layer):
    """exp(x) / sum(exp(x)) over the features."""

    def _emit(self, builder: Builder, x: Tensor) -> Tensor:
        require_flat(x)
        output = Tensor(x.shape)
        builder.ops.append(ops.Softmax(builder.as_flat(x), output))
        return output


@final
@dataclass(frozen=True)
class QuatNorm(Layer):
    """Each run of four features q becomes q / (norm(q) + 1e-8). The gradient at zero is finite."""

    def _emit(self, builder: Builder, x: Tensor) -> Tensor:
        require_flat(x)
        x = builder.as_flat(x)
        if x.width % 4:
            raise InputError("it needs a multiple of 4 features")
        output = Tensor(x.shape)
        builder.ops.append(ops.Vec4Map(trace(_unit, 4), (x,), output, trace(_unit_gradient, 8)))
        return output


def _dot(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]


def _unit(*q: Expr) -> list[Expr]:
    scale = 1 / (sqrt(_dot(q, q)) + QUATERNION_EPSILON)
    return [component * scale for component in q]


def _unit_gradient(*arguments: Expr) -> list[Expr]:
    q, dy = arguments[:4], arguments[4:]
    norm = sqrt(_dot(q, q))
    scale = 1 / (norm + QUATERNION_EPSILON)
    along = where(norm <= 0, 0, _dot(q, dy) / norm) * scale
    return [(grad - component * along) * scale for component, grad in zip(q, dy, strict=True)]
