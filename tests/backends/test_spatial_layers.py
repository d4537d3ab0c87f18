"""Grouped, transposed and 1-D convolution, upsampling, GroupNorm and the loss of each pixel."""

import numpy as np
import pytest
import spatial_cases
from conftest import GPUS, VECTORS, force_vectors
from cuda_planning import assert_compile, assert_in_order, plan, training_graph
from oracle import Twin
from rounding import assert_within_rounding
from spatial_cases import NETWORKS, model_of
from support import assert_close, assert_same_bits

from hotloop import nn
from hotloop._graph import ops
from hotloop._model.network import traced_network

every_network = pytest.mark.parametrize("name", NETWORKS)


def assert_all_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name], "float64", name, floor=1e-13)


def fitted(case, model):
    """With a short last batch, and weights for the rows."""
    before, weights = model.weights(), 1 + np.arange(len(case.x)) % 3
    history = model.fit(case.x, case.y, epochs=1, batch_size=7, sample_weight=weights)
    changes = {name: values - before[name] for name, values in model.weights().items()}
    return changes | {"loss": np.array(history.loss)}


@every_network
def test_training_against_pytorch(name, device, monkeypatch):
    case = spatial_cases.case(name)
    force_vectors(monkeypatch, list(VECTORS)[case.seed % len(VECTORS)])
    model = model_of(case, device, "float64", threads=1 + case.seed % 3)
    twin = Twin(model)
    fitted(case, model)
    twin.fit(case.x, case.y, 1, 7, 1 + np.arange(len(case.x)) % 3)
    assert_all_close(model.weights(), twin.weights())


@every_network
@pytest.mark.variants("reference", "cuda")
def test_single_passes_against_pytorch(name, device):
    case = spatial_cases.case(name)
    twin = Twin(model := model_of(case, device, "float64"))
    assert_close(model.predict(case.x), expected := twin.forward(case.x, False), "float64")
    scores = model.evaluate(case.x, case.y)
    assert scores["loss"] == pytest.approx(twin.loss(case.y).item(), rel=1e-10)
    if "accuracy" in scores:
        assert scores["accuracy"] == pytest.approx(np.mean(expected.argmax(axis=1) == case.y))
    assert_close(model.forward(case.x, training=True), twin.forward(case.x, True), "float64")
    assert model.backward(case.y) == pytest.approx(twin.backward(case.y), rel=1e-10)
    assert_all_close(model.gradients(), twin.gradients())
    assert_close(model.input_gradient(), twin.activations[0].grad, "float64")


@pytest.mark.parametrize("name", ["depthwise", "narrow groups", "wide groups"])
def test_groups_on_the_widest_vectors(name, monkeypatch):
    """How a vector reads its groups depends on its number of lanes."""
    force_vectors(monkeypatch, "avx512")
    check_rounded(spatial_cases.case(name), "cpu", "float32", threads=2)


@every_network
@pytest.mark.variants("cuda", "cuda-sm89")
@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16"])
def test_other_precisions(name, device, precision):
    check_rounded(spatial_cases.case(name), device, precision)


def check_rounded(case, device, precision, **options):
    actual = fitted(case, model_of(case, device, precision, **options))
    assert_within_rounding(
        actual, lambda: fitted(case, model_of(case, "reference", "auto")), precision
    )
    assert_same_bits(fitted(case, model_of(case, device, precision, **options)), actual)


@every_network
def test_a_gpu_runs_the_jobs_in_order(name):
    shape, layers, loss = NETWORKS[name]
    network = traced_network(layers, shape, loss)
    assert_in_order(plan(network, 64, "bfloat16", GPUS["sm90"]), network.trained)


@pytest.mark.parametrize(("gpu", "precision"), [("sm90", "bfloat16"), ("sm75", "float64")])
def test_the_kernels_compile(gpu, precision):
    layers = [nn.Conv2d(16, 3, groups=4), nn.GroupNorm(2), nn.Conv2d(16, 1, groups=2)]
    layers += [nn.Upsample((1, 2), "bilinear")]
    made = plan(traced_network(layers, (4, 66, 66), "cross_entropy"), 4, precision, GPUS[gpu])
    assert_compile(made.sources, GPUS[gpu])


def test_no_table_grows_with_the_image():
    def network(x):
        small = nn.group_norm(nn.max_pool2d(x, 2), 4)
        gate = nn.sigmoid(small.mean(axis=(2, 3), keepdims=True))
        return np.concatenate([x, nn.interpolate(small * gate, x.shape[2:], mode="bilinear")], 1)

    for loss in ("cross_entropy", lambda out, y: nn.cross_entropy(out, y) ** 2):
        traced = traced_network([nn.GroupNorm(2), network], (8, 96, 96), loss)
        traced.objective([(96, 96)])
        takes = [op for op in training_graph(traced).ops if isinstance(op, ops.Take)]
        assert 0 < max(op.indices.array.size for op in takes) <= 64
