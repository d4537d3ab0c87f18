"""Small images' default network and augmentation, resized crops, and images that lie on disk."""

import numpy as np
import pytest
from oracle import Twin
from pictures import write_classes
from support import assert_close, assert_same_bits, joined

import hotloop as hl
from hotloop import nn, optim
from hotloop._backends import memory
from hotloop._data import large_arrays
from hotloop._graph import random
from hotloop._images.train.symmetry import mirrors_keep_classes
from hotloop._pipeline.recipe import Recipe
from hotloop._pipeline.search_recipe import SearchOptions

LABELS = np.arange(200) % 2
ON_GPU = {"defaults_for": "cuda"}
SPEEDRUNS = "alternating_flip", "brightness:0.14", "contrast:0.13", "shift"


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(256, size=(len(LABELS), *shape)).astype(dtype)


def decided(x, y=LABELS, model=None, lr=None, **options):
    usual = None, None, lr, None
    recipe = Recipe(None, model, *usual, "cpu", "auto", 0, search=SearchOptions(), **options)
    training = recipe.prepare((x, y), None)
    return training.model_name, training.augment


@pytest.mark.parametrize(
    ("x", "options", "expected"),
    [
        (noise(28, 28), {}, ("lenet", ("crop", "flip"))),
        (noise(28, 28, dtype=float) / 255, {}, ("lenet", ("crop", "flip"))),
        (noise(32, 32, 3), {}, ("cifar", ("crop", "flip"))),
        (noise(3, 32, 32), ON_GPU, ("speedrun", SPEEDRUNS)),
        (noise(28, 28), ON_GPU | {"augment": []}, ("speedrun", ())),
        (noise(3, 32, 32), ON_GPU | {"lr": 1e-3}, ("resnet9", ("crop", "flip"))),
        (noise(3, 32, 32), ON_GPU | {"y": np.linspace(0, 1, 200)}, ("resnet9", ())),
        (noise(14, 14), ON_GPU, ("resnet9", ())),
        (noise(32, 32, 3), {"augment": []}, ("cifar", ())),
        (noise(32, 32, 3), {"model": "vgg"}, ("vgg", ())),
        (noise(32, 32, 3), {"model": "mlp"}, ("mlp", ())),
        (noise(32, 32, 3), {"y": np.linspace(0, 1, 200)}, ("cifar", ())),
        (noise(16, 16), {}, ("lenet", ())),
        (noise(30, 30, dtype=float).cumsum(axis=1) / 7, {}, ("mlp", ())),
        (
            noise(30, 30, dtype=float).cumsum(axis=1).cumsum(axis=2) / 7,
            {"augment": []},
            ("lenet", ()),
        ),
        (noise(1, 22, 200, dtype=float), {}, ("mlp", ())),
        (noise(8, 8), {}, ("mlp", ())),
        (noise(50, 20, dtype=float), {}, ("mlp", ())),
        (noise(28, 28), {"y": noise(28, 28, dtype=float) / 255}, ("mlp", ())),
    ],
)
def test_the_default_for_arrays(x, options, expected):
    assert decided(x, **options) == expected


def wedges(point_left):
    """Anywhere in the picture, so that the classes' means hardly differ."""
    generator, (y, x) = np.random.default_rng(0), np.indices((32, 32))
    wedge = (abs(y - 16) < (x - 10) / 2) & (x < 22)
    images = [wedge[:, ::-1] if left else wedge for left in point_left]
    moved = [np.roll(each, generator.integers(32, size=2), (0, 1)) for each in images]
    return 200 * np.array(moved)[:, None] + noise(1, 32, 32) // 16


def test_images_are_not_mirrored_if_that_changes_their_class():
    assert not mirrors_keep_classes(wedges(LABELS), LABELS)
    assert mirrors_keep_classes(wedges(np.arange(200) // 2 % 2), LABELS)
    sides = noise(1, 32, 32) // 2
    sides[LABELS == 1, :, :, :8] += 60
    sides[LABELS == 0, :, :, -8:] += 60
    assert not mirrors_keep_classes(sides, LABELS)
    assert mirrors_keep_classes(np.zeros((200, 3, 99, 70)), LABELS)


def test_a_resized_crop_is_an_even_grid_inside_the_image():
    places = np.repeat(np.indices((40, 60))[None], 2000, axis=0)
    crops = random.augmented(places, ("resized_crop",), seed=1, draws=2)
    down, across = crops[:, 0, :, 0] / 39, crops[:, 1, 0, :] / 59
    for axis in (down, across):
        assert abs(np.diff(axis, 2)).max() < 1e-3 and 0.49 < axis.mean() < 0.51
        assert axis.min() == 0 and axis.max() == 1 and 0.54 < np.ptp(axis, axis=1).min() < 0.57
    aspects = np.ptp(down, axis=1) / np.ptp(across, axis=1)
    assert 0.77 < aspects.min() < 0.8 and 1.25 < aspects.max() < 1.29


@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
@pytest.mark.parametrize("shape", [(3, 9, 14), (5, 1, 6)])
def test_every_device_makes_the_same_resized_crops(device, dtype, shape):
    layers = [nn.Normalize(0, 255), nn.Conv2d(2, 1), nn.Flatten(), nn.Dense(2)]
    options = {"precision": "float64", "optimizer": optim.SGD(0.01), "device": device}
    model, augment = (
        hl.Model(layers, shape, loss="cross_entropy", **options),
        ("flip", "resized_crop"),
    )
    twin, x, y = Twin(model), noise(*shape, dtype=dtype)[:9], LABELS[:9]
    model.fit(x, y, epochs=2, batch_size=5, augment=augment)
    twin.fit(x, y, 2, 5, augment=augment)
    assert_close(joined(model.weights()), joined(twin.weights()), "float64")
    with pytest.raises(hl.InputError, match="either crop or resized_crop"):
        model.fit(x, y, epochs=1, batch_size=5, augment=["crop", "resized_crop"])


@pytest.mark.variants("cpu", "cuda")
def test_images_that_memory_has_no_room_for_go_through_the_disk(device, tmp_path, monkeypatch):
    def mapping(*arguments, original=np.memmap, **options):
        mapped.append(options["shape"][0])
        return original(*arguments, **options)

    write_classes(tmp_path / "data", 20)
    options, mapped = {"model": "lenet", "epochs": 2, "device": device}, []
    expected = hl.train(tmp_path / "data", **options)
    monkeypatch.setattr(large_arrays, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(large_arrays, "_MOST_OF_FREE_MEMORY", 0)
    monkeypatch.setattr(memory, "CHECKED_BYTES", 0)
    monkeypatch.setattr(np, "memmap", mapping)
    pipeline = hl.train(tmp_path / "data", **options)
    assert_same_bits(pipeline.model.weights(), expected.model.weights())
    assert mapped == [40, 32, 8] and not list((tmp_path / "cache").iterdir())
    monkeypatch.setattr(large_arrays, "_MOST_OF_FREE_DISK", 0)
    with pytest.raises(hl.OutOfMemoryError, match=r"40 images.*the disk of"):
        hl.train(tmp_path / "data", **options)
