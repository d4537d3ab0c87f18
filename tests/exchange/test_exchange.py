"""To ONNX and PyTorch, and back from PyTorch."""

import json
import math

import cases
import image_cases
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from support import assert_same_bits, blobs, refusal, regressor, run_python
from torch.nn.utils import prune

import hotloop as hl
import hotloop.torch
from hotloop import nn
from hotloop._pipeline.presets import preset

T = torch.nn
CASES = [
    *(cases.draw(seed) for seed in cases.SEEDS),
    *(image_cases.draw(seed) for seed in image_cases.SEEDS),
]


def run_onnx(path, x):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    (output,) = session.run(None, {"input": np.asarray(x, np.float32)})
    return output


def metadata_of(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


def assert_reproduced(model, x, folder):
    """With statistics and scales that are not the initial ones."""
    generator = np.random.default_rng(0)
    vectors = {name: each for name, each in model.weights().items() if each.ndim == 1}
    model.set_weights({n: v + generator.uniform(0, 0.3, v.shape) for n, v in vectors.items()})
    expected, sequential = model.predict(x), model.to_torch()
    model.export_onnx(path := folder / "model.onnx")
    for rows in (slice(None), slice(1)):
        for actual in (run_onnx(path, x[rows]), sequential(torch.tensor(x[rows]).float()).detach()):
            np.testing.assert_allclose(actual, expected[rows], rtol=1e-5, atol=1e-5)
    back = hl.from_torch(sequential, model.input_shape, device=model.device, precision="float32")
    assert_same_bits(back.weights() | {"": []}, model.weights() | {"": []})
    np.testing.assert_allclose(back.predict(x), expected, rtol=1e-5, atol=1e-5)


def test_the_cases_have_every_layer():
    used = {type(layer).__name__ for case in CASES for layer in case.layers}
    assert used == set(nn.__all__) - {"Layer"}


@pytest.mark.parametrize("number", range(len(CASES)))
def test_drawn_networks(number, tmp_path):
    assert_reproduced(CASES[number].model("cpu", "float32"), CASES[number].x, tmp_path)


@pytest.mark.variants("cpu", "cuda")
@pytest.mark.parametrize("name", ["mlp", "lenet", "cifar", "vgg", "resnet9"])
def test_presets(name, device, tmp_path):
    shape = (3, 32, 32)
    model = hl.Model(preset(name).layers(shape, 10), shape, device=device, precision="float32")
    assert_reproduced(model, np.random.default_rng(0).normal(size=(3, *shape)), tmp_path)


@pytest.mark.parametrize("side", [4, 5, 6])
@pytest.mark.parametrize("kernel", [2, 3, 4])
def test_windows_that_hang_over_the_edge(side, kernel, tmp_path):
    x = np.random.default_rng(0).normal(size=(2, 2, side, side + 3)) - 1
    options = {"stride": (2, 3), "padding": (kernel // 2, 0), "ceil_mode": True}
    for layer in (
        nn.MaxPool2d(kernel, **options),
        nn.AvgPool2d(kernel, **options),
        nn.AvgPool2d(kernel, count_include_pad=False, **options),
    ):
        assert_reproduced(hl.Model([layer], x.shape[1:], device="cpu"), x, tmp_path)


@pytest.mark.parametrize("shape", [(6,), (2, 3), (2, 3, 4), (2, 3, 1, 2)])
def test_normalising_rows_of_any_shape(shape, tmp_path):
    by_value, by_channel = np.arange(1, math.prod(shape) + 1), np.arange(1, shape[0] + 1)
    layers = [nn.Normalize(by_value, 2), nn.BatchNorm(), nn.Normalize(1, by_channel)]
    x = np.random.default_rng(0).normal(size=(3, *shape))
    assert_reproduced(hl.Model(layers, shape, device="cpu"), x, tmp_path)


def test_a_network_as_pytorchs_users_write_it():
    torch.manual_seed(0)
    relu = T.ReLU(inplace=True)
    sequential = T.Sequential(
        T.Sequential(T.Conv2d(3, 4, 3, padding="same"), T.BatchNorm2d(4), relu),
        hotloop.torch.Residual(T.Sequential(T.Conv2d(4, 4, 1), relu)),
        T.Identity(),
        T.MaxPool2d(2, dilation=[1, 1]),
        T.AdaptiveAvgPool2d((None, 1)),
        T.AdaptiveAvgPool2d((2, 1)),
        T.Flatten(1, 3),
        T.Linear(8, 6, bias=False),
        relu,
        T.Softmax(-1),
    ).double()
    x = torch.randn(5, 3, 8, 6).double()
    sequential(x)
    model = hl.from_torch(sequential, (3, 8, 6), loss="cross_entropy", device="cpu")
    assert model.precision == "float64"
    state = torch.get_rng_state()
    for actual in (model.predict(x), model.to_torch()(x).detach()):
        np.testing.assert_allclose(actual, sequential.eval()(x).detach(), rtol=1e-12)
    assert torch.equal(state, torch.get_rng_state())


class Doubling(T.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Halving(T.Sequential):
    def __call__(self, x):
        return super().__call__(x) / 2


def hooked(module, kind="forward"):
    getattr(module, f"register_{kind}_hook")(lambda *_: None)
    return module


def with_attribute(module, name, value):
    setattr(module, name, value)
    return module


def tied():
    first = T.Conv2d(4, 4, 1)
    turned = T.Parameter(first.weight.data.transpose(0, 1))
    return [first, with_attribute(T.Conv2d(4, 4, 1), "weight", turned)]


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([T.ReLU(), T.Sequential(T.LayerNorm(4))], "module 1.0, LayerNorm, .* no such layer"),
        ([T.Flatten(), Doubling(64, 2)], "module 1, Doubling"),
        ([T.Conv2d(4, 4, 1, groups=2)], "groups=2"),
        ([T.Conv2d(4, 4, 3, padding_mode="reflect")], "padding_mode='reflect'"),
        ([T.MaxPool2d(2, dilation=2)], "dilation=2"),
        ([T.GELU("tanh")], "approximate='tanh'"),
        ([T.BatchNorm2d(4, affine=False)], "affine=False"),
        ([T.BatchNorm2d(4, momentum=None)], "momentum"),
        ([T.Flatten(2)], "start_dim=2"),
        ([T.Softmax(1)], "module 0, Softmax, .* flat input"),
        ([T.Linear(4, 2)], "flat input"),
        ([T.Flatten(), T.Linear(60, 2)], "takes 60 features"),
        ([T.Flatten(), T.LogSoftmax(1)], "cross_entropy"),
        ([T.AdaptiveAvgPool2d(3)], "must divide"),
        ([T.Conv2d(4, 4, 1)] * 2, "module 1, Conv2d, .* shares its weight with module 0"),
        ([prune.identity(T.Conv2d(4, 4, 1), "weight")], "hooks"),
        ([hooked(T.Sequential(T.ReLU()), "forward_pre")], "module 0, Sequential, .* hooks"),
        ([hooked(hotloop.torch.Residual(T.ReLU()))], "module 0, Residual, .* hooks"),
        ([T.Sequential(hooked(T.AdaptiveAvgPool2d(1)), T.Flatten())], "module 0.0, .* hooks"),
        ([hooked(T.ReLU(), "full_backward")], "hooks"),
        ([with_attribute(T.ReLU(), "forward", torch.tanh)], "a forward or a __call__ of its own"),
        ([Halving(T.ReLU())], "module 0, Halving"),
        (tied(), "shares its weight"),
        ([hotloop.torch.Residual(T.Sequential(T.Dropout(), T.ReLU(True)))], "body.1, .* inplace"),
        ([T.Flatten(1, 2)], "end_dim=2"),
        ([T.AdaptiveAvgPool2d((0, 1))], "output_size must be"),
        ([T.AdaptiveAvgPool2d((2, 2, 2))], "output_size must be"),
    ],
)
def test_what_cannot_be_converted_is_named(modules, message):
    with pytest.raises(hl.InputError, match=message):
        hl.from_torch(T.Sequential(*modules), (4, 4, 4), device="cpu")


def test_deep_nesting_is_refused_before_python_runs_out_of_stack():
    sequential = T.Sequential()
    for _ in range(2000):
        sequential = T.Sequential(sequential)
    with pytest.raises(hl.InputError, match="nest at most 100 deep"):
        hl.from_torch(sequential, 2)


def test_only_a_sequential_is_taken():
    with pytest.raises(hl.InputError, match="not Linear"):
        hl.from_torch(T.Linear(2, 2), 2)
    with pytest.raises(hl.InputError, match="the Sequential cannot be converted: it has hooks"):
        hl.from_torch(hooked(T.Sequential(T.Linear(2, 2))), 2)


def test_a_pipeline_of_arrays_takes_and_gives_the_users_units(tmp_path):
    x, labels = blobs()
    x, path = x * 100 + 5000, tmp_path / "model.onnx"
    pipeline = hl.train((x, x[:, :2] * 7), model="mlp:8", epochs=2, device="cpu")
    pipeline.export_onnx(path)
    np.testing.assert_allclose(run_onnx(path, x), pipeline.predict(x), rtol=1e-6)
    pipeline = hl.train((x, np.array(["a", "b", "c"])[labels]), epochs=2, device="cpu")
    pipeline.export_onnx(path)
    np.testing.assert_allclose(run_onnx(path, x), pipeline.predict_proba(x), atol=1e-5)
    np.testing.assert_array_equal(pipeline.encode(x), x)
    assert json.loads(metadata_of(path)["classes"]) == ["a", "b", "c"]


def test_a_tables_metadata_is_enough_to_make_the_input(tmp_path):
    days = np.arange(90) * 11 % 800
    table = {
        "size": [None if n % 9 == 0 else n / 7 for n in range(90)],
        "colour": ["red", "green", "blue"] * 30,
        "day": np.datetime64("1970-01-01") + days,
        "price": np.sin(np.arange(90)),
    }
    pipeline = hl.train(table, "price", model="mlp:8", epochs=2, device="cpu")
    pipeline.save(saved := tmp_path / "model.safetensors")
    run_python("-m", "hotloop", "export", saved, path := tmp_path / "model.onnx")
    cells = table | {"day": days * 86_400}

    def value(feature, x):
        if x is None:
            return feature["if_missing"]
        if "period" in feature:
            return getattr(math, feature["value"][:3])(2 * math.pi * x / feature["period"])
        if "mean" in feature:
            return (x - feature["mean"]) / feature["std"]
        return x == feature.get("category")

    features = json.loads(metadata_of(path)["features"])
    x = np.transpose([[value(each, x) for x in cells[each["column"]]] for each in features])
    assert any("period" in each for each in features) and "features" in metadata_of(path)["input"]
    np.testing.assert_allclose(x, pipeline.encode(table), atol=1e-6)
    np.testing.assert_allclose(run_onnx(path, x)[:, 0], pipeline.predict(table), atol=1e-5)
    assert "to an .onnx file" in refusal("export", saved, tmp_path / "model.pt")
    assert "this command reads" in refusal("export", saved, saved)


def test_a_missing_library_names_its_extra(monkeypatch, tmp_path):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(hl.MissingExtraError, match=r"pip install '\.\[onnx\]'"):
        regressor("reference").export_onnx(tmp_path / "model.onnx")
