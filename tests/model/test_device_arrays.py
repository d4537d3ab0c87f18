"""`fit`, `evaluate` and `predict` on other libraries' GPU arrays."""

import os

import numpy as np
import pytest
import torch
from support import assert_same_bits, blobs, classifier, regressor

import hotloop as hl
from hotloop import losses, nn
from hotloop._backends.records import RUN

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch's CUDA build"),
]
FIT = {"epochs": 2, "batch_size": 64}


def on_gpu(array):
    return torch.tensor(array, device="cuda")


def converter(library):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return on_gpu if library == "torch" else pytest.importorskip(library).asarray


@pytest.mark.unguarded
@pytest.mark.parametrize("library", ["torch", "cupy", "jax.numpy"])
def test_the_data_never_visits_the_host(library, monkeypatch):
    ours, theirs, (x, y) = classifier("cuda"), classifier("cuda"), blobs(20_000)
    expected = theirs.fit(x, y, validation=(x, y), **FIT), theirs.evaluate(x, y)
    pair, copied = tuple(map(converter(library), (x, y))), []
    backend = type(ours._learner.engine.backend)
    with monkeypatch.context() as patch:
        for method in (backend.upload, backend.download):

            def counted(self, buffer, *rest, original=method, **more):
                copied.append(buffer.nbytes)
                return original(self, buffer, *rest, **more)

            patch.setattr(backend, method.__name__, counted)
        assert (ours.fit(*pair, validation=pair, **FIT), ours.evaluate(*pair)) == expected
    assert max(copied) == RUN.itemsize
    np.testing.assert_array_equal(ours.predict(pair[0]), theirs.predict(x))


@pytest.mark.parametrize("plan", ["layered", "fused", "resident"])
def test_any_type_strides_and_mixture_give_the_hosts_bits(plan):
    x = np.round(4 * blobs(203)[0]).clip(0)
    y, weights = x[:, :2] / 8, np.linspace(0, 2, 203, dtype=np.float32)
    for form in (
        lambda a: on_gpu(a).double(),
        lambda a: on_gpu(a.T.copy()).t(),
        lambda a: on_gpu(np.append(np.float32(0), a))[1:].view(a.shape),  # not aligned
    ):
        for mixture in (
            (form(x), form(y), form(weights)),
            (form(x), y, weights),
            (x, form(y), weights),
        ):
            ours, theirs = regressor("cuda", plan=plan), regressor("cuda", plan=plan)
            ours.fit(*mixture[:2], sample_weight=mixture[2], **FIT)
            theirs.fit(x, y, sample_weight=weights, **FIT)
            assert_same_bits(ours.weights(), theirs.weights())
        assert ours.evaluate(form(x), form(y)) == theirs.evaluate(x, y)
    assert ours.train_step(on_gpu(x).half(), on_gpu(y)) == theirs.train_step(x, y)


def test_images_of_bytes_with_class_weights_resume_on_the_hosts_copy(tmp_path):
    generator = np.random.default_rng(0)
    x, y = generator.integers(256, size=(70, 3, 6, 6), dtype=np.uint8), np.arange(70) % 2
    layers = [nn.Normalize(128, 64), nn.Conv2d(4, 3), nn.Flatten(), nn.Dense(2)]
    loss = losses.CrossEntropy(class_weights=[1, 3])
    ours, theirs = (hl.Model(layers, (3, 6, 6), loss=loss, device="cuda") for _ in range(2))
    options = {"augment": "flip", "checkpoint": tmp_path / "run", **FIT}
    ours.fit(on_gpu(x), on_gpu(y), callbacks=[lambda *_: True], **options)
    ours.fit(x, y, resume=True, **options)
    theirs.fit(x, y, **options)
    assert_same_bits(ours.weights(), theirs.weights())
    channels_last = on_gpu(x).contiguous(memory_format=torch.channels_last)
    np.testing.assert_allclose(ours.predict(channels_last), theirs.predict(x), atol=1e-5)


def test_faults_have_the_hosts_messages():
    model, (x, y) = classifier("cuda"), blobs()

    def changed(array, value):
        array = array.astype(np.float32)
        array[7] = value
        return array

    before = model.weights()
    for pair in (
        (changed(x, np.nan), y),
        (changed(x, -np.inf), y),
        (x[:, :4], y),
        (x[:0], y[:0]),
        (x, y[1:]),
        (x, np.eye(3)[y]),
        (x.astype(np.complex64), y),
        *((x, changed(y, label)) for label in (3, -1, 0.5, np.nan)),
    ):
        messages = []
        for arrays in (pair, map(on_gpu, pair)):
            with pytest.raises(hl.InputError) as caught:
                model.fit(*arrays, **FIT)
            messages.append(str(caught.value))
        assert messages[0] == messages[1]
    assert_same_bits(model.weights(), before)
    assert model.evaluate(on_gpu(0 * x + 1e36), on_gpu(y))["accuracy"] >= 0  # its sum overflows


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_a_callback_cannot_change_the_data(dtype):
    x = np.round(4 * blobs(203)[0]).clip(0).astype(dtype)
    y = x[:, :2].astype(np.float32) / 8
    pair = on_gpu(x), on_gpu(y)

    def wipe(model, history):
        for tensor in pair:
            tensor.zero_()
        torch.cuda.synchronize()

    actual = regressor("cuda").fit(*pair, validation=pair, callbacks=[wipe], **FIT)
    assert actual == regressor("cuda").fit(
        x, y, validation=(x, y), callbacks=[lambda *_: None], **FIT
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_a_loop_of_small_calls_gives_the_hosts_bits_and_refusals(dtype):
    ours, theirs = classifier("cuda"), classifier("cuda")
    for rows in (30, 30, 17, 1, 200):
        x, y = blobs(rows, seed=rows)
        x, out = x.astype(dtype), on_gpu(np.zeros((rows, 3), np.float32))
        assert ours.train_step(on_gpu(x), on_gpu(y)) == theirs.train_step(x, y)
        assert ours.train_step(x, on_gpu(y)) == theirs.train_step(x, y)
        assert ours.predict(on_gpu(x), out=out) is out
        np.testing.assert_array_equal(out.cpu(), theirs.predict(x))
        for spoiled in ((x + np.nan, y), (x, y + 3)):
            with pytest.raises(hl.InputError):
                ours.train_step(*map(on_gpu, spoiled))
    assert_same_bits(ours.weights(), theirs.weights())


def test_a_bad_id_leaves_out_alone():
    model = hl.Model([nn.Embedding(3, 2)], [()], device="cuda")
    out = on_gpu(np.zeros((4, 2), np.float32))
    with pytest.raises(hl.InputError):
        model.predict((on_gpu(np.arange(4)),), out=out)
    assert not out.cpu().any()
