"""Drawn modules, losses and objectives against PyTorch in float64, and in the other precisions.

pytest tests/backends/test_drawn_networks.py -k "cpu and pytorch" --draws=2000
pytest tests/backends/test_drawn_networks.py -k cuda --draws=17:18
"""

import contextlib

import numpy as np
import pytest
from conftest import VECTORS, force_vectors
from drawn_networks import SPATIAL, Twin, draw, tensor
from rounding import assert_within_rounding
from support import assert_close

import hotloop as hl

QUICK_DRAWS = {
    "seed": 40,
    "cpu_seed": 10,
    "gpu_seed": 30,
    "spatial_seed": 12,
    "spatial_cpu_seed": 2,
}
PLANS = ("resident", "fused", "layered")


def pytest_generate_tests(metafunc):
    for name in QUICK_DRAWS.keys() & metafunc.fixturenames:
        metafunc.parametrize(name, metafunc.config.getoption("--draws") or range(QUICK_DRAWS[name]))


@contextlib.contextmanager
def described(seed, style=None):
    drawn = draw(seed, style)
    try:
        yield drawn
    except Exception as error:
        error.add_note(str(drawn))
        raise


def listed(values):
    return values if isinstance(values, tuple) else (values,)


def assert_all_close(actual, expected, what):
    for name in expected:
        assert_close(actual[name], expected[name], "float64", f"{what} {name}", floor=1e-10)


def check_one_pass(drawn, model):
    """By `forward` and `backward`, or by `train_step`, which a backend plans otherwise."""
    twin, rows = Twin(drawn), slice(drawn.batch_size)
    inputs = [tensor(x[rows]).requires_grad_() for x in drawn.x]
    outputs = twin.outputs(inputs, training=True)
    (loss := twin.loss(outputs, rows)).backward()
    x, y = drawn.given(drawn.x, rows), drawn.given(drawn.y, rows)
    if drawn.seed % 2:
        actual = model.train_step(x, y, lr=0.01)
    else:
        ours = listed(model.forward(x, training=True))
        assert_all_close(ours, {i: each.detach() for i, each in enumerate(outputs)}, "output")
        actual = model.backward(y)
        by_inputs = {i: 0 * x.detach() if x.grad is None else x.grad for i, x in enumerate(inputs)}
        assert_all_close(listed(model.input_gradient()), by_inputs, "gradient by input")
    assert actual == pytest.approx(loss.item(), rel=1e-9)
    gradients = {name: weight.grad for name, weight in twin.items() if weight.grad is not None}
    assert model.gradients().keys() == gradients.keys()
    assert_all_close(model.gradients(), gradients, "gradient of")


def check_training(drawn, model):
    twin = Twin(drawn)
    drawn.train(model)
    twin.train()
    assert model.weights().keys() == twin.keys()
    assert_all_close(model.weights(), twin.weights(), "weight")
    outputs = twin.outputs(list(map(tensor, drawn.x)), training=False)
    if drawn.seed % 3:
        expected = {index: each.detach() for index, each in enumerate(outputs)}
        assert_all_close(listed(model.predict(drawn.given(drawn.x))), expected, "prediction")
    else:
        loss = model.evaluate(drawn.given(drawn.x), drawn.given(drawn.y))["loss"]
        assert loss == pytest.approx(twin.loss(outputs, slice(None)).item(), rel=1e-8)


def check_rounded(drawn, model):
    def results(model):
        history = drawn.train(model)
        changes = {name: values - drawn.weights[name] for name, values in model.weights().items()}
        return changes | {"loss": np.array(history.loss)}

    assert_within_rounding(
        results(model), lambda: results(drawn.model("reference")), model.precision
    )


def in_each_plan(drawn, check, plans, **options):
    """Returns those that fit."""
    fitting = []
    for plan in plans:
        try:
            check(drawn, drawn.model("cuda", plan=plan, **options))
            fitting.append(plan)
        except hl.InputError as error:
            if f"the {plan} plan does not fit" not in str(error):
                raise
    return fitting


def test_reference_against_pytorch(seed):
    with described(seed) as drawn:
        check_one_pass(drawn, drawn.model("reference"))
        check_training(drawn, drawn.model("reference"))


def test_cpu_against_pytorch(cpu_seed, monkeypatch):
    force_vectors(monkeypatch, list(VECTORS)[cpu_seed % len(VECTORS)])
    threads = (1, 2, 1, 3, None, 5, 2)[cpu_seed % 7]
    with described(cpu_seed) as drawn:
        check_one_pass(drawn, drawn.model("cpu", threads=threads))
        check_training(drawn, drawn.model("cpu", threads=threads))


def check_spatial(seed, device, **options):
    with described(seed, SPATIAL) as drawn:
        check_one_pass(drawn, drawn.model(device, **options))
        check_training(drawn, drawn.model(device, **options))


@pytest.mark.variants("reference", "cuda")
def test_spatial_layers_against_pytorch(spatial_seed, device):
    check_spatial(spatial_seed, device)


def test_spatial_layers_on_cpu_against_pytorch(spatial_cpu_seed, monkeypatch):
    force_vectors(monkeypatch, list(VECTORS)[spatial_cpu_seed % len(VECTORS)])
    check_spatial(spatial_cpu_seed, "cpu", threads=1 + spatial_cpu_seed // 3 % 3)


def test_cpu_in_float32(cpu_seed):
    with described(10_000 + cpu_seed) as drawn:
        check_rounded(drawn, drawn.model("cpu", precision="float32", threads=1 + cpu_seed % 3))


@pytest.mark.gpu
def test_cuda_against_pytorch(gpu_seed, record_property):
    with described(gpu_seed) as drawn:
        check_one_pass(drawn, drawn.model("cuda"))
        record_property("plans", in_each_plan(drawn, check_training, PLANS))


@pytest.mark.gpu
def test_cuda_in_other_precisions(gpu_seed):
    precision = ("float32", "tf32", "bfloat16", "float16")[gpu_seed % 4]
    with described(10_000 + gpu_seed) as drawn:
        in_each_plan(drawn, check_rounded, PLANS, precision=precision)
