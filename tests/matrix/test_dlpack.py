"""Matrices to and from other libraries."""

import gc

import numpy as np
import pytest
import torch
from matrix_cases import assert_exact
from support import blobs, classifier

import hotloop as hl
from hotloop import Matrix

pytestmark = pytest.mark.variants("cpu", "cuda")
on_a_gpu = pytest.mark.variants("cuda")
CYCLES = 200_000_000


@pytest.fixture(autouse=True)
def torch_on_the_device(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch's CUDA build")


@pytest.mark.unguarded
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_memory_is_shared_both_ways(device, dtype):
    for part in (
        lambda a: a,
        lambda a: a.T,
        lambda a: a[1:, ::2],
        lambda a: a[2, 1],
        lambda a: a[:0],
    ):
        tensor = torch.arange(12, dtype=dtype, device=device).reshape(3, 4)
        expected, x = part(tensor).cpu().numpy() + 1, Matrix(tensor, device)
        shared, lent = Matrix.from_dlpack(part(tensor)), torch.from_dlpack(part(x))
        shared += 1
        x += 1
        hl.synchronize(device)
        assert_exact(part(tensor).cpu().numpy(), expected)
        del tensor, x
        gc.collect()
        bystanders = Matrix.zeros(12, device), torch.zeros(12, dtype=dtype, device=device)
        assert_exact(shared, expected)
        assert_exact(lent.cpu().numpy(), expected)
        assert lent.device.type == device and bystanders[0].sum() == 0


def test_copies_through_the_protocol(device):
    x = Matrix([[1, 2], [3, 4]], device)
    np.from_dlpack(x, device="cpu", copy=True)[:] = 0
    assert_exact(np.from_dlpack(x.T, device="cpu"), np.array([[1.0, 3], [2, 4]]))
    with pytest.raises(BufferError, match="reversed view"):
        torch.from_dlpack(x[::-1])


@on_a_gpu
@pytest.mark.parametrize(
    "name", ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16"]
)
def test_any_real_type_is_converted_on_the_gpu(device, name):
    if name == "bfloat16":
        pytest.importorskip("ml_dtypes", reason="cuda.core needs it for bfloat16")
    tensor = (torch.arange(35, device=device).reshape(5, 7) - 9).to(getattr(torch, name)).T
    assert_exact(Matrix(tensor), tensor.double().cpu().numpy())
    assert_exact(Matrix(tensor, "cpu", "float32"), tensor.float().cpu().numpy())


@on_a_gpu
def test_other_libraries_gpu_arrays_give_a_matrix(device):
    x = torch.rand(2, 3, 5, 5, device=device)
    columns, out = hl.ops.im2col(x, 2), torch.zeros_like(x)
    assert isinstance(columns, Matrix) and hl.ops.add(x, 1, out=out) is out
    assert torch.equal(torch.from_dlpack(columns), torch.nn.functional.unfold(x, 2))
    assert torch.equal(out, x + 1)
    cupy = pytest.importorskip("cupy")
    assert Matrix.from_dlpack(cupy.ones((3, 4))[::-1]).sum() == 12
    assert cupy.from_dlpack(Matrix([[1, 2]]).T).tolist() == [[1], [2]]


@on_a_gpu
@pytest.mark.unguarded
def test_an_import_waits_for_the_work_that_fills_it(device):
    tensor = torch.zeros(1 << 20, device=device)
    for take in (Matrix.from_dlpack, Matrix, Matrix.from_dlpack, Matrix):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor.zero_()
            torch.cuda._sleep(CYCLES)
            tensor.fill_(1)
            assert take(tensor).sum() == tensor.numel()


@on_a_gpu
@pytest.mark.unguarded
def test_a_consumer_waits_for_our_work_and_we_for_its(device):
    x = Matrix.zeros(1 << 24, device)
    with hl.capture(device) as slow:
        x += 1
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()) * 2:
        x.fill(0)
        slow.replay(500)
        with torch.cuda.stream(stream):
            lent = torch.from_dlpack(x + 0)
            at_once = lent.min()
            torch.cuda._sleep(CYCLES)
            later = lent.min()
        del lent
        Matrix.zeros(x.shape, device)  # takes the memory that was lent
        torch.cuda.synchronize()
        assert (at_once.item(), later.item()) == (500, 500)


def test_a_model_predicts_from_and_into_matrices(device):
    model, (x, _) = classifier(device), blobs()
    out = Matrix.zeros((len(x), 3), device, np.float32)
    assert model.predict(Matrix(x / 2, device) * 2, out=out) is out
    assert_exact(out, model.predict(x))
