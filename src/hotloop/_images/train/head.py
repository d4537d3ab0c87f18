"""Solves for the linear head on fixed features: ridge regression, tuned by leaving one row out."""

from typing import NamedTuple

import numpy as np

from hotloop._model.arrays import Array
from hotloop._sweep.copies import example_hashes
from hotloop.losses._cross_entropy import softmax

_ROWS_AT_ONCE = 4096
_MOST_TUNING_ROWS = 4000
# Of the mean eigenvalue. Near copies among the rows would choose the least, so it is not tiny.
_PENALTIES = np.geomspace(0.03, 300, 17)
_CALIBRATION_STEPS = 30
_LEAST_SCALE = 1.0  # so that the features still decide among a handful of images


class Head(NamedTuple):
    weight: Array  # (outputs, features)
    bias: Array


def solved_head(features: Array, y: Array, classes: int, weights: Array | None = None) -> Head:
    """`y` has class numbers; or without `classes`, a column for each target.

    The rows' `weights` follow their classes, and have a mean of 1. They set the calibration.
    """
    sizes = np.bincount(y, minlength=classes) if classes else np.ones(1)
    totals = sizes if weights is None else np.bincount(y, weights, classes)
    # A copy would stand in for the row that is left out.
    firsts = np.sort(np.unique(example_hashes(features, y), return_index=True)[1])
    features, y = (features, y) if len(firsts) == len(y) else (features[firsts], y[firsts])
    count, mean = len(y), features.mean(axis=0, dtype=np.float64)
    # Plain zeros and ones would give a rare class outputs that are too small ever to win.
    heights = np.sqrt(sizes.mean() / np.maximum(sizes, 1))

    def targets(rows: Array | slice) -> Array:
        return np.asarray(heights * (y[rows, None] == np.arange(classes) if classes else y[rows]))

    blocks = [slice(start, start + _ROWS_AT_ONCE) for start in range(0, count, _ROWS_AT_ONCE)]
    usual = sum(targets(rows).sum(axis=0) for rows in blocks) / count
    spectrum, basis = _principal_axes(features, mean, blocks)
    moments = basis.T @ sum((features[rows] - mean).T @ targets(rows) for rows in blocks)

    tuning = _tuning_rows(y if classes else np.zeros(count, np.intp))
    scores, wanted = (features[tuning] - mean) @ basis, targets(tuning) - usual

    def left_out(penalty: float) -> Array:
        """Each row's prediction by the others, but with the mean of all."""
        leverages = np.square(scores) @ (1 / (spectrum + penalty)) + 1 / max(2, count)
        residuals = wanted - scores @ (moments / (spectrum + penalty)[:, None])
        return np.asarray(wanted * count / max(1, count - 1) - residuals / (1 - leverages)[:, None])

    penalties = _PENALTIES * (spectrum.sum() / features.shape[1] or 1)
    penalty = min(penalties, key=lambda each: np.square((left_out(each) - wanted) / heights).sum())
    weight = (basis @ (moments / (spectrum + penalty)[:, None])).T
    scale, bias = _calibration(left_out(penalty), y[tuning], totals) if classes else (1, usual)
    return Head(scale * weight, bias - scale * weight @ mean)


def _tuning_rows(labels: Array) -> Array:
    """The classes take turns, so that each has some."""
    order = np.random.default_rng(0).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    turns = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return order[np.argsort(turns, kind="stable")[:_MOST_TUNING_ROWS]]


def _principal_axes(features: Array, mean: Array, blocks: list[slice]) -> tuple[Array, Array]:
    """The sums of squares along them, and the axes as columns."""
    if len(features) < features.shape[1]:  # then the rows' own Gram matrix is the smaller
        centred = features - mean
        spectrum, of_rows = np.linalg.eigh(centred @ centred.T)
        is_kept = spectrum > 1e-10 * spectrum[-1]
        return spectrum[is_kept], centred.T @ of_rows[:, is_kept] / np.sqrt(spectrum[is_kept])
    parts = (features[rows] - mean for rows in blocks)
    spectrum, basis = np.linalg.eigh(sum(part.T @ part for part in parts))
    return np.maximum(spectrum, 0), basis


def _calibration(values: Array, labels: Array, sizes: Array) -> tuple[float, Array]:
    """The scale and the biases that make logits of `values`, by maximum likelihood.

    The rows stand for classes of those `sizes`. As in Platt's scaling, the labels are softened, so
    that a clean split gives a finite scale.
    """
    count, shares = sizes.sum(), np.maximum(sizes, 0.01) / np.maximum(sizes, 0.01).sum()
    weights = (sizes[labels] / np.bincount(labels)[labels])[:, None]
    wanted = np.tile(shares / (count + 1), (len(labels), 1))
    wanted[np.arange(len(labels)), labels] += count / (count + 1)
    scale, bias = _LEAST_SCALE, np.log(shares)
    for _ in range(_CALIBRATION_STEPS):
        p = softmax(scale * values + bias)
        spreads = values - np.sum(p * values, axis=1, keepdims=True)
        step = np.sum(weights * (wanted - p) * values) / (np.sum(weights * p * spreads**2) + 1e-12)
        scale = max(_LEAST_SCALE, scale + float(np.clip(step, -scale / 2, scale)))
        p = softmax(scale * values + bias)
        bias = bias + np.log(np.sum(weights * wanted, 0) / np.sum(weights * p, 0))
    return scale, bias - bias.mean()
