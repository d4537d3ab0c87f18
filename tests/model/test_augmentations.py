"""What each augmentation does to a batch, and that every backend does the same."""

import numpy as np
import pytest
from conftest import GPUS
from cuda_planning import assert_compile, plan, training_graph
from support import assert_close, assert_same_bits, joined

import hotloop as hl
from hotloop import nn, optim
from hotloop._graph import random
from hotloop._model.network import traced_network

ALL = ("alternating_flip", "shift:3", "brightness:0.3", "contrast:0.4")


def images(rows, shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(256, size=(rows, *shape)).astype(dtype)


def test_a_shift_reflects_the_border_and_takes_each_offset():
    image = images(1, (2, 5, 6))
    padded = np.pad(image[0], [(0, 0), (2, 2), (2, 2)], "reflect").astype(float)
    wanted = {padded[:, y : y + 5, x : x + 6].tobytes() for y in range(5) for x in range(5)}
    batch = random.augmented(np.repeat(image, 500, axis=0), ("shift",), 1, 2)
    assert {each.tobytes() for each in batch} == wanted


def test_alternating_flips_mirror_each_image_in_every_second_epoch():
    x, order = images(400, (1, 1, 9)), np.arange(400)[::-1]

    def mirrored(rows, epoch):
        batch = random.augmented(x[rows], ("alternating_flip",), 1, 7 * epoch, rows, epoch)
        return (batch == x[rows][..., ::-1]).all(axis=(1, 2, 3))

    first = mirrored(np.arange(400), 0)
    assert 160 < first.sum() < 240
    assert (mirrored(order, 1) == ~first[order]).all() and (
        mirrored(order, 2) == first[order]
    ).all()


def test_brightness_and_contrast_are_in_the_units_of_normalize():
    x, (mean, std) = images(1, (2, 3, 3)), np.array([[100, 140], [50, 20]])[..., None, None]
    names, levels = ("brightness:0.2", "contrast:0.3"), ((100, 140), (50, 20))
    batch = random.augmented(np.repeat(x, 2000, axis=0), names, 1, 2, levels=levels)
    before, after = ((x - mean) / std).ravel(), ((batch - mean) / std).reshape(2000, -1)
    gains, offsets = np.polyfit(before, after.T, 1)
    np.testing.assert_allclose(after, gains[:, None] * before + offsets[:, None], atol=1e-9)
    np.testing.assert_allclose([gains.min(), gains.max()], [0.7, 1.3], atol=0.01)
    np.testing.assert_allclose(np.sort(offsets / gains)[[0, -1]], [-0.2, 0.2], atol=0.01)


def watched(device, shape, first=()):
    """Its first weight's gradient depends on each value of each image."""
    normalize = nn.Normalize(np.linspace(90, 150, shape[0]), np.linspace(40, 70, shape[0]))
    layers = [normalize, *first, nn.Conv2d(2, 1), nn.Flatten(), nn.Dense(3)]
    options = {"loss": "cross_entropy", "optimizer": optim.SGD(1e-3), "precision": "float32"}
    return hl.Model(layers, shape, device=device, seed=5, **options)


@pytest.mark.parametrize(
    ("shape", "dtype", "rows", "augment", "first"),
    [
        ((3, 32, 32), np.uint8, 23, ALL, ()),
        ((1, 28, 27), np.float32, 23, ("flip", "crop:2", "contrast"), ()),
        ((9, 13, 17), np.uint8, 23, ("alternating_flip", "resized_crop", "brightness"), ()),
        ((21, 9, 11), np.float32, 23, ALL, ()),
        ((3, 4, 5), np.uint8, 23, ALL, ()),
        ((3, 16, 16), np.uint8, 23, ALL, (nn.BatchNorm(),)),
    ],
)
@pytest.mark.variants("cpu", "cuda")
def test_backends_agree(device, shape, dtype, rows, augment, first):
    assert_as_the_reference(device, images(rows, shape, dtype), 10, augment, first)


@pytest.mark.parametrize(("side", "rows"), [(32, 1100), (14, 36_000)])
@pytest.mark.variants("cuda")
def test_a_block_takes_many_tiles(device, side, rows):
    assert_as_the_reference(device, images(rows, (3, side, side)), rows // 2 + 1, ALL, (), 1)


def assert_as_the_reference(device, x, batch_size, augment, first, epochs=3):
    changes = []
    for model in (watched(each, x.shape[1:], first) for each in (device, "reference")):
        before, y = joined(model.weights()), np.arange(len(x)) % 3
        model.fit(x, y, epochs=epochs, batch_size=batch_size, augment=augment)
        changes.append(joined(model.weights()) - before)
    assert_close(*changes, "tf32")


def test_fit_trains_on_the_augmented_batches(device):
    x, y = images(12, (2, 6, 7)), np.arange(12) % 3
    model, twin = (watched(device, (2, 6, 7)) for _ in range(2))
    model.fit(x, y, epochs=2, batch_size=12, augment=ALL)
    for epoch in range(2):
        rows, levels = random.shuffled(np.arange(12), 12, 5, epoch), ((90, 150), (40, 70))
        twin.train_step(random.augmented(x[rows], ALL, 5, epoch, rows, epoch, levels), y[rows])
    assert_close(joined(model.weights()), joined(twin.weights()), "float32")


def test_steps_may_end_inside_an_epoch(device, tmp_path):
    x, y = images(22, (2, 6, 7)), np.arange(22) % 3
    whole, stepped, resumed = (watched(device, (2, 6, 7)) for _ in range(3))
    options = {"batch_size": 8, "augment": ALL, "validation": (x, y)}
    expected = whole.fit(x, y, epochs=3, **options)
    history = stepped.fit(x, y, steps=5, checkpoint=tmp_path / "run", **options)
    assert len(history.loss) == 2 and history.loss[0] == expected.loss[0]
    assert history.val_loss[1] == stepped.evaluate(x, y)["loss"]
    assert (
        resumed.fit(x, y, steps=9, checkpoint=tmp_path / "run", resume=True, **options) == expected
    )
    assert_same_bits(resumed.weights(), whole.weights())


def test_short_calls_see_other_batches():
    model = hl.Model([nn.Dense(1)], 1, optimizer=optim.SGD(0), device="reference")
    x = np.arange(50.0)[:, None]
    assert len({model.fit(x, x, steps=1, batch_size=5).loss[0] for _ in range(3)}) == 3


def test_reset_gives_a_new_models_run(device):
    x, y = images(22, (2, 6, 7)), np.arange(22) % 3
    layers = [nn.Normalize(0, 255), nn.Conv2d(3, 3), nn.BatchNorm(), nn.Flatten(), nn.Dense(3)]
    used, new = (hl.Model(layers, (2, 6, 7), device=device, seed=seed) for seed in (1, 2))
    options = {"steps": 4, "batch_size": 8, "augment": ALL}
    used.fit(x, np.eye(3)[y], **options)
    kept = {name: w for name, w in used.weights().items() if name[0] == "2" or name == "1.bias"}
    new.set_weights(kept)
    for model in (used, new):
        model.freeze("1.bias", "2.weight", "2.bias")
    histories = [m.fit(x, np.eye(3)[y], **options) for m in (used.reset(2), new)]
    assert histories[0] == histories[1] and used.seed == 2
    assert_same_bits(used.weights(), new.weights())


def test_reset_keeps_both_statistics_of_a_batch_norm_whose_mean_is_frozen():
    x = 5 * np.random.default_rng(0).normal(size=(16, 3))
    model = hl.Model([nn.BatchNorm(), nn.Dense(3)], 3, device="reference")
    model.fit(x, x, epochs=2, batch_size=8)
    before, after = model.weights(), model.freeze("0.running_mean").reset().weights()
    kept = {name for name in before if np.array_equal(before[name], after[name])}
    assert kept == {"0.running_mean", "0.running_var"}


def test_colours_may_change_under_a_mask():
    x = images(8, (1, 4, 4))
    model = hl.Model([nn.Normalize(0, 255), nn.Conv2d(1, 1)], (1, 4, 4), device="reference")
    plain = model.fit(x, x / 255, epochs=1, batch_size=8)
    assert model.reset().fit(x, x / 255, epochs=1, batch_size=8, augment="brightness") != plain


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"augment": ["shift:0"]}, "whole pixels"),
        ({"augment": ["shift:1.5"]}, "whole pixels"),
        ({"augment": ["shift:6"]}, "larger images than 6x7"),
        ({"augment": ["contrast:nan"]}, "above 0, up to 1"),
        ({"augment": {"shift": 4}}, "must be a list such as"),
        ({"augment": "crop, shift"}, "either crop or shift"),
        ({"augment": ["flip:1"]}, "takes no amount"),
        ({"augment": ["crop", "shift"]}, "either crop or shift"),
        ({"augment": ["flip", "alternating_flip"]}, "either alternating_flip or flip"),
        ({"augment": ["contrast", "contrast:0.2"]}, "either contrast or"),
        ({"augment": ["alternating_flip"], "shuffle": False}, "shuffled epochs"),
        ({"steps": 3}, "either epochs= or steps="),
        ({"epochs": None}, "either epochs= or steps="),
        ({"epochs": None, "steps": 3, "patience": 1}, "a multiple of 2"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(hl.InputError, match=message):
        watched("reference", (2, 6, 7)).fit(
            images(8, (2, 6, 7)), np.zeros(8), **{"epochs": 1, "batch_size": 4, **options}
        )


@pytest.mark.parametrize(
    ("gpu", "precision", "shape", "augment"),
    [
        ("sm90", "bfloat16", (3, 32, 32), ALL),
        ("sm75", "float64", (9, 13, 17), ("alternating_flip", "resized_crop", "contrast")),
        ("sm89", "tf32", (1, 4, 5), ALL),
        ("sm120", "float32", (1, 28, 28), (random.VIEWS,)),
    ],
)
def test_the_gathers_compile(gpu, precision, shape, augment):
    network = traced_network([nn.Conv2d(2, 1)], shape, "mse")
    graph = training_graph(network, "uint8", augment=augment)
    sources = plan(network, 600, precision, GPUS[gpu], graph=graph).sources
    sources = [source for source in sources if "images_in" in source]
    assert sources
    assert_compile(sources, GPUS[gpu])
