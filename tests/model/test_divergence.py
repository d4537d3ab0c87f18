"""What a run that diverges, or that a callback ends, leaves and says."""

import pickle

import numpy as np
import pytest
from support import assert_same_bits, blobs, classifier, regressor

import hotloop as hl
from hotloop import nn, optim

X, Y = blobs(64)
every_plan = pytest.mark.variants("reference", "cpu", "cuda", "cuda-layered", "cuda-fused")


def largest(device):
    return float(np.finfo(np.float64 if device == "reference" else np.float32).max)


def stack(device, **options):
    layers = [nn.Dense(8), nn.ReLU(), nn.Dense(8), nn.ReLU(), nn.Dense(1)]
    return hl.Model(layers, 5, device=device, precision="float32", **options)


def raised(call, *arguments, **options):
    """As another process would get it."""
    with pytest.raises(hl.DivergenceError) as caught:
        call(*arguments, **options)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert str(copy) == str(caught.value)
    return copy


@every_plan
def test_the_error_has_the_history_the_step_and_the_layer(device):
    model, huge = stack(device), largest(device) ** 0.6
    expected = stack(device).fit(X, X[:, 0], epochs=3, batch_size=16, validation=(X, X[:, 0]))

    def spoil(model, history):
        if len(history.loss) == 3:
            model.set_weights({"0.bias": np.full(8, huge), "2.weight": np.full((8, 8), huge)})

    options = {"batch_size": 16, "validation": (X, X[:, 0]), "callbacks": [spoil]}
    error = raised(model.fit, X, X[:, 0], epochs=9, **options)
    assert (error.history, error.step, error.layer) == (expected, 13, 2)
    for part in ("epoch 4, at step 13", "layer 2, Dense", f"{expected.loss[-1]:.3g}"):
        assert part in str(error)
    error = raised(model.train_step, X, X[:, 0])
    assert (error.history, error.step, error.layer) == (None, 13, 2)


@every_plan
def test_the_batch_that_failed_is_the_one_that_is_run_again(device):
    x = X.astype(np.float64)
    x[37] = largest(device) / 2
    model = stack(device, optimizer=optim.SGD(0))
    model.fit(X, X[:, 0], epochs=2, batch_size=64)
    model.set_weights({"0.weight": np.ones((8, 5))})
    error = raised(model.fit, x, X[:, 0], epochs=2, batch_size=3, sample_weight=1 + Y)
    assert error.layer == 0 and error.step == model._learner.engine.state.counters()["step"] + 1 > 3


@every_plan
def test_epochs_that_ran_without_python_are_in_the_history(device):
    model = hl.Model([nn.Dense(1)], 5, optimizer=optim.SGD(0.5), device=device, precision="float32")
    error = raised(model.fit, X, X[:, 0], epochs=10**6, batch_size=64)
    assert len(error.history.loss) == error.step - 1 > 10 and np.isfinite(error.history.loss).all()
    assert error.layer is None and "The loss was the first value" in str(error)


@every_plan
def test_an_update_that_overflows_names_its_layer(device):
    huge = largest(device) ** 0.6
    options = {"loss": "mae", "optimizer": optim.SGD(huge), "device": device}
    model = hl.Model([nn.Dense(1, bias=False)], 2, precision="float32", **options)
    error = raised(model.fit, [[huge, 0]], [0], epochs=5, batch_size=1)
    assert (error.step, error.layer) == (1, 0) and "whose update was not finite" in str(error)
    model.forward([[huge, 0]], training=True)
    model.backward([0])
    error = raised(model.update)
    assert (error.step, error.layer) == (2, 0)


@pytest.mark.parametrize("ending", [hl.DivergenceError, KeyboardInterrupt, ZeroDivisionError])
def test_with_patience_the_best_epoch_stays_however_a_run_ends(device, ending, tmp_path):
    model, seen = regressor(device, optimizer=optim.SGD(0.01)), []

    def spoil(model, history):
        seen.append(model.weights())
        if len(seen) == 4:
            model.lr = 1e30 if ending is hl.DivergenceError else 1.0
        if len(seen) == 5 and ending is not hl.DivergenceError:
            raise ending

    options = {"epochs": 9, "batch_size": 8, "patience": 9, "checkpoint": tmp_path / "run"}
    with pytest.raises(ending) as caught:
        model.fit(X, X[:, :2], validation=(X, X[:, :2]), callbacks=[spoil], **options)
    assert_same_bits(model.weights(), seen[3])
    if ending is hl.DivergenceError:
        assert "epoch 4, the best" in str(caught.value)
        assert_same_bits(hl.load(tmp_path / "run", device).weights(), seen[3])
        with pytest.raises(hl.FileError, match=r"diverged.*overwrite=True"):
            model.fit(X, X[:, :2], resume=True, **options)


def test_train_hands_over_the_pipeline_that_diverged():
    error = raised(hl.train, (X, Y), model="mlp:4,4", lr=1e200, device="reference")
    assert isinstance(error.pipeline, hl.Pipeline) and error.step == 2


def epochs_with(answer):
    model = classifier("reference")
    return len(model.fit(X, Y, epochs=2, batch_size=64, callbacks=[lambda *_: answer]).loss)


def test_a_true_scalar_of_any_library_stops_a_run():
    torch = pytest.importorskip("torch")
    for make in (bool, np.bool_, np.array, torch.tensor, lambda truth: torch.tensor([truth])):
        assert [epochs_with(make(truth)) for truth in (True, False)] == [1, 2]
    assert {epochs_with(each) for each in (None, 7, "text", np.ones(()), torch.tensor(3))} == {2}
    with pytest.raises(hl.InputError, match=r"booleans of shape \(64,\)"):
        epochs_with(Y > 0)


def test_gradients_are_read_only():
    model = classifier("reference")
    model.train_step(X, Y)
    for gradient in model.gradients().values():
        with pytest.raises(ValueError, match="read-only"):
            gradient *= 0.5
