"""Functions as losses and metrics, `minimize`, `apply` and `hotloop.random`."""

import copy
import pickle

import numpy as np
import pytest
from support import assert_close, assert_same_bits, blobs

import hotloop as hl
from hotloop import losses, nn, optim

RNG = np.random.default_rng(0)
X = RNG.normal(size=(90, 5)).astype(np.float32)
Y = (X[:, 0] - X[:, 1] + 0.1 * X[:, 2]).astype(np.float32)
PLANS = ("reference", "cpu", "cuda", "cuda-fused", "cuda-layered")


def regressor(device="reference", outputs=1, **options):
    options = {"precision": "float64", "optimizer": optim.Adam(0.02), **options}
    return hl.Model([nn.Dense(8), nn.Tanh(), nn.Dense(outputs)], 5, device=device, **options)


@pytest.mark.parametrize(
    "loss",
    [
        lambda o, y: (o - y) ** 2,
        lambda o, y: (o[:, 0] - y) ** 2,
        lambda o, y: (o - y[:, None]) ** 2,
        lambda o, y: np.mean((o - y) ** 2),
        lambda o, y: np.sum((o - y) ** 2) / o.shape[0],
        lambda o, y: losses.MSE()(o, y),
    ],
)
def test_each_spelling_of_a_loss_trains_as_the_built_in_one(loss):
    options = {"epochs": 2, "batch_size": 32, "sample_weight": 1 + Y**2, "validation": (X, Y)}
    ours, built_in = regressor(loss=loss), regressor()
    history, expected = ours.fit(X, Y, **options), built_in.fit(X, Y, **options)
    assert_close(history.loss + history.val_loss, expected.loss + expected.val_loss, "float64")
    assert_close(ours.predict(X), built_in.predict(X), "float64")
    assert ours.evaluate(X, Y) == pytest.approx(built_in.evaluate(X, Y))


def test_a_last_softmax_is_applied_once_under_a_function_too():
    x, y = blobs()
    scores = [
        hl.Model([nn.Dense(3), *last], 5, loss=loss, device="reference").evaluate(x, y)["loss"]
        for last in ([], [nn.Softmax()])
        for loss in ("cross_entropy", lambda o, y: losses.CrossEntropy()(o, y))
    ]
    assert scores == pytest.approx(scores[:1] * 4)


def test_a_subclass_of_a_loss_runs_its_own_forward():
    class Twice(losses.MSE):
        def forward(self, output, y):
            return 2 * super().forward(output, y)

    doubled, plain = (regressor(loss=each).evaluate(X, Y)["loss"] for each in (Twice(), "mse"))
    assert doubled == pytest.approx(2 * plain)


def test_targets_need_not_be_like_the_output(device):
    def censored(output, y):
        return y[:, 1] * (output[:, 0] - y[:, 0]) ** 2

    model, y = regressor(device, loss=censored), np.stack([Y, X[:, 3] > 0], axis=1)
    twin, expected = copy.deepcopy(model), censored(model.predict(X), y).mean()
    model.forward(X, training=True)
    assert model.backward(y) == pytest.approx(expected)
    assert twin.train_step(X, y) == pytest.approx(expected)
    assert_close(model.gradients()["0.weight"], twin.gradients()["0.weight"], "float64")
    assert list(model.evaluate(X, y)) == ["loss"]
    with pytest.raises(hl.InputError, match=r"too many indices|outside axis"):
        model.fit(X, Y, epochs=1, batch_size=8)


def test_a_pass_that_is_repeated_for_its_targets_keeps_its_mask_and_its_statistics(device):
    def make():
        layers = [nn.Dense(8), nn.BatchNorm(), nn.Dropout(0.5), nn.Dense(1)]
        loss = lambda o, y: (o[:, 0] - y[:, 1]) ** 2  # noqa: E731
        return hl.Model(layers, 5, loss=loss, device=device, precision="float64")

    model, twin = make(), make()
    for _ in range(2):
        model.forward(X, training=True)
        assert model.backward(X[:, :2]) == pytest.approx(twin.train_step(X, X[:, :2], lr=0))
    assert_close(model.weights()["1.running_var"], twin.weights()["1.running_var"], "float64")


METRICS = {
    "mae": lambda o, y: abs(o - y),
    "worst": lambda o, y: abs(o - y).max(),
    "rms": lambda o, y: np.sqrt(np.mean((o - y) ** 2)),
    "close": lambda o, y: abs(o - y) < 0.5,
}


@pytest.mark.variants(*PLANS)
def test_metrics_are_in_the_history_and_in_evaluate(device):
    model = regressor(device, metrics=METRICS)
    history = model.fit(X, Y, epochs=3, batch_size=32, validation=(X[:40], Y[:40]))
    expected = {n: np.mean(f(model.predict(X[:40])[:, 0], Y[:40])) for n, f in METRICS.items()}
    assert {name: history.metrics[f"val_{name}"][-1] for name in METRICS} == pytest.approx(expected)
    assert {name: model.evaluate(X[:40], Y[:40])[name] for name in METRICS} == pytest.approx(
        expected
    )
    still = regressor(device, metrics={"mae": METRICS["mae"]}, optimizer=optim.SGD(0))
    gathered = still.fit(X, Y, epochs=1, batch_size=32, sample_weight=1 + Y**2).metrics
    assert gathered == {"mae": [pytest.approx(still.evaluate(X, Y)["mae"])]}


def test_a_metric_of_the_whole_batch_is_evaluated_on_all_rows(device):
    x = RNG.normal(size=(300_000, 5))
    model, y = regressor(device, metrics={"rms": METRICS["rms"]}), np.linspace(0, 9, len(x))
    scores = model.evaluate(x, y)
    assert scores["rms"] == pytest.approx(scores["rmse"], rel=1e-9)


def test_a_metric_that_is_not_finite_does_not_stop_training(device):
    model = regressor(device, metrics={"log": lambda o, y: np.log(o - 9)})
    history = model.fit(X, Y, epochs=3, batch_size=32)
    assert np.isnan(history.metrics["log"]).all() and history.loss[2] < history.loss[0]


@pytest.mark.parametrize("maximize", [False, True])
def test_patience_watches_the_monitored_metric(maximize):
    sign = -1 if maximize else 1
    model = regressor(metrics={"far": lambda o, y: sign * (o - 0.3 * y) ** 2})
    options = {"validation": (X, Y), "patience": 3, "monitor": "far", "maximize": maximize}
    history = model.fit(X, Y, epochs=50, batch_size=90, **options)
    watched = sign * np.array(history.metrics["val_far"])
    assert 0 < watched.argmin() == len(watched) - 4 and history.val_loss[-1] == min(
        history.val_loss
    )
    assert sign * model.evaluate(X, Y)["far"] == pytest.approx(watched.min())


def test_a_metric_that_is_watched_the_wrong_way_warns():
    model = regressor(metrics={"fit": lambda o, y: -abs(o - y)})
    with pytest.warns(UserWarning, match="pass maximize=True"):
        model.fit(X, Y, epochs=9, batch_size=32, patience=3, monitor="fit")


def test_bad_losses_and_metrics_are_refused():
    rms = METRICS["rms"]
    for call, message in (
        (lambda: regressor(loss=lambda o, y: o if y > 0 else y), "np.where.*line"),
        (lambda: regressor(loss=lambda o, y: 3.0), "the loss returns a float"),
        (lambda: regressor(loss=lambda o: o), "takes 1 positional argument"),
        (lambda: regressor(metrics=["mae"]), "dict of functions"),
        (lambda: regressor(metrics={"val_x": rms}), "another name"),
        (
            lambda: regressor().fit(X, Y, epochs=1, batch_size=8, patience=2, monitor="mea"),
            "one of loss",
        ),
        (
            lambda: regressor().fit(X, Y, epochs=1, batch_size=8, monitor="val_loss"),
            "need patience",
        ),
        (
            lambda: regressor(loss=rms).fit(X, Y, epochs=1, batch_size=8, sample_weight=Y**2),
            "each row",
        ),
        (lambda: regressor(loss=lambda o, y: y**2).train_step(X, Y), "nothing to train"),
        (lambda: regressor(loss=rms).predict_classes(X), "is for classifiers"),
        (
            lambda: regressor(outputs=3, loss=nn.cross_entropy).evaluate(X, Y),
            "from 0 to 2, but y gives",
        ),
    ):
        with pytest.raises(hl.InputError, match=message):
            call()


def test_fit_is_one_case_of_minimize(device):
    fitted, minimized = (regressor(device, precision="float32") for _ in range(2))
    options = {"epochs": 3, "batch_size": 32, "sample_weight": 1 + Y**2}
    history = fitted.fit(X, Y, validation=(X, Y), **options)
    arrays = X, Y[:, None]
    assert history == minimized.minimize(
        lambda net, x, y: (net(x) - y) ** 2, *arrays, validation=arrays, **options
    )
    assert_same_bits(minimized.weights(), fitted.weights())


class Autoencoder(nn.Module):
    def __init__(self):
        self.encoder = nn.Sequential(nn.Dense(16), nn.Tanh(), nn.Dense(4))
        self.decoder = nn.Sequential(nn.Dense(16), nn.Tanh(), nn.Dense(5))

    def forward(self, x):
        return self.encoder(x)


def vae(net, x):
    mean, log_variance = np.split(net.encoder(x), 2, axis=1)
    z = mean + np.exp(log_variance / 2) * hl.random.normal_like(mean)
    kl = mean**2 + np.exp(log_variance) - log_variance
    return {"error": (net.decoder(z) - x) ** 2, "kl": 0.01 * kl}


def autoencoder(device="reference", **options):
    options = {"precision": "float64", "optimizer": optim.Adam(0.02), **options}
    return hl.Model(Autoencoder(), 5, device=device, **options)


@pytest.mark.variants(*PLANS)
def test_a_vae_trains_alike_on_every_device(device):
    model, reference = autoencoder(device), autoencoder()
    history, expected = (
        m.minimize(vae, X, epochs=8, batch_size=32, validation=X) for m in (model, reference)
    )
    assert history.terms["error"][-1] < 0.8 * history.terms["error"][0]
    for name, values in expected.terms.items():
        assert_close(history.terms[name], values, "float64", name)
    assert "decoder.2.weight" in model.explain(objective=vae, arrays=[X])


def test_a_layer_gets_its_weights_when_an_objective_first_calls_it():
    model = autoencoder()
    with pytest.raises(hl.InputError, match="would be untrained"):
        model.apply(lambda net, x: net.decoder(x[:, :2]), X)
    with pytest.raises(hl.InputError, match="epochs"):
        model.minimize(vae, X, batch_size=32)
    assert "decoder.0.weight" not in model.weights()
    model.minimize(vae, X, epochs=1, batch_size=32)
    assert model.weights()["decoder.0.weight"].shape == (16, 2)


def test_validation_and_apply_do_not_change_what_training_draws(device):
    def sample(model, history):
        model.apply(lambda net: net.decoder(hl.random.normal((3, 2))))

    plain, watched = autoencoder(device), autoencoder(device)
    plain.minimize(vae, X, epochs=3, batch_size=32)
    watched.minimize(vae, X, epochs=3, batch_size=32, validation=X, callbacks=[sample])
    assert_same_bits(watched.weights(), plain.weights())


def test_minimize_resumes_to_the_same_bits(device, tmp_path):
    def make():
        return autoencoder(
            device, precision="float32", optimizer=optim.Adam(lambda t: 0.02 * (1 - t) ** 2)
        )

    options = {
        "epochs": 9,
        "batch_size": 32,
        "validation": X,
        "average": 0.5,
        "patience": 20,
        "monitor": "error",
    }
    whole, resumed, path = make(), make(), tmp_path / "run"
    expected = whole.minimize(vae, X, **options)
    make().minimize(vae, X, checkpoint=path, callbacks=[lambda _, h: len(h.loss) == 4], **options)
    with pytest.raises(hl.InputError, match="objective was different"):
        other = lambda net, x: {name: 2 * term for name, term in vae(net, x).items()}  # noqa: E731
        make().minimize(other, X, checkpoint=path, resume=True, **options)
    assert resumed.minimize(vae, X, checkpoint=path, resume=True, **options) == expected
    assert_same_bits(resumed.weights(), whole.weights())


def surface(net):
    inside = hl.random.uniform((200, 5), low=(-1, -1, 0, 0, 0))
    edge = np.linspace(-1, 1, 9)[:, None] * np.eye(5)[0]
    return {"inside": (net(inside) - inside[:, :1] * inside[:, 1:2]) ** 2, "edge": net(edge) ** 2}


@pytest.mark.variants(*PLANS)
def test_without_arrays_each_hundred_steps_are_an_epoch(device):
    model, reference = regressor(device), regressor()
    history, expected = (each.minimize(surface, steps=230) for each in (model, reference))
    assert len(history.loss) == 3 and history.loss[2] < history.loss[0] / 5
    assert history.terms["edge"] == pytest.approx(expected.terms["edge"], rel=1e-5)


def test_a_run_without_arrays_resumes_inside_an_epoch(tmp_path):
    whole, resumed, path = regressor(), regressor(), tmp_path / "run"
    expected = whole.minimize(surface, steps=130)
    regressor().minimize(surface, steps=40, checkpoint=path)
    assert resumed.minimize(surface, steps=130, checkpoint=path, resume=True) == expected
    assert_same_bits(resumed.weights(), whole.weights())


def test_an_objective_of_weights_alone(device):
    class Point(nn.Module):
        def __init__(self):
            self.at = nn.Parameter([[0.0, 1.0], [2.0, 3.0]])

        def forward(self, x):
            return x @ self.at

    model = hl.Model(Point(), 2, optimizer=optim.SGD(0.5), device=device, precision="float64")
    model.minimize(lambda net: (net.at.T - [[1, 2], [3, 4]]) ** 2, steps=150)
    assert_close(model.weights()["at"], [[1, 3], [2, 4]], "float64")


def test_divergence_in_an_objective_names_the_layer():
    model = autoencoder(device="cpu", precision="float32")
    with pytest.raises(
        hl.DivergenceError, match="output was not finite is layer decoder, Sequential"
    ):
        model.minimize(
            lambda net, x: net.decoder(np.log(net.encoder(x))), X, epochs=1, batch_size=32
        )


def test_bad_calls_of_minimize_are_refused():
    model = autoencoder()
    for call, message in (
        (lambda: model.minimize(X, epochs=1, batch_size=8), "must be a function"),
        (lambda: model.minimize(vae, X, epochs=1, steps=5), "either epochs= or steps="),
        (lambda: regressor().minimize(surface, epochs=5), "takes steps="),
        (lambda: regressor().minimize(surface, steps=5, validation=X), "neither sample_weight"),
        (lambda: model.minimize(lambda n, x, y: n(x), X, Y[1:], epochs=1, batch_size=8), "89 rows"),
        (lambda: model.minimize(vae, X * np.nan, epochs=1, batch_size=8), "array 0 has NaN"),
        (
            lambda: model.minimize(vae, X, epochs=1, batch_size=8, validation=(X, X)),
            "needs 1 arrays",
        ),
        (
            lambda: regressor().minimize(lambda n, x, y: n(x) - y, X, Y, epochs=1, batch_size=8),
            r"\[:, None\]",
        ),
    ):
        with pytest.raises(hl.InputError, match=message):
            call()


def test_apply_returns_what_the_function_does(device):
    model = regressor(device)
    results = model.apply(
        lambda net, x, y: {
            "first": net[:2](x),
            "by row": y + 1,
            "all": x.max(),
            "weight": net[0].weight.T,
        },
        X,
        Y,
    )
    weights = model.weights()
    assert_close(
        results["first"], np.tanh(X @ weights["0.weight"].T + weights["0.bias"]), "float64"
    )
    np.testing.assert_array_equal(results["by row"], Y.astype(float) + 1)
    np.testing.assert_array_equal(results["weight"], weights["0.weight"].T)
    assert results["all"] == X.max() and results["all"].shape == ()
    assert model.apply(lambda net, x: net(x), X[:0]).shape == (0, 1)


def test_samples_have_their_distributions_and_are_the_same_on_every_device(device):
    def samples(net):
        uniform = hl.random.uniform((20_000, 2), low=(-1, 2), high=(1, 6))
        return (
            uniform,
            hl.random.normal((20_000, 2), 3, 0.5),
            hl.random.bernoulli_like(uniform, 0.2),
        )

    model = regressor(device, precision="float32")
    uniform, normal, mask = first = model.apply(samples)
    assert (uniform.min(axis=0) >= (-1, 2)).all() and (uniform.max(axis=0) <= (1, 6)).all()
    assert uniform.mean(axis=0) == pytest.approx([0, 4], abs=0.03)
    assert (normal.mean(), normal.std(), mask.mean()) == pytest.approx([3, 0.5, 0.2], abs=0.01)
    assert np.mean(((normal - 3) / 0.5) ** 4) == pytest.approx(3, abs=0.15)
    assert abs(np.corrcoef(np.hstack(first).T) - np.eye(6)).max() < 0.03
    assert_close(np.hstack(first), np.hstack(regressor().apply(samples)), "float32")
    assert not np.array_equal(model.apply(samples)[0], uniform)
    assert not np.array_equal(regressor(device, seed=1).apply(samples)[2], mask)


def halves_of_y(output, y):
    target, weight = np.split(y, 2, axis=1)
    return weight * (output - target) ** 2


def test_a_loss_is_not_judged_by_guessed_targets():
    y = np.stack([Y, np.ones_like(Y)], axis=1)
    expected = regressor().evaluate(X, Y)["loss"]
    assert regressor(loss=halves_of_y).evaluate(X, y)["loss"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (lambda o, y: (o["mean"] - y[:, None]) ** 2, Y),
        (lambda o, y: (o["mean"] - y["mean"]) ** 2, {"scale": 0 * Y, "mean": Y}),
    ],
)
def test_targets_for_several_outputs(loss, y):
    layers = [nn.Dense(2), lambda h: {"mean": h[:, :1], "scale": h[:, 1:]}]
    model = pickle.loads(pickle.dumps(hl.Model(layers, 5, loss=loss, device="reference")))
    expected = np.mean((model.predict(X)["mean"][:, 0] - Y) ** 2)
    assert model.evaluate(X, y)["loss"] == pytest.approx(expected)


class ByMode(nn.Module):
    def forward(self, output, y):
        return (output - y) ** 2 * (1 + self.training)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": lambda o, y: (o - y, o)}, "returns a tuple"),
        ({"loss": lambda o, y: {"loss": o - y, "penalty": o}}, "hotloop's own scores"),
        ({"loss": lambda o, y: {"a": o - y}, "metrics": {"a": np.subtract}}, "names both"),
        ({"loss": ByMode()}, "differs in training"),
    ],
)
def test_an_ambiguous_loss_is_refused(options, message):
    with pytest.raises(hl.InputError, match=message):
        regressor(**options).fit(X, Y, epochs=1, batch_size=90)


def test_minimize_refuses_values_that_float32_would_round_together():
    model, far = regressor("cpu", precision="float32"), Y.astype(float) + 1e9
    with pytest.raises(hl.InputError, match="array 1 has values near 1e"):
        model.minimize(lambda net, x, y: net(x)[:, 0] - y, X, far, epochs=1, batch_size=90)


def test_apply_draws_anew_where_a_weight_needs_another_layout():
    model = hl.Model([nn.Embedding(5, 4)], (), device="reference")
    first, second = (
        model.apply(lambda net: hl.random.normal((1, 4)) @ net[0].weight.T) for _ in range(2)
    )
    assert (first != second).all()
