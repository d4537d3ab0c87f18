"""`to_torch`, and the way back."""

import copy
import math
import pickle

import cases
import drawn_networks
import image_cases
import numpy as np
import pytest
import torch
from support import assert_close, assert_same_bits
from torch_cases import assert_same_network, draws, tensors

import hotloop as hl
import hotloop.torch
from hotloop import nn
from hotloop._graph.primitives import PRIMITIVES
from hotloop._graph.traced.building import mapped
from hotloop._graph.traced.tensor import Tensor, unwrapped
from hotloop._pipeline.presets import preset

T = torch.nn
CASES = [
    *(cases.draw(seed) for seed in cases.SEEDS),
    *(image_cases.draw(seed) for seed in image_cases.SEEDS),
]
X = np.random.default_rng(0).normal(size=(6, 4))


def exact(layers, shape=4, **options):
    return hl.Model(layers, shape, device="reference", precision="float64", **options)


def assert_reproduced(model, x):
    """With statistics and scales that are not the initial ones."""
    generator = np.random.default_rng(0)
    vectors = {name: each for name, each in model.weights().items() if each.ndim == 1}
    model.set_weights({n: v + generator.uniform(0, 0.3, v.shape) for n, v in vectors.items()})
    expected, sequential = model.predict(x), model.to_torch()
    assert not any(isinstance(each, hotloop.torch.Traced) for each in sequential.modules())
    for rows in (slice(None), slice(1)):
        actual = sequential(torch.tensor(x[rows]).float()).detach()
        np.testing.assert_allclose(actual, expected[rows], rtol=1e-5, atol=1e-5)
    back = hl.from_torch(sequential, model.input_shape, device=model.device, precision="float32")
    assert list(map(type, back.layers)) == list(map(type, model.layers))
    assert_same_bits(back.weights() | {"": []}, model.weights() | {"": []})
    np.testing.assert_allclose(back.predict(x), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("number", range(len(CASES)))
def test_drawn_lists(number):
    assert_reproduced(CASES[number].model("cpu", "float32"), CASES[number].x)


@pytest.mark.variants("cpu", "cuda")
@pytest.mark.parametrize("name", ["mlp", "lenet", "cifar", "vgg", "resnet9"])
def test_presets(name, device):
    shape = (3, 32, 32)
    model = hl.Model(preset(name).layers(shape, 10), shape, device=device, precision="float32")
    assert_reproduced(model, np.random.default_rng(0).normal(size=(3, *shape)))


@pytest.mark.parametrize("side", [4, 5, 6])
@pytest.mark.parametrize("kernel", [2, 3, 4])
def test_windows_that_hang_over_the_edge(side, kernel):
    x = np.random.default_rng(0).normal(size=(2, 2, side, side + 3)) - 1
    options = {"stride": (2, 3), "padding": (kernel // 2, 0), "ceil_mode": True}
    for layer in (
        nn.MaxPool2d(kernel, **options),
        nn.AvgPool2d(kernel, **options),
        nn.AvgPool2d(kernel, count_include_pad=False, **options),
    ):
        assert_reproduced(hl.Model([layer], x.shape[1:], device="cpu"), x)


@pytest.mark.parametrize("shape", [(6,), (2, 3), (2, 3, 4), (2, 3, 1, 2)])
def test_normalising_rows_of_any_shape(shape):
    by_value, by_channel = np.arange(1, math.prod(shape) + 1), np.arange(1, shape[0] + 1)
    layers = [nn.Normalize(by_value, 2), nn.BatchNorm(), nn.Normalize(1, by_channel)]
    x = np.random.default_rng(0).normal(size=(3, *shape))
    assert_reproduced(hl.Model(layers, shape, device="cpu"), x)


@pytest.mark.parametrize("seed", range(10))
def test_drawn_networks_there_and_back(seed):
    drawn = drawn_networks.draw(seed)
    model, x = drawn.model("reference"), drawn.given([each[:7].astype(float) for each in drawn.x])
    modes = (False,) if draws(model) else (False, True)
    module = pickle.loads(pickle.dumps(model.to_torch()))
    frozen = [name for name, each in module.named_parameters() if not each.requires_grad]
    assert set(frozen) == {name for name in model.frozen if "running" not in name}
    assert_same_network(model, module, x, modes)
    back = hl.from_torch(module, model.input_shape, device="reference")
    assert back.weights().keys() == model.weights().keys() and set(back.frozen) == set(frozen)
    assert_same_network(back, module, x, modes)


@pytest.mark.parametrize("name", PRIMITIVES)
def test_each_primitive_with_its_gradient(name):
    arity = PRIMITIVES[name].arity

    class Primitive(nn.Module):
        def forward(self, x):
            columns = [unwrapped(x[:, index]) for index in range(arity)]
            return Tensor(
                mapped(name, *columns[:1], 0.25) if name == "leaky_relu" else mapped(name, *columns)
            )

    x = np.random.default_rng(0).uniform(-2, 2, (40, 3))
    x = {"arccosh": 1.1 + abs(x), **dict.fromkeys(("arcsin", "arccos", "arctanh"), x / 2.1)}.get(
        name,
        abs(x) if name in ("sqrt", "norm_sqrt", "log", "log2", "log10", "log1p", "power") else x,
    )
    model, given = exact(Primitive(), 3), torch.tensor(x, requires_grad=True)
    output = model.to_torch()(given)
    assert_close(output.detach(), model.forward(x, training=False), "float64")
    model.backward(grad=np.ones(40))
    (output.sum() + 0 * given.sum()).backward()
    assert_close(given.grad, model.input_gradient(), "float64")


class Scale(nn.Module):
    def forward(self, x):
        return x * self.parameter("gain", x.shape[-1:], 2) + self.parameter(
            "shift", (), 1, trainable=False
        )


def test_a_list_with_functions_is_a_sequential_of_pytorchs_modules(tmp_path):
    table = nn.Embedding(9, 4)
    layers = [table, nn.LayerNorm(), nn.Dense(4), lambda x: (x, np.sin(x)), lambda a, b: a * b]
    layers += [nn.RMSNorm(), nn.Residual([Scale()]), lambda x: x @ table.weight.T, nn.Softmax()]
    model, ids = exact(layers, 3), np.random.default_rng(0).integers(9, size=(5, 3))
    model.save(tmp_path / "model.safetensors")
    for each in (model, hl.load(tmp_path / "model.safetensors", "reference")):
        module = each.to_torch()
        kinds = "Embedding LayerNorm Linear Traced Traced RMSNorm Residual Traced Softmax"
        assert type(module) is T.Sequential and not module.training
        assert [type(child).__name__ for child in module] == kinds.split()
        assert list(module.state_dict()) == list(each.weights())
        assert [name for name, _ in module.named_buffers() if "._" not in name] == [
            "6.body.0.shift"
        ]
        stored = pickle.dumps(module)
        assert b"hotloop._" not in stored
        for twin in (module, copy.deepcopy(module), pickle.loads(stored)):
            assert_same_network(each, twin, ids)


def test_it_can_be_trained_moved_and_compiled():
    module = hl.Model(
        [nn.Dense(8), lambda x: x + np.sin(x) ** 2, Scale(), nn.Dense(1)], 4
    ).to_torch()
    twin, x = copy.deepcopy(module), torch.tensor(X).float()
    optimizer, before = torch.optim.Adam(module.parameters(), 0.03), module(x).detach()
    for _ in range(100):
        optimizer.zero_grad()
        (loss := (module(x) - x[:, :1]).square().mean()).backward()
        optimizer.step()
    assert loss < 1e-3 and torch.equal(twin(x), before)
    assert torch.allclose(torch.compile(twin, backend="eager")(x), before)
    assert twin.double()(x.double()).dtype == torch.float64
    assert twin.to("meta")(x.double().to("meta")).shape == (6, 1)
    with pytest.raises(hl.InputError, match=r"takes rows of \(8,\)"):
        module[1](x)


class Vae(nn.Module):
    def __init__(self):
        self.encoder, self.decoder = nn.Sequential(nn.Dense(4), nn.Dropout(0.5)), nn.Dense(4)
        self.type = nn.Parameter(np.ones(2))

    def forward(self, x):
        mean, spread = np.split(self.encoder(x), 2, axis=1)
        noise = hl.random.normal_like(mean) if self.training else 0 * mean
        return {"noise": noise, "y": self.decoder(mean * self.type + spread * noise) / x.shape[0]}


def test_a_module_has_both_modes_and_children_that_can_be_called():
    model = exact(Vae())
    module, x = model.to_torch(), torch.ones(4000, 4).double()
    assert_same_network(model, module, X, [False])
    assert type(module.encoder) is T.Sequential and type(module.decoder) is T.Linear
    torch.manual_seed(0)
    noise = module.train()(x)["noise"]
    assert abs(noise.mean()) < 0.05 and abs(noise.std() - 1) < 0.05
    assert 0.45 < (module.encoder(x) == 0).double().mean() < 0.55


class Noisy(nn.Module):
    def forward(self, x):
        self.noise = hl.random.uniform_like(x)
        return x + self.noise


class Denoising(nn.Module):
    def __init__(self):
        self.noisy = Noisy()

    def forward(self, x):
        return self.noisy(x) - self.noisy.noise


def test_a_sample_that_leaves_its_module_by_an_attribute_is_drawn_once():
    assert_close(exact(Denoising()).to_torch()(torch.tensor(X)), X, "float64")


@pytest.mark.parametrize("pattern", ["1.*", "1.weight", "1.running_*", "0.*"])
def test_a_frozen_batch_norm_keeps_its_statistics(pattern):
    model = exact([nn.Dense(3), nn.BatchNorm(), nn.Dense(2)])
    names = list(model.to_torch().state_dict())
    module = model.freeze(pattern).to_torch()
    assert list(module.state_dict()) == names
    assert_same_network(model, module, X)


@pytest.mark.parametrize("bad", [-1, 1.5, 5, math.nan])
@pytest.mark.parametrize("layer", [nn.Embedding(5, 2), lambda x: nn.one_hot(x, 5)])
def test_a_bad_id_is_an_error(layer, bad):
    model = exact([lambda x: x[:, 0], layer], 2)
    x = np.array([[4.0, 0], [0, 0]])
    assert_same_network(model, module := model.to_torch(), x)
    x[1, 0] = bad
    with pytest.raises(RuntimeError, match="whole number from 0 to 4"):
        module(*tensors(x))
    if bad == 1.5:
        with pytest.raises(hl.InputError, match="whole number from 0 to 4"):
            hl.from_torch(module, 2, device="reference").predict(x)
