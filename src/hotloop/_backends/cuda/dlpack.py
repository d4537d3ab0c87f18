"""Arrays to and from other libraries on the same GPU, in the right order of streams."""

from typing import Any

from cuda.core import Buffer
from cuda.core.utils import StridedMemoryView

from hotloop._backends.cuda.driver import Gpu
from hotloop._backends.view import View, c_strides
from hotloop._errors import InputError
from hotloop._foreign_arrays import is_tensor, require_shareable

_LEGACY_STREAM, _NO_STREAM = 1, -1


class Loan:
    """The lender may reuse its memory as soon as this goes, so our work on it is finished first."""

    def __init__(self, gpu: Gpu, *owners: Any) -> None:
        self._gpu, self._owners = gpu, owners

    def __del__(self) -> None:
        self._gpu.settle()


def borrow(gpu: Gpu, array: Any) -> View:
    """Our later work comes after what its library has queued."""
    require_shareable(array)
    try:
        with gpu.current():
            borrowed = StridedMemoryView.from_dlpack(array, int(gpu.stream.handle))
        dtype = borrowed.dtype
    except (BufferError, TypeError, RuntimeError, NotImplementedError) as error:
        raise InputError(f"it cannot be read through DLPack: {error}") from error
    if borrowed.device_id != gpu.index:
        raise InputError(f"it is on cuda:{borrowed.device_id}, not on cuda:{gpu.index}")
    if borrowed.ptr % dtype.itemsize:
        raise InputError("its elements are not aligned in memory")
    shape = tuple(borrowed.shape)
    strides = tuple(borrowed.strides or c_strides(shape))
    # DLPack holds the tensor, whose storage `set_` and `.data =` would free.
    loan = Loan(gpu, borrowed, array.untyped_storage() if is_tensor(array) else None)
    return View(borrowed.ptr, shape, strides, dtype, loan, not borrowed.readonly)


def lend(gpu: Gpu, view: View, stream: int | None, max_version: tuple[int, int] | None) -> Any:
    if stream != _NO_STREAM:
        gpu.hand_over(stream or _LEGACY_STREAM)
    start, stop = view.extent
    with gpu.current():
        memory = Buffer.from_handle(view.address, max(0, stop - start), owner=view)
        shared = StridedMemoryView.from_buffer(
            memory, view.shape, view.strides, dtype=view.dtype, is_readonly=not view.is_writable
        )
        return shared.__dlpack__(stream=_NO_STREAM, max_version=max_version)
