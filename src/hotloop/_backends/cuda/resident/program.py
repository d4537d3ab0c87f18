import ctypes
import math
from typing import Any

from numpy.typing import NDArray

from hotloop._backends.cuda import compiler
from hotloop._backends.cuda.driver import Gpu
from hotloop._backends.cuda.resident.plan import ResidentPlan
from hotloop._backends.cuda.resident.source import NAME
from hotloop._backends.interface import Backend, Program, Storage
from hotloop._graph.graph import Graph
from hotloop._graph.values import Tensor


class ResidentProgram(Program):
    """One launch a call. The caller's pacing keeps it short enough for a desktop's watchdog."""

    def __init__(
        self,
        backend: Backend,
        gpu: Gpu,
        graph: Graph,
        capacity: int,
        storage: Storage,
        plan: ResidentPlan,
    ) -> None:
        self._cubin = compiler.compile_soon(plan.source, gpu.capability)
        super().__init__(backend, graph, capacity, storage)
        self._gpu = gpu
        self._plan = plan
        self._kernel: Any = None

    def run(self, stage: str, steps: int) -> None:
        storage, shared_bytes = self.storage, self._plan.shared_bytes
        if self._kernel is None:
            self._kernel = self._gpu.load_kernel(self._cubin.result(), NAME, shared_bytes)
        buffers = (
            self.record,
            storage.counters,
            self.history,
            storage.parameters,
            storage.optimizer_state,
            self.constants,
        )
        addresses = [ctypes.c_uint64(buffer.address) for buffer in buffers]
        sizes, arguments = (
            (len(self.feeds), self._plan.threads, shared_bytes),
            [
                *addresses,
                ctypes.c_int64(math.prod(storage.optimizer_state.shape)),
                ctypes.c_int32(steps),
                *map(ctypes.c_uint64, self._plan.numbers),
            ],
        )
        with self._gpu.current():
            self._gpu.launch(self._gpu.stream, self._kernel, *sizes, arguments, follows=False)

    def read(self, tensor: Tensor, rows: int) -> NDArray[Any]:
        raise KeyError("a graph that keeps tensors never gets this plan")
