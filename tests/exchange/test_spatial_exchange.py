"""The layers of `spatial_cases` in files, in ONNX, and to and from PyTorch."""

import drawn_networks
import numpy as np
import pytest
import spatial_cases
import torch
from onnx_files import outputs_of
from spatial_cases import NETWORKS, model_of
from support import assert_close, assert_same_bits
from torch.nn import functional as F  # noqa: N812
from torch_cases import as_list, assert_same_network

import hotloop as hl
import hotloop.torch
from hotloop import nn
from hotloop._pipeline.network_file import read_architecture

T = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
every_network = pytest.mark.parametrize("name", NETWORKS)


def assert_exported(model, inputs, path):
    model.export_onnx(path)
    outputs = outputs_of(path, *as_list(inputs)).values()
    for actual, expected in zip(outputs, as_list(model.predict(inputs)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@every_network
def test_a_list_of_layers(name, tmp_path):
    case = spatial_cases.case(name)
    model, x = model_of(case, "reference", "float64"), case.x[:3].astype(np.float64)
    model.save(tmp_path / "model.safetensors")
    loaded = hl.load(tmp_path / "model.safetensors", "reference")
    assert list(loaded.layers) == case.layers
    assert loaded.evaluate(x, case.y[:3]) == model.evaluate(x, case.y[:3])
    assert_exported(loaded, case.x[:3], tmp_path / "model.onnx")

    module = model.to_torch()
    assert not any(isinstance(each, hotloop.torch.Traced) for each in module.modules())
    back = hl.from_torch(module, case.input_shape, device="reference")
    assert list(back.layers) == case.layers
    assert_same_bits(back.weights(), model.weights())
    assert_same_network(model, module, x)


@pytest.mark.parametrize("seed", range(6))
def test_drawn_graphs(seed, tmp_path):
    drawn = drawn_networks.draw(seed, drawn_networks.SPATIAL)
    model, x = drawn.model("reference"), drawn.given(drawn.x, slice(3))
    assert_exported(model, x, tmp_path / "model.onnx")
    doubles = drawn.given([each.astype(np.float64) for each in drawn.x], slice(3))
    assert_same_network(model, model.to_torch(), doubles, modes=[False])


class Functional(T.Module):
    def __init__(self):
        super().__init__()
        self.filters, self.vector = (
            T.Parameter(torch.randn(4, 2, 3, 2)),
            T.Parameter(torch.randn(4)),
        )
        self.along, self.norm = (
            T.Conv1d(4, 6, 2, padding="same", groups=2),
            T.GroupNorm(2, 4, affine=False),
        )
        self.pool = T.AdaptiveMaxPool2d(1)

    def forward(self, x):
        x = x * self.vector[:, None, None]
        return [
            F.conv2d(x, self.filters, self.vector, 2, 1, groups=2),
            F.conv_transpose2d(x, self.filters, self.vector, 2, 1, (1, 0), 2, (2, 1)),
            F.interpolate(self.along(x.flatten(2)), scale_factor=3),
            F.interpolate(x, scale_factor=(1, 3)),
            F.interpolate(x, scale_factor=0.5, mode="bilinear"),
            F.interpolate(x, (7, 5), mode="bilinear", align_corners=True),
            F.group_norm(x, 1, self.vector, self.vector.cos()) + self.norm(x),
            F.cross_entropy(x, (x[:, 0] > 0).long(), reduction="none", label_smoothing=0.1),
            self.pool(x.relu()),
            *(each * 1.0 for each in F.adaptive_max_pool2d(x.relu(), (2, 3), return_indices=True)),
        ]


def test_functional_forms(tmp_path):
    torch.manual_seed(0)
    module, x = Functional().double(), np.random.default_rng(0).normal(size=(3, 4, 4, 6))
    model = hl.from_torch(module, x.shape[1:], device="reference")
    assert_same_network(model, module, x, modes=[False])
    assert_same_network(model, model.to_torch(), x, modes=[False])
    assert_exported(model, x.astype(np.float32), tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (T.Upsample(scale_factor=1.5), "must divide"),
        (T.Upsample(scale_factor=1.3, mode="bilinear"), "give the size instead"),
        (T.Upsample(scale_factor=2, mode="bicubic"), "has no upsample_bicubic2d"),
    ],
)
def test_what_cannot_be_converted(module, message):
    with pytest.raises(hl.InputError, match=message):
        hl.from_torch(T.Sequential(module), (4, 4, 4), device="reference")


@pytest.mark.variants("cpu", "cuda")
def test_as_a_module_of_pytorch(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch's CUDA build")
    layers = [nn.Conv2d(4, 2, groups=2), nn.GroupNorm(2), nn.Upsample(2, "bilinear")]
    layers += [nn.ConvTranspose2d(3, 2), lambda x: x.reshape(-1, 3, 35), nn.Conv1d(2, 3)]
    model = hl.Model(layers, (2, 3, 4), device=device, precision="float64")
    x = torch.randn(5, 2, 3, 4, dtype=torch.float64, device=device, requires_grad=True)
    results = []
    for module in (hotloop.torch.Module(model), model.to_torch().to(device)):
        y = module(x)
        grads = torch.autograd.grad(y.sin().sum(), [x, *module.parameters()])
        results.append([each.detach().cpu() for each in (y, *grads)])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, "float64", floor=1e-12)


def test_a_network_file(tmp_path):
    (path := tmp_path / "network.toml").write_text(
        """layers = [
            { type = "Upsample", factor = 2, mode = "bilinear" },
            { type = "ConvTranspose2d", channels = 4, kernel_size = [2, 3], stride = 2 },
            { type = "GroupNorm", groups = 2 },
            { type = "Conv2d", channels = 8, kernel_size = 3, groups = 4 },
            { type = "GlobalMaxPool2d" },
            { type = "Dense", units = "outputs" },
        ]"""
    )
    assert read_architecture(path).layers((3, 4, 4), 5) == [
        *(nn.Upsample(2, "bilinear"), nn.ConvTranspose2d(4, (2, 3), stride=2), nn.GroupNorm(2)),
        *(nn.Conv2d(8, 3, groups=4), nn.GlobalMaxPool2d(), nn.Dense(5)),
    ]
