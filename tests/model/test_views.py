"""Augmentation at prediction."""

import numpy as np
import pytest
from support import assert_close

import hotloop as hl
from hotloop import nn
from hotloop._model import inference

X = np.random.default_rng(0).integers(256, size=(150, 3, 15, 14), dtype=np.uint8)
Y = np.arange(150) % 4


def classifier(device, *last, **options):
    layers = [nn.Normalize(128, 8), nn.Conv2d(5, 3), nn.Tanh(), nn.Flatten(), nn.Dense(4), *last]
    options = {"loss": "cross_entropy", "precision": "float32", **options}
    return hl.Model(layers, X.shape[1:], device=device, **options)


def by_hand(model, x, flip=True, shift=1):
    padded = np.pad(x, [(0, 0), (0, 0), (shift, shift), (shift, shift)], "reflect")
    views = [padded[..., at : at + 15, at : at + 14] for at in {0, shift, 2 * shift}]
    views += [view[..., ::-1] for view in views] * flip
    return np.mean([model.predict(view) for view in views], axis=0)


@pytest.mark.parametrize("options", [{}, {"flip": False, "shift": 2}, {"shift": 0}])
def test_the_mean_of_the_views(device, options):
    model = classifier(device)
    expected = by_hand(model, X, **options)
    assert_close(model.predict(X, views=hl.Views(**options)), expected, "float32")
    out = np.empty_like(expected)
    assert model.predict(X.astype(float), out, views=hl.Views(**options)) is out
    assert_close(out, expected, "float32")


def test_only_uncertain_rows_get_views_whatever_the_others_are(device, monkeypatch):
    model, views = classifier(device), hl.Views(below=0.42)
    is_uncertain = model.predict_proba(X).max(axis=1, keepdims=True) < views.below
    assert 20 < is_uncertain.sum() < 130
    expected = np.where(is_uncertain, by_hand(model, X), model.predict(X))
    assert_close(model.predict(X, views=views), expected, "float32")
    assert_close(model.predict(X[7:12], views=views), expected[7:12], "float32")
    assert_close(model.predict(X, views=hl.Views(below=0)), model.predict(X), "float32")
    assert model.predict(X[:0], views=views).shape == (0, 4)
    monkeypatch.setattr(inference, "parts", lambda rows, *_: [(0, 100), (100, rows)])
    assert_close(model.predict(X, views=views), expected, "float32")


@pytest.mark.parametrize("last", [(), (nn.Softmax(),)])
def test_evaluate_scores_the_means(device, last, tmp_path):
    model = classifier(device, *last, metrics={"first": lambda output, y: output[:, 0]})
    outputs, chances = (f(X, views=hl.Views()) for f in (model.predict, model.predict_proba))
    expected = {
        "loss": -np.log(chances[np.arange(150), Y]).mean(),
        "accuracy": np.mean(model.predict_classes(X, views=hl.Views()) == Y),
        "first": outputs[:, 0].mean(),
    }
    model.save(tmp_path / "model")
    for each in (model, hl.load(tmp_path / "model", device)):
        assert each.evaluate(X, Y, views=hl.Views()) == pytest.approx(expected, rel=1e-4)


def test_a_regression_is_scored_too():
    model, y = classifier("reference", loss="mse"), np.eye(4)[Y]
    rmse = np.sqrt(np.mean((by_hand(model, X) - y) ** 2))
    assert model.evaluate(X, y, views=hl.Views())["rmse"] == pytest.approx(rmse)


@pytest.mark.gpu
def test_images_on_the_gpu():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    model, views, x = classifier("cuda"), hl.Views(below=0.42), torch.as_tensor(X, device="cuda")
    out = model.predict(x, torch.empty((150, 4), device="cuda"), views=views)
    np.testing.assert_array_equal(out.cpu(), model.predict(X, views=views))
    np.testing.assert_array_equal(nn.init.whitening(x, 2), nn.init.whitening(X, 2))


@pytest.mark.parametrize(
    ("layers", "shape", "views", "message"),
    [
        ([nn.Dense(2)], (5,), hl.Views(), "views is for images"),
        ([nn.Conv2d(2, 1)], (1, 4, 4), hl.Views(), "cannot be averaged"),
        ([nn.GlobalMaxPool2d()], (2, 4, 4), hl.Views(shift=4), "larger images"),
        ([nn.GlobalMaxPool2d()], (2, 4, 4), hl.Views(below=0.5), "cross_entropy"),
        ([nn.GlobalMaxPool2d()], (2, 4, 4), "flip", "such as hl.Views"),
        (
            [nn.GlobalMaxPool2d(), lambda x: x - x.mean(0)],
            (2, 4, 4),
            hl.Views(),
            "each image alone",
        ),
    ],
)
def test_what_views_cannot_serve(layers, shape, views, message):
    with pytest.raises(hl.InputError, match=message):
        hl.Model(layers, shape, device="reference").predict(np.ones((2, *shape)), views=views)


@pytest.mark.parametrize("options", [{"flip": False, "shift": 0}, {"shift": -1}, {"below": 2}])
def test_bad_views(options):
    with pytest.raises(hl.InputError, match="Views"):
        hl.Views(**options)
