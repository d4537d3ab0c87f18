"""`augment` moves only the images, so it refuses targets that would have to move with them."""

import numpy as np
import pytest

import hotloop as hl
from hotloop import nn

X = np.random.default_rng(0).random((8, 2, 6, 6))
OPTIONS = {"epochs": 1, "batch_size": 4, "augment": ["flip"]}


def model_and_targets(layers):
    model = hl.Model(layers, X.shape[1:], device="reference")
    return model, np.zeros((len(X), *model.output_shape))


@pytest.mark.parametrize(
    "layers",
    [
        [nn.Conv2d(2, 1)],
        [nn.Conv2d(1, 3), nn.MaxPool2d(2)],
        [nn.Conv2d(3, 3), nn.Flatten(), nn.Sigmoid()],
        [nn.Conv2d(1, 3), nn.Flatten(), nn.Residual([nn.Dense(16)])],
        [nn.Flatten(), nn.Dense(4), nn.Dense(72)],
        [nn.Flatten(), nn.Dense(36)],
    ],
)
def test_spatial_targets_are_refused(layers):
    model, y = model_and_targets(layers)
    with pytest.raises(hl.InputError, match="not their targets"):
        model.fit(X, y, **OPTIONS)
    with pytest.raises(hl.InputError, match="not their targets"):
        hl.sweep(model, X, y, grid={}, validation=(X, y), **OPTIONS)


@pytest.mark.parametrize(
    "layers",
    [
        [nn.Conv2d(3, 6)],
        [nn.Conv2d(3, 3), nn.GlobalAvgPool2d()],
        [nn.Flatten(), nn.Dense(4)],
        [nn.Conv2d(3, 3), nn.GlobalAvgPool2d(), nn.Dense(36)],
    ],
)
def test_targets_of_a_whole_image_are_not(layers):
    model, y = model_and_targets(layers)
    assert model.fit(X, y, **OPTIONS).loss


def test_train_refuses_targets_that_it_would_flatten():
    with pytest.raises(hl.InputError, match="not their targets"):
        hl.train((X, X[:, 0, :3, :3]), model="mlp:4", device="reference", **OPTIONS)
