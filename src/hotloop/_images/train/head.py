"""Solves for the linear head on fixed features: ridge regression, tuned by leaving one row out."""

from typing import NamedTuple

import numpy as np

from hotloop._model.arrays import Array

_ROWS_AT_ONCE = 4096
_MOST_TUNING_ROWS = 4000
# Of the mean eigenvalue. Copies among the rows would always choose the least, so it is not tiny.
_PENALTIES = np.geomspace(0.03, 300, 17)
_CALIBRATION_STEPS = 20


class Head(NamedTuple):
    weight: Array  # (outputs, features)
    bias: Array


def solved_head(features: Array, y: Array, classes: int) -> Head:
    """`y` has class numbers; or without `classes`, a column for each target."""

    def targets(rows: Array | slice) -> Array:
        return np.asarray(y[rows, None] == np.arange(classes) if classes else y[rows], np.float64)

    count, mean = len(y), features.mean(axis=0, dtype=np.float64)
    blocks = [slice(start, start + _ROWS_AT_ONCE) for start in range(0, count, _ROWS_AT_ONCE)]
    usual = sum(targets(rows).sum(axis=0) for rows in blocks) / count
    spectrum, basis = _principal_axes(features, mean, blocks)
    moments = basis.T @ sum((features[rows] - mean).T @ targets(rows) for rows in blocks)

    tuning = np.random.default_rng(0).permutation(count)[:_MOST_TUNING_ROWS]
    scores, wanted = (features[tuning] - mean) @ basis, targets(tuning) - usual

    def left_out(penalty: float) -> Array:
        """Each row's prediction by the others."""
        leverages = np.square(scores) @ (1 / (spectrum + penalty)) + 1 / (count + 1)
        residuals = wanted - scores @ (moments / (spectrum + penalty)[:, None])
        return np.asarray(wanted - residuals / (1 - leverages)[:, None])

    penalties = _PENALTIES * (spectrum.sum() / features.shape[1] or 1)
    penalty = min(penalties, key=lambda each: np.square(left_out(each) - wanted).sum())
    weight = (basis @ (moments / (spectrum + penalty)[:, None])).T
    scale, bias = _calibration(left_out(penalty), y[tuning]) if classes else (1, usual)
    return Head(scale * weight, bias - scale * weight @ mean)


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


def _calibration(values: Array, labels: Array) -> tuple[float, Array]:
    """The scale and the biases that make logits of `values`, by maximum likelihood.

    As in Platt's scaling, the labels are softened, so that a clean split gives a finite scale.
    """
    count, classes = values.shape
    wanted = np.full(values.shape, 1 / (classes * (count + 1)))
    wanted[np.arange(count), labels] += count / (count + 1)
    scale, bias = 0.0, np.log(wanted.mean(axis=0))

    def probabilities() -> Array:
        logits = scale * values + bias
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=1, keepdims=True))

    for _ in range(_CALIBRATION_STEPS):
        p = probabilities()
        variance = np.sum(p * np.square(values - np.sum(p * values, axis=1, keepdims=True)))
        step = np.sum((wanted - p) * values) / (variance + 1e-12)
        scale = max(0.0, scale + float(np.clip(step, -scale / 2, scale + 1)))
        bias = bias + np.log(wanted.sum(axis=0) / probabilities().sum(axis=0))
    return scale, bias - bias.mean()
