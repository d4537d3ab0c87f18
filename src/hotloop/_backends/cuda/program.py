"""A plan on a GPU: its buffers, its kernels, and CUDA graphs of its steps."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop._backends.cuda import compiler, tensor_maps
from hotloop._backends.cuda.driver import Gpu, is_capturing
from hotloop._backends.cuda.job import Argument, Launch, Stored
from hotloop._backends.cuda.launcher import CudaLauncher
from hotloop._backends.cuda.limits import WARP
from hotloop._backends.cuda.matrix.call import Specialisation
from hotloop._backends.cuda.plan import Plan
from hotloop._backends.cuda.rows import stride
from hotloop._backends.interface import Backend, Program, Storage
from hotloop._backends.launcher import Launcher, Port
from hotloop._backends.memory import Buffer
from hotloop._backends.view import View
from hotloop._graph.graph import Graph
from hotloop._graph.values import FrozenArray, Tensor

# Steps are replayed in graphs of about this many kernels, and the rest in shorter ones: launching
# a graph takes the host about as long as a small step takes the GPU.
_KERNELS_A_GRAPH = 256
_STEPS_A_SHORT_GRAPH = 4
_INTEGERS = {"int": ctypes.c_int32, "uint32": ctypes.c_uint32, "int64": ctypes.c_int64}
_OWN_BUFFERS = ("record", "history", "constants")


def begin_batch(sources: int) -> Specialisation:
    kinds = ("int64",) * (2 + sources)
    return Specialisation("step.cuh", "begin_batch", (), np.dtype(np.float32), kinds, WARP, 1)


class CudaProgram(Program):
    def __init__(
        self, backend: Backend, gpu: Gpu, graph: Graph, capacity: int, storage: Storage, plan: Plan
    ) -> None:
        assert storage.members == 1, "only the resident plan runs several members"
        # Started first, so that it overlaps the upload of the data, and other programs' compiling.
        self._cubins = {
            source: compiler.compile_soon(source, gpu.capability) for source in plan.sources
        }
        super().__init__(backend, graph, capacity, storage)
        self._gpu = gpu
        self.plan = plan
        if plan.stores_gradients:
            storage.get_gradients()  # now, since the first launches are made during a capture
        self._slots = [backend.reserve(nbytes) for nbytes in plan.buffers.slot_bytes]
        arguments = dict.fromkeys(each for launch in plan.launches for each in launch.arguments)
        values = {argument.value for argument in arguments}
        self._tables = {v: backend.place(v.array) for v in values if isinstance(v, FrozenArray)}
        self._tensor_maps = {
            each: backend.place(tensor_maps.encode(gpu, self._address(each), each.tensor_map))
            for each in arguments
            if each.tensor_map
        }
        self._kernels: dict[str, Any] = {}
        self._graphs: dict[tuple[str, int], Any] = {}  # by stage and steps; 0 for `run_batch`

    def run(self, stage: str, steps: int) -> None:
        launches = self.plan.stages[stage]
        many = max(1, _KERNELS_A_GRAPH // len(launches))
        with self._gpu.current():
            self._launch(self._gpu.stream, self.plan.prologue)
            for length in (many, min(many, _STEPS_A_SHORT_GRAPH), 1):
                count, steps = divmod(steps, length)
                if count and (stage, length) not in self._graphs:
                    self._graphs[stage, length] = self._capture(list(launches) * length)
                for _ in range(count):
                    self._graphs[stage, length].launch(self._gpu.stream)

    def _capture(self, launches: Sequence[Launch]) -> Any:
        for launch in launches:
            self._kernel(launch)
        return self._gpu.capture(lambda stream: self._launch(stream, launches))

    def load(self) -> None:
        for launch in self.plan.launches:
            self._kernel(launch)

    def enqueue(self, stage: str, stream: Any) -> None:
        """One step, kernel by kernel, so that it can be part of another graph."""
        self._launch(stream, [*self.plan.prologue, *self.plan.stages[stage]])

    def launcher(self, stage: str, most_rows: int, ports: Sequence[Port]) -> Launcher:
        enqueue = functools.partial(self.enqueue, stage)
        return CudaLauncher(self, self._gpu, most_rows, ports, self.load, enqueue)

    def run_batch(self, stage: str, rows: int, addresses: Sequence[int], stream: int) -> None:
        gpu = self._gpu
        with gpu.current():
            foreign, arguments = gpu.foreign_stream(stream), (self.record.address, rows, *addresses)
            gpu.launch(foreign, self._begin_batch, 1, WARP, 0, arguments)
            if is_capturing(foreign):  # a capture takes kernels, but no graph's launch
                self.enqueue(stage, foreign)
                return
            if (key := (stage, 0)) not in self._graphs:
                self._graphs[key] = self._capture([*self.plan.prologue, *self.plan.stages[stage]])
            self._graphs[key].launch(foreign)

    @functools.cached_property
    def _begin_batch(self) -> Any:
        kernel = begin_batch(len(self.sources))
        source = kernel.source(self._gpu.limits)
        cubin = compiler.compile_soon(source, self._gpu.capability).result()
        return self._gpu.load_kernel(cubin, kernel.name, 0)

    def _launch(self, stream: Any, launches: Sequence[Launch]) -> None:
        arguments: dict[int, list[Any]] = {}
        for launch in launches:
            if id(launch) not in arguments:
                arguments[id(launch)] = [self._resolve(argument) for argument in launch.arguments]
            sizes = launch.blocks, launch.threads, launch.shared_bytes
            self._gpu.launch(stream, self._kernel(launch), *sizes, arguments[id(launch)])

    def _kernel(self, launch: Launch) -> Any:
        if launch.source not in self._kernels:
            cubin = self._cubins[launch.source].result()
            self._kernels[launch.source] = self._gpu.load_kernel(
                cubin, launch.name, self.plan.most_shared_bytes(launch.source)
            )
        return self._kernels[launch.source]

    def _resolve(self, argument: Argument) -> Any:
        value = argument.value
        if isinstance(value, int):
            return _INTEGERS.get(argument.kind, ctypes.c_uint64)(value)  # or a null pointer
        if isinstance(value, FrozenArray):
            return ctypes.c_uint64(self._tables[value].address)
        if isinstance(value, Stored):
            buffer = getattr(self if value.buffer in _OWN_BUFFERS else self.storage, value.buffer)
            return ctypes.c_uint64(buffer.address + value.offset * buffer.dtype.itemsize)
        if argument.tensor_map:
            return ctypes.c_uint64(self._tensor_maps[argument].address)
        return ctypes.c_uint64(self._address(argument))

    def _address(self, argument: Argument) -> int:
        return self._buffer(argument.value).address + argument.offset

    def _buffer(self, value: object) -> Buffer:
        slot, start, stop = self.plan.buffers.places[value]
        return self._slots[slot].rows(start, stop)

    def expose(self, tensor: Tensor) -> View:
        assert tensor not in self.plan.rounded_tensors
        buffer, pixel_stride = self._buffer(tensor), stride(tensor.width)
        self.backend.fill(buffer, 0)
        shape, strides = (
            (tensor.rows or self.capacity, tensor.pixels, tensor.width),
            (tensor.pixels * pixel_stride, pixel_stride, 1),
        )
        return View(buffer.address, shape, strides, self.backend.real, buffer.owner)

    def read(self, tensor: Tensor, rows: int) -> NDArray[Any]:
        is_rounded = tensor in self.plan.rounded_tensors
        buffer = self._buffer(tensor)
        shape = (tensor.rows or rows, tensor.pixels, stride(tensor.width))
        matrix = self.backend.download(
            buffer.view(shape, np.uint16 if is_rounded else self.backend.real)
        )
        if is_rounded and self.backend.precision == "float16":
            matrix = matrix.view(np.float16).astype(np.float32)
        elif is_rounded:  # a bfloat16 is the upper half of a float32
            matrix = (matrix.astype(np.uint32) << 16).view(np.float32)
        return tensor.from_matrix(matrix)
