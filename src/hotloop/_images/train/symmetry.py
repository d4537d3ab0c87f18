"""Whether a mirror image keeps its class, as a photograph's does and a digit's does not."""

import numpy as np

from hotloop._model.arrays import Array

_SAMPLED_VALUES, _FEWEST_SAMPLED_IMAGES = 1 << 22, 200
_COARSE_SIDE = 32
_MOST_EXPLAINED = 0.01  # of the variance
_NOISE_MARGIN = 3  # in deviations


def mirrors_keep_classes(x: Array, labels: Array) -> bool:
    """So it is if the classes do not differ in what a mirror reverses.

    That is the odd part of the picture, and wherever an object lies, the odd moments of its edges.
    """
    step = max(1, min(x.shape[2:]) // _COARSE_SIDE)
    count = max(_FEWEST_SAMPLED_IMAGES, _SAMPLED_VALUES * step**2 // x[0].size)
    rows = np.sort(np.random.default_rng(0).permutation(len(x))[:count])
    images = np.stack([_coarse(x[row], step) for row in rows])
    images -= images.mean(axis=(1, 2), keepdims=True)
    images /= np.maximum(images.std(axis=(1, 2), keepdims=True), 1e-30)
    down, across = np.gradient(images, axis=(1, 2))
    edges = across * down, across**3, across * down**2, across * images**2 * down
    odd_parts = [images - images[..., ::-1], *(each.mean(axis=(1, 2)) for each in edges)]
    return not any(_tells_classes_apart(each, labels[rows]) for each in odd_parts)


def _coarse(image: Array, step: int) -> Array:
    """In grey, as the means of blocks round the centre."""
    grey = image.mean(axis=0, dtype=np.float64)
    (height, top), (width, left) = (divmod(side, step) for side in grey.shape)
    kept = grey[top // 2 :, left // 2 :][: height * step, : width * step]
    return np.asarray(kept.reshape(height, step, width, step).mean(axis=(1, 3)))


def _tells_classes_apart(values: Array, labels: Array) -> bool:
    """By an analysis of variance."""
    values = values.reshape(len(values), -1) - values.mean(axis=0).ravel()
    classes, total = np.unique(labels), np.square(values).sum()
    if total < 1e-20 * values.size or len(classes) == len(labels):
        return False
    own = (values[labels == label] for label in classes)
    explained = sum(len(each) * np.square(each.mean(axis=0)).sum() for each in own) / total
    by_chance = (len(classes) - 1) / (len(labels) - 1)
    noise = np.sqrt(2 * (len(classes) - 1)) / (len(labels) - 1)
    return bool(explained - by_chance > _MOST_EXPLAINED + _NOISE_MARGIN * noise)
