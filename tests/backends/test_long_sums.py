"""No sum drifts with its length. Equal terms are the bad case, since they all round one way."""

import numpy as np
import pytest
from support import assert_close, joined

import hotloop as hl
from hotloop import nn, optim
from hotloop._backends.cpu import sums
from hotloop._backends.cuda import emulation, limits

# The last two are about the rounding of an operand.
DRIFTS = {"float32": 1e-4, "tf32": 5e-4, "bfloat16": 4e-3}
# bfloat16 holds these exactly, so that only the sums round.
X, VALUES = 171 / 256, np.array([255, 201, 179, 151, 131]) / 256
WIDE, LONG = 200_003, (1 << 20) + 77

pytestmark = pytest.mark.variants("cpu", "cuda", "cuda-sm75")


@pytest.fixture(params=list(DRIFTS))
def precision(request, device):
    if (
        request.param
        != hl.Model([nn.Dense(1)], 1, device=device, precision=request.param).precision
    ):
        pytest.skip("the device computes that in float32")
    return request.param


def check(actual, expected, precision="float32"):
    np.testing.assert_allclose(
        actual, np.broadcast_to(expected, np.shape(actual)), DRIFTS[precision]
    )


def filled(value, *shape):
    return np.broadcast_to(value, shape).astype(np.float32)


def along(axis, *shape):
    """One of `VALUES` for each place on that axis."""
    values = np.resize(VALUES, shape[axis])
    return filled(values.reshape(-1, *[1] * (len(shape) - axis - 1)), *shape)


def model_of(layers, shape, device, precision="float32", weight=None, **options):
    model = hl.Model(layers, shape, device=device, precision=precision, **options)
    weights = {name: np.zeros_like(array) for name, array in model.weights().items()}
    for name in weights:
        if weight is not None and name.endswith("weight"):
            weights[name] = weight
    model.set_weights(weights)
    return model


def test_a_dense_layers_inputs(device, precision):
    model = model_of([nn.Dense(5)], WIDE, device, precision, along(0, 5, WIDE))
    check(model.predict(filled(X, 7, WIDE)), WIDE * X * VALUES, precision)


def test_a_dense_layers_outputs(device, precision):
    model = model_of([nn.Dense(WIDE)], 5, device, precision, along(1, WIDE, 5))
    model.forward(filled(1, 2, 5), training=True)
    model.backward(grad=filled(X, 2, WIDE))
    check(model.input_gradient(), WIDE * X * VALUES, precision)


def test_a_flattened_image(device, precision):
    size = 3 * 300 * 301
    layers = [nn.MaxPool2d(1), nn.Flatten(), nn.Dense(5)]
    model = model_of(layers, (3, 300, 301), device, precision, along(0, 5, size))
    check(model.predict(filled(X, 2, 3, 300, 301)), size * X * VALUES, precision)


@pytest.mark.parametrize("shape", [(40_003, 3, 3), (1, 600, 601)], ids=str)
def test_a_convolutions_window(device, precision, shape):
    model = model_of([nn.Conv2d(5, shape[1:])], shape, device, precision, along(0, 5, *shape))
    actual = model.predict(filled(X, 2, *shape)).reshape(2, 5)
    check(actual, np.prod(shape) * X * VALUES, precision)


@pytest.mark.parametrize("stride", [1, 9])
def test_a_convolutions_channels(device, precision, stride):
    channels = WIDE
    layers, weight = [nn.Conv2d(channels, 1, stride=stride)], along(1, channels, 5, 1, 1)
    model = model_of(layers, (5, stride, stride), device, precision, weight)
    model.forward(filled(1, 2, 5, stride, stride), training=True)
    model.backward(grad=filled(X, 2, channels, 1, 1))
    check(model.input_gradient()[..., 0, 0], channels * X * VALUES, precision)


@pytest.mark.parametrize(("rows", "down", "across"), [(3, 10_000, 65), (1, 1, WIDE)])
def test_a_convolutions_weight_gradient(device, precision, rows, down, across):
    model = model_of([nn.Conv2d(5, 1)], (1, down, across), device, precision)
    model.forward(filled(X, rows, 1, down, across), training=True)
    model.backward(grad=along(1, rows, 5, down, across))
    check(model.gradients()["0.weight"].ravel(), rows * down * across * X * VALUES, precision)
    check(model.gradients()["0.bias"], rows * down * across * VALUES, precision)


@pytest.mark.parametrize("by_fit", [False, True])
def test_a_batch(device, precision, by_fit):
    rows = 4 * LONG
    options = {"loss": "sum_of_squares", "optimizer": optim.SGD(1), "threads": 2}
    model = model_of([nn.Dense(5)], 1, device, precision, **options)
    x, y = filled(X, rows, 1), along(1, rows, 5)
    if by_fit:
        (loss,) = model.fit(x, y, epochs=1, batch_size=rows, shuffle=False).loss
    else:
        loss = model.train_step(x, y)
    check(loss, rows * np.sum(VALUES**2))
    check(model.weights()["0.weight"].ravel(), 2 * rows * X * VALUES, precision)
    check(model.weights()["0.bias"], 2 * rows * VALUES, precision)


def test_batch_norm(device):
    x = along(1, 2, 5, 1024, 1024)
    x[:, :, 1::2] *= 3
    model = hl.Model([nn.BatchNorm(momentum=1)], x.shape[1:], device=device, precision="float32")
    model.forward(x, training=True)
    model.backward(grad=filled(0.1, *x.shape))
    check(model.weights()["0.running_mean"], 2 * VALUES)
    check(model.weights()["0.running_var"], VALUES**2)
    check(model.gradients()["0.bias"], 0.1 * x[:, 0].size)

    x = along(1, *x.shape) / 3
    x[0, :, 0] = 0
    model.forward(x, training=True)
    variances = x.var(axis=(0, 2, 3), dtype=np.float64)
    np.testing.assert_allclose(model.weights()["0.running_var"], variances, 2e-4)


@pytest.mark.parametrize("shape", [(1, 40_000), (20_000, 2)], ids=str)
def test_a_global_average(device, shape):
    model = model_of([nn.GlobalAvgPool2d()], (5, *shape), device)
    check(model.predict(along(1, 1, 5, *shape) / 3), VALUES / 3)


def test_the_windows_that_cover_a_pixel(device):
    side = 65
    x = np.zeros((1, 1, 2 * side - 1, 2 * side - 1), np.float32)
    x[..., side - 1, side - 1] = 1
    model = model_of([nn.MaxPool2d(side, stride=1)], x.shape[1:], device)
    model.backward(grad=np.full_like(model.forward(x, training=True), 0.1))
    np.testing.assert_allclose(model.input_gradient(), 0.1 * side**2 * x, 1e-6)


def test_softmax(device):
    logits = -along(0, 5, LONG)
    logits[:, 0] = 0
    expected = np.exp(logits, dtype=np.float64)
    expected /= expected.sum(axis=1, keepdims=True)
    model = model_of([nn.Softmax()], LONG, device)
    check(model.forward(logits, training=True), expected)
    grad = filled(X, 5, LONG)
    grad[:, 0] = 0
    model.backward(grad=grad)
    check(model.input_gradient()[:, 0], -X * expected[:, 0] * (1 - expected[:, 0]))


def test_cross_entropy(device):
    logits = -along(0, 5, LONG)
    logits[:, 0] = 0
    totals = np.exp(logits, dtype=np.float64).sum(axis=1)
    loss = hl.losses.CrossEntropy(label_smoothing=0.5)
    model = model_of([nn.Normalize(0, 1)], LONG, device, loss=loss)
    model.forward(logits, training=True)
    check(model.backward(np.zeros(5, int)), np.mean(np.log(totals) + VALUES / 2))
    check(5 * model.input_gradient()[:, 1] + 0.5 / LONG, np.exp(-VALUES) / totals)


@pytest.mark.parametrize("axis", [1, 2])
def test_a_sum_within_a_row(device, axis):
    x = np.moveaxis(along(2, 2, WIDE, 5), 1, axis) / 3
    model = model_of([lambda x: x.sum(axis)], x.shape[1:], device)
    check(model.predict(x), WIDE * VALUES / 3)


def test_a_sum_of_all_columns(device):
    model = model_of([lambda x: x.sum(1, keepdims=True)], LONG, device)
    check(model.predict(along(0, 5, LONG) / 3).ravel(), LONG * VALUES / 3)


@pytest.mark.parametrize("by_fit", [False, True])
def test_an_id_that_every_row_has(device, by_fit):
    options = {"loss": "sum_of_squares", "optimizer": optim.SGD(1), "threads": 2}
    model = model_of([nn.Embedding(3, 5)], [()], device, **options)
    ids, y = (np.ones(LONG, int),), along(1, LONG, 5) / 3
    if by_fit:
        model.fit(ids, y, epochs=1, batch_size=LONG)
    else:
        model.train_step(ids, y)
    check(model.weights()["0.weight"], np.outer([0, 1, 0], 2 * LONG * VALUES / 3))


def test_a_gradients_norm(device):
    optimizer = optim.SGD(1, clip_norm=1)
    model = model_of([nn.Dense(1, bias=False)], LONG, device, optimizer=optimizer)
    model.train_step(filled(0.1, 1, LONG), filled(1, 1, 1))
    check(model.weights()["0.weight"], LONG**-0.5)


def test_an_epochs_loss(device):
    model = model_of([nn.Dense(1)], 1, device, optimizer=optim.SGD(0))
    x = filled(0.3, 200_000, 1)
    check(model.fit(x, x, epochs=1, batch_size=2, sample_weight=x[:, 0]).loss, 0.09)


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 5), (5, 1), (3, 5)])
def test_a_matmul(device, rows, columns):
    depth = 4 * LONG
    a, b = filled(0.1, depth, rows), along(1, depth, columns)
    for left in (hl.Matrix(a, device).T, hl.Matrix(a.T, device)):
        check((left @ hl.Matrix(b, device)).numpy(), 0.1 * depth * VALUES[:columns])


def test_a_matrix_sum(device):
    matrix = hl.Matrix(along(1, LONG, 5) / 3, device)
    check(matrix.sum(0).numpy(), LONG * VALUES / 3)
    check(matrix.T.sum(1).numpy(), LONG * VALUES / 3)
    check(matrix.sum().numpy(), LONG * VALUES.sum() / 3)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_col2im(device, layout):
    side = 65  # every window covers the image's one pixel
    columns = filled(0.1, side**2, side**2)
    options = {"padding": side - 1, "layout": layout, "device": device}
    np.testing.assert_allclose(hl.ops.col2im(columns, 1, side, **options), 0.1 * side**2, 1e-6)


@pytest.mark.variants("cuda")
@pytest.mark.parametrize("capability", [75, 89, 90])
def test_a_gpu_of_one_multiprocessor(device, precision, capability, monkeypatch):
    from hotloop._backends.cuda.driver import Gpu

    if Gpu(0).capability < capability or (capability == 90 and not Gpu(0).limits.has_warpgroups):
        pytest.skip("this GPU cannot emulate that one")
    monkeypatch.setenv(emulation.VARIABLE, f"sm_{capability}:1")
    for by_fit in (False, True):
        test_a_batch(device, precision, by_fit)
    test_a_convolutions_weight_gradient(device, precision, 3, 10_000, 65)
    test_batch_norm(device)
    test_a_matmul(device, 3, 5)


@pytest.mark.variants("cuda")
def test_statistics_of_very_many_tiles(device, monkeypatch):
    monkeypatch.setattr(limits, "MOST_TERMS", 64)
    x = filled(1, 17, 1, 1024, 1024)
    x[-1] = 18
    layers = [nn.Conv2d(1, 1), nn.BatchNorm(momentum=1)]
    model = model_of(layers, x.shape[1:], device)
    model.set_weights({"0.weight": filled(X, 1, 1, 1, 1)})
    model.forward(x, training=True)
    check(model.weights()["1.running_mean"], 2 * X)
    check(model.weights()["1.running_var"], 16 * X**2)


@pytest.mark.variants("cpu")
@pytest.mark.parametrize("keeps_gradients", [False, True])
def test_every_long_kernel_on_the_cpu(device, keeps_gradients, monkeypatch):
    monkeypatch.setattr(sums, "MOST_TERMS", -1)
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=(2001, 2, 8, 7)), generator.integers(3, size=2001)
    layers = [nn.Conv2d(9, 3), nn.MaxPool2d(2, stride=1), nn.Conv2d(20, 2), nn.AvgPool2d(2)]
    layers += [nn.Flatten(), nn.Dense(20), nn.Softmax(), nn.Dense(3)]
    options = {"loss": "cross_entropy", "optimizer": optim.SGD(1), "threads": 3}
    changes = []
    for name in (device, "reference"):
        model = hl.Model(layers, x.shape[1:], device=name, **options)
        before = joined(model.weights())
        for _ in range(2):
            if keeps_gradients:
                model.train_step(x, y)
            else:
                model.fit(x, y, epochs=1, batch_size=1000)
        changes.append(joined(model.weights()) - before)
    assert_close(*changes, "float32")


def test_long_sums_repeat_bit_for_bit(device, precision):
    x = np.random.default_rng(0).normal(size=(3, WIDE))
    first, second = (
        hl.Model([nn.Dense(5)], x.shape[1], device=device, precision=precision) for _ in range(2)
    )
    np.testing.assert_array_equal(first.predict(x), second.predict(x))
