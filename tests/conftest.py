"""Fixtures for every backend. Each buffer in every test is poisoned and fenced by guard bytes."""

import dataclasses
import math
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import hotloop as hl
from hotloop._backends.cpu import backend as cpu_backend
from hotloop._backends.cpu import machine
from hotloop._backends.cuda import emulation
from hotloop._backends.cuda.limits import Limits
from hotloop._backends.cuda.rates import TYPICAL
from hotloop._backends.host import HostBackend
from hotloop._matrix import queue
from hotloop._matrix.pool import Pool
from hotloop._model import augmentation

settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

HAS_GPU = any(device.available and device.name.startswith("cuda") for device in hl.devices())
MNIST = Path(__file__).parents[2] / "shared" / "data" / "mnist"
VECTORS = {"avx512": machine.AVX512, "avx2": machine.AVX2, "generic": machine.GENERIC}
OLDER_GPUS = {
    "sm75": Limits(75, 40, 64 << 10, TYPICAL[75]),
    "sm89": Limits(89, 24, 99 << 10, TYPICAL[89]),
}
GPUS = {**OLDER_GPUS, "sm90": Limits(90, 132, 227 << 10), "sm120": Limits(120, 36, 99 << 10)}
GUARD_BYTES, GUARD, POISON = 256, 0xA5, 0xFF  # bytes of POISON make NaN in every float type
compiles_for_every_gpu = False
# The benchmarks pin processes to cores and read /proc.
collect_ignore_glob = [] if sys.platform == "linux" else ["test_*benchmark*.py"]


def pytest_addoption(parser):
    parser.addoption("--mnist", type=Path, default=MNIST, help="a folder of MNIST's four files")
    parser.addoption(
        "--every-gpu", action="store_true", help="also compile for sm_80, sm_86 and sm_100"
    )
    parser.addoption(
        "--draws", type=seed_range, help="the differential test's seeds: N, or FIRST:END"
    )


def pytest_configure(config):
    global compiles_for_every_gpu
    compiles_for_every_gpu = config.getoption("--every-gpu")
    # A shell's background job inherits an ignored SIGINT, and some tests raise one.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def seed_range(text):
    return range(*map(int, text.split(":", 1)))


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        if sys.platform == "win32" and item.get_closest_marker("posix"):
            item.add_marker(pytest.mark.skip(reason="needs POSIX"))


def pytest_generate_tests(metafunc):
    """`device` runs a test on each backend; a `variants` mark names other values for it."""
    if "device" in metafunc.fixturenames:
        mark = metafunc.definition.get_closest_marker("variants")
        names = mark.args if mark else ("reference", "cpu", "cuda")
        values = [pytest.param(n, marks=[pytest.mark.gpu] * n.startswith("cuda")) for n in names]
        metafunc.parametrize("device", values, indirect=True)


@pytest.fixture
def augments_any_network(monkeypatch):
    """For tests of the kernels, whose random targets mean nothing."""
    monkeypatch.setattr(augmentation, "_left_behind", lambda *_: [])


def force_vectors(monkeypatch, name):
    processor = dataclasses.replace(machine.host_processor(), vectors=VECTORS[name])
    monkeypatch.setattr(cpu_backend, "host_processor", lambda: processor)


@pytest.fixture
def device(request, monkeypatch):
    """ "cpu-avx512" and the like force a vector width, which LLVM splits where it must.

    "cuda-sm75" and the like hold the GPU to an older GPU's limits, and
    "cuda-layered" and "cuda-fused" replace "auto", which gives small networks the resident plan.
    "cuda-halos" convolves with halos wherever that is possible, even where it is slower.
    """
    name, _, variant = request.param.partition("-")
    if variant in VECTORS:
        force_vectors(monkeypatch, variant)
    elif variant in ("layered", "fused"):
        from hotloop._backends.cuda import choice

        def choose(wanted, *arguments, original=choice.choose_plan):
            return original(variant if wanted == "auto" else wanted, *arguments)

        monkeypatch.setattr(choice, "choose_plan", choose)
    elif variant == "halos":
        import tiles

        tiles.keep_to(monkeypatch, tiles.halos.HaloPlan)
    elif variant:
        import tiles

        older = OLDER_GPUS[variant]
        tiles.emulate(monkeypatch, f"sm_{older.capability}:{older.multiprocessors}")
    return name


@pytest.fixture
def mnist(request):
    folder = request.config.getoption("--mnist")
    if not folder.is_dir():
        pytest.skip("needs MNIST: pass --mnist=FOLDER")
    return folder


@pytest.fixture(autouse=True)
def guards(request, monkeypatch):
    monkeypatch.setattr(queue, "_queues", {})
    if request.node.get_closest_marker("unguarded"):
        yield
        return

    def start(self, reserve, spare_bytes, wait, original=Pool.__init__):
        """Each matrix gets new memory of its exact size, unless it is a recording's."""
        original(self, reserve, spare_bytes * math.isinf(spare_bytes), wait)

    monkeypatch.setattr(Pool, "__init__", start)
    # An emulation's spare shared memory would hide an overrun.
    monkeypatch.setattr(emulation, "shared_bytes_to_ask", lambda nbytes, held, own: nbytes)
    fenced = []

    def fence(backend_class):
        def reserve(backend, nbytes, original=backend_class.reserve):
            block = original(backend, nbytes + 2 * GUARD_BYTES)
            inner = block.rows(GUARD_BYTES, GUARD_BYTES + nbytes)
            backend.fill(block, GUARD)
            backend.fill(inner, POISON)
            fenced.append((backend, block))
            return inner

        monkeypatch.setattr(backend_class, "reserve", reserve)

    fence(HostBackend)
    if HAS_GPU:
        from hotloop._backends.cuda.backend import CudaBackend

        fence(CudaBackend)
    yield
    for backend, block in fenced:
        for start in (0, block.nbytes - GUARD_BYTES):
            guard = backend.download(block.rows(start, start + GUARD_BYTES))
            assert np.all(guard == GUARD), "a kernel wrote outside its buffer"
