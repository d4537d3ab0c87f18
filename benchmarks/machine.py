"""The machine that the contenders share."""

import os

import psutil

import hotloop as hl
from hotloop._backends.cuda import emulation

# Generous averages over a workload's processes: a library, its compiler, a CUDA context, the data.
_HOST_BYTES_A_PROCESS = 2_000_000_000
_GPU_BYTES_A_PROCESS = 1_300_000_000
_PROCESSES_A_CORE = 4
_INDUCTOR_WORKERS = 4


def describe(device: str) -> str:
    found = next(each for each in hl.devices() if each.name.startswith(device))
    if not found.available:
        raise SystemExit(f"{device} cannot be used: {found.description}")
    emulated = device == "cuda" and os.environ.get(emulation.VARIABLE)
    return f"{found.description}, as {emulated}" if emulated else found.description


def most_processes(device: str) -> int:
    """How many contenders may be alive at once."""
    limits = [
        _PROCESSES_A_CORE * len(os.sched_getaffinity(0)),
        psutil.virtual_memory().available // _HOST_BYTES_A_PROCESS,
    ]
    if device == "cuda":
        from cuda.bindings import driver

        from hotloop._backends.cuda.driver import checked

        checked(driver.cuInit(0))
        limits.append(checked(driver.cuDeviceTotalMem(0)) // _GPU_BYTES_A_PROCESS)
    return min(limits)


def prepare_environment(device: str) -> None:
    """Give the peers their best conditions. The contenders' processes inherit them."""
    os.environ["MALLOC_MMAP_THRESHOLD_"] = os.environ["MALLOC_TRIM_THRESHOLD_"] = str(1 << 30)
    os.environ["JAX_PLATFORMS"] = device
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    # Otherwise each `torch.compile` starts a process for every core. The kernels are the same.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(_INDUCTOR_WORKERS)
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
