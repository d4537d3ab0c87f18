"""What a forked child cannot take over: CUDA, and whatever another thread was in the middle of."""

import _imp
import ctypes
import functools
import logging  # noqa: F401 (see the end)
import os
import sys
import threading
import time
import traceback
import weakref
from types import FrameType
from typing import Any, TypeVar

from hotloop._errors import DeviceError

T = TypeVar("T")
LOST_CUDA = (
    "CUDA was started before this process was forked, and does not survive a fork; "
    'start the process with "spawn", as in multiprocessing.get_context("spawn")'
)
# That import may itself be waiting for the thread that forks.
_LONGEST_IMPORT_SECONDS = 60

_is_child = _has_started_cuda = _has_lost_cuda = False
_cuda_handles: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# A fork waits for its holder, so that no child inherits LLVM's own lock held.
llvm_lock = threading.RLock()


def is_child() -> bool:
    return _is_child


def note_cuda_started() -> None:
    global _has_started_cuda
    _has_started_cuda = True


def has_lost_cuda() -> bool:
    return _has_lost_cuda


def require_cuda() -> None:
    if _has_lost_cuda:
        raise DeviceError(LOST_CUDA)


def left_to_parent(handle: T) -> T:
    """An object of cuda.core's. Its destructor calls the driver, so a child must not run it."""
    _cuda_handles[id(handle)] = handle
    return handle


def _before_fork() -> None:
    """Waits for other threads' lazy imports, whose module locks a child would wait for for ever.

    No import can start while the global import lock is held, which `os.fork` takes next anyway.
    """
    llvm_lock.acquire()
    deadline = time.monotonic() + _LONGEST_IMPORT_SECONDS
    _imp.acquire_lock()
    while _is_importing_elsewhere() and time.monotonic() < deadline:
        _imp.release_lock()
        try:
            time.sleep(0.002)
        finally:
            _imp.acquire_lock()


def _is_importing_elsewhere() -> bool:
    stacks = sys._current_frames()
    del stacks[threading.get_ident()]
    return any(map(_is_importing_for_hotloop, stacks.values()))


def _is_importing_for_hotloop(innermost: FrameType) -> bool:
    """Not if it is the other way round: a module that calls hotloop while it is imported."""
    is_importing = False
    for frame, _ in traceback.walk_stack(innermost):
        is_importing |= frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        is_ours = str(frame.f_globals.get("__name__")).partition(".")[0] == "hotloop"
        if is_ours and (is_importing or frame.f_code.co_name == "<module>"):
            return True
    return False


def _after_fork() -> None:
    _imp.release_lock()
    llvm_lock.release()


def _enter_child() -> None:
    global _is_child, _has_lost_cuda
    _is_child, _has_lost_cuda = True, _has_started_cuda
    for handle in _cuda_handles.values():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(handle))  # a list would let go at exit
    if sys.version_info < (3, 12):
        _unlock_cached_properties()
    _after_fork()


def _unlock_cached_properties() -> None:
    """Before Python 3.12, each has one lock for all instances, held while a value is computed."""
    modules = [each for name, each in sys.modules.items() if name.startswith("hotloop.") and each]
    classes = {each for m in modules for each in vars(m).values() if isinstance(each, type)}
    for member in (member for each in classes for member in vars(each).values()):
        if isinstance(member, functools.cached_property):
            vars(member)["lock"] = threading.RLock()


# Registered after `logging`'s handler, this runs before it takes its lock, which imports need.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_enter_child
    )
