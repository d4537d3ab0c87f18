"""The CUDA backend."""

import math
from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from cuda.bindings import driver
from numpy.typing import DTypeLike, NDArray

from hotloop._backends.cuda import dlpack, foreign
from hotloop._backends.cuda.choice import Choice, planned
from hotloop._backends.cuda.driver import Gpu, PageLocked
from hotloop._backends.cuda.limits import resolve_precision
from hotloop._backends.cuda.lowering.context import Context, make_context
from hotloop._backends.cuda.matrix.operations import CudaOperations
from hotloop._backends.cuda.plan import Plan
from hotloop._backends.cuda.program import CudaProgram
from hotloop._backends.cuda.resident.plan import ResidentPlan
from hotloop._backends.cuda.resident.program import ResidentProgram
from hotloop._backends.cuda.rows import arrange
from hotloop._backends.interface import Backend, Explanation, Program, Storage
from hotloop._backends.layout import Arrangement, Layout
from hotloop._backends.memory import CHECKED_BYTES, Buffer, release_spare_memory, require_free
from hotloop._backends.tasks import DLPACK_CUDA, Operations, Setting, TaskBackend
from hotloop._backends.view import View
from hotloop._errors import InputError
from hotloop._foreign_arrays import is_tensor
from hotloop._graph.graph import Graph
from hotloop._graph.values import Parameter

_MEMBERS_A_MULTIPROCESSOR = 4
# A small step leaves most multiprocessors idle, so a sweep runs several, each on its own stream.
_MOST_STREAMS = 8
_MOST_BYTES_A_STREAM = 64 << 20
_RESERVE_BYTES = 512 << 20  # that a data set leaves for kernels, graphs and a later program
# A sweep's workers each compile the same graph.
_plans: WeakKeyDictionary[Graph, dict[Hashable, tuple[Choice, Plan | ResidentPlan]]]
_plans = WeakKeyDictionary()


class CudaBackend(TaskBackend):
    has_launchers = True

    def __init__(self, gpu: Gpu, precision: str, plan: str, tile: Setting | None = None) -> None:
        self._wanted_plan, self._wanted_tile = plan, tile
        self.name = f"cuda:{gpu.index}"
        self.gpu = gpu
        self.precision = resolve_precision(precision, self.gpu.limits)
        self._streams: list[CudaBackend] = []  # for a sweep's other workers

    def arrange(self, parameter: Parameter) -> Arrangement:
        return arrange(parameter)

    def require_memory(self, nbytes: int, what: str) -> None:
        require_free(nbytes, what, self.gpu.free_bytes, self.name)

    def room_for(self, nbytes: int) -> float:
        if nbytes >= CHECKED_BYTES and nbytes + _RESERVE_BYTES > self.gpu.free_bytes():
            release_spare_memory()
            free = self.gpu.free_bytes()
            return max(free - _RESERVE_BYTES, free // 2)
        return nbytes

    def beside(self) -> "CudaBackend":
        return CudaBackend(Gpu(self.gpu.index), self.precision, self._wanted_plan)

    def staging_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        locked = PageLocked(self.gpu, math.prod(shape) * np.dtype(dtype).itemsize)
        return Buffer(locked.address, shape, np.dtype(dtype), locked).on_host

    def reserve(self, nbytes: int) -> Buffer:
        address, allocation = self.gpu.allocate(nbytes)
        return Buffer(address, (nbytes,), np.dtype(np.uint8), allocation)

    def fill(self, buffer: Buffer, byte: int) -> None:
        self.gpu.call(driver.cuMemsetD8Async, buffer.address, byte, buffer.nbytes)

    def upload(self, buffer: Buffer, array: NDArray[Any]) -> None:
        assert array.nbytes == buffer.nbytes and array.flags.c_contiguous
        self.gpu.call(driver.cuMemcpyHtoDAsync, buffer.address, array.ctypes.data, array.nbytes)
        self.synchronize()  # from page-locked memory, the copy has not even started

    def download(self, buffer: Buffer, into: NDArray[Any] | None = None) -> NDArray[Any]:
        array = np.empty(buffer.shape, buffer.dtype) if into is None else into
        assert array.nbytes == buffer.nbytes and array.flags.c_contiguous
        self.gpu.call(driver.cuMemcpyDtoHAsync, array.ctypes.data, buffer.address, array.nbytes)
        self.synchronize()
        return array

    def holds(self, array: Any) -> bool:
        if is_tensor(array):
            return bool(array.is_cuda)
        return hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] == DLPACK_CUDA

    def glance(self, array: object) -> View | None:
        return foreign.glance(self.gpu, array) if self.holds(array) else None

    def borrow(self, name: str, array: Any) -> View | None:
        if not self.holds(array):
            return None
        try:
            return dlpack.borrow(self.gpu, array)
        except InputError as error:
            raise InputError(f"the model cannot use {name}: {error}") from error

    def operations(self) -> Operations:
        def layered(precision: str, tile: Setting | None) -> Backend:
            return CudaBackend(self.gpu, precision, "layered", tile)

        return CudaOperations(self, self.gpu, layered)

    def synchronize(self) -> None:
        self.gpu.synchronize()

    def _context(self, graph: Graph, capacity: int, layout: Layout) -> Context:
        limits = self.gpu.limits
        return make_context(graph, capacity, layout, self.precision, limits, self._wanted_tile)

    def sweep_workers(
        self, graph: Graph, capacity: int, layout: Layout, members: int
    ) -> tuple[list[Backend], int]:
        width = min(members, _MEMBERS_A_MULTIPROCESSOR * self.gpu.limits.multiprocessors)
        _, plan = self._plan(graph, capacity, layout, width)
        if isinstance(plan, ResidentPlan):
            return [self], width
        nbytes = plan.buffers.nbytes + 4 * layout.size * self.real.itemsize
        count = min(members, _MOST_STREAMS) if nbytes <= _MOST_BYTES_A_STREAM else 1
        self._streams += [self.beside() for _ in range(count - 1 - len(self._streams))]
        return [self, *self._streams[: count - 1]], 1

    def _plan(
        self, graph: Graph, capacity: int, layout: Layout, members: int
    ) -> tuple[Choice, Plan | ResidentPlan]:
        known = _plans.setdefault(graph, {})
        asked = self._wanted_plan, self._wanted_tile, self.precision, self.gpu.limits
        if (key := (*asked, capacity, tuple(layout.placements.items()), members)) not in known:
            known[key] = planned(self._wanted_plan, self._context(graph, capacity, layout), members)
        return known[key]

    def compile(self, graph: Graph, capacity: int, storage: Storage) -> Program:
        _, plan = self._plan(graph, capacity, storage.layout, storage.members)
        if isinstance(plan, ResidentPlan):
            return ResidentProgram(self, self.gpu, graph, capacity, storage, plan)
        self.require_memory(plan.buffers.nbytes, f"a batch of {capacity:,} rows")
        return CudaProgram(self, self.gpu, graph, capacity, storage, plan)

    def explain(self, graph: Graph, capacity: int, layout: Layout) -> Explanation:
        choice, plan = self._plan(graph, capacity, layout, members=1)
        if isinstance(plan, ResidentPlan):
            lines = ["Kernels: one block runs many steps a launch.", f"  1. {choice.resident}"]
            return Explanation(choice.plan, choice.reason, lines, plan.shared_bytes)
        launches = [launch for stage in plan.stages.values() for launch in stage]
        lines = [f"Kernels: {len(launches)} a step, replayed from a CUDA graph."]
        for number, launch in enumerate(launches, 1):
            titles = "; ".join(job.title for job in launch.jobs)
            lines.append(f"  {number}. {titles} [blocks: {launch.blocks:,}]")
        gradients = plan.stores_gradients * layout.trained_size * self.real.itemsize
        return Explanation(choice.plan, choice.reason, lines, plan.buffers.nbytes + gradients)
