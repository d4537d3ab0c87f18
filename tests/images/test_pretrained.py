"""`hl.pretrained`: its logits, its download, and the files that it refuses."""

import json
import socket
import time

import numpy as np
import pytest
import safetensors.numpy
from pictures import PICTURE, encoded, write_files
from resnets import drawn_weights, logits_by_pytorch, skip_if_offline, write_checkpoint
from support import assert_same_bits, refusal

import hotloop as hl
from hotloop._images.pretrained.hub import repository_of
from hotloop._images.pretrained.resnet import LAYOUTS, ResNet

pytestmark = pytest.mark.unguarded
X = np.random.default_rng(0).normal(size=(2, 3, 224, 224)).astype(np.float32)
BY_TIMM = [-8.66045, -9.59332, -8.69485, -4.34561, -9.84529]  # 1.0.32, for X[0]: every 200th
CONFIG = {"input_size": [3, 48, 40], "crop_pct": 0.9, "mean": [0.5] * 3, "std": [0.25] * 3}


def test_resnet18_from_the_hub_gives_timms_logits():
    skip_if_offline()
    model = hl.pretrained("resnet18", device="cpu")
    logits = model.predict(X)
    np.testing.assert_allclose(logits, logits_by_pytorch(model.weights(), X), atol=1e-4)
    np.testing.assert_allclose(logits[0, ::200], BY_TIMM, atol=1e-4)


@pytest.mark.variants("cpu", "cuda")
@pytest.mark.parametrize("name", ["resnet18", "resnet34", "resnet50"])
def test_a_local_file_gives_pytorchs_logits(device, name, tmp_path):
    path, x = write_checkpoint(tmp_path / "a.safetensors", drawn_weights(name)), X[..., :45, :64]
    model = hl.pretrained(path, input_shape=x.shape[1:], device=device, precision="float32")
    expected = logits_by_pytorch(drawn_weights(name), x)
    np.testing.assert_allclose(model.predict(x), expected, atol=1e-4 * abs(expected).max())


def test_a_new_head_and_a_folders_own_size(tmp_path):
    write_checkpoint(tmp_path / "model.safetensors")
    config = {"architecture": "resnet18", "pretrained_cfg": CONFIG}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = hl.pretrained(tmp_path, 5, device="reference")
    assert (model.input_shape, model.output_shape) == ((3, 48, 40), (5,))
    same = {n for n, array in model.weights().items() if (array == drawn_weights()[n]).all()}
    assert drawn_weights().keys() - same == {"fc.weight", "fc.bias"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"architecture": "resnetblur18"}))
    with pytest.raises(hl.FileError, match="architecture 'resnetblur18'"):
        hl.pretrained(tmp_path)
    (tmp_path / "config.json").write_text("[")
    with pytest.raises(hl.FileError, match="not a configuration"):
        hl.pretrained(tmp_path)


def test_weights_in_half_precision(tmp_path):
    import torch
    from safetensors.torch import save_file

    for kind in (torch.float16, torch.bfloat16):
        tensors = {name: torch.tensor(array).to(kind) for name, array in drawn_weights().items()}
        save_file(tensors, tmp_path / "a.safetensors")
        weights = hl.pretrained(tmp_path / "a.safetensors", device="cpu").weights()
        np.testing.assert_array_equal(weights["fc.weight"], tensors["fc.weight"].float())


def changed(**changes):
    weights = drawn_weights() | {name.replace("__", "."): each for name, each in changes.items()}
    return safetensors.numpy.save({n: each for n, each in weights.items() if each is not None})


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (lambda: changed()[:-1000], "truncated"),
        (lambda: b"", "truncated"),
        (lambda: b"PK\x03\x04" + bytes(100), "is a pickle"),
        (lambda: b"\x80\x02" + bytes(100), "is a pickle"),
        (lambda: safetensors.numpy.save({"patch.weight": X[0]}), "another architecture"),
        (lambda: changed(conv1__weight=np.zeros((64, 3, 3, 3))), r"conv1.weight has shape \(64"),
        (lambda: changed(bn1__running_mean=None), "lacks bn1.running_mean"),
        (lambda: changed(se__weight=X[0]), "it has se.weight"),
        (lambda: changed(fc__bias=np.full(5, np.nan)), "not finite"),
        (lambda: changed(fc__bias=np.zeros(5, np.int8)), "not of floats"),
        (lambda: changed(fc__bias=None, fc__weight=None), "has no head"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(contents, message, tmp_path):
    (tmp_path / "a.pth").write_bytes(contents())
    with pytest.raises(hl.InputError, match=message):
        hl.pretrained(str(tmp_path / "a.pth"), device="cpu")


def test_only_a_new_head_is_drawn_and_the_file_has_each_weight_once(tmp_path):
    model = hl.pretrained(write_checkpoint(tmp_path / "a.safetensors"), 3, device="cpu", seed=4)
    expected = hl.Model(ResNet(LAYOUTS["resnet18"], 3), (3, 32, 32), device="cpu", seed=4)
    expected.set_weights({n: each for n, each in drawn_weights().items() if n[:3] != "fc."})
    assert_same_bits(model.weights(), expected.weights())
    for name, each in (("own", model), ("expected", expected)):
        each.save(tmp_path / name)
    assert abs((tmp_path / "own").stat().st_size - (tmp_path / "expected").stat().st_size) < 10_000


def test_names():
    names = ["ResNet50", "resnet18.tv_in1k", "timm/resnet34", "Some/Net", "resnet9", "vgg", "../a"]
    assert list(map(repository_of, names)) == [
        *("timm/resnet50.a1_in1k", "timm/resnet18.tv_in1k", "timm/resnet34.a1_in1k", "Some/Net"),
        *[None] * 3,
    ]
    with pytest.raises(hl.InputError, match="use resnet18"):
        hl.pretrained("vgg")
    with pytest.raises(hl.FileError, match="cannot read absent"):
        hl.pretrained("absent.safetensors")


@pytest.mark.parametrize("is_offline", [True, False])
def test_without_a_network_it_fails_quickly_and_names_both_ways_out(
    is_offline, tmp_path, monkeypatch
):
    with socket.socket() as deaf:  # bound but not listening, so it refuses connections
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_HUB_OFFLINE", str(int(is_offline)))
        write_files(tmp_path, {f"{n % 2}/{n}.png": encoded(PICTURE.repeat(3, 0)) for n in range(4)})
        began = time.monotonic()
        last = refusal("train", tmp_path, "--device", "cpu")
    assert time.monotonic() - began < 20
    assert "cannot download timm/resnet18.a1_in1k" in last and "a local file" in last
    assert "from scratch" in last and ("HF_HUB_OFFLINE" in last) == is_offline


def test_it_says_what_it_downloads_and_only_once(monkeypatch, tmp_path, capsys):
    skip_if_offline()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for _ in range(2):
        hl.pretrained("resnet18", device="cpu")
    assert capsys.readouterr().err.count("Downloading timm/resnet18.a1_in1k (46.8 MB)") == 1
