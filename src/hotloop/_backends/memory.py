"""Arrays in a device's memory, and what happens when memory runs short."""

import functools
import math
import weakref
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from types import SimpleNamespace, TracebackType
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from hotloop._backends import cgroups
from hotloop._errors import OutOfMemoryError

# Smaller requests are not worth a query.
CHECKED_BYTES = 32 << 20
# Not a WeakKeyDictionary, which cannot be gone through while another thread adds to it.
_spare: dict[weakref.ref[Any], Callable[[Any], None]] = {}
T = TypeVar("T")
_Arguments = ParamSpec("_Arguments")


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

    @functools.cached_property
    def on_host(self) -> NDArray[Any]:
        """A view of it, if it lies in host memory."""
        interface = {"shape": (self.nbytes,), "typestr": "|u1", "data": (self.address, False)}
        exporter = SimpleNamespace(__array_interface__=interface, owner=self.owner)
        return np.asarray(exporter).view(self.dtype).reshape(self.shape)

    def rows(self, start: int, stop: int) -> "Buffer":
        assert 0 <= start <= stop <= self.shape[0]
        offset = start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return Buffer(
            self.address + offset, (stop - start, *self.shape[1:]), self.dtype, self.owner
        )

    def row(self, index: int) -> "Buffer":
        return self.rows(index, index + 1).view(self.shape[1:], self.dtype)

    def view(self, shape: tuple[int, ...], dtype: Any) -> "Buffer":
        viewed = Buffer(self.address, shape, np.dtype(dtype), self.owner)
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


def keep_as_spare(holder: T, release: Callable[[T], None]) -> None:
    """`holder` keeps memory that it can do without, until `release` is called on it."""
    _spare[weakref.ref(holder, _spare.pop)] = release


def release_spare_memory() -> None:
    """The newest first, since an error or a tape lets go into an older pool."""
    for reference in reversed(list(_spare)):
        if (holder := reference()) is not None:
            _spare[reference](holder)


class Programs:
    """Compiled programs that are kept for later calls, as long as there is memory to spare."""

    def __init__(self) -> None:
        self.by_last_use: dict[Hashable, Any] = {}
        keep_as_spare(self, Programs.clear)

    def trim(self, are_few_enough: Callable[[Collection[Any]], bool]) -> None:
        kept = self.by_last_use
        while not are_few_enough(kept.values()):
            del kept[next(iter(kept))]

    def clear(self) -> None:
        self.by_last_use = {}  # a new one, since another thread may be using the old


def out_of_memory(message: str) -> OutOfMemoryError:
    """A handler that tries again still holds the error, and a notebook keeps the last one."""
    error = OutOfMemoryError(message)
    keep_as_spare(error, _drop_own_frames)
    return error


def refuse_memory(what: str, needed: int, free: int, place: str) -> OutOfMemoryError:
    return out_of_memory(
        f"not enough memory for {what}: it needs {format_bytes(needed)}, "
        f"and {place} has {format_bytes(free)} free"
    )


def frees_on_failure(function: Callable[_Arguments, T]) -> Callable[_Arguments, T]:
    """If it runs out of memory, what it has taken goes back at once, not with the error."""

    @functools.wraps(function)
    def freeing(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except OutOfMemoryError as error:
            _drop_own_frames(error)
            raise

    return freeing


def _drop_own_frames(error: BaseException) -> None:
    """End the traceback at the call into hotloop, whose frames keep their buffers alive."""
    last: TracebackType | None = None
    entry = error.__traceback__
    while entry and not entry.tb_frame.f_globals.get("__name__", "").startswith("hotloop."):
        last, entry = entry, entry.tb_next
    if last:
        last.tb_next = None
    else:
        error.__traceback__ = None


def require_free(nbytes: int, what: str, free_bytes: Callable[[], int], place: str) -> None:
    if nbytes >= CHECKED_BYTES and nbytes > free_bytes():
        release_spare_memory()
        if nbytes > (free := free_bytes()):
            raise refuse_memory(what, nbytes, free, place)


def require_host_memory(nbytes: int, what: str) -> None:
    """Refuse now: Linux grants more than it has, and later kills the process."""
    require_free(nbytes, what, free_host_bytes, "this machine")


def free_host_bytes() -> int:
    import psutil

    return int(min(psutil.virtual_memory().available, cgroups.free_bytes()))
