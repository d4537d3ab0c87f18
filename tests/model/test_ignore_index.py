"""Labels that count for nothing, against PyTorch."""

import numpy as np
import pytest
import torch
from conftest import GPUS
from cuda_planning import assert_compile, plan
from support import assert_close, assert_same_bits

import hotloop as hl
from hotloop import losses, nn, optim
from hotloop._model.network import traced_network

LAYERS = {(2,): nn.Dense(3), (2, 5): nn.Conv1d(3, 1), (2, 4, 5): nn.Conv2d(3, 1)}
SMOOTH = {"label_smoothing": 0.2, "class_weights": [1, 0, 5]}
every_shape = pytest.mark.parametrize("shape", LAYERS, ids=str)
every_option = pytest.mark.parametrize("options", [{}, SMOOTH], ids=["plain", "smooth"])


def data(shape, ignored=255, dtype=np.uint8):
    generator = np.random.default_rng(0)
    y = generator.choice([0, 1, 2, ignored], (19, *shape[1:]))
    y[0] = ignored
    return generator.normal(size=(19, *shape)).astype(np.float32), y.astype(dtype)


def model_of(shape, loss, device="reference", last=()):
    options = {"optimizer": optim.SGD(0.1), "precision": "float32", "device": device}
    return hl.Model([LAYERS[shape], *last], shape, loss=loss, **options)


def by_pytorch(logits, y, loss):
    """The loss, and its gradient by the logits."""
    logits = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    value = torch.nn.functional.cross_entropy(
        logits,
        torch.tensor(y).long(),
        loss.class_weights and torch.tensor(loss.class_weights).double(),
        ignore_index=loss.ignore_index,
        label_smoothing=loss.label_smoothing,
    )
    return value.item(), torch.autograd.grad(value, logits)[0].numpy()


@every_shape
@every_option
@pytest.mark.parametrize(("ignored", "dtype"), [(255, np.uint8), (-100, np.int64), (0, np.float32)])
def test_loss_accuracy_and_gradients(device, shape, options, ignored, dtype):
    x, y = data(shape, ignored, dtype)
    loss = losses.CrossEntropy(ignore_index=ignored, **options)
    logits = (model := model_of(shape, loss, device)).forward(x, training=True)
    value, grad = by_pytorch(logits, y, loss)
    accuracy = np.mean((logits.argmax(axis=1) == y)[y != ignored])
    assert model.backward(y) == pytest.approx(value, 1e-5)
    actual = model.gradients()
    model.backward(grad=grad)
    for name, expected in model.gradients().items():
        assert_close(actual[name], expected, "float32", name)
    assert model.evaluate(x, y) == pytest.approx({"loss": value, "accuracy": accuracy}, 1e-5)
    history = model.fit(x, y, epochs=1, batch_size=len(x))
    assert history.loss + history.accuracy == pytest.approx([value, accuracy], 1e-5)


@every_shape
@every_option
def test_inside_a_function_and_of_plain_arrays(device, shape, options):
    (x, y), loss = data(shape), losses.CrossEntropy(ignore_index=255, **options)
    model = model_of(shape, lambda output, y: loss(output, y), device)
    value, _ = by_pytorch(logits := model.predict(x), y, loss)
    actual = model.evaluate(x, y)["loss"], loss(logits, y).mean(), model.train_step(x, y)
    assert actual == pytest.approx([value] * 3, 1e-5)


@every_option
def test_a_last_softmax_is_folded_in(options):
    (x, y), loss = data((2,)), losses.CrossEntropy(ignore_index=255, **options)
    plain, folded = (model_of((2,), loss, last=last) for last in ([], [nn.Softmax()]))
    assert folded.evaluate(x, y) == pytest.approx(plain.evaluate(x, y))


@every_option
def test_a_batch_without_labels_teaches_nothing(device, options):
    (x, y), loss = data((2, 4, 5)), losses.CrossEntropy(ignore_index=255, **options)
    for each in (loss, lambda output, y: loss(output, y)):
        before = (model := model_of(x.shape[1:], each, device)).weights()
        assert model.train_step(x[:1], y[:1]) == 0
        assert_same_bits(model.weights(), before)


@pytest.mark.parametrize("label", [3, -1, 254])
def test_other_labels_are_still_refused(label):
    (x, y), loss = data((2, 5), dtype=np.int64), losses.CrossEntropy(ignore_index=255)
    y[7, 1] = label
    for each in (loss, lambda output, y: loss(output, y)):
        with pytest.raises(hl.InputError, match=f"{label} in row 7"):
            model_of((2, 5), each).evaluate(x, y)
    with pytest.raises(hl.InputError, match="ignore_index"):
        losses.CrossEntropy(ignore_index=2.5)


def test_a_file_keeps_it(tmp_path):
    (x, y), loss = data((2, 5)), losses.CrossEntropy(ignore_index=255, **SMOOTH)
    (model := model_of((2, 5), loss)).save(tmp_path / "model")
    loaded = hl.load(tmp_path / "model", "reference")
    assert loaded.loss == loss and loaded.evaluate(x, y) == model.evaluate(x, y)


@every_option
def test_as_a_layer_in_pytorch(options):
    def layer(x):
        return nn.cross_entropy(x, 255 * (x[:, 0] > 0), ignore_index=255, **options)

    x, model = data((3,))[0], hl.Model([layer], 3, device="reference")
    assert_close(model.to_torch()(torch.tensor(x).double()), model.predict(x), "float32")


@every_option
@pytest.mark.parametrize(("shape", "wanted"), [((2,), "fused"), ((2, 4, 5), "layered")])
def test_its_kernels_compile(shape, wanted, options):
    loss = losses.CrossEntropy(ignore_index=255, **options)
    made = plan(traced_network([LAYERS[shape]], shape, loss), 64, "bfloat16", GPUS["sm90"], wanted)
    assert_compile([launch.source for launch in made.launches], GPUS["sm90"])
