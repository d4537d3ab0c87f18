"""Group normalization, as sums over each image's pixels and then over each group's channels."""

from typing import Any

import numpy as np

from hotloop._graph.traced import building as build
from hotloop._graph.traced.nodes import Node, ShapeError, text
from hotloop._graph.traced.tensor import Tensor, unwrapped

# Up to this, each channel sums its group itself, which spreads the work over more threads. It sums
# channels that are `_RUN` apart first, since a GPU loads so many neighbours at once.
_LARGEST_SUMMED_GROUP, _RUN = 64, 4


def normalized_by_groups(
    node: Node, groups: int, eps: float, weight: Node | None, bias: Node | None
) -> Node:
    if len(node.shape) < 2 or (channels := node.shape[1] or 1) % groups:
        raise ShapeError(f"{groups} groups do not divide axis 1 of {text(node.shape)}")
    for vector in (weight, bias):
        if vector is not None and vector.shape != (channels,):
            raise ShapeError(
                f"its weight and bias need shape ({channels},), not {text(vector.shape)}"
            )
    x: Any = Tensor(build.as_image(node))
    share = 1 / (x.shape[2] * x.shape[3])
    sums = x.sum(axis=(2, 3), keepdims=True)
    # Squares are summed round each channel's own mean, so they do not cancel. The variance is the
    # same round any pivot, so none needs a gradient, which spares the backward pass a sum.
    squares = ((x - _constant(sums) * share) ** 2).sum(axis=(2, 3), keepdims=True)
    own, mean = sums * share, _group_means(sums, groups) * share
    spread = squares * share - (own - _constant(own)) ** 2 + (own - mean) ** 2
    scale = 1 / np.sqrt(_group_means(spread, groups) + eps)
    if weight is not None:
        scale = scale * Tensor(weight).reshape(-1, 1, 1)
    y = (x - mean) * scale
    if bias is not None:
        y = y + Tensor(bias).reshape(-1, 1, 1)
    return build.in_shape(unwrapped(y), node.shape)


def _constant(x: Any) -> Any:
    return Tensor(build.mapped("stop_gradient", unwrapped(x)))


def _group_means(x: Any, groups: int) -> Any:
    """For each channel of (rows, C, 1, 1), the mean of its group."""
    rows, channels = x.shape[:2]
    if (size := channels // groups) == 1:
        return x
    if size % _RUN == 0 and _RUN < size <= _LARGEST_SUMMED_GROUP:
        return _means_within(_means_within(x, size, _RUN), _RUN, 1)
    if size <= _LARGEST_SUMMED_GROUP // _RUN:
        return _means_within(x, size, 1)
    means = x.reshape(rows, groups, size, 1).mean(axis=2, keepdims=True)
    return means[:, np.arange(channels) // size]


def _means_within(x: Any, size: int, step: int) -> Any:
    """For each channel, the mean of those in its run of `size` that lie whole steps from it."""
    own = np.arange(x.shape[1])[:, None]
    members = own // size * size + own % step + np.arange(0, size, step)
    return x[:, members.ravel()].reshape(x.shape[0], *members.shape, 1).mean(axis=2, keepdims=True)
