"""`hl.ops` against PyTorch."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from matrix_cases import (
    DTYPES,
    SIZES,
    assert_exact,
    assert_values,
    draw_array,
    draw_matrix,
    examples,
)
from torch.nn import functional

import hotloop as hl
from hotloop import Matrix
from hotloop._backends.cpu.matrix import runs
from hotloop._matrix import layer_programs

LAYOUTS = pytest.mark.parametrize("layout", ["nchw", "nhwc"])


class Call:
    """Draws a type, a layout, a batch or a single image, and NumPy arrays or strided matrices."""

    def __init__(self, data, device, layout):
        self.data, self.device, self.layout = data, device, layout
        self.dtype = data.draw(DTYPES)
        self.rows = data.draw(st.sampled_from([2, None, 0, 1, 5]))
        self.uses_numpy = data.draw(st.booleans())
        self.options = {"layout": layout, "device": device}

    def pair(self, low, high):
        return self.data.draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    def windows(self):
        """The image's size, the kernel's, and PyTorch's keywords."""
        kernel, stride, dilation = self.pair(1, 4), self.pair(1, 3), self.pair(1, 2)
        padding, spare = self.pair(0, 3), self.pair(0, 19)
        sides = zip(kernel, dilation, padding, spare, strict=True)
        size = tuple(max(1, (k - 1) * d + 1 - 2 * p) + more for k, d, p, more in sides)
        return size, kernel, {"stride": stride, "padding": padding, "dilation": dilation}

    def tensor(self, *shape):
        return torch.tensor(draw_array(self.data, shape, self.dtype), dtype=torch.float64)

    def batch(self, *shape):
        return self.tensor(1 if self.rows is None else self.rows, *shape)

    def images(self, size):
        return self.batch(self.data.draw(st.sampled_from([3, 1, 4, 8, 17])), *size)

    def arranged(self, batch, taps=None):
        """Images, or columns of so many taps, from PyTorch's layout."""
        array = batch.detach().numpy()
        if self.layout == "nhwc" and taps:
            rows, depth, positions = array.shape
            by_tap = array.reshape(rows, depth // taps, taps, positions)
            array = by_tap.transpose(0, 3, 2, 1).reshape(rows, positions, depth)
        elif self.layout == "nhwc":
            array = array.transpose(0, 2, 3, 1)
        return array[0] if self.rows is None else array

    def given(self, array):
        array = np.asarray(array.detach() if torch.is_tensor(array) else array).astype(self.dtype)
        return array if self.uses_numpy else draw_matrix(self.data, array, self.device)

    def check(self, actual, expected, terms):
        assert type(actual) is (np.ndarray if self.uses_numpy else Matrix)
        assert_values(actual, np.asarray(expected), self.dtype, terms)


@pytest.mark.variants("reference", "cpu", "cpu-avx512", "cpu-generic", "cuda")
@LAYOUTS
@examples(40)
def test_im2col_and_col2im(device, layout, data):
    call = Call(data, device, layout)
    size, kernel, options = call.windows()
    x, taps = call.images(size), kernel[0] * kernel[1]
    unfolded = functional.unfold(x, kernel, **options)
    y = call.batch(*unfolded.shape[1:])
    folded, counts = (functional.fold(each, size, kernel, **options) for each in (y, y * 0 + 1))
    options |= call.options

    columns = hl.ops.im2col(call.given(call.arranged(x)), kernel, **options)
    assert_exact(columns, call.arranged(unfolded, taps).astype(call.dtype))
    restored = hl.ops.col2im(columns, size, kernel, overlap="mean", **options)
    assert_exact(restored, call.arranged(x * (counts > 0)).astype(call.dtype))
    given = call.given(call.arranged(y, taps))
    call.check(hl.ops.col2im(given, size, kernel, **options), call.arranged(folded), taps)
    means = hl.ops.col2im(given, size, kernel, overlap="mean", **options)
    call.check(means, call.arranged(folded / counts.clamp(min=1)), taps)


@LAYOUTS
@examples(15)
def test_the_sum_is_the_exact_adjoint(device, layout, data):
    """Whole numbers, so that nothing is rounded."""
    call = Call(data, device, layout)
    size, kernel, options = call.windows()
    x = np.round(9 * call.arranged(call.images(size)))
    columns = hl.ops.im2col(x, kernel, **options, **call.options)
    y = np.round(9 * draw_array(data, columns.shape, float))
    assert np.vdot(columns, y) == np.vdot(
        x, hl.ops.col2im(y, size, kernel, **options, **call.options)
    )


@pytest.mark.variants("cpu", "cuda")
@LAYOUTS
def test_columns_of_a_large_image_and_a_large_window(device, layout):
    for shape, kernel in (((2, 70, 150, 68), 3), ((23, 23, 23), (11, 13))):
        x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        size, options = x.shape[-2:] if layout == "nchw" else x.shape[-3:-1], {"layout": layout}
        columns = hl.ops.im2col(x, kernel, padding="same", device=device, **options)
        assert_exact(
            columns, hl.ops.im2col(x, kernel, padding="same", device="reference", **options)
        )
        options |= {"padding": "same", "overlap": "mean", "device": device}
        assert_exact(hl.ops.col2im(columns, size, kernel, **options), x)


@pytest.mark.variants("cpu", "cpu-avx512", "cpu-generic")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_results_that_go_past_the_caches(device, dtype, monkeypatch):
    monkeypatch.setattr(runs, "_STREAMED_BYTES", 0)
    x = np.random.default_rng(0).normal(size=(3, 16, 17, 32)).astype(dtype)
    for layout, dilation in itertools.product(("nchw", "nhwc"), (1, 2)):
        options = {"padding": "same", "dilation": dilation, "layout": layout}
        expected = hl.ops.im2col(x, 3, device="reference", **options)
        assert_exact(hl.ops.im2col(x, 3, device=device, **options), expected)
    flat, out = x.ravel()[:-3], Matrix.zeros(x.size, device, dtype)
    for start in (0, 1):
        assert_exact(hl.ops.add(flat, 1, out[start : start + flat.size]), flat + 1)


@pytest.mark.variants("cuda")
@pytest.mark.unguarded
@LAYOUTS
def test_columns_past_two_billion_entries(device, layout):
    if Matrix.zeros(1, device)._queue.backend.gpu.free_bytes() < 30e9:
        pytest.skip("needs 30 GB of free GPU memory")
    shape = (4, 65, 1024, 1024) if layout == "nchw" else (4, 1024, 1024, 65)
    x = Matrix.uniform(shape, seed=0, device=device, dtype=np.float32)
    columns = hl.ops.im2col(x, 3, layout=layout)
    assert columns.size > 2**31
    assert abs(columns[-1] - hl.ops.im2col(x[-1], 3, layout=layout)).sum() == 0
    assert abs(hl.ops.col2im(columns, 1024, 3, overlap="mean", layout=layout) - x).sum() == 0
    columns += 1
    assert columns.sum() == pytest.approx(1.5 * columns.size, rel=1e-3)
    flipped = columns.reshape(4 * 65, -1).transpose()
    assert_exact(flipped[-1], columns.reshape(4 * 65, -1)[:, -1].numpy())


@examples(40)
def test_dense(device, data):
    call, features, units = Call(data, device, None), data.draw(SIZES), data.draw(SIZES)
    leading = data.draw(st.sampled_from([(5,), (), (0,), (129,), (2, 3)]))
    operands = [call.tensor(*leading, features), call.tensor(units, features), call.tensor(units)]
    operands = operands[: data.draw(st.sampled_from([3, 2]))]
    expected = operands[0] @ operands[1].T + sum(operands[2:])
    call.check(hl.ops.dense(*map(call.given, operands), device=device), expected, features + 1)


@pytest.mark.variants("cpu", "cuda")
@pytest.mark.parametrize("sizes", [(700, 300, 500), (3, 50_000, 5)])
def test_a_large_dense_layer_adds_its_bias_once(device, sizes):
    generator, (rows, features, units) = np.random.default_rng(0), sizes
    x, w, b = (generator.normal(size=s) for s in ((rows, features), (units, features), units))
    assert_values(hl.ops.dense(x, w, b, device=device), x @ w.T + b, np.float64, features)


@LAYOUTS
@examples(12)
def test_a_convolution_and_its_gradients(device, layout, data):
    call = Call(data, device, layout)
    size, kernel, options = call.windows()
    x, channels = call.images(size), data.draw(st.sampled_from([5, 1, 16, 37]))
    w, b = call.tensor(channels, x.shape[1], *kernel), call.tensor(channels)
    y = functional.conv2d(*(each.requires_grad_() for each in (x, w, b)), **options)
    dy = call.batch(*y.shape[1:])
    y.backward(dy)
    options |= call.options

    images, weight = call.given(call.arranged(x)), call.given(w)
    call.check(
        hl.ops.conv2d(images, weight, call.given(b), **options), call.arranged(y), w[0].numel()
    )
    dx, dw, db = hl.ops.conv2d_backward(images, weight, call.given(call.arranged(dy)), **options)
    call.check(dx, call.arranged(x.grad), w[:, 0].numel())
    call.check(dw, w.grad, dy[:, 0].numel())
    call.check(db, b.grad, dy[:, 0].numel())


def test_a_large_batch_takes_several_iterations(device, monkeypatch):
    generator = np.random.default_rng(0)
    x, w, dy = (generator.normal(size=s) for s in ((7, 3, 6, 5), (4, 3, 2, 3), (7, 4, 6, 5)))

    def results(name):
        options = {"padding": "same", "device": name}
        return hl.ops.conv2d(x, w, **options), *hl.ops.conv2d_backward(x, w, dy, **options)

    expected = results("reference")
    monkeypatch.setattr(layer_programs, "_BYTES_PER_ITERATION", 3 * dy[0].nbytes)
    for actual, wanted in zip(results(device), expected, strict=True):
        assert_values(actual, wanted, np.float64, 200)


@LAYOUTS
@examples(15)
def test_poolings(device, layout, data):
    call = Call(data, device, layout)
    kernel = call.pair(1, 7)
    x = call.images([side + data.draw(st.integers(0, 12)) for side in kernel])
    options = {
        "stride": data.draw(st.sampled_from([None, call.pair(1, 3)])),
        "padding": tuple(data.draw(st.integers(0, side // 2)) for side in kernel),
        "ceil_mode": data.draw(st.booleans()),
    }
    given = call.given(call.arranged(x))
    for name, own in (
        ("max_pool2d", {}),
        ("avg_pool2d", {"count_include_pad": kernel[0] % 2 == 0}),
    ):
        expected = getattr(functional, name)(x, kernel, **options, **own)
        actual = getattr(hl.ops, name)(given, kernel, **options, **own, **call.options)
        call.check(actual, call.arranged(expected), terms=name == "avg_pool2d")


def test_inputs_that_other_libraries_got_wrong(device):
    def pool(function, image, *arguments, **options):
        return function(np.float32([image]), *arguments, device=device, **options)[0].tolist()

    largest, mean = hl.ops.max_pool2d, hl.ops.avg_pool2d
    assert np.isnan(pool(largest, [[1, np.nan], [5, 6]], 2)).all()
    assert pool(largest, [[-4, -3], [-2, -1]], 2) == [[-1]]
    negative = [[-1, -2, -3], [-3, -4, -5], [-2, -3, -6]]
    assert pool(largest, negative, 3, stride=2, padding=1) == [[-1, -2], [-2, -3]]
    assert np.shape(pool(largest, np.ones((6, 7)), 1, stride=2, ceil_mode=True)) == (3, 4)
    assert pool(mean, [[1, 2, 3, 4, 5]], (1, 2), ceil_mode=True) == [[1.5, 3.5, 5]]

    x, w, dy = (np.ones(shape, np.float32) for shape in ((1, 6, 6), (1, 1, 3, 3), (1, 2, 2)))
    v = np.float32([1, 1, 2, 1, 1, 0])
    assert_exact(hl.ops.conv2d_backward(x, w, dy, stride=2, device=device)[0][0], np.outer(v, v))
    many = np.random.default_rng(0).random((256, 256, 2, 2), np.float32)
    assert_exact(largest(many, 2, device=device), many.max(axis=(2, 3), keepdims=True))
    fine, identity = np.full((64, 8, 8), 1 + 2**-12, np.float32), np.eye(64, dtype=np.float32)
    assert_exact(hl.ops.conv2d(fine, identity[..., None, None], device=device), fine)


def test_a_result_does_not_depend_on_the_call_before(device):
    w = np.ones((2, 3, 3, 3))
    first = hl.ops.conv2d(np.full((3, 5, 5), np.nan), w * np.inf, device=device)
    assert_exact(hl.ops.conv2d(np.ones((3, 5, 5)), w, device=device), np.full((2, 3, 3), 27.0))
    assert np.isnan(first).all()


def test_the_kind_and_the_type_of_a_result(device):
    a = np.arange(6, dtype=np.float32).reshape(2, 3)
    x, out = Matrix(a, device), np.zeros((3, 2), np.float32).T
    assert hl.ops.add(x, 1, out=out) is out
    assert_exact(out, a + 1)
    assert_exact(hl.ops.multiply(out, a, out, device=device), (a + 1) * a)
    assert_exact(hl.ops.add(a, 1, x.copy()), a + 1)
    assert hl.ops.dense(x, np.eye(3, dtype=int), [0.5, 0, 0]).device == x.device
    assert_exact(hl.ops.dense(x, np.eye(3, dtype=int), [0.5, 0, 0]), a + np.float32([0.5, 0, 0]))
    assert_exact(hl.ops.transpose(a.astype(np.uint8), device=device), a.T.astype(float))
    assert_exact(hl.ops.matmul(torch.tensor(a), a.T, device=device), a @ a.T)
    assert_exact(hl.ops.subtract(5, 3, device=device), np.array(2.0))
    assert_exact(hl.ops.sigmoid(0, device=device), np.array(0.5))
