"""The presets, and networks from TOML files."""

import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pictures import write_classes
from support import ROOT, blobs

import hotloop as hl
from hotloop import nn
from hotloop._model.network import traced_network
from hotloop._pipeline.network_file import read_architecture
from hotloop._pipeline.presets import preset


def network(architecture, shape, outputs):
    return traced_network(architecture.layers(shape, outputs), shape, "cross_entropy")


def pooled_shapes(net):
    calls, layers = net.forward[False].calls, net.tree.members
    return [call.outputs[0].sizes for call in calls if isinstance(layers[call.path], nn.MaxPool2d)]


def weights(taps, *widths, extra=1):
    """Of a run of layers. `extra` is 1 for a bias, and 2 for a BatchNorm."""
    return sum((taps * a + extra) * b for a, b in pairwise(widths))


PRESETS = {
    "lenet": (
        (1, 28, 28),
        [(6, 14, 14), (16, 5, 5)],
        weights(25, 1, 6, 16) + weights(1, 400, 120, 84, 10),
    ),
    "cifar": (
        (3, 32, 32),
        [(32, 16, 16), (64, 8, 8), (128, 4, 4), (256, 2, 2)],
        weights(9, 3, 32, 64, 128, 128, 256, 256, extra=2) + weights(1, 1024, 1000, 10),
    ),
    "vgg": (
        (3, 32, 32),
        [(64, 16, 16), (128, 8, 8), (256, 4, 4)],
        weights(9, 3, 64, 64, 128, 128, 256, 256, extra=2) + weights(1, 4096, 10),
    ),
    "resnet9": (
        (3, 32, 32),
        [(128, 16, 16), (256, 8, 8), (512, 4, 4), (512, 1, 1)],
        weights(9, 3, 64, 128, 128, 128, 256, 512, 512, 512, extra=2) + weights(1, 512, 10),
    ),
}


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_has_its_shapes_and_parameters(name):
    shape, pooled, parameters = PRESETS[name]
    net = network(preset(name.upper()), shape, 10)
    assert (pooled_shapes(net), net.parameter_count) == (pooled, parameters)


@pytest.mark.parametrize(
    ("name", "smallest"), [("lenet", 12), ("cifar", 16), ("vgg", 8), ("resnet9", 8)]
)
def test_a_preset_takes_any_size_down_to_its_smallest(name, smallest):
    for shape in ((1, smallest, smallest), (3, 28, 28), (4, 45, 97), (3, 224, 224)):
        assert network(preset(name), shape, 7).output_shapes == ((7,),)
    with pytest.raises(hl.InputError, match=f"{name} pools images smaller than {smallest}x"):
        network(preset(name), (3, 64, smallest - 1), 7)


EXAMPLES = {
    "alexnet": (
        [(96, 31, 31), (256, 15, 15), (256, 7, 7)],
        weights(121, 3, 96)
        + weights(25, 96, 256)
        + weights(9, 256, 384, 384, 256)
        + weights(1, 256 * 7 * 7, 4096, 4096, 1000),
    ),
    "vgg16": (
        [(64, 128, 128), (128, 64, 64), (256, 32, 32), (512, 16, 16), (512, 8, 8)],
        weights(9, 3, *[64] * 2, *[128] * 2, *[256] * 3, *[512] * 6)
        + weights(1, 512 * 8 * 8, 4096, 4096, 1000),
    ),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_has_its_shapes_and_parameters(name):
    tracemalloc.start()
    try:
        architecture = read_architecture(ROOT / "examples" / f"{name}.toml")
        net = network(architecture, architecture.input_shape, 1000)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    assert net.input_shapes == ((3, 256, 256),)
    assert (pooled_shapes(net), net.parameter_count) == EXAMPLES[name]


INLINE = """
input_shape = [1, 12, 10]
layers = [
    { type = "Conv2d", channels = 4, kernel_size = [3, 5], padding = "same", bias = false },
    { type = "Residual", body = [{ type = "BatchNorm" }, { type = "ReLU" }] },
    { type = "Conv2d", channels = "outputs", kernel_size = 1 },
    { type = "GlobalAvgPool2d" },
]
"""
TABLES = """
input_shape = [1, 12, 10]  # as in Notepad
[[layers]]
type = "Conv2d"
channels = 4
kernel_size = [3, 5]
padding = "same"
bias = false
[[layers]]
type = "Residual"
[[layers.body]]
type = "BatchNorm"
[[layers.body]]
type = "ReLU"
[[layers]]
type = "Conv2d"
channels = 2
kernel_size = 1
[[layers]]
type = "GlobalAvgPool2d"
"""


@pytest.mark.parametrize(
    "contents", [INLINE.encode(), TABLES.replace("\n", "\r\n").encode("utf-8-sig")], ids=range(2)
)
def test_a_file_trains_and_is_not_needed_again(tmp_path, contents):
    write_classes(tmp_path / "data", 5)
    (path := tmp_path / "NET.TOML").write_bytes(contents)
    options = {"model": str(path), "epochs": 1, "device": "reference"}
    assert hl.train(tmp_path / "data", image_size=9, **options).model.input_shape == (1, 9, 9)
    trained = hl.train(tmp_path / "data", **options)
    trained.save(tmp_path / "model")
    path.unlink()
    loaded = hl.load(tmp_path / "model", "reference")
    assert loaded.model.input_shape == (1, 12, 10)
    assert loaded.model.layers == (
        nn.Normalize(0, 255),
        nn.Conv2d(4, (3, 5), padding="same", bias=False),
        nn.Residual([nn.BatchNorm(), nn.ReLU()]),
        nn.Conv2d(2, 1),
        nn.GlobalAvgPool2d(),
    )
    assert loaded.evaluate(tmp_path / "data") == trained.evaluate(tmp_path / "data")


def test_a_stated_shape_folds_flat_rows(tmp_path):
    (tmp_path / "net.toml").write_text(INLINE)
    x, y = np.random.default_rng(0).random((10, 120)), np.arange(10) % 2
    pipeline = hl.train((x, y), model=tmp_path / "net.toml", epochs=1, device="reference")
    np.testing.assert_array_equal(
        pipeline.predict_proba(x), pipeline.predict_proba(x.reshape(10, 12, 10))
    )
    with pytest.raises(hl.InputError, match=r"input_shape \[1, 12, 10\], but .* shape \(119,\)"):
        hl.train((x[:, 1:], y), model=tmp_path / "net.toml")


LAST = '{ type = "Dense", units = "outputs" }'


def test_a_file_with_an_embedding_gets_its_ids_unscaled(tmp_path):
    init = '{ type = "Normal", std = 0.5 }'
    table = f'{{ type = "Embedding", count = 7, width = 4, init = {init} }}'
    norms = '{ type = "LayerNorm" }, { type = "Flatten" }, { type = "RMSNorm", eps = 0.01 }'
    (path := tmp_path / "net.toml").write_text(f"layers = [{table}, {norms}, {LAST}]")
    x = np.random.default_rng(0).integers(7, size=(200, 2), dtype=np.uint8)
    options = {"model": path, "epochs": 8, "lr": 0.05, "device": "reference"}
    hl.train((x, y := x[:, 0] % 2), **options).save(tmp_path / "model")
    loaded = hl.load(tmp_path / "model", "reference")
    assert loaded.model.layers[0] == nn.Embedding(7, 4, init=nn.init.Normal(0.5))
    assert loaded.evaluate(x, y)["accuracy"] == 1
    with pytest.raises(hl.InputError, match="from 0 to 6, but x gives 7 in row 0"):
        loaded.predict([[7, 0]])
    write_classes(tmp_path / "images", 5)
    for data in ({"id": x[:, 0], "y": y}, tmp_path / "images"):
        with pytest.raises(hl.InputError, match="has an Embedding, which takes ids"):
            hl.train(data, **options)


def test_a_file_of_dense_layers_is_the_same_as_the_preset(tmp_path):
    hidden = '{ type = "Flatten" }, { type = "Dense", units = 8 }, { type = "ReLU" }'
    (tmp_path / "net.toml").write_text(f"layers = [{hidden}, {LAST}]")
    actual, expected = (
        hl.train(blobs(), model=model, epochs=2, device="reference")
        for model in (tmp_path / "net.toml", "mlp:8")
    )
    assert actual.history == expected.history


def nested(depth):
    return '{ type = "Residual", body = [' * depth + '{ type = "ReLU" }' + "] }" * depth


BAD_FILES = {
    r"not valid TOML.*line 2": "\nlayers = [{ type = Dense }]",
    "not UTF-8 text": f"layers = [{LAST}]".encode("utf-16"),
    "layers must be a list of tables": "",
    "body must be a list of tables": 'layers = [{ type = "Residual", body = ["ReLU"] }]',
    "not 'layer'. Did you mean 'layers'": f"layer = [{LAST}]",
    "layer 0: its type .* Did you mean 'Conv2d'": 'layers = [{ type = "conv2d" }]',
    "layer 0: its type must be one of .* not None": "layers = [{ units = 3 }]",
    "layer 0: Dense needs units": 'layers = [{ type = "Dense" }]',
    "layer 0: ReLU has no options": 'layers = [{ type = "ReLU", inplace = true }]',
    "Did you mean 'kernel_size'": 'layers = [{ type = "MaxPool2d", kernel = 2 }]',
    "layer 0.body.0: Dropout's p must be between": (
        'layers = [{ type = "Residual", body = [{ type = "Dropout", p = 50 }] }]'
    ),
    "each size in input_shape": f"input_shape = [3, 0, 0]\nlayers = [{LAST}]",
    r"layer 0, MaxPool2d, does not fit its input of shape \(1, 8, 8\).*\(9, 9\)": (
        f'layers = [{{ type = "MaxPool2d", kernel_size = 9 }}, {LAST}]'
    ),
    r"shape \(3,\), but the data needs \(10,\)": (
        'layers = [{ type = "Flatten" }, { type = "Dense", units = 3 }]'
    ),
    "1 to 999 layers, not 0": "layers = []",
    "1 to 999 layers, not 1,000": f"layers = [{', '.join([LAST] * 1000)}]",
    "nested more than 16 deep": f"layers = [{nested(17)}]",
    "nested too deeply": f"layers = [{nested(5000)}]",
    "larger than 256 KiB": "#" * 300_000,
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file(tmp_path, message):
    contents = BAD_FILES[message]
    (tmp_path / "net.toml").write_bytes(
        contents.encode() if isinstance(contents, str) else contents
    )
    with pytest.raises(hl.FileError, match=f"net.toml.*{message}"):
        hl.train(model=tmp_path / "net.toml", device="reference")


def test_the_deepest_nesting_is_read(tmp_path):
    (tmp_path / "net.toml").write_text(f"layers = [{nested(16)}, {LAST}]")
    assert network(read_architecture(tmp_path / "net.toml"), (5,), 3).parameter_count == 18


@given(st.data())
def test_any_value_in_a_file_builds_or_is_refused(tmp_path_factory, data):
    lines = TABLES.splitlines()
    line = data.draw(st.sampled_from([n for n, text in enumerate(lines) if "=" in text]))
    values = ["-1", "nan", "9" * 400, '"x"', '"Dense"', "[]", "{}", "[[1]]", "true", "2020-01-01"]
    lines[line] = f"{lines[line].split()[0]} = {data.draw(st.sampled_from(values))}"
    (path := tmp_path_factory.mktemp("networks") / "net.toml").write_text("\n".join(lines))
    try:
        architecture = read_architecture(path)
        assert network(architecture, architecture.input_shape, 2).output_shapes == ((2,),)
    except hl.FileError as error:
        assert "net.toml" in str(error)
