"""Values whose differences the model's float type would round away."""

import numpy as np
import pytest

import hotloop as hl
from hotloop import nn

X = np.random.default_rng(0).normal(size=(200, 2))
FIT = {"epochs": 1, "batch_size": 50}
STEPS = np.round(10 * X[:, 0]).astype(np.int64)
FAR = {
    "seconds": ("float32", 1.7e9 + 10 * X[:, 0]),
    "int64": ("float32", 1_700_000_000 + STEPS),
    "int32": ("float32", (1_700_000_000 + STEPS).astype(np.int32)),
    "nanoseconds": ("float64", 1_700_000_000 * 10**9 + STEPS),
}


if np.finfo(np.longdouble).nmant < 63:
    del FAR["nanoseconds"]


def constant(value, precision="float32", **options):
    model = hl.Model([nn.Dense(1)], 2, precision=precision, device="cpu", **options)
    model.set_weights({"0.weight": np.zeros((1, 2)), "0.bias": [value]})
    return model


@pytest.mark.parametrize("case", FAR)
def test_training_refuses_targets_that_it_would_flatten(case):
    precision, y = FAR[case]
    model = constant(0, precision)
    for call in (
        lambda: model.fit(X, y, **FIT),
        lambda: model.fit(X, X[:, 0], validation=(X, y), **FIT),
        lambda: model.train_step(X, y),
        lambda: (model.forward(X, training=True), model.backward(y)),
        lambda: model.inspect(X, y),
        lambda: hl.sweep(model, X, y, grid={"seed": [0]}, folds=2, **FIT),
    ):
        with pytest.raises(hl.InputError, match=r"near 1\.7e\+.*subtract their mean"):
            call()


@pytest.mark.parametrize(
    "y",
    [
        250_000.01 + 50_000 * X[:, 0],
        np.full(200, 123_456.789),
        np.where(X[:, 0] > 0, 300_000.3, 300_000.1 + 0.2),
        1 + 1e-8 * X[:, 0],
        FAR["seconds"][1].astype(np.float32),
    ],
    ids=["prices", "constant", "noise", "converged", "float32"],
)
def test_harmless_rounding_passes(y):
    assert np.isfinite(constant(0).fit(X, y, **FIT).loss[0])


def test_float64_scores_and_validates_them():
    model, y = constant(1.7e9, "float64", optimizer=hl.optim.SGD(0)), FAR["seconds"][1]
    expected = pytest.approx(np.mean((y - 1.7e9) ** 2))
    assert model.fit(X, y, validation=(X, y), **FIT).val_loss[0] == expected


def test_inputs_are_not_rounded_away_before_they_are_normalized():
    layers, x = [nn.Normalize([0, 1.7e9], [1, 10])], X * [1, 10] + [0, 1.7e9]
    with pytest.raises(hl.InputError, match=r'x has values near 1\.7e\+09.*precision="float64"'):
        hl.Model(layers, 2, device="cpu").predict(x)
    actual = hl.Model(layers, 2, device="cpu", precision="float64").predict(x)
    np.testing.assert_allclose(actual, X, atol=1e-6)


@pytest.mark.parametrize("case", FAR)
@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("mse", lambda d: np.mean(d**2)),
        ("mae", lambda d: np.mean(abs(d))),
        ("sum_of_squares", lambda d: d @ d),
    ],
)
def test_evaluate_scores_the_targets_as_they_were_given(case, loss, expected):
    precision, y = FAR[case]
    offset = 1_700_000_000 * (10**9 if case == "nanoseconds" else 1)
    errors = y - offset
    assert constant(offset, precision, loss=loss).evaluate(X, y) == pytest.approx(
        {
            "loss": expected(errors),
            "rmse": np.sqrt(np.mean(errors**2)),
            "r2": 1 - np.mean(errors**2) / errors.var(),
        }
    )


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["seconds", "int64"])
def test_targets_on_the_gpu_are_treated_alike(case):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch's CUDA build")
    model, y = constant(1.7e9).to("cuda"), FAR[case][1]
    x_there, y_there = (torch.tensor(each, device="cuda") for each in (X, y))
    for targets in (y_there, torch.stack([y_there] * 2, 1)[:, 0]):
        assert model.evaluate(x_there, targets) == model.evaluate(X, y)
        with pytest.raises(hl.InputError, match="subtract their mean"):
            model.fit(x_there, targets, **FIT)


def test_a_constant_column_is_normalized_to_zero():
    x = X * [0, 1] + [0.1, 0]
    model = hl.Model([nn.Normalize(x.mean(0), x.std(0) + 1e-8)], 2, device="cpu")
    assert not model.predict(x)[:, 0].any()
