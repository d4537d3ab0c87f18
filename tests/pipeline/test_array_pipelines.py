"""What `hotloop.train` decides for arrays, and how its pipeline answers."""

import numpy as np
import pytest
from support import blobs

import hotloop as hl
from hotloop._data.targets import guess_task
from hotloop._pipeline.recipe import Recipe


@pytest.mark.parametrize(
    ("y", "task"),
    [
        (["cat", "dog"], "classification"),
        ([True, False], "classification"),
        ([3.0, 8.0, 5.0] * 2, "classification"),
        (np.arange(1000) % 100, "classification"),
        (np.eye(3)[[0, 1, 2] * 2], "classification"),
        ([250_000, 310_000, 420_000], "regression"),
        ([0.5, 1], "regression"),
        (np.arange(1000) % 100 * 500, "regression"),
        (np.ones((3, 2)), "regression"),
    ],
)
def test_the_task_is_guessed(y, task):
    assert guess_task(np.array(y)) == task


def test_the_split_is_stratified_and_loses_no_row_or_class():
    y = np.repeat([0, 1, 2], [400, 99, 1])
    recipe = Recipe(None, "mlp", None, None, 1e-3, "cosine", "reference", "auto", 0)
    training = recipe.prepare((np.arange(500.0), y), None)
    assert np.bincount(training.held_out.y).tolist() == [80, 20]
    assert sorted([*training.rows.x, *training.held_out.x]) == list(range(500))
    assert training.pipeline._encoder.input_scaling.mean == (training.rows.x.mean(),)


@pytest.mark.parametrize("names", [["=cat", "dög", "eel"], [-5, 3, 2**60], [b"a", b"b", b"c"]])
def test_a_pipeline_answers_in_the_users_labels(device, names, tmp_path):
    x, labels = blobs(300)
    x, y = x.astype(np.float64) + 1e9, np.array(names)[labels]
    hl.train((x, y), model="mlp:16", epochs=30, lr=1e-2, device=device).save(tmp_path / "model")
    pipeline = hl.load(tmp_path / "model", device)
    spelled = y.astype(str) if y.dtype.kind == "S" else y
    assert pipeline.classes == sorted(set(spelled.tolist()))
    assert pipeline.evaluate(x, y)["accuracy"] == np.mean(pipeline.predict(x) == spelled) > 0.93
    assert pipeline.predict_proba(x[:0]).shape == (0, 3)
    with pytest.raises(hl.InputError, match="label 77 is not one of the model's classes"):
        pipeline.evaluate(x[:1], [77])


def test_a_pipeline_answers_in_the_targets_units(device, tmp_path):
    x, _ = blobs(500)
    y = 2e5 + 3e4 * x[:, 0].astype(np.float64)
    trained = hl.train((x, y), model="mlp:16", epochs=30, lr=1e-2, device=device)
    assert trained.task == "regression" and trained.validation["r2"] > 0.99
    trained.save(tmp_path / "model")
    pipeline = hl.load(tmp_path / "model", device)
    errors = pipeline.predict(x) - y
    assert pipeline.evaluate((x, y))["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert abs(errors).mean() < 3e3


@pytest.mark.parametrize("form", ["bytes", "channels", "rounding"])
def test_no_column_drowns_the_others(form):
    generator = np.random.default_rng(0)
    y, noise = generator.integers(2, size=600), generator.integers(256, size=600)
    x = {
        "bytes": np.c_[y, noise].astype(np.uint8),
        "channels": np.c_[y, 1e4 * noise][:, None].repeat(5, axis=1),
        "rounding": np.c_[y, np.where(noise % 2, 0.3, 0.1 + 0.2)],
    }[form]
    pipeline = hl.train((x, y), model="mlp:16", epochs=10, lr=1e-2, device="reference")
    assert pipeline.evaluate(x.astype(np.float32), y)["accuracy"] == 1


def test_a_pipelines_errors_name_the_data():
    x, y = blobs()
    with pytest.raises(hl.InputError, match="the validation data has NaN"):
        hl.train((x, y), validation=(x * np.nan, y), device="reference")
    with pytest.raises(hl.InputError, match=r"shape \(5,\).*pass x\[None\]"):
        hl.train((x, y), epochs=1, device="reference").predict(x[0])
