"""Mistakes with matrices and single operations get a clear error, and change nothing."""

import numpy as np
import pytest
import torch

import hotloop as hl
from hotloop import Matrix, ops

IMAGE, WEIGHT = np.ones((3, 5, 5)), np.ones((2, 3, 3, 3))
# `a` is (2, 3), `s` is (3, 3), and both are float64.
MISTAKES = {
    "a + s": r"shapes \(2, 3\) and \(3, 3\) differ",
    "a.__imul__(s[0])": "never broadcast",
    "a @ a": "the first has 3 columns, and the second 2 rows",
    "a[0] @ s": "needs two dimensions",
    "a @ 2": "must be a Matrix, not int",
    "a - np.ones((2, 3))": "must be a Matrix or a number, not ndarray",
    "np.ones((2, 2)) @ a": "must be a Matrix, not ndarray",
    "a * 1j": "not complex",
    "a * 10**400": "too large",
    "a + Matrix(a, a.device, 'float32')": "float64 and float32",
    "ops.add(a, np.ones((2, 3), 'float32'))": "b is float32, and a is float64",
    "ops.add(a, a, out=np.ones((2, 3), int))": "out is int64, but the result is float64",
    "ops.add(a, a, out=[1])": "out must be a Matrix",
    "ops.add(a, a, out=np.broadcast_to(1.0, (2, 3)))": "read-only",
    "a / a.to('reference')": "are on .* and on reference",
    "ops.add(a, a, out=a.to('reference'))": "and out on reference",
    "ops.sigmoid(a, device='reference')": "but device is 'reference'",
    "ops.add(a, a, out=s)": r"shape \(2, 3\), but goes to a matrix of shape \(3, 3\)",
    "ops.matmul(a, s, out=a)": "overlaps an input",
    "ops.matmul(a, s, out=s[1:])": "overlaps an input",
    "ops.transpose(s, out=s)": "overlaps an input",
    "ops.add(s[1:], 1, out=s[:2])": "partly overlaps",
    "s.__iadd__(s.T)": "partly overlaps",
    "s.__imatmul__(a.T)": r"cannot copy the shape \(3, 2\)",
    "a.sum(0, out=s)": "cannot copy the shape",
    "a.copy_from(s)": r"cannot copy the shape \(3, 3\)",
    "a.fill(a)": "use copy_from",
    "a.fill('1')": "not str",
    "a.reshape(4, -1)": "cannot reshape",
    "a.reshape(-1, -1)": "cannot reshape",
    "a.reshape(1, 1, 1, 2, 3)": "at most four dimensions",
    "a.sum(2)": "axis must be between -2 and 1",
    "a[2]": "outside an axis of size 2",
    "a[0, 0, 0]": "does not take 3 indices",
    "a[[0, 1]]": "whole number or a slice",
    "a[::0]": "step cannot be zero",
    "a == a": "not one number",
    "a != np.ones((2, 3))": "not one number",
    "np.ones((2, 3)) == a": "not one number",
    "Matrix.from_dlpack(torch.ones(2, requires_grad=True))": "cannot be shared.*detach",
    "Matrix.from_dlpack(torch.ones(2).bfloat16())": "cannot be shared",
    "float(a)": "not one number",
    "Matrix([[1, 2], [3]])": "not an array of numbers",
    "Matrix(['a'])": "real numbers",
    "Matrix([1j])": "real numbers",
    "Matrix(None)": "is None",
    "Matrix(np.ones((1,) * 5))": "at most four dimensions",
    "Matrix([1], dtype=int)": "float32 or float64",
    "Matrix([1], 'gpu')": "device must be",
    "Matrix.zeros((2, -1))": "between 0 and",
    "Matrix.zeros(2.5)": "whole number",
    "Matrix.from_dlpack([1.0])": "has no __dlpack__",
    "Matrix.from_dlpack(np.ones(2, int))": "int64 cannot be shared",
    "Matrix.from_dlpack(np.broadcast_to(1.0, 3)).fill(0)": "read-only",
    "Matrix.from_dlpack(as_strided(np.ones(3), (2, 2), (8, 8))).fill(0)": "share memory",
    "a.fill_uniform(1, 0)": "high must be between 1",
    "a.fill_uniform(0, np.inf)": "finite",
    "a.fill_uniform(0, 1, exclude=(0, 1))": r"no float64 value from 0.0 up to 1.0 outside \(0, 1\)",
    "a.fill_uniform(exclude=(0.6, 0.4))": "end of exclude must be at least 0.6",
    "a.fill_uniform(exclude=0.5)": "a pair",
    "a.fill_uniform(seed=-1)": "seed must be between",
    "ops.dense(a, s.T[:, :2])": r"\(..., features\) and \(units, features\)",
    "ops.dense(a, s, a)": r"needs shape \(3,\)",
    "ops.conv2d(a, WEIGHT)": r"must be \(N, C, H, W\) or \(C, H, W\)",
    "ops.conv2d(IMAGE, WEIGHT, layout='nhwc')": r"must be \(channels, 5, kh, kw\)",
    "ops.conv2d(IMAGE, WEIGHT, [1])": r"b has shape \(1,\)",
    "ops.conv2d(IMAGE, WEIGHT, dilation=3)": "larger than the padded image",
    "ops.conv2d_backward(IMAGE, WEIGHT, IMAGE)": r"result has shape \(2, 3, 3\)",
    "ops.max_pool2d(IMAGE[:0], 2)": "may be 0",
    "ops.avg_pool2d(IMAGE, 2, padding=2)": "over half",
    "ops.im2col(IMAGE, 6)": "larger than the padded image",
    "ops.im2col(IMAGE, 0)": "kernel_size must be between 1",
    "ops.im2col(IMAGE, 2, layout='chw')": "layout must be one of nchw, nhwc",
    "ops.im2col(IMAGE, 2, stride=2, padding='same')": "stride of 1",
    "ops.col2im(a, (2, 4), 2)": r"need \(4 \* C, 3\)",
    "ops.col2im(a, (1, 4), (1, 2), overlap='max')": "overlap must be one of sum, mean",
    "ops.col2im(np.ones((1, 400)), 80_000, 1, stride=4000)": "at most 2,147,483,647 values",
}


@pytest.mark.variants("cpu", "cuda")
def test_mistakes(device):
    a, s = Matrix(np.ones((2, 3)), device), Matrix(np.ones((3, 3)), device)
    names = {"a": a, "s": s, "as_strided": np.lib.stride_tricks.as_strided}
    names |= {
        "np": np,
        "torch": torch,
        "ops": ops,
        "Matrix": Matrix,
        "IMAGE": IMAGE,
        "WEIGHT": WEIGHT,
    }
    for mistake, message in MISTAKES.items():
        with pytest.raises(hl.InputError, match=message):
            eval(mistake, names)
            pytest.fail(f"{mistake} was accepted")
    assert a.sum() == 6 and s.sum() == 9


def test_interleaved_parts_do_not_overlap(device):
    x = Matrix(np.arange(16).reshape(4, 4), device)
    ops.matmul(x[:2, :2], x[2:, :2], out=x[:2, 2:])
    ops.add(x[::2], 1, out=x[1::2])
    assert x[:2].numpy().tolist() == [[0, 1, 12, 13], [1, 2, 13, 14]]


@pytest.mark.unguarded
def test_a_result_too_large_for_memory(device):
    tall = Matrix.zeros((2_000_000, 1), device)
    for work in (
        lambda: tall @ tall.T,
        lambda: Matrix.zeros((2**40, 2**40), device),
        lambda: ops.im2col(np.ones((1, 4000, 4000), np.float32), 2000, device=device),
    ):
        with pytest.raises(hl.OutOfMemoryError, match="not enough memory for the result: it needs"):
            work()
    assert (tall + 1).sum() == 2_000_000
