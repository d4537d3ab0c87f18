"""Ids with constant offsets, as where columns share one embedding."""

import numpy as np
import pytest

import hotloop as hl
from hotloop import nn
from hotloop._model import inference


def test_small_calls_take_them_and_leave_doubtful_ones_to_the_full_checks(monkeypatch):
    layers = [lambda x: x + np.array([0, 3]), nn.Embedding(8, 2), nn.Flatten(), nn.Dense(1)]
    model = hl.Model(layers, (2,), loss="mse", device="cpu")
    reference = hl.Model(layers, (2,), loss="mse", device="reference")
    reference.set_weights(model.weights())
    plain, negative = np.float32([[7, 4]]), np.float32([[0, -3]])
    expected = reference.predict(plain)
    np.testing.assert_allclose(model.predict(negative), reference.predict(negative), rtol=1e-5)
    for bad in ([8, 0], [0, 5], [-1, 0], [0, -4], [0, 0.5]):
        with pytest.raises(hl.InputError, match="whole number from 0 to 7"):
            model.predict(np.float32([bad]))
    monkeypatch.setattr(inference, "outputs_of", None)
    np.testing.assert_allclose(model.predict(plain), expected, rtol=1e-5)
