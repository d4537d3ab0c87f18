"""Turns each task into calls of kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop._backends import tasks
from hotloop._backends.cpu.machine import Processor, Target, usable_cores
from hotloop._backends.cpu.matrix import columns, elements, matmul
from hotloop._backends.cpu.matrix.threads import Call, Work
from hotloop._backends.cpu.plan import make_plan
from hotloop._backends.cpu.sums import MOST_TERMS, is_long
from hotloop._backends.host import HostOperations, HostStep, numpy_step
from hotloop._backends.interface import Backend, Program
from hotloop._backends.view import View, copy_axes
from hotloop._graph.formula import IDENTITY
from hotloop._graph.graph import Graph

_FLOPS_FOR_BLAS = 1 << 22
_THIN_FLOPS_FOR_BLAS = 1 << 14  # a result of one row or column leaves most of a tile empty
_BLAS = ("NumPy's BLAS", "")
_PEAK_ITEMS_A_THREAD = 50


def _multiply(a: NDArray[Any], b: NDArray[Any], out: NDArray[Any], *bias: NDArray[Any]) -> None:
    """A BLAS may keep one running sum over the whole depth, so a long one is halved."""
    if out.dtype == np.float32 and len(b) > MOST_TERMS:
        half, rest = len(b) // 2, np.empty_like(out)
        _multiply(a[:, :half], b[:half], out)
        _multiply(a[:, half:], b[half:], rest)
        out += rest
    else:
        np.matmul(a, b, out=out)
    if bias:
        out += bias[0]


def _powers_of_two(most: int) -> list[int]:
    return sorted({most, *(1 << bits for bits in range(most.bit_length()))})


class CpuOperations(HostOperations):
    """`make_backend` takes a precision, a number of threads and a chunk's rows."""

    def __init__(
        self, backend: Backend, processor: Processor, make_backend: Callable[..., Backend]
    ) -> None:
        self.backend = backend
        self._make_backend = make_backend
        self._cores = usable_cores()
        self._targets = {size: Target(processor, size) for size in (4, 8)}

    def prepare(
        self, task: tasks.Task, scratch: tasks.Scratch, setting: tasks.Setting | None
    ) -> list[HostStep]:
        if isinstance(task, tasks.RunProgram):
            return [partial(task.program.run, tasks.STAGE, 1)]
        if setting is None and isinstance(task, tasks.Matmul) and self._suits_blas(task):
            biases: list[View] = [task.bias] if task.bias else []
            return [numpy_step(_multiply, task.a, task.b, task.out, *biases)]
        if isinstance(task, tasks.Sum):
            passes = tasks.sum_in_parts(task, scratch, elements.part_length)
            works = [elements.sum_work(one_pass) for one_pass, _ in passes]
        elif work := self._work(task):
            works = [work]
        else:
            assert isinstance(task, tasks.Copy)
            return [numpy_step(partial(np.copyto, casting="unsafe"), task.out, task.source)]
        target = self._targets[task.out.dtype.itemsize]
        return [Call(work, target, *(setting or work.usual_setting(self._cores))) for work in works]

    def _suits_blas(self, task: tasks.Matmul) -> bool:
        least = _THIN_FLOPS_FOR_BLAS if 1 in task.out.shape else _FLOPS_FOR_BLAS
        target = self._targets[task.out.dtype.itemsize]
        return matmul.flops(task) >= least or is_long(task.a.shape[1], target)

    def _work(self, task: tasks.Task) -> Work | None:
        """None for a copy that NumPy does as well."""
        match task:
            case tasks.Map():
                return elements.map_work(task)
            case tasks.Matmul():
                return matmul.matmul_work(task, self._targets[task.out.dtype.itemsize])
            case tasks.Draw():
                return elements.draw_work(task)
            case tasks.ImageToColumns():
                return columns.cut_work(task)
            case tasks.ColumnsToImage():
                return columns.join_work(task, self._targets[task.out.dtype.itemsize])
            case tasks.Copy(source, out) if source.dtype == out.dtype:
                axes, transposes = copy_axes(source, out)
                if transposes and (axes[2].source_step, axes[3].out_step) == (1, 1):
                    return elements.transpose_work(task, axes)
                if source.is_contiguous and out.is_contiguous:
                    return elements.map_work(tasks.Map(IDENTITY, (source,), out))
        return None

    def compiling_backend(self, dtype: np.dtype[Any], setting: tasks.Setting | None) -> Backend:
        return self._make_backend(dtype.name, *(setting or (None, None)))

    def variants(self, task: tasks.Task) -> tasks.Variants:
        work = self._work(task)
        assert work is not None
        default: tasks.Setting = work.usual_setting(self._cores)
        chunks = {default[1], *_powers_of_two(work.items)[::2]}
        if isinstance(task, tasks.Matmul) and self._suits_blas(task):
            default = _BLAS
        values = _powers_of_two(self._cores), sorted(chunks)
        return tasks.Variants(("threads", "chunk"), values, default)

    def graph_variants(self, graph: Graph, program: Program) -> tasks.Variants:
        target = self._targets[program.backend.real.itemsize]
        plan = make_plan(graph, program.capacity, program.storage.layout, target, threads=None)
        chunk_rows = plan.rows[None].chunk_rows
        chunks = {chunk_rows, *(n for n in (1, 4, 6, 12, 24, 48) if n < program.capacity)}
        values = _powers_of_two(self._cores), sorted(chunks)
        return tasks.Variants(("threads", "chunk"), values, (plan.threads, chunk_rows))

    def peak_flops(self, dtype: np.dtype[Any]) -> float:
        target = self._targets[dtype.itemsize]
        out = np.empty(target.lanes, dtype)
        items = _PEAK_ITEMS_A_THREAD * self._cores
        work, total = matmul.peak_work(target, items, out.ctypes.data)
        call = Call(work, target, self._cores, 1)
        return total / min(self.seconds(call) for _ in range(10))
