"""Arrays in a device's memory, and how much memory the host has."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from hotloop._errors import OutOfMemoryError

# Smaller requests are not worth a query.
CHECKED_BYTES = 32 << 20
_CGROUP = Path("/sys/fs/cgroup")
# Whatever keeps memory only for later use, and gives it up with `clear()`.
SPARE_POOLS: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass(frozen=True)
class Buffer:
    """A C-ordered array on some device. The memory lives as long as `owner`."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: object

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, start: int, stop: int) -> "Buffer":
        assert 0 <= start <= stop <= self.shape[0]
        offset = start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, address=self.address + offset, shape=(stop - start, *self.shape[1:]))

    def row(self, index: int) -> "Buffer":
        return self.rows(index, index + 1).view(self.shape[1:], self.dtype)

    def view(self, shape: tuple[int, ...], dtype: Any) -> "Buffer":
        viewed = replace(self, shape=shape, dtype=np.dtype(dtype))
        assert viewed.nbytes <= self.nbytes
        return viewed


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def refuse_memory(what: str, needed: int, free: int, place: str) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"not enough memory for {what}: it needs {format_bytes(needed)}, "
        f"and {place} has {format_bytes(free)} free"
    )


def release_spare_memory() -> None:
    for pool in list(SPARE_POOLS):
        pool.clear()


def require_free(nbytes: int, what: str, free_bytes: Callable[[], int], place: str) -> None:
    if nbytes >= CHECKED_BYTES and nbytes > free_bytes():
        release_spare_memory()
        if nbytes > (free := free_bytes()):
            raise refuse_memory(what, nbytes, free, place)


def require_host_memory(nbytes: int, what: str) -> None:
    """Refuse now: Linux grants more than it has, and later kills the process."""
    require_free(nbytes, what, _free_host_bytes, "this machine")


def _free_host_bytes() -> int:
    import psutil

    free = psutil.virtual_memory().available
    container_limit = _CGROUP / "memory.max"
    if container_limit.exists() and (limit := container_limit.read_text().strip()) != "max":
        free = min(free, int(limit) - psutil.Process().memory_info().rss)
    return free
