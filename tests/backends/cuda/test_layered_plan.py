"""The layered plan's takes, reductions, look-ups and updates, on a GPU."""

import numpy as np
import pytest
from layered_cases import CASES
from rounding import assert_within_rounding
from support import assert_same_bits

import hotloop as hl
from hotloop import nn, optim

pytestmark = pytest.mark.gpu
every_precision = pytest.mark.parametrize("precision", ["float64", "float32", "tf32", "bfloat16"])


@pytest.mark.parametrize("precision", ["float64", "float32", "tf32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", CASES)
def test_against_the_reference_and_twice_the_same(name, precision):
    first, again = (CASES[name](device="cuda", precision=precision, plan="layered") for _ in "12")
    assert_same_bits(again, first)
    assert_within_rounding(first, lambda: CASES[name](device="reference"), precision)


def table_gradient(ids, dy, precision):
    model = hl.Model([nn.Embedding(4, dy.shape[1])], [()], device="cuda", precision=precision)
    model.forward((ids,), training=True)
    model.backward(grad=dy)
    return model.gradients()["0.weight"]


@pytest.mark.parametrize(
    ("precision", "size", "spread"),
    [
        *(("float32", size, 1e-6) for size in (1e-25, 1, 1e30)),
        *(("float64", size, 1e-12) for size in (1e-280, 1, 1e300)),
    ],
)
def test_a_tables_gradient_keeps_its_digits_beside_larger_ones(precision, size, spread):
    """Row 0 has the largest terms, all of one sign, so its sum is as large as one can be."""
    ids = np.where(np.arange(4096) < 4000, 0, 1 + np.arange(4096) % 2)
    dy = np.random.default_rng(0).uniform(1, 2, (4096, 3)) * size
    dy = (dy * np.array([1, -spread, spread])[ids, None]).astype(precision)
    expected = np.stack([np.ascontiguousarray(dy[ids == i].T, float).sum(axis=1) for i in range(4)])
    actual = table_gradient(ids, dy, precision)
    np.testing.assert_allclose(actual, expected, rtol=4 * np.finfo(precision).eps, atol=0)


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_a_tables_gradient_shows_where_a_term_was_not_finite(precision):
    model = hl.Model(
        [nn.Embedding(4, 2)],
        [()],
        loss=lambda output, y: np.sqrt(output * y),
        optimizer=optim.SGD(1),
        device="cuda",
        precision=precision,
    )
    model.set_weights({"0.weight": [[1, 0], [1, 1], [0, 1], [1, 1]]})
    model.forward((np.array([0, 0, 2, 1]),), training=True)
    model.backward(np.ones((4, 2)))
    gradient = model.gradients()["0.weight"]
    np.testing.assert_array_equal(~np.isfinite(gradient), [[0, 1], [0, 0], [1, 0], [0, 0]])
    np.testing.assert_array_equal(gradient[np.isfinite(gradient)] * 16, [2, 1, 1, 1, 0, 0])
    with pytest.raises(hl.DivergenceError):
        model.fit((np.arange(4),), np.ones((4, 2)), epochs=2, batch_size=4)


@every_precision
def test_nan_wins_every_maximum(precision):
    def maxima(x):
        by_pairs = x[:, :6].reshape(-1, 3, 2).max(axis=1)
        return np.column_stack([x.max(axis=1), x[:, :9].max(axis=1), by_pairs + x.max(axis=0)[:2]])

    x = -np.random.default_rng(0).integers(1, 200, (300, 9000)).astype(np.float32)
    x[7, 8999] = x[8, 4] = x[299, 1] = np.nan
    model = hl.Model([maxima], 9000, device="cuda", precision=precision, plan="layered")
    np.testing.assert_array_equal(model.forward(x, training=False), maxima(x))


def test_one_kernel_is_launched_with_two_sizes_of_shared_memory():
    widths = [256, 256, 16, 256, 256, 512, 10]
    layers = [layer for width in widths for layer in (nn.Dense(width), nn.ReLU())][:-1]
    x, y = np.random.default_rng(0).normal(size=(1024, 256)), np.arange(1024) % 10
    options = {"loss": "cross_entropy", "precision": "float32"}
    ours, expected = (
        hl.Model(layers, 256, device=device, **options).fit(x, y, epochs=2, batch_size=1024).loss
        for device in ("cuda", "reference")
    )
    assert ours == pytest.approx(expected, rel=1e-4)
