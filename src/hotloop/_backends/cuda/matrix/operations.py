"""Compiles and launches the calls of tasks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hotloop._backends import tasks
from hotloop._backends.cuda import compiler, dlpack, tiling
from hotloop._backends.cuda.driver import Gpu
from hotloop._backends.cuda.limits import THREADS
from hotloop._backends.cuda.matrix import columns, matmul
from hotloop._backends.cuda.matrix.call import MOST_BLOCKS, Call, Specialisation
from hotloop._backends.cuda.matrix.lowering import calls_for
from hotloop._backends.cuda.program import CudaProgram
from hotloop._backends.interface import Backend, Program
from hotloop._backends.view import View
from hotloop._graph.graph import Graph

_SPARE_DIVISOR = 8  # spare buffers take up to an eighth of the memory


class Kernel:
    """Compiles in the background, until it is first needed."""

    def __init__(self, gpu: Gpu, fixed: Specialisation, shared_bytes: int) -> None:
        source = fixed.source(gpu.limits)
        cubin = compiler.compile_soon(source, gpu.capability, keeps_denormals=True)
        self.load = functools.cache(
            lambda: gpu.load_kernel(cubin.result(), fixed.name, shared_bytes)
        )


class Step(NamedTuple):
    """`load` comes before a capture begins, and `enqueue` takes a stream or a capture."""

    load: Callable[[], object]
    enqueue: Callable[[Any], None]


class CudaOperations(tasks.Operations):
    def __init__(
        self, backend: Backend, gpu: Gpu, layered: Callable[[str, tasks.Setting | None], Backend]
    ) -> None:
        """`layered` gives a backend on the same GPU, from a precision and a tile."""
        self.backend, self._gpu, self._layered = backend, gpu, layered
        self.dlpack_device = (tasks.DLPACK_CUDA, self._gpu.index)
        self.spare_bytes = self._gpu.total_bytes() // _SPARE_DIVISOR
        self._kernels: dict[Specialisation, Kernel] = {}

    def prepare(
        self, task: tasks.Task, scratch: tasks.Scratch, setting: tasks.Setting | None
    ) -> list[Step]:
        if isinstance(task, tasks.RunProgram):
            program = task.program
            assert isinstance(program, CudaProgram)
            return [Step(program.load, functools.partial(program.enqueue, tasks.STAGE))]
        return [self._step(call) for call in calls_for(task, scratch, self._gpu.limits, setting)]

    def _step(self, call: Call) -> Step:
        if call.threads > call.most_threads:
            raise tasks.InvalidLaunchError(f"a block has at most {call.most_threads:,} threads")
        assert call.blocks <= MOST_BLOCKS
        gpu, (fixed, values) = self._gpu, call.split()
        if fixed not in self._kernels:
            self._kernels[fixed] = Kernel(gpu, fixed, call.shared_bytes)
        load, sizes = self._kernels[fixed].load, (call.blocks, call.threads, call.shared_bytes)
        return Step(load, lambda stream: gpu.launch(stream, load(), *sizes, values))

    def run(self, steps: Sequence[Step]) -> None:
        with self._gpu.current():
            for step in steps:
                step.enqueue(self._gpu.stream)

    def combine(self, steps: Sequence[Step]) -> Callable[[], None]:
        """The graph is made at the first replay, so that several recordings compile at once."""
        gpu = self._gpu

        @functools.cache
        def graph() -> Any:
            for step in steps:
                step.load()
            return gpu.capture(lambda stream: [step.enqueue(stream) for step in steps])

        def replay() -> None:
            with gpu.current():
                graph().launch(gpu.stream)

        return replay if steps else lambda: None

    def compiling_backend(self, dtype: np.dtype[Any], setting: tasks.Setting | None) -> Backend:
        return self._layered(dtype.name, setting)

    def borrow(self, array: Any) -> View:
        return dlpack.borrow(self._gpu, array)

    def lend(self, view: View, stream: int | None, max_version: tuple[int, int] | None) -> Any:
        return dlpack.lend(self._gpu, view, stream, max_version)

    def wait_for_borrowers(self) -> None:
        self._gpu.synchronize_all()

    def variants(self, task: tasks.Task) -> tasks.Variants:
        if isinstance(task, tasks.Matmul):
            return matmul.matmul_variants(task, self._gpu.limits)
        assert isinstance(task, columns.ColumnTask)
        return columns.column_variants(task, self._gpu.limits)

    def graph_variants(self, graph: Graph, program: Program) -> tasks.Variants:
        assert isinstance(program, CudaProgram)
        return tiling.variants(program.plan.tilings[0])

    def seconds(self, work: Callable[[], None]) -> float:
        return self._gpu.seconds(work)

    def peak_flops(self, dtype: np.dtype[Any]) -> float:
        sink = self.backend.allocate((THREADS,), dtype)
        call, flops = matmul.peak_call(View.of_buffer(sink), self._gpu.limits)
        work = self.combine([self._step(call)])
        return flops / min(self.seconds(work) for _ in range(5))
