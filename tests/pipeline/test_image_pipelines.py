"""Training on images, and answering for them: from files, Pillow's images and arrays."""

import io
import shutil

import numpy as np
import pytest
from pictures import (
    CAT_AND_DOG,
    CLASSES,
    GREY,
    PNG,
    encoded,
    packed,
    prepared,
    stripes,
    write_classes,
    write_files,
)
from PIL import Image

import hotloop as hl

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(
    ("sizes", "mode", "image_size", "shape", "model"),
    [
        ([(28, 28)], "L", None, (1, 28, 28), "lenet"),
        ([(28, 28)], "P", None, (1, 28, 28), "lenet"),
        ([(20, 30), (24, 36), (90, 90)], "RGB", None, (3, 24, 36), "cifar"),
        ([(300, 400)], "RGB", None, (3, 48, 64), "cifar"),
        ([(300, 400)], "L", 40, (1, 40, 40), "cifar"),
        ([(8, 8)], "RGB", None, (3, 8, 8), "mlp"),
        ([(8, 8)], "RGB", (16, 20), (3, 16, 20), "cifar"),
    ],
)
def test_the_default_size_channels_and_model(tmp_path, sizes, mode, image_size, shape, model):
    colour = (200, 30, 30) if mode == "RGB" else (90, 90, 90)
    for name in CAT_AND_DOG:
        for height, width in sizes:
            image = Image.new("RGB", (width, height), colour)
            contents = encoded(image.convert(mode, palette=Image.Palette.ADAPTIVE))
            write_files(tmp_path, {f"{name}/{height}.png": contents})
    training = prepared(tmp_path, None, 0, image_size=image_size)
    assert (training.pipeline.model.input_shape, training.model_name) == (shape, model)
    assert training.pipeline.model.layers[0] == hl.nn.Normalize(0, 255)


def test_one_colour_image_keeps_the_colours(tmp_path):
    write_files(tmp_path, {f"cat/{n}.png": encoded(GREY) for n in range(300)} | {"dog/a.png": PNG})
    assert prepared(tmp_path).pipeline.model.input_shape == (3, 32, 48)


def test_a_saved_pipeline_takes_images_in_every_way(device, tmp_path):
    write_classes(tmp_path / "data", 20)
    options = {"epochs": 12, "lr": 1e-2, "augment": ["flip"], "device": device}
    hl.train(tmp_path / "data", model="lenet", **options).save(tmp_path / "model")
    pipeline = hl.load(tmp_path / "model", device)
    assert pipeline.classes == CLASSES and pipeline.model.input_shape == (3, 16, 16)

    arrays, expected = np.stack([stripes(1, 900), stripes(0, 901)]), CLASSES[::-1]
    images = [Image.fromarray(array) for array in arrays]
    paths = [tmp_path / "new" / name for name in ("a.png", "b.png")]
    write_files(tmp_path / "new", {"a.png": encoded(images[0]), "b.png": encoded(images[1])})
    probabilities = pipeline.predict_proba(np.moveaxis(arrays, -1, 1))
    for data in (arrays, images, paths, tmp_path / "new", packed(tmp_path / "new", ".zip")):
        assert pipeline.predict(data).tolist() == expected
        np.testing.assert_array_equal(pipeline.predict_proba(data), probabilities)
    assert pipeline.predict(str(paths[0])).tolist() == expected[:1]
    assert pipeline.predict(images[0].resize((90, 50))).tolist() == expected[:1]
    assert pipeline.predict_files(tmp_path / "new") == dict(
        zip(map(str, paths), expected, strict=True)
    )
    assert pipeline.evaluate(paths, expected)["accuracy"] == 1

    # By name: as the only class there, "down" is not class 0.
    shutil.rmtree(tmp_path / "data" / "across")
    assert pipeline.evaluate(tmp_path / "data")["accuracy"] == 1
    write_files(tmp_path / "data", {"diagonal/a.png": PNG})
    with pytest.raises(hl.InputError, match=r"'diagonal' is not one of .*\('across', 'down'\)"):
        pipeline.evaluate(tmp_path / "data")


def test_a_list_of_files_with_numbers_is_a_regression(tmp_path):
    levels = np.arange(0, 250, 5)
    write_files(tmp_path, {f"{n}.png": encoded(np.full((4, 4), n, np.uint8)) for n in levels})
    paths = [tmp_path / f"{n}.png" for n in levels]
    pipeline = hl.train((paths, levels / 10), model="mlp:16", lr=1e-2, device="reference")
    assert pipeline.predict(paths[30]) == pytest.approx([15], abs=0.5)
    with pytest.raises(hl.InputError, match=r"50 images, but targets of shape \(49,\)"):
        pipeline.evaluate(paths, levels[1:])


X, Y = np.stack([stripes(n % 2, n) for n in range(20)]), np.arange(20) % 2


@pytest.mark.parametrize(
    ("x", "model"), [(X[..., 0], "lenet"), (X[..., 0], "mlp:4"), (X, "lenet"), (X, "mlp:4")]
)
def test_a_model_of_arrays_of_pixels_takes_files(tmp_path, x, model):
    pipeline = hl.train((x, Y), model=model, epochs=1, device="reference")
    write_files(tmp_path, {f"{n}/a.png": encoded(x[n]) for n in (0, 1)})
    np.testing.assert_array_equal(pipeline.predict_proba(tmp_path), pipeline.predict_proba(x[:2]))
    assert pipeline.evaluate(tmp_path) == pipeline.evaluate(x[:2], Y[:2])


@pytest.mark.parametrize(
    ("x", "model", "message"),
    [
        (X / 255, "lenet", "not trained on pixels from 0 to 255"),
        (X // 16, "mlp:4", "not trained on pixels from 0 to 255"),
        (X * 1.0, "mlp:4", "not trained on pixels from 0 to 255"),
        (X.reshape(20, -1), "mlp:4", r"rows of shape \(768,\), which are not"),
    ],
)
def test_a_model_of_other_values_refuses_files(x, model, message):
    with pytest.raises(hl.InputError, match=message):
        prepared((x, Y), model).pipeline.predict(Image.open(io.BytesIO(PNG)))


@pytest.mark.parametrize("layout", ["NHW", "NCHW", "NHWC", "NHW1", "floats"])
def test_arrays_in_any_layout_train_the_same_model(layout):
    colour = np.moveaxis(X[:, :, :14], -1, 1).copy()
    colour[:, :, 0, :2] = 0, 255
    clean = colour[:, :1] if layout in ("NHW", "NHW1") else colour
    x = {"NHW": clean[:, 0], "NCHW": clean, "floats": clean / 255}.get(
        layout, np.moveaxis(clean, 1, -1)
    )
    options = {"model": "lenet", "epochs": 2, "augment": ("flip", "crop"), "device": "reference"}
    actual, expected = hl.train((x, Y), **options), hl.train((clean, Y), **options)
    assert actual.model.input_shape == clean.shape[1:]
    np.testing.assert_allclose(actual.predict_proba(x), expected.predict_proba(clean), 1e-9)
    plain = hl.train((x, Y), **options | {"augment": ()})
    assert plain.history.loss != actual.history.loss


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X.reshape(20, -1), {"model": "lenet"}, r"lenet is for images.*shape \(768,\)"),
        (X.reshape(20, -1), {"augment": ["flip"]}, "augmentation is for images"),
        (X[:, :8], {"model": "cifar"}, "smaller than 16x16.*these are 8x16"),
        (X, {"image_size": 32}, "only image files are resized"),
        (X, {"image_size": (1, 2, 3)}, "image size must be a whole number"),
        (X, {"image_size": 5000}, "image size must be between 1 and 2,048"),
        (X, {"augment": ["blur"]}, "must be one of flip, crop"),
    ],
)
def test_arrays_that_do_not_suit_the_options(x, options, message):
    with pytest.raises(hl.InputError, match=message):
        prepared((x, Y), **options)
