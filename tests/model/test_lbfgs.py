"""`optim.LBFGS`, and its line search."""

import math

import numpy as np
import pytest
import torch
from support import assert_same_bits

import hotloop as hl
from hotloop import nn, optim
from hotloop.optim._line_search import Trial, search

X = np.random.default_rng(0).uniform(-1, 1, (60, 3))
Y = np.sin(2 * X[:, :1]) * X[:, 1:2] + X[:, 2:]


def curve(device="cpu", *layers, history=5, **options):
    network = [nn.Dense(12), *layers, nn.Tanh(), nn.Dense(1)]
    return hl.Model(network, 3, optimizer=optim.LBFGS(history), device=device, **options)


def fit(model, epochs, **options):
    return model.fit(X, Y, epochs=epochs, batch_size=len(X), **options)


@pytest.mark.parametrize("length", [1e-6, 1, 1e6])
@pytest.mark.parametrize(
    "function",
    [
        lambda t: ((t - 3) ** 2, 2 * (t - 3)),
        lambda t: (-t / (t * t + 2), (t * t - 2) / (t * t + 2) ** 2),
        lambda t: (-math.log(2 - t) - 5 * t, 1 / (2 - t) - 5) if t < 2 else (math.inf, math.nan),
    ],
)
def test_the_search_meets_the_strong_wolfe_conditions(function, length):
    start = Trial(0, *function(0))
    found = search(start, length, lambda t: Trial(t, *function(t)))
    assert found.loss <= start.loss + 1e-4 * found.length * start.slope
    assert abs(found.slope) <= -0.9 * start.slope


@pytest.mark.parametrize(("precision", "error"), [("float32", 2e-4), ("float64", 1e-7)])
def test_it_solves_least_squares_and_then_stays(device, precision, error):
    x = X * [1, 10, 0.1]
    model = hl.Model([nn.Dense(1)], 3, optimizer=optim.LBFGS(), device=device, precision=precision)
    history = model.fit(x, Y, epochs=1100, batch_size=100)
    exact = np.linalg.lstsq(np.c_[x, np.ones(len(x))], Y)[0].ravel()
    assert len(history.loss) == 1100 and np.diff(history.loss).max() <= 0
    assert history.loss[-1] == pytest.approx(np.mean((x @ exact[:3] + exact[3] - Y.T) ** 2), error)
    np.testing.assert_allclose(model.weights()["0.weight"][0], exact[:3], atol=100 * error)


def test_it_is_as_good_as_pytorchs(device):
    model = curve(device, history=20, precision="float64")
    twin, x, y = model.to_torch().cpu(), torch.tensor(X), torch.tensor(Y)
    options = {"history_size": 20, "line_search_fn": "strong_wolfe", "tolerance_change": 0}
    theirs = torch.optim.LBFGS(twin.parameters(), max_iter=200, max_eval=10_000, **options)

    def closure():
        theirs.zero_grad()
        (loss := ((twin(x) - y) ** 2).mean()).backward()
        return loss

    theirs.step(closure)
    history = fit(model, 200)
    assert history.loss[-1] < min(3 * closure().item(), 1e-3 * history.loss[0])


def poisson(u):
    x = hl.random.uniform((64, 1))
    return {
        "equation": (hl.laplacian(u(x), x) + np.pi**2 * np.sin(np.pi * x)) ** 2,
        "ends": u(np.array([[0.0], [1.0]])) ** 2,
    }


def test_after_adam_on_points_that_then_stay(device):
    layers = [nn.Dense(16), nn.Tanh(), nn.Dense(1)]
    model = hl.Model(layers, 1, optimizer=optim.Adam(1e-2), device=device, precision="bfloat16")
    model.minimize(poisson, steps=100)
    model.optimizer = optim.LBFGS()
    history = model.minimize(poisson, steps=450)
    assert model.precision in ("float32", "float64")
    assert len(history.terms["ends"]) == 5 and history.loss[-1] < 1e-4
    x = np.linspace(0, 1, 50)[:, None]
    np.testing.assert_allclose(model.predict(x), np.sin(np.pi * x), atol=1e-3)


@pytest.mark.parametrize("layers", [(), (nn.Dropout(0.1),)], ids=["plain", "dropout"])
def test_a_run_goes_on_bit_for_bit(device, layers, tmp_path):
    whole, saved, resumed, called = (curve(device, *layers) for _ in range(4))
    expected = fit(whole, 14)
    fit(saved, 8)
    saved.save(tmp_path / "model")
    fit(loaded := hl.load(tmp_path / "model", device=device), 6)
    fit(called, 14, callbacks=[lambda *_: None], validation=(X, Y))
    fit(curve(device, *layers), 7, checkpoint=tmp_path / "run")
    assert fit(resumed, 14, checkpoint=tmp_path / "run", resume=True).loss == expected.loss
    for each in (loaded, called, resumed):
        assert_same_bits(each.weights(), whole.weights())


def test_a_batch_norm_must_be_frozen():
    model = hl.Model([nn.BatchNorm(), nn.Dense(1)], 3, optimizer=optim.LBFGS(), device="cpu")
    with pytest.raises(hl.InputError, match="freeze that layer"):
        fit(model, 5)
    model.freeze("0.*")
    history = fit(model, 20)
    assert history.loss[0] > history.loss[-1]
    assert model.evaluate(X, Y)["loss"] == pytest.approx(history.loss[-1], rel=1e-4)


@pytest.mark.parametrize(("inputs", "targets"), [(1e-5, 1), (1, 1e9)])
def test_a_first_step_that_rounding_hides_is_lengthened(inputs, targets):
    model = hl.Model([nn.Dense(1, bias=False)], 1, optimizer=optim.LBFGS(), device="cpu")
    model.fit(X[:, :1] * inputs, X[:, :1] * targets, epochs=10, batch_size=len(X))
    assert model.weights()["0.weight"].item() == pytest.approx(targets / inputs, rel=1e-4)


def test_frozen_weights_stay_even_with_a_history():
    fit(model := curve(), 5)
    model.freeze("0.*")
    before, history = model.weights(), fit(model, 10)
    assert history.loss[-1] < history.loss[0]
    for name in ("0.weight", "0.bias"):
        np.testing.assert_array_equal(model.weights()[name], before[name])


class Barrier(nn.Module):
    def __init__(self):
        self.value = nn.Parameter([0.0])

    def forward(self, x):
        return x * self.value


def test_it_steps_back_from_where_the_loss_is_not_finite(device):
    model = hl.Model(Barrier(), 1, optimizer=optim.LBFGS(), device=device)
    model.minimize(lambda net: -np.log(0.1 - net.value) - 50 * net.value, steps=30)
    assert model.weights()["value"].item() == pytest.approx(0.08, rel=1e-3)


def test_a_start_that_is_not_finite_is_a_divergence(device):
    model = hl.Model(Barrier(), 1, optimizer=optim.LBFGS(), device=device)
    for objective in (lambda net: np.log(net.value - 1), lambda net: np.sqrt(net.value)):
        with pytest.raises(hl.DivergenceError, match="at step 1"):
            model.minimize(objective, steps=3)
    assert model.weights()["value"] == 0


def test_a_sweeps_members_are_as_if_alone(device):
    config = {"epochs": 9, "batch_size": len(X)}
    swept = hl.sweep(curve(device), X, Y, grid={"seed": range(3)}, validation=(X, Y), **config)
    fit(alone := curve(device, seed=2), 9)
    assert_same_bits(swept.models[2].weights(), alone.weights())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: curve().fit(X, Y, epochs=1, batch_size=8), "pass batch_size=60"),
        (lambda: fit(curve(), 1, average=0.9), "no average"),
        (lambda: curve().train_step(X, Y), "no train_step"),
        (lambda: curve().update(), "no update"),
        (lambda: setattr(curve(), "lr", 0.1), "no rate"),
        (lambda: optim.Groups({"*": optim.LBFGS()}), "no group's"),
        (lambda: optim.LBFGS(0), "history"),
        (
            lambda: hl.sweep(curve(), X, Y, grid={"lr": [1, 2]}, epochs=1, batch_size=60, folds=2),
            "no rate",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises(hl.InputError, match=message):
        call()
