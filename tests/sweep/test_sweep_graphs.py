"""Sweeps of modules, objectives and functions. None of the functions here can be pickled."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from grids import grid_on_the_reference  # noqa: F401
from support import assert_close, assert_same_bits, blobs, classifier, joined, regressor

import hotloop as hl
from hotloop import nn, optim
from hotloop._model.access import snapshot_of
from hotloop._sweep.splits import copy_groups, fold_rows

pytestmark = pytest.mark.variants("reference", "cpu", "cuda")
X, LABELS = blobs(60)
IDS, Y = np.arange(60) % 7, X[:, :2] ** 2
CONFIG = {"epochs": 3, "batch_size": 16}
TWO_HEADS = (X[:40], IDS[:40]), (LABELS[:40], Y[:40])
TWO_HEADS_HELD_OUT = (X[40:], IDS[40:]), (LABELS[40:], Y[40:])


def two_heads(device, lr=1.0, seed=0):
    """With every kind of option that a member has to share with `fit`."""

    class TwoHeads(nn.Module):
        def __init__(self):
            self.table = nn.Embedding(7, 8, init=lambda shape, rng: rng.laplace(size=shape) / 4)
            self.body = nn.Sequential(nn.Dense(8), lambda h: h + np.sin(h), nn.Dropout(0.2))
            self.label, self.value = nn.Dense(3), nn.Dense(2)
            self.unused = nn.Parameter(np.arange(3.0))

        def forward(self, x, ids):
            h = self.body(x) * self.table(ids)
            return self.label(h), self.value(h)

    groups = {
        "table.*": optim.Adam(optim.Cosine(lr), clip_norm=0.1),
        "value.*": optim.SGD(lambda t: lr / 2 * (1 - t) ** 3),
        "*": optim.SGD(optim.Plateau(lr / 4, 0.5, patience=0, threshold=0.5), 0.9),
    }
    return hl.Model(
        TwoHeads(),
        [(5,), ()],
        loss=lambda o, y: {"label": nn.cross_entropy(o[0], y[0]), "value": abs(o[1] - y[1])},
        metrics={"above": lambda o, y: o[1] > y[1]},
        optimizer=optim.Groups(groups, clip_norm=1),
        device=device,
        precision="float32",
        seed=seed,
    ).freeze("label.bias")


def autoencoder(device, lr=1.0, seed=0):
    """Only the objective calls its decoder."""

    class Autoencoder(nn.Module):
        def __init__(self):
            self.encoder, self.decoder = nn.Dense(2), nn.Dense(5)

        def forward(self, x):
            return self.encoder(x)

    optimizer = optim.Adam(optim.Plateau(lr, 0.5, patience=0, threshold=0.05))
    return hl.Model(Autoencoder(), 5, optimizer=optimizer, device=device, seed=seed)


def objectives():
    def with_arrays(net, x, scale):
        code = net(x) + hl.random.normal_like(net(x))
        return {"error": scale * np.mean((net.decoder(code) - x) ** 2, axis=1), "size": code**2}

    def without_arrays(net):
        x = hl.random.normal((8, 5))
        return {"error": (net.decoder(net(x)) - x) ** 2}

    return with_arrays, without_arrays


WITH_ARRAYS, WITHOUT_ARRAYS = objectives()
GRID = {"lr": [2**-6, 2**-4], "seed": [3, 4]}


def assert_same_model(actual, expected, is_exact=True):
    """A GPU's sweep may take another plan than its `fit`."""
    first, second = snapshot_of(actual), snapshot_of(expected)
    assert (first.frozen, first.missed_steps) == (second.frozen, second.missed_steps)
    assert first.learned.counters == second.learned.counters and actual.lr == expected.lr
    pairs = [(first.learned.weights, second.learned.weights)]
    pairs += [
        (first.learned.optimizer_state[k], v) for k, v in second.learned.optimizer_state.items()
    ]
    for pair in pairs:
        if is_exact or not actual.device.startswith("cuda"):
            assert_same_bits(*pair)
        else:
            assert_close(*map(joined, pair), actual.precision)


@pytest.mark.parametrize("average", [None, 0.5])
def test_a_member_is_the_module_that_fit_trains(device, average):
    options = {"validation": TWO_HEADS_HELD_OUT, "average": average, **CONFIG}
    result = hl.sweep(two_heads(device), *TWO_HEADS, grid=GRID, **options)
    assert result.metric == result.ranked_by == "loss"
    for member, model in zip(result.members, result.models, strict=True):
        alone = two_heads(device, member["lr"], member["seed"])
        alone.fit(*TWO_HEADS, **options)
        assert_same_model(model, alone, is_exact=False)
        scores = alone.evaluate(*TWO_HEADS_HELD_OUT)
        assert {name: member[name] for name in scores} == pytest.approx(scores, rel=1e-4)
    for each in (model, alone):  # Adam's corrections count the steps that a weight has missed
        each.unfreeze().fit(*TWO_HEADS, **CONFIG)
    assert_same_model(model, alone, is_exact=False)


def test_members_go_on_from_a_model_with_missed_steps(device):
    model = classifier(device).freeze("0.*")
    model.fit(X, LABELS, **CONFIG)
    model.unfreeze().freeze("3.bias")
    options = {"validation": (X, LABELS), "average": 0.5, **CONFIG}
    result = hl.sweep(model, X, LABELS, grid={"weight_decay": [0.1, 0]}, **options)
    model.fit(X, LABELS, **options)
    assert_same_model(result.models[1], model, is_exact=False)


def test_a_member_is_the_model_that_minimize_trains(device):
    arrays, model = (X[:40], 1 + IDS[:40]), autoencoder(device)
    options = {"validation": (X[40:], 1 + IDS[40:]), **CONFIG}
    result = hl.sweep(model, arrays, objective=WITH_ARRAYS, grid=GRID, metric="size", **options)
    assert list(model.weights()) == ["encoder.weight", "encoder.bias"]
    for member, trained in zip(result.members, result.models, strict=True):
        alone = autoencoder(device, member["lr"], member["seed"])
        history = alone.minimize(WITH_ARRAYS, *arrays, **options)
        assert_same_model(trained, alone, is_exact=False)
        expected = history.val_loss[-1], history.terms["val_size"][-1]
        assert (member["loss"], member["score"]) == pytest.approx(expected, rel=1e-3)
    as_pair = hl.sweep(model, *arrays, objective=WITH_ARRAYS, grid=GRID, metric="size", **options)
    assert as_pair.members == result.members


@pytest.mark.parametrize("steps", [200, 230])
def test_an_objective_without_arrays_is_scored_by_its_last_epoch(device, steps):
    grid = {"lr": 2**-4, "seed": [3, 4]}
    result = hl.sweep(autoencoder(device), objective=WITHOUT_ARRAYS, steps=steps, grid=grid)
    for member, trained in zip(result.members, result.models, strict=True):
        alone = autoencoder(device, member["lr"], member["seed"])
        history = alone.minimize(WITHOUT_ARRAYS, steps=steps)
        assert_same_model(trained, alone, is_exact=False)
        assert member["loss"] == member["error"] == pytest.approx(history.loss[-1], rel=1e-3)


SWEEPS = {
    "module": lambda device, **options: hl.sweep(
        two_heads(device), *TWO_HEADS, grid=GRID, folds=2, **{"average": 0.4, **CONFIG, **options}
    ),
    "objective": lambda device, objective=WITH_ARRAYS, **options: hl.sweep(
        autoencoder(device), (X, IDS), objective=objective, grid=GRID, folds=2, **CONFIG, **options
    ),
    "no arrays": lambda device, steps=110, **options: hl.sweep(
        autoencoder(device), objective=WITHOUT_ARRAYS, grid=GRID, steps=steps, **options
    ),
}


def assert_same_result(actual, expected):
    assert (actual.table, actual.members) == (expected.table, expected.members)
    for index in (0, -1):
        assert_same_model(actual.models[index], expected.models[index])


@pytest.mark.unguarded
@pytest.mark.variants("cpu", "cuda")
def test_workers_need_none_of_the_users_code(device):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        for sweep in SWEEPS.values():
            assert_same_result(sweep(device, executor=executor), sweep(device))


def test_a_worker_has_a_functions_rates_for_folds_of_many_lengths():
    """Rows with copies stay together, so the folds differ. Interpolated rates would be others."""
    x = np.repeat(X[:10], [1, 1, 1, 1, 1, 2, 3, 4, 5, 6], axis=0)
    lengths = {len(rows) for rows, _ in fold_rows(25, 6, 0, None, 0, copy_groups(x, x[:, :2]))}
    assert len(lengths) > 3
    model = regressor("reference", optimizer=optim.SGD(lambda t: 0.01 * (1 - t) ** 3))
    options = {"grid": {}, "folds": 6, "epochs": 1, "batch_size": 1}
    with ThreadPoolExecutor(1) as executor:
        remote = hl.sweep(model, x, x[:, :2], executor=executor, **options)
    assert remote.members == hl.sweep(model, x, x[:, :2], **options).members


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("module", "average", 0.3),
        ("objective", "objective", lambda net, x, s: WITH_ARRAYS(net, x, 2 * s)),
        ("no arrays", "steps", 111),
    ],
)
def test_resuming_and_pickling(device, kind, name, value, tmp_path):
    sweep = SWEEPS[kind]
    expected = sweep(device, checkpoint=tmp_path)
    (tmp_path / f"member-{len(expected.members) - 1}.safetensors").unlink()
    assert_same_result(sweep(device, checkpoint=tmp_path, resume=True), expected)
    with pytest.raises(hl.InputError, match=f"that sweep's {name} was different"):
        sweep(device, checkpoint=tmp_path, resume=True, **{name: value})
    assert_same_result(pickle.loads(pickle.dumps(sweep(device))), expected)


def test_an_average_that_is_too_long_is_a_warning():
    with pytest.warns(match="lower average"):
        hl.sweep(regressor("reference"), X, Y, grid={}, folds=2, average=0.99, **CONFIG)


def test_ranking_by_a_metric():
    metrics = {"size": lambda o, y: abs(o), "undefined": lambda o, y: np.sqrt(-1 - o**2)}
    model = regressor("reference", metrics=metrics)

    def sweep(**options):
        grid = {"lr": [0, 0.03], "seed": range(2)}
        return hl.sweep(model, X, Y, grid=grid, validation=(X, Y), **CONFIG, **options)

    usual, least, most = sweep(), sweep(metric="size"), sweep(metric="size", maximize=True)
    assert (usual.metric, least.metric, least.ranked_by) == ("r2", "size", "size")
    assert [each.table[0]["lr"] for each in (usual, least, most)] == [0.03, 0, 0.03]
    sizes = [np.abs(each.predict(X)).mean() for each in most.models[2:]]
    assert most.best is most.models[2 + np.argmax(sizes)]
    row = most.table[0]
    assert (row["score"], row["spread"]) == pytest.approx((np.mean(sizes), np.std(sizes)))
    assert (row["size"], row["r2"]) == (usual.table[0]["size"], usual.table[0]["score"])
    assert row["undefined"] is None and not row["diverged"]
    assert all(member["diverged"] for member in sweep(metric="undefined").members)


@pytest.mark.parametrize("pack", [tuple, lambda pair: dict(zip("ab", pair, strict=True))])
def test_an_ensemble_of_several_inputs_and_outputs(pack):
    class Pair(nn.Module):
        def __init__(self):
            self.first, self.second = nn.Dense(1), nn.Dense(3)

        def forward(self, a, b):
            return pack([self.first(a), self.second(b)])

    models = [hl.Model(Pair(), [(5,), (2,)], device="reference", seed=seed) for seed in range(3)]
    actual, each = hl.Ensemble(models).predict((X, Y)), [m.predict((X, Y)) for m in models]
    assert type(actual) is type(each[0]) and len(actual) == 2
    for key in actual if isinstance(actual, dict) else range(2):
        assert_close(actual[key], np.mean([outputs[key] for outputs in each], axis=0), "float64")


def test_copies_of_several_arrays_stay_in_one_fold():
    """A table with a row for each case can only learn them by heart."""

    class ByHeart(nn.Module):
        def __init__(self):
            self.table = nn.Embedding(40, 1, init=nn.init.Normal(0))

        def forward(self, ids, scale):
            return self.table(ids) * scale

    model = hl.Model(ByHeart(), [(), (1,)], optimizer=optim.SGD(1), device="reference")
    ids = np.tile(np.arange(40), 2)
    result = hl.sweep(model, (ids, np.ones(80)), 2.0 * (ids % 2) - 1, grid={}, folds=2, **CONFIG)
    assert result.table[0]["loss"] == 1


IMAGES = np.random.default_rng(0).normal(size=(60, 1, 5, 5))


def whitened(device, seed=0):
    layers = [nn.Conv2d(8, 2, bias=False), nn.Tanh(), nn.Flatten(), nn.Dense(2)]
    model = hl.Model(layers, (1, 5, 5), device=device, precision="float32", seed=seed)
    model.set_weights({"0.weight": nn.init.whitening(IMAGES, 2)})
    return model.freeze("0.weight")


def test_seeds_keep_weights_that_were_set_and_frozen(device):
    options = {"validation": (IMAGES, Y), **CONFIG}
    result = hl.sweep(whitened(device), IMAGES, Y, grid={"seed": [1, 2]}, **options)
    for seed, member in zip((1, 2), result.models, strict=True):
        alone = whitened(device, seed)
        alone.fit(IMAGES, Y, **CONFIG)
        np.testing.assert_array_equal(member.weights()["0.weight"], alone.weights()["0.weight"])
        assert_close(joined(member.weights()), joined(alone.weights()), "float32")


def test_folds_with_seeds_ask_whether_frozen_weights_have_seen_the_rows():
    model, options = whitened("reference"), {"grid": {"seed": [1]}, "folds": 2, **CONFIG}
    with pytest.raises(hl.InputError, match=r"0\.weight is frozen .* pass pretrained=True"):
        hl.sweep(model, IMAGES, Y, **options)
    member = hl.sweep(model, IMAGES, Y, pretrained=True, **options).models[0]
    np.testing.assert_array_equal(member.weights()["0.weight"], model.weights()["0.weight"])
    model.fit(IMAGES, Y, **CONFIG)
    with pytest.raises(hl.InputError, match=r"would replace the pretrained weights.*model\.reset"):
        hl.sweep(model, IMAGES, Y, pretrained=True, **options)
    again = hl.sweep(model.reset(), IMAGES, Y, pretrained=True, **options).models[0]
    np.testing.assert_array_equal(joined(again.weights()), joined(member.weights()))


@pytest.mark.parametrize(
    ("frozen", "is_kept"),
    [(["1.weight", "1.bias"], True), (["1.running_mean"], True), (["1.weight"], False)],
)
def test_seeds_keep_the_statistics_that_a_frozen_batch_norm_normalises_by(frozen, is_kept):
    """`from_torch` freezes only the parameters, since a buffer has no `requires_grad`."""
    model = hl.Model([nn.Dense(4), nn.BatchNorm(), nn.Dense(2)], 5, device="reference")
    model.fit(X, Y, **CONFIG)
    model.freeze(*frozen)
    member = hl.sweep(model, X, Y, grid={"seed": [1]}, validation=(X, Y), **CONFIG).best
    before, after = model.weights(), member.weights()
    for name in ("1.running_mean", "1.running_var"):
        assert np.array_equal(before[name], after[name]) == is_kept


def test_seeds_keep_statistics_that_training_never_tracks():
    class Fixed(nn.Module):
        def __init__(self):
            self.mean = nn.Parameter(np.zeros(5), trainable=False)
            self.variance = nn.Parameter(np.ones(5), trainable=False)
            self.head = nn.Dense(2)

        def forward(self, x):
            weight, bias = np.ones(5), np.zeros(5)
            x = nn.batch_norm(x, self.mean, self.variance, weight, bias, training=False)
            return self.head(x)

    model = hl.Model(Fixed(), 5, device="reference")
    model.set_weights({"mean": np.full(5, 3.0)})
    member = hl.sweep(model, X, Y, grid={"seed": [1]}, validation=(X, Y), **CONFIG).best
    np.testing.assert_array_equal(member.weights()["mean"], 3)


def test_folds_do_not_start_from_a_trained_vector():
    class Linear(nn.Module):
        def __init__(self):
            self.slopes = nn.Parameter(np.zeros(5))

        def forward(self, x):
            return x @ self.slopes

    model = hl.Model(Linear(), 5, device="reference")
    model.fit(X, Y[:, 0], **CONFIG)
    with pytest.raises(hl.InputError, match="pass pretrained=True"):
        hl.sweep(model, X, Y[:, 0], grid={}, folds=2, **CONFIG)


def test_a_loaded_model_lacks_a_function_as_init():
    model = two_heads("reference", lr=0.01)
    model.evaluate(*TWO_HEADS)  # so that its loss is traced for such targets
    loaded = pickle.loads(pickle.dumps(model))
    options = {"validation": TWO_HEADS_HELD_OUT, **CONFIG}
    assert not hl.sweep(loaded, *TWO_HEADS, grid={}, **options).table[0]["diverged"]
    with pytest.raises(hl.InputError, match=r"table\.weight was first drawn by a function"):
        hl.sweep(loaded, *TWO_HEADS, grid={"seed": [1]}, **options)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((X,), {"folds": 2, **CONFIG}, "needs x and y, or else an objective"),
        ((X, Y), {"folds": 2, "steps": 5}, "with arrays, sweep takes epochs="),
        ((), {"objective": WITHOUT_ARRAYS, **CONFIG}, "without arrays, sweep takes steps="),
        ((), {"objective": WITHOUT_ARRAYS, "steps": 5, "folds": 2}, "no epochs, batch_size or"),
        ((), {"objective": WITHOUT_ARRAYS, "steps": 0}, "steps must be between 1"),
        ((), {"objective": WITHOUT_ARRAYS, "steps": 5, "metric": "r2"}, "one of loss, error"),
        ((), {"objective": WITHOUT_ARRAYS, "steps": 5, "maximize": "yes"}, "maximize must be"),
        ((X, Y), {"folds": 2, "average": 2, **CONFIG}, "average must be"),
        ((X,), {"objective": lambda net, x: x, "folds": 2, **CONFIG}, "nothing to train"),
        (
            (X,),
            {"objective": lambda net, x: {"seed": net(x)}, "folds": 2, **CONFIG},
            "another name",
        ),
    ],
)
def test_a_bad_sweep(arrays, options, message):
    with pytest.raises(hl.InputError, match=message):
        hl.sweep(autoencoder("reference"), *arrays, grid={}, **options)
