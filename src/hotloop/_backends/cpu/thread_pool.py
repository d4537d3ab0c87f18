"""Runs a stage's phases on a pool of threads that stay in compiled code for many steps."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop._backends.cpu import jit
from hotloop._backends.cpu.machine import host_processor
from hotloop._backends.cpu.records import CLAIM_STRIDE, JOB
from hotloop._backends.workers import workers

_CORES = os.cpu_count() or 1


def run(settings: NDArray[Any], threads: int, steps: int, caller_waits: bool) -> None:
    """Run `steps` steps of the stage in `settings`, a JOB record.

    The caller is one of the threads unless it waits, which lets Ctrl-C abandon a long step.
    """
    # Each run has its own counters, so a helper that wakes after the end finds nothing to do.
    memory = np.zeros(
        JOB.itemsize // 8 + (int(settings["partitions"][0]) + 2) * CLAIM_STRIDE, np.int64
    )
    aligned = memory[-memory.ctypes.data % 128 // 8 :]
    job, claims = aligned[: JOB.itemsize // 8].view(JOB), aligned[JOB.itemsize // 8 :]
    job[:] = settings
    job["steps"], job["threads"], job["claims"] = steps, threads, claims.ctypes.data
    job["yield_processor"] = _yield_address()
    thread_main = functools.partial(_thread_main(), job.ctypes)
    most_helpers = max(threads, _CORES)
    try:
        helpers = [
            workers("cpu").submit(functools.partial(thread_main, index), most_helpers)
            for index in range(0 if caller_waits else 1, threads)
        ]
        if caller_waits:
            helpers[0].result()
        else:
            thread_main(0)
    except BaseException:
        job["cancelled"] = 1
        thread_main(0)  # returns once the step is whole, or abandoned
        raise


@functools.cache
def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _thread_main() -> Callable[[Any, int], None]:
    """`thread_loop.thread_main`. Its machine code is cached, so a warm start needs no Numba."""

    def write() -> tuple[str, str]:
        from hotloop._backends.cpu.thread_loop import thread_main_ir

        return thread_main_ir()

    address = jit.load("thread_loop", host_processor(), write)
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(address)
