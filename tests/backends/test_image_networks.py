"""Every backend against PyTorch in float64, on the random networks of `image_cases`."""

import itertools

import image_cases
import numpy as np
import pytest
from oracle import Twin
from support import GRADIENT_TOLERANCES, TOLERANCES, assert_close, joined

from hotloop import nn

pytestmark = [
    pytest.mark.usefixtures("augments_any_network"),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
    pytest.mark.variants("reference", "cpu", "cuda"),
]
every_case = pytest.mark.parametrize("seed", image_cases.SEEDS)
AUGMENTATIONS = [(), ("flip",), ("flip", "crop"), ("crop",)]


def start(seed, device, precision):
    case = image_cases.draw(seed)
    model = case.model(device, precision, threads=1 + seed % 3)
    # Ones and zeros would hide a BatchNorm's faults.
    generator = np.random.default_rng(seed)
    vectors = {name: w for name, w in model.weights().items() if w.ndim == 1}
    model.set_weights(
        {name: w + generator.uniform(-0.4, 0.4, w.shape) for name, w in vectors.items()}
    )
    return case, model, Twin(model)


def clear_the_heads_kinks(case, model):
    """Among so few values, one that rounding moves across a kink changes a gradient by a tenth."""
    weights, twin = model.weights(), Twin(model)
    twin.forward(case.x, training=True)
    for index, (layer, following) in enumerate(itertools.pairwise(case.layers)):
        if isinstance(layer, nn.Dense) and isinstance(following, nn.ReLU | nn.LeakyReLU):
            values = twin.activations[index + 1].detach().numpy()
            shifts = np.array([0, 1, -1, 2, -2, 3, -3]) * 0.02 * values.std()
            margins = np.abs(values + shifts[:, None, None]).min(axis=1).clip(max=shifts[1])
            weights[f"{index}.bias"] += shifts[margins.argmax(axis=0)]
    model.set_weights(weights)


def check_gradients(model, twin):
    actual, expected = model.gradients(), twin.gradients()
    assert_close(joined(actual), joined(expected), model.precision, "all", GRADIENT_TOLERANCES)
    largest = max(map(np.linalg.norm, expected.values()))
    for name, gradient in expected.items():
        if model.precision in ("float32", "float64") and np.linalg.norm(gradient) > 1e-3 * largest:
            assert_close(actual[name], gradient, model.precision, name)


def check_one_pass(case, model, twin):
    def check(actual, expected, what, tolerances=TOLERANCES):
        assert_close(actual, expected, model.precision, what, tolerances)

    output = model.forward(case.x, training=True)
    check(output, twin.forward(case.x, training=True), "output")
    check(model.backward(case.y), twin.backward(case.y), "loss")
    check_gradients(model, twin)
    if model.precision.startswith("float"):
        check(model.input_gradient(), twin.activations[0].grad, "input gradient")
    for name, expected in twin.weights().items():
        check(model.weights()[name], expected, name)
    check(model.predict(case.x), twin.forward(case.x, training=False), "prediction")


def check_training(case, model, twin, steps):
    """Shuffled and augmented, with a short last batch."""
    augment, batch_size = AUGMENTATIONS[case.seed // 3 % 4], len(case.x) * 2 // 3 + 1
    before = joined(model.weights())
    model.fit(case.x, case.y, epochs=steps // 2, batch_size=batch_size, augment=augment)
    twin.fit(case.x, case.y, steps // 2, batch_size, augment=augment)
    change, expected = joined(model.weights()) - before, joined(twin.weights()) - before
    coarser = "tf32" if model.precision == "float32" else model.precision
    tolerances = TOLERANCES if model.precision == "float32" else GRADIENT_TOLERANCES
    assert_close(change, expected, coarser, "change", tolerances)


@every_case
def test_outputs_gradients_and_running_statistics(device, seed):
    check_one_pass(*start(seed, device, "float64"))


@pytest.mark.variants("cpu", "cuda")
@pytest.mark.parametrize("seed", image_cases.SEEDS[:5])  # each kind of block, and of head
def test_one_pass_in_float32(device, seed):
    check_one_pass(*start(seed, device, "float32"))


@every_case
def test_ten_steps_of_fit(device, seed):
    check_training(*start(seed, device, "float64"), steps=10)


@pytest.mark.variants("cpu-avx512", "cpu-avx2", "cpu-generic")
@pytest.mark.parametrize("seed", [0, 1, 4, 5])
def test_each_vector_width(device, seed):
    check_training(*start(seed, device, "float32"), steps=4)


@every_case
@pytest.mark.variants("cuda")
@pytest.mark.parametrize("precision", ["tf32", "bfloat16", "float16"])
def test_on_tensor_cores(device, precision, seed):
    case, model, _ = start(seed, device, precision)
    clear_the_heads_kinks(case, model)
    twin = Twin(model)
    assert_close(model.train_step(case.x, case.y), twin.train_step(case.x, case.y), precision)
    check_gradients(model, twin)
    assert_close(model.predict(case.x), twin.forward(case.x, training=False), precision)


@pytest.mark.variants("cuda-sm75", "cuda-sm89")
@pytest.mark.parametrize(("seed", "precision"), [(1, "auto"), (5, "bfloat16"), (7, "float64")])
def test_within_the_limits_of_older_gpus(device, precision, seed):
    check_training(*start(seed, device, precision), steps=2)


@pytest.mark.parametrize("seed", [1, 2, 3, 4])
def test_inspect_and_a_given_gradient(device, seed):
    case, model, twin = start(seed, device, "float64")
    actual = model.inspect(case.x, case.y)
    output = twin.forward(case.x, training=False)
    assert_close(actual.loss, twin.backward(case.y), "float64")
    assert_close(model.evaluate(case.x, case.y)["loss"], actual.loss, "float64")
    for activation, dy, expected in zip(
        actual.activations, actual.errors, twin.activations[1:], strict=True
    ):
        assert_close(activation, expected.detach(), "float64")
        assert_close(dy, expected.grad, "float64")
    assert_close(joined(actual.gradients), joined(twin.gradients()), "float64")

    given = np.random.default_rng(0).normal(size=output.shape)
    model.forward(case.x, training=True)
    twin.forward(case.x, training=True)
    assert model.backward(grad=given) is twin.backward(grad=given) is None
    check_gradients(model, twin)
