"""What is particular to running on a GPU."""

import numpy as np
import pytest
import torch
from support import blobs, classifier

import hotloop as hl

pytestmark = pytest.mark.gpu
needs_torch_on_the_gpu = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="needs PyTorch's CUDA build"
)


@needs_torch_on_the_gpu
def test_predict_from_and_into_device_arrays():
    model, (x, _) = classifier("cuda"), blobs(1000)
    expected, on_gpu = model.predict(x), torch.tensor(x, device="cuda")
    np.testing.assert_array_equal(model.predict(on_gpu[1:]), expected[1:])
    for source in (x, on_gpu):
        block = torch.full((1002, 3), 7.0, device="cuda")
        model.predict(source, out=block[1:-1])
        np.testing.assert_array_equal(
            block.cpu(), np.pad(expected, ((1, 1), (0, 0)), constant_values=7)
        )
    np.testing.assert_array_equal(model.predict(on_gpu.double()[::2]), expected[::2])
    with pytest.raises(hl.InputError, match="not contiguous"):
        model.predict(on_gpu, out=torch.empty(3, 1000, device="cuda").T)


@needs_torch_on_the_gpu
def test_a_device_array_is_read_after_the_work_that_fills_it():
    model = hl.Model([hl.nn.Flatten()], 64, device="cuda")
    x = torch.zeros(1000, 64, device="cuda")
    assert model.predict(x).sum() == 0
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        x.fill_(1)
        assert model.predict(x).sum() == 64_000


def test_devices_and_a_gpu_that_is_not_there():
    assert hl.devices()[0].name == classifier("auto").device == "cuda:0"
    with pytest.raises(hl.DeviceError, match="there is no cuda:99: this machine has cuda:0"):
        classifier("cuda:99")
