"""A GPU's `Launcher`: one CUDA graph that fetches the batch, checks it, and runs the step."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop._backends.cuda import compiler
from hotloop._backends.cuda.driver import Gpu
from hotloop._backends.cuda.foreign import TYPES, TorchStreams
from hotloop._backends.cuda.limits import THREADS, Limits
from hotloop._backends.cuda.matrix.call import Specialisation
from hotloop._backends.interface import Program
from hotloop._backends.launcher import (
    BATCH_SIZE,
    DATASET_ROWS,
    ROWS,
    SOURCES,
    Launcher,
    Outcome,
    Port,
)
from hotloop._backends.memory import round_up
from hotloop._backends.records import RUN

_STAGED_WORDS = 5
_RECORD_WORDS = RUN.itemsize // 8
_ALIGNMENT = 256
_MOST_BLOCKS_A_MULTIPROCESSOR = 8
_ARGUMENTS = {"begin_call": 4, "stage_arrays": 3, "end_call": 4}
_DONE = Outcome.DONE


def kernel_sources(real: np.dtype[Any], limits: Limits) -> dict[str, str]:
    return {
        name: Specialisation("launcher.cuh", name, (), real, ("int64",) * n, THREADS, 1).source(
            limits
        )
        for name, n in _ARGUMENTS.items()
    }


class CudaLauncher(Launcher):
    """`load` makes the step's kernels ready, and `enqueue` launches them on a stream.

    One block of page-locked memory has the record, the table of arrays to stage, the step's
    outcome and totals, and the host's arrays.
    """

    def __init__(
        self,
        program: Program,
        gpu: Gpu,
        most_rows: int,
        ports: Sequence[Port],
        load: Callable[[], None],
        enqueue: Callable[[Any], None],
    ) -> None:
        backend, self._gpu, self._streams = program.backend, gpu, TorchStreams(gpu)
        cubins = {
            name: compiler.compile_soon(source, gpu.capability)
            for name, source in kernel_sources(backend.real, gpu.limits).items()
        }
        staged = [port for port in ports if _is_staged(port)]
        table_end = _RECORD_WORDS + _STAGED_WORDS * len(staged)
        sizes = [0 if p.is_placed else most_rows * p.width * p.dtype.itemsize for p in ports]
        head = 8 * (table_end + 2 + program.total_count)
        starts = np.cumsum([round_up(size, _ALIGNMENT) for size in (head, *sizes)]).tolist()
        block = backend.staging_array((starts[-1],), np.uint8)
        block[:head], host = 0, block.ctypes.data
        self._words = block[: 8 * table_end].data.cast("q")
        self._outcome = block[8 * table_end : head].data.cast("d")
        self.totals = self._outcome[2:]
        self.arrays = [
            None if port.is_placed else block[start:][:size].view(port.dtype).reshape(most_rows, -1)
            for port, start, size in zip(ports, starts, sizes, strict=False)
        ]

        self._held = [table := backend.reserve(8 * (table_end - _RECORD_WORDS))]
        self._sources: dict[int, int] = {}  # the addresses that stay, by their words
        self._placed: list[tuple[int, list[int]]] = []  # the words for each given array's
        entry = _RECORD_WORDS
        for index, (port, start) in enumerate(zip(ports, starts, strict=False)):
            address, words = 0 if port.is_placed else host + start, []
            is_copied = port.copied_from is not None or not (port.is_placed or port.is_result)
            if _is_staged(port):
                copy = bounds = 0
                if is_copied:
                    nbytes = round_up(most_rows * port.width * port.dtype.itemsize, 8)
                    self._held.append(backend.reserve(nbytes))
                    copy = self._held[-1].address
                if port.bounds is not None:
                    self._held.append(backend.place(port.bounds))
                    bounds = self._held[-1].address
                fields = address, copy, bounds, port.width, _type_of(port)
                self._words[entry : entry + _STAGED_WORDS] = np.array(fields, np.longlong).data
                address, words, entry = copy, [entry], entry + _STAGED_WORDS
            if port.source in program.sources:
                self._sources[word := SOURCES + program.sources.index(port.source)] = address
                words += [word] * (not is_copied)
            if port.is_placed:
                self._placed.append((index, words))

        load()
        kernels = {n: gpu.load_kernel(c.result(), f"hotloop_{n}", 0) for n, c in cubins.items()}
        widest = max((port.width for port in staged), default=0)
        most_blocks = _MOST_BLOCKS_A_MULTIPROCESSOR * gpu.limits.multiprocessors
        blocks = min(math.ceil(most_rows * widest / THREADS), most_blocks)
        record, history = program.record.address, program.history.address
        reports = program.total_count > 1 or any(port.bounds is not None for port in ports)

        def call(stream: Any) -> None:
            def launch(name: str, blocks: int, *arguments: int) -> None:
                gpu.launch(stream, kernels[name], blocks, THREADS, 0, arguments)

            launch("begin_call", 1, host, record, table.address, table_end - _RECORD_WORDS)
            if staged:
                launch("stage_arrays", blocks * len(staged), record, table.address, blocks)
            enqueue(stream)
            if reports:
                launch("end_call", 1, host + 8 * table_end, record, history, program.total_count)

        self._graph, self._kernels, self._program = gpu.capture(call), kernels, program
        gpu.synchronize()  # the program's buffers are cleared on our stream, and it may use another

    def configure(self, record: NDArray[Any]) -> None:
        self._words[:_RECORD_WORDS] = record.view(np.longlong).data
        for word, address in self._sources.items():
            self._words[word] = address

    def launch(self, rows: int, given: Sequence[Any]) -> Outcome:
        words, stream = self._words, self._gpu.stream
        words[ROWS] = words[DATASET_ROWS] = words[BATCH_SIZE] = rows
        for index, own in self._placed:
            for word in own:
                words[word] = given[index].address
        if self._placed:
            stream = self._streams.after([given[index] for index, _ in self._placed])
        self._gpu.run_graph(self._graph, stream)
        if self._outcome[1]:
            return Outcome.OVERFLOWED
        return Outcome.STOPPED if self._outcome[0] else _DONE


def _is_staged(port: Port) -> bool:
    needs_nothing = port.is_placed and port.copied_from is None and port.bounds is None
    return not (port.is_result or needs_nothing)


def _type_of(port: Port) -> int:
    """Its `StagedType`."""
    if port.dtype == np.uint8:
        return len(TYPES)
    return TYPES.index((port.dtype if port.copied_from is None else port.copied_from).name)
