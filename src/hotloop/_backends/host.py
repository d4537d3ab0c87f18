"""What the backends that compute on the host share."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop._backends.memory import Buffer, require_host_memory
from hotloop._backends.tasks import DLPACK_CPU, Operations, TaskBackend
from hotloop._backends.view import View
from hotloop._errors import InputError
from hotloop._foreign_arrays import is_tensor, require_shareable

_CACHE_LINE = 64
HostStep = Callable[[], object]


class HostBackend(TaskBackend):
    def require_memory(self, nbytes: int, what: str) -> None:
        require_host_memory(nbytes, what)

    def reserve(self, nbytes: int) -> Buffer:
        block = np.empty(nbytes + 2 * _CACHE_LINE, np.uint8)
        address = block.ctypes.data + -block.ctypes.data % _CACHE_LINE
        return Buffer(address, (nbytes,), block.dtype, block)

    def fill(self, buffer: Buffer, byte: int) -> None:
        buffer.view((buffer.nbytes,), np.uint8).on_host[:] = byte

    def upload(self, buffer: Buffer, array: NDArray[Any]) -> None:
        buffer.on_host[...] = array

    def download(self, buffer: Buffer, into: NDArray[Any] | None = None) -> NDArray[Any]:
        if into is None:
            return buffer.on_host.copy()
        into[...] = buffer.on_host
        return into

    def borrow(self, name: str, array: object) -> View | None:
        return None

    def place(self, array: NDArray[Any]) -> Buffer:
        return Buffer(array.ctypes.data, array.shape, array.dtype, array)

    def synchronize(self) -> None:
        return


def shared_array(array: Any) -> NDArray[Any]:
    require_shareable(array)
    try:
        if is_tensor(array):
            # DLPack holds the tensor, whose storage `set_`, `resize_` and `.data =` would free.
            # This holds the storage, and forbids resizing it.
            array = array.numpy()
        return array if isinstance(array, np.ndarray) else np.from_dlpack(array)
    except (BufferError, RuntimeError, TypeError) as error:
        raise InputError(f"the array cannot be shared through DLPack: {error}") from error


def unowned(view: View) -> NDArray[Any]:
    """An array for a step, which must not keep the memory alive."""
    return np.asarray(SimpleNamespace(__array_interface__=view.__array_interface__))


def numpy_step(function: Callable[..., object], *views: View) -> HostStep:
    """Overflow and NaN are as silent as on a GPU."""
    return partial(np.errstate(all="ignore")(function), *map(unowned, views))


class HostOperations(Operations):
    dlpack_device = (DLPACK_CPU, 0)
    spare_bytes = 1 << 30

    def run(self, steps: Sequence[HostStep]) -> None:
        for step in steps:
            step()

    def combine(self, steps: Sequence[HostStep]) -> Callable[[], None]:
        return partial(self.run, steps)

    def borrow(self, array: Any) -> View:
        shared = shared_array(array)
        if not shared.flags.aligned:
            raise InputError("its elements are not aligned in memory")
        return View.of_array(shared)

    def lend(self, view: View, stream: int | None, max_version: tuple[int, int] | None) -> Any:
        versions: dict[str, Any] = {"max_version": max_version} if max_version else {}
        return np.asarray(view).__dlpack__(**versions)

    def wait_for_borrowers(self) -> None:
        return

    def seconds(self, work: Callable[[], None]) -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began
