"""A quick look at another library's array, for a `Launcher`.

DLPack takes PyTorch longer than a small network's whole step takes the GPU. So its plain tensors
are read by their attributes, and the step runs on PyTorch's own stream, which puts it in order.
"""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from hotloop._backends.cuda import dlpack
from hotloop._backends.cuda.driver import Gpu
from hotloop._backends.view import View
from hotloop._errors import InputError

TYPES = ("float32", "float64", "int64", "int32", "uint8", "float16", "bfloat16", "bool")


@functools.cache
def _type_of(torch_type: Any) -> np.dtype[Any] | None:
    if (name := str(torch_type).removeprefix("torch.")) == "bfloat16":
        import ml_dtypes

        name = np.dtype(ml_dtypes.bfloat16).name  # which NumPy knows only after that import
    return np.dtype(name) if name in TYPES else None


def glance(gpu: Gpu, array: Any) -> View | None:
    """Of an array on some GPU. None for all that `dlpack.borrow` must refuse or convert."""
    torch = sys.modules.get("torch")
    try:
        if torch is None or not isinstance(array, torch.Tensor):
            view = dlpack.borrow(gpu, array)
            return view if view.is_contiguous and view.dtype.name in TYPES else None
        is_plain = type(array) is torch.Tensor and not (array.requires_grad or array.is_neg())
        dtype = _type_of(array.dtype)
        if dtype is None or not is_plain or array.get_device() != gpu.index:
            return None
        if array.layout is not torch.strided or not array.is_contiguous():
            return None
        address = array.data_ptr()
        view = View(address, tuple(array.shape), array.stride(), dtype, array)
        return view if address and address % dtype.itemsize == 0 else None
    except (InputError, RuntimeError):
        return None


class TorchStreams:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._last: tuple[Any, Any] | None = None  # as PyTorch knows it, and as we do

    def after(self, views: Sequence[View]) -> Any:
        """A stream whose next work follows all that is pending on these."""
        gpu, loans = self._gpu, [isinstance(view.owner, dlpack.Loan) for view in views]
        if all(loans):
            return gpu.stream
        if any(loans):
            gpu.synchronize()
        torch = sys.modules["torch"]
        current = torch.accelerator.current_stream(gpu.index)
        if self._last is None or current != self._last[0]:
            with gpu.current():
                own = gpu.foreign_stream(torch.cuda.current_stream(gpu.index).cuda_stream)
            self._last = current, own
        return self._last[1]
