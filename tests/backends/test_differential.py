"""Freely drawn networks, sizes, precisions and plans: each backend against the reference.

pytest tests/backends/test_differential.py -k cpu --draws=2000
pytest tests/backends/test_differential.py -k cuda --draws=17:18
"""

import contextlib
import os

import draws
import numpy as np
import pytest
from conftest import force_vectors
from rounding import assert_within_rounding
from support import assert_same_bits

import hotloop as hl
from hotloop._backends.cuda import emulation

QUICK_DRAWS = {"cpu_seed": 9, "gpu_seed": 24, "spatial_cpu_seed": 2, "spatial_gpu_seed": 12}


def pytest_generate_tests(metafunc):
    for name in QUICK_DRAWS.keys() & metafunc.fixturenames:
        metafunc.parametrize(name, metafunc.config.getoption("--draws") or range(QUICK_DRAWS[name]))


def changes(model, before):
    return {
        f"change of {name}": values.astype(np.float64) - before[name]
        for name, values in model.weights().items()
    }


def gradients(model):
    return {f"gradient of {name}": values for name, values in model.gradients().items()}


def by_fit(drawn, model):
    history = model.fit(
        drawn.case.x,
        drawn.case.y,
        sample_weight=drawn.sample_weight,
        validation=drawn.held_out if drawn.validates else None,
        **drawn.config,
    )
    recorded = {name: np.array(values) for name, values in vars(history).items() if values}
    return recorded | changes(model, drawn.weights)


def by_sweep(drawn, model):
    case, actual = drawn.case, {}
    swept = hl.sweep(
        model, case.x, case.y, grid=drawn.grid, validation=drawn.held_out, **drawn.config
    )
    for index, (member, trained) in enumerate(zip(swept.members, swept.models, strict=True)):
        before = drawn.weights
        if "seed" in drawn.grid:
            before = model._learner.engine.network.initial_weights(member["seed"])
        results = {"loss": member["loss"], "score": member["score"], **changes(trained, before)}
        actual |= {f"member {index}'s {name}": values for name, values in results.items()}
    return actual


def by_train_step(drawn, model):
    case, size = drawn.case, drawn.config["batch_size"]
    batches = [slice(start, start + size) for start in range(0, len(case.x), size)]
    losses = np.array([model.train_step(case.x[rows], case.y[rows]) for rows in batches])
    return {"loss": losses} | gradients(model) | changes(model, drawn.weights)


def by_backward(drawn, model):
    case = drawn.case
    actual = {"output": model.forward(case.x, training=case.seed % 4 > 0)}
    if case.seed % 3:
        actual["loss"] = model.backward(case.y)
    else:
        generator, shape = np.random.default_rng(case.seed), actual["output"].shape
        model.backward(grad=generator.standard_normal(shape, np.float32) / len(case.x))
    actual |= gradients(model) | {"input gradient": model.input_gradient()}
    model.update()
    return actual | changes(model, drawn.weights)


CALLS = {"fit": by_fit, "sweep": by_sweep, "train_step": by_train_step, "backward": by_backward}


def train(drawn, model):
    return CALLS[drawn.call](drawn, model)


def infer(drawn, model):
    if drawn.evaluates:
        return model.evaluate(*drawn.held_out)
    return {"prediction": model.predict(drawn.held_out[0])}


def check(drawn, device):
    model = drawn.model(device)
    try:
        actual = train(drawn, model)
    except hl.InputError as error:
        if f"the {drawn.options.get('plan')} plan does not fit" not in str(error):
            raise
        assert_same_bits(model.weights(), drawn.weights)
        print(f"Going on with auto, since {error}")
        model = drawn.model(device, plan="auto")
        actual = train(drawn, model)
    assert_within_rounding(actual, lambda: train(drawn, drawn.model("reference")), model.precision)

    def infer_on_reference():
        """From the device's own weights, so that training's errors do not loosen the bound."""
        reference = drawn.model("reference")
        reference.set_weights(model.weights())
        return infer(drawn, reference)

    if drawn.call in ("fit", "train_step"):
        assert_within_rounding(infer(drawn, model), infer_on_reference, model.precision)


@contextlib.contextmanager
def described(drawn):
    try:
        yield drawn
    except Exception as error:
        error.add_note(str(drawn))
        raise


def test_cpu(cpu_seed, monkeypatch, augments_any_network):
    check_on_cpu(draws.draw(cpu_seed, "cpu"), monkeypatch)


def test_spatial_layers_on_cpu(spatial_cpu_seed, monkeypatch, augments_any_network):
    check_on_cpu(draws.draw(spatial_cpu_seed, "cpu", draws.SPATIAL), monkeypatch)


def check_on_cpu(drawn, monkeypatch):
    with described(drawn):
        force_vectors(monkeypatch, drawn.hardware)
        check(drawn, "cpu")


@pytest.mark.gpu
def test_cuda(gpu_seed, monkeypatch, augments_any_network):
    check_on_gpu(draws.draw(gpu_seed, "cuda"), monkeypatch)


@pytest.mark.gpu
def test_spatial_layers_on_cuda(spatial_gpu_seed, monkeypatch, augments_any_network):
    check_on_gpu(draws.draw(spatial_gpu_seed, "cuda", draws.SPATIAL), monkeypatch)


def check_on_gpu(drawn, monkeypatch):
    from hotloop._backends.cuda.driver import Gpu

    with described(drawn):
        drawn.hardware = os.environ.get(emulation.VARIABLE) or drawn.hardware
        if drawn.hardware and not os.environ.get(emulation.VARIABLE):
            own = Gpu(0).limits
            monkeypatch.setenv(emulation.VARIABLE, drawn.hardware)
            try:
                emulation.emulated_limits(own)
            except hl.DeviceError as error:
                pytest.skip(str(error))
        check(drawn, "cuda")
