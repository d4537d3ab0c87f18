"""What the layers of `spatial_cases` refuse, their edge cases, and the labels of pixels."""

from functools import partial

import numpy as np
import pytest
import torch
from support import assert_close, assert_same_bits

import hotloop as hl
from hotloop import losses, nn

X = np.random.default_rng(0).normal(size=(9, 2, 4, 5)).astype(np.float32)
MASKS = (X > 0).sum(axis=1).astype(np.uint8)


def segmenter(device="reference", loss="cross_entropy", **options):
    return hl.Model([nn.Conv2d(3, 1)], X.shape[1:], loss=loss, device=device, **options)


@pytest.mark.parametrize(
    ("make", "shape", "message"),
    [
        (lambda: nn.Conv2d(6, 3, groups=4), (4, 5, 5), "4 groups do not divide its 6 channels"),
        (lambda: nn.Conv2d(6, 3, groups=3), (4, 5, 5), "3 groups do not divide the input's 4"),
        (lambda: nn.Conv2d(6, 3, groups=0), (4, 5, 5), "Conv2d's groups"),
        (lambda: nn.Conv1d(2, (3, 3)), (4, 5), "Conv1d's kernel_size"),
        (lambda: nn.Conv1d(2, 3, stride=2, padding="same"), (4, 5), "needs a stride of 1"),
        (lambda: nn.Conv1d(2, 3), (4, 5, 5), r"rows of shape \(channels, length\)"),
        (lambda: nn.Conv1d(2, 3), (5,), r"such as \(1, 5\)"),
        (lambda: nn.Conv1d(2, 7), (4, 5), "larger than the padded"),
        (lambda: nn.ConvTranspose2d(2, 3, output_padding=1), (4, 5, 5), "less than the stride"),
        (lambda: nn.ConvTranspose2d(2, 3, padding="same"), (4, 5, 5), "ConvTranspose2d's padding"),
        (lambda: nn.ConvTranspose2d(2, 1, padding=3), (4, 5, 5), "leaves no output"),
        (lambda: nn.ConvTranspose2d(2, 3), (4, 5), "needs an image"),
        (lambda: nn.Upsample(1.5), (4, 5, 5), "Upsample's factor"),
        (lambda: nn.Upsample(2, "bicubic"), (4, 5, 5), "bilinear"),
        (lambda: nn.Upsample(2, align_corners=True), (4, 5, 5), "align_corners is for"),
        (lambda: nn.Upsample(2, "bilinear"), (4, 5), "needs an image"),
        (lambda: nn.Upsample(4096), (4, 5, 5), "more than 16,777,216 pixels"),
        (lambda: lambda x: nn.interpolate(x, 7), (4, 5, 5), "must divide"),
        (lambda: nn.GroupNorm(3), (4, 5, 5), "3 groups do not divide"),
        (lambda: nn.GroupNorm(2, eps=0), (4, 5, 5), "GroupNorm's eps"),
        (lambda: lambda x: nn.group_norm(x, 2, np.ones(3)), (4, 5), r"need shape \(4,\)"),
        (nn.GlobalMaxPool2d, (4, 5), "needs an image"),
    ],
)
def test_bad_arguments(make, shape, message):
    with pytest.raises(hl.InputError, match=message):
        hl.Model([make()], shape, device="reference")


def test_a_transposed_convolution_starts_as_pytorchs():
    model = hl.Model([nn.ConvTranspose2d(50, 2, groups=2)], (30, 2, 2), device="reference")
    theirs = torch.nn.ConvTranspose2d(30, 50, 2, groups=2).state_dict()
    for name, values in theirs.items():
        ours = model.weights()[f"0.{name}"]
        assert ours.shape == values.shape and 0.08 < abs(ours).max() <= 0.1


def test_group_norm_keeps_its_digits_far_from_zero(device):
    x = X + np.float32(3000)
    model = hl.Model([nn.GroupNorm(1)], x.shape[1:], device=device, precision="float32")
    expected = torch.nn.functional.group_norm(torch.tensor(x).double(), 1)
    np.testing.assert_allclose(model.predict(x), expected, atol=1e-3)


def test_the_first_of_a_large_images_maxima_gets_the_gradient(device):
    x = np.zeros((1, 1, 3, 150), np.float32)
    x[0, 0, 1, 140] = x[0, 0, 1, 149] = x[0, 0, 2, 0] = 1
    model = hl.Model([nn.GlobalMaxPool2d()], x.shape[1:], device=device, precision="float32")
    assert model.forward(x, training=False) == 1
    model.backward(grad=np.ones((1, 1)))
    assert np.argwhere(model.input_gradient()).tolist() == [[0, 0, 1, 140]]


def test_classes_and_probabilities_of_pixels():
    logits = torch.tensor((model := segmenter()).predict(X))
    np.testing.assert_array_equal(model.predict_classes(X), logits.argmax(1))
    assert_close(model.predict_proba(X), logits.softmax(1), "float64")
    history = model.fit(X, MASKS[:, None], epochs=1, batch_size=4, validation=(X, MASKS))
    assert history.val_accuracy[-1] == pytest.approx(np.mean(model.predict_classes(X) == MASKS))


def test_the_loss_inside_a_function_and_of_plain_arrays():
    loss = losses.CrossEntropy(label_smoothing=0.1, class_weights=[1, 2, 5])
    model = segmenter(loss=lambda output, y: loss(output, y))
    logits, weights = model.predict(X), torch.tensor([1.0, 2, 5]).double()
    expected = torch.nn.functional.cross_entropy(
        torch.tensor(logits), torch.tensor(MASKS).long(), weights, label_smoothing=0.1
    )
    scores = (each.evaluate(X, MASKS)["loss"] for each in (model, segmenter(loss=loss)))
    assert [*scores, loss(logits, MASKS).mean()] == pytest.approx([expected.item()] * 3)


@pytest.mark.variants("cpu", "cuda")
def test_masks_of_bytes_train_as_any_others(device):
    def trained(masks):
        (model := segmenter(device)).fit(X, masks, epochs=2, batch_size=4)
        for _ in range(2):  # the second is a small call
            model.train_step(X, masks)
        return model.weights()

    assert_same_bits(trained(MASKS), trained(MASKS.astype(np.int64)))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.where(X[:, 0] == X[7, 0, 2, 2], 255, MASKS), "255 in row 7, .* from 0 to 2"),
        (MASKS - 0.5, "whole number"),
        (MASKS[:, 0], r"needs shape \(9, 4, 5\)"),
        (np.eye(3)[MASKS].transpose(0, 3, 1, 2), r"one label a pixel; .*argmax\(axis=1\)"),
    ],
)
@pytest.mark.variants("cpu", "cuda")
def test_bad_labels(labels, message, device):
    model = segmenter(device)
    model.train_step(X, MASKS.astype(labels.dtype))
    for call in (partial(model.fit, epochs=1, batch_size=4), model.evaluate, model.train_step):
        with pytest.raises(hl.InputError, match=message):
            call(X, labels)


def test_what_does_not_go_with_a_label_for_each_pixel():
    with pytest.raises(hl.InputError, match="2 class_weights, but the model has 3"):
        segmenter(loss=losses.CrossEntropy(class_weights=[1, 2]))
    with pytest.raises(hl.InputError, match="moves the images but not their targets"):
        segmenter().fit(X, MASKS, epochs=1, batch_size=4, augment="flip")


@pytest.mark.parametrize(
    ("layers", "shape", "message"),
    [
        ([nn.Conv2d(3, 1), lambda x: nn.softmax(x, axis=1)], (2, 4, 5), "not a Softmax"),
        ([nn.Softmax()], (2, 5), "not a Softmax"),
        ([nn.Embedding(9, 4), nn.Dense(5)], (5,), r"transpose\(0, 2, 1\)"),
    ],
)
def test_logits_that_would_be_misread_are_refused(layers, shape, message):
    with pytest.raises(hl.InputError, match=message):
        hl.Model(layers, shape, loss="cross_entropy", device="reference")


def test_each_of_several_outputs_meets_its_loss_when_the_model_is_made():
    with pytest.raises(hl.InputError, match="not a Softmax"):
        hl.Model([lambda x: (x, nn.softmax(x))], (2, 5), loss="cross_entropy", device="reference")


@pytest.mark.variants("cpu", "cuda")
def test_a_mask_of_bytes_may_come_after_the_forward_pass(device):
    def gradients(masks):
        (model := segmenter(device)).forward(X, training=True)
        model.backward(masks)
        return model.gradients()

    assert_same_bits(gradients(MASKS), gradients(MASKS.astype(np.int64)))


def test_masks_behind_a_channel_gate_are_not_parted_from_their_images():
    def gate(h):
        return h * nn.sigmoid(h.mean(axis=(2, 3), keepdims=True))

    layers = [nn.Conv2d(4, 2, stride=2), gate, nn.Conv2d(3, 1)]
    model = hl.Model(layers, X.shape[1:], loss="cross_entropy", device="reference")
    with pytest.raises(hl.InputError, match="augment moves the images"):
        model.fit(X, MASKS[:, :2, :2], epochs=1, batch_size=9, augment=["flip"])
    with pytest.raises(hl.InputError, match="own fit"):
        hl.train((X, MASKS[:, :2, :2]), model=model)


@pytest.mark.parametrize("masks", [MASKS, MASKS[:, None] > 0, MASKS.astype(np.int64) * 100])
def test_train_takes_masks_as_quantities_only_when_told_to(masks):
    for model in (None, "mlp:4"):
        with pytest.raises(hl.InputError, match=r"as a mask's classes are.*--task regression"):
            hl.train((X, masks), model=model, device="reference")
    pipeline = hl.train((X, masks), task="regression", model="mlp:4", epochs=1, device="reference")
    assert pipeline.task == "regression"


def test_pytorchs_pools_along_a_length():
    pools = torch.nn.MaxPool1d(3, 2, 1), torch.nn.AvgPool1d(2), torch.nn.AdaptiveAvgPool1d(1)
    for count in (1, 2, 3):
        module, x = (
            torch.nn.Sequential(torch.nn.Conv1d(2, 3, 2), *pools[:count]),
            X.reshape(9, 2, -1),
        )
        actual = hl.from_torch(module, x.shape[1:], device="reference").predict(x)
        assert_close(actual, module(torch.tensor(x)).detach().numpy(), "float32")
