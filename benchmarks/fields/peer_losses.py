"""The losses for JAX and PyTorch alike. `xp` is `jax.numpy` or `torch`.

The derivatives are written out by hand, so that `torch.compile` can take them.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from benchmarks.fields.problems import OMEGA, VISCOSITY, Field, Grid

Weights = Mapping[str, Any]
Cast = Callable[[Any, str], Any]  # to "index", a type of at least 32 bits, or to "matmul"

_PRIMES = 1, 2654435761, 805459861


def loss(field: Field, xp: Any, cast: Cast, weights: Weights, *batch: Any) -> Any:
    names = [each for each in field.layers if each.fan_in]
    layers = [(weights[f"{each.name}.weight"].T, weights[f"{each.name}.bias"]) for each in names]
    *inside, x, y = batch
    if field.grid:
        x = cast(_encoded(field.grid, xp, cast, weights["table"], x), "matmul")
        layers = [(cast(w, "matmul"), cast(b, "matmul")) for w, b in layers]
    for w, b in layers[:-1]:
        x = _activated(field, xp, x @ w + b)
    error = ((x @ layers[-1][0] + layers[-1][1] - y) ** 2).mean()
    if not inside:
        return error
    residual = _burgers if field.loss == "burgers" else _eikonal
    return error + (residual(xp, layers, *inside) ** 2).mean()


def _activated(field: Field, xp: Any, h: Any) -> Any:
    if field.grid:
        return xp.where(h > 0, h, 0)
    return xp.tanh(h) if field.loss == "burgers" else xp.sin(OMEGA * h)


def _encoded(grid: Grid, xp: Any, cast: Cast, table: Any, x: Any) -> Any:
    """With one look-up, so that the gradient is one scatter."""
    indices, factors, first = [], [], 0
    for scale, side, entries in grid.levels:
        position = x * scale + 0.5
        fraction, cell = position - xp.floor(position), cast(xp.floor(position), "index")
        for sides in itertools.product((0, 1), repeat=grid.dimensions):
            index, factor = 0, 1
            for axis, upper in enumerate(sides):
                place = cell[:, axis] + upper
                if side**grid.dimensions <= entries:
                    index = index + place * side**axis
                else:  # the entries are a power of two, so only the primes' low bits count
                    index = index ^ place * (_PRIMES[axis] % entries)
                factor = factor * (fraction[:, axis] if upper else 1 - fraction[:, axis])
            indices.append(first + index % entries)
            factors.append(factor)
        first += entries
    terms = table[xp.stack(indices, 1)] * xp.stack(factors, 1)[..., None]
    return (
        terms.reshape(len(x), len(grid.levels), 2**grid.dimensions, -1).sum(2).reshape(len(x), -1)
    )


def _burgers(xp: Any, layers: list[Any], points: Any) -> Any:
    (w, b), *others = layers
    u, u_x, u_t, u_xx = points @ w + b, w[0], w[1], 0
    for w, b in others:
        u = xp.tanh(u)
        slope = 1 - u * u
        rows = xp.stack([u, slope * u_x, slope * u_t, slope * (u_xx - 2 * u * u_x * u_x)])
        u, u_x, u_t, u_xx = rows @ w
        u = u + b
    return u_t + u * u_x - VISCOSITY * u_xx


def _eikonal(xp: Any, layers: list[Any], points: Any) -> Any:
    slopes = []
    for w, b in layers[:-1]:
        angle = OMEGA * (points @ w + b)
        points = xp.sin(angle)
        slopes.append(OMEGA * xp.cos(angle))
    grad = layers[-1][0].T
    for (w, _), slope in zip(layers[-2::-1], reversed(slopes), strict=True):
        grad = (grad * slope) @ w.T
    return xp.sqrt((grad * grad).sum(1)) - 1
