"""The model file."""

import json
import os
import tracemalloc

import cases
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, assert_close, assert_same_bits, blobs, classifier

import hotloop as hl
from hotloop import optim
from hotloop._model import model_file


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "model.safetensors"
    hl.train(blobs(), model="mlp:4", epochs=1, device="reference").save(path)
    return path


@pytest.mark.parametrize("seed", cases.SEEDS)
def test_every_layer_loss_and_optimizer_comes_back(seed, tmp_path):
    case = cases.draw(seed)
    model = case.model("reference", "float64")
    model.fit(case.x, case.y, epochs=2, batch_size=200)
    model.save(tmp_path / "model")
    loaded = hl.load(tmp_path / "model", "reference")
    for name in ("layers", "input_shape", "loss", "optimizer", "seed", "lr"):
        assert getattr(loaded, name) == getattr(model, name)
    for each in (model, loaded):
        each.fit(case.x, case.y, epochs=2, batch_size=200)
    assert_same_bits(loaded.weights(), model.weights())


@pytest.mark.parametrize("other", ["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_file_predicts_the_same_on_every_device(device, other, tmp_path):
    model, (x, y) = classifier(device), blobs()
    model.fit(x, y, epochs=3, batch_size=16)
    model.save(tmp_path / "model")
    np.testing.assert_allclose(
        hl.load(tmp_path / "model", other).predict(x), model.predict(x), 0, 2e-6
    )


def test_plateau_remembers(tmp_path):
    model = classifier("cpu", optimizer=optim.SGD(optim.Plateau(1e-20, 0.5, patience=1)))
    model.fit(*blobs(), epochs=4, batch_size=16, validation=blobs())
    model.save(tmp_path / "model")
    loaded = hl.load(tmp_path / "model", "cpu")
    assert loaded.lr == 0.5e-20
    loaded.fit(*blobs(), epochs=1, batch_size=16, validation=blobs())
    assert loaded.lr == 0.25e-20


def test_any_safetensors_reader_finds_the_weights(tmp_path):
    model = classifier("cpu")
    model.train_step(*blobs())
    model.save(tmp_path / "model")
    arrays = safetensors.numpy.load_file(tmp_path / "model")
    assert_same_bits({name: arrays[name] for name in model.weights()}, model.weights())
    assert_close(
        arrays["optimizer.exp_avg.0.weight"], 0.1 * model.gradients()["0.weight"], "float32"
    )


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "model").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(hl.FileError, match="No space left"):
        classifier("cpu").save(tmp_path / "model")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_saving_follows_a_link_and_keeps_the_mode(tmp_path):
    (tmp_path / "model").touch(0o600)
    (tmp_path / "link").symlink_to("model")
    classifier("cpu").save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "model").stat().st_mode & 0o777 == 0o600
    assert isinstance(hl.load(tmp_path / "model", "cpu"), hl.Model)


def edited(path, change):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    arrays = safetensors.numpy.load_file(path)
    change(metadata, arrays)
    metadata["checksum"] = model_file.checksum(metadata, arrays)
    safetensors.numpy.save_file(arrays, path.with_name("edited"), metadata)
    return path.with_name("edited")


def replacing(key, old, new):
    return lambda metadata, arrays: metadata.update({key: metadata[key].replace(old, new)})


EDITS = {
    "format version 3, which is newer.*upgrade hotloop": replacing("format_version", "2", "3"),
    "not a hotloop model": lambda metadata, arrays: metadata.clear(),
    "'1.bias' is missing": lambda metadata, arrays: arrays.pop("1.bias"),
    "extra belongs to no layer": lambda metadata, arrays: arrays.update(extra=np.ones(1)),
    "1.bias has NaN": lambda metadata, arrays: arrays["1.bias"].fill(np.nan),
    r"not floats of shape \(9999999, 5\)": replacing("model", '"units": 4', '"units": 9999999'),
    "has no 'Attention'": replacing("model", "ReLU", "Attention"),
    "is damaged": lambda metadata, arrays: metadata.update(model="[" * 100_000),
    "classes do not fit": replacing("encoder", "[0, 1, 2]", "[0, 1]"),
}


@pytest.mark.parametrize("message", EDITS)
def test_a_file_with_wrong_contents(saved, message):
    with pytest.raises(hl.FileError, match=message):
        hl.load(edited(saved, EDITS[message]), "cpu")


def test_a_changed_byte_anywhere_is_refused(saved, tmp_path):
    whole, random = saved.read_bytes(), np.random.default_rng(0)
    for place in random.choice(len(whole), 400, replace=False):
        changed = bytearray(whole)
        changed[place] ^= 1 << random.integers(8)
        (tmp_path / "file").write_bytes(changed)
        with pytest.raises(hl.FileError):
            hl.load(tmp_path / "file", "reference")


def test_a_damaged_version_does_not_turn_the_checksum_off(saved, tmp_path):
    changed = saved.read_bytes().replace(b'"format_version":"2"', b'"format_version":"1"')
    (tmp_path / "file").write_bytes(changed)
    with pytest.raises(hl.FileError, match="do not match its checksum"):
        hl.load(tmp_path / "file", "reference")


def test_the_contents_have_the_version_of_their_file(saved):
    old = ROOT / "tests" / "format_1" / "mae.safetensors"
    assert [model_file.read(path).format_version for path in (old, saved)] == [1, 2]


def test_what_is_not_a_model_file(saved, tmp_path):
    for contents in (
        b"",
        b"a,b\n1,2\n",
        b"\x80\x04pickle" * 9,
        saved.read_bytes()[:-1],
        saved.read_bytes()[:100],
    ):
        (tmp_path / "file").write_bytes(contents)
        with pytest.raises(hl.FileError, match="truncated, or is not a safetensors file"):
            hl.load(tmp_path / "file")
    for path, message in ((tmp_path, "is a folder"), (tmp_path / "none", "does not exist")):
        with pytest.raises(hl.FileError, match=message):
            hl.load(path)


@given(st.data())
def test_any_value_in_the_description_loads_or_is_refused(saved, data):
    def change(metadata, arrays):
        key = data.draw(st.sampled_from(["model", "encoder"]))
        root = {key: json.loads(metadata[key])}
        parent, place = root, key
        while isinstance(parent[place], dict | list) and data.draw(st.integers(0, 4)):
            parent = parent[place]
            place = data.draw(
                st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent)))
            )
        parent[place] = data.draw(
            st.sampled_from([None, -1, 1e400, 10**400, "x", [], {}, [[1]], True])
        )
        metadata[key] = json.dumps(root[key])

    try:
        loaded = hl.load(edited(saved, change), "reference")
    except hl.FileError as error:
        assert "is damaged" in str(error)
    else:
        assert len(loaded.predict(blobs()[0])) == 101


def test_a_file_that_claims_a_huge_network_is_refused_before_it_takes_memory(saved, tmp_path):
    layers = [{"type": "BatchNorm"}, {"type": "Normalize", "mean": [0], "std": [1]}] * 50

    def change(metadata, arrays):
        description = json.loads(metadata["model"]) | {"layers": layers, "input_shape": [2**24]}
        metadata["model"] = json.dumps(description)

    wide = '{ type = "Dense", units = 16777216 }, ' + '{ type = "BatchNorm" }, ' * 100
    (tmp_path / "a.toml").write_text(f'layers = [{wide}{{ type = "Dense", units = "outputs" }}]')
    path = edited(saved, change)
    tracemalloc.start()
    try:
        with pytest.raises(hl.FileError, match="is damaged"):
            hl.load(path)
        with pytest.raises(hl.OutOfMemoryError, match="a model of"):
            hl.train(blobs(), model=tmp_path / "a.toml", device="cpu")
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
