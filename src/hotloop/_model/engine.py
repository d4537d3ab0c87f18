"""A network on a device: its stored state and its compiled programs."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hotloop._backends.interface import Backend, Feed, Program
from hotloop._backends.memory import Buffer, Programs, frees_on_failure
from hotloop._backends.tasks import Operations
from hotloop._graph.values import Source
from hotloop._model.arrays import Examples
from hotloop._model.network import Network, Traced
from hotloop._model.state import Learned, State
from hotloop._model.streaming import StreamedProgram

_KEPT_PROGRAMS = 8
_SMALLEST_CAPACITY = 128
_LARGEST_ROUNDED_CAPACITY = 1 << 14
_LARGEST_INFERENCE_CAPACITY = 1 << 18
_FEWEST_INFERENCE_ROWS = 32
_TENSOR_BYTES = 64 << 20
_LARGEST_TENSOR_BYTES = 256 << 20
# Data up to this size goes through buffers that are kept, since allocating costs more than copying.
_STAGING_BYTES = 1 << 20


@dataclass(frozen=True)
class Compiled:
    traced: Traced
    program: Program
    staging: dict[Source, Buffer] = field(default_factory=dict)


class Engine:
    @frees_on_failure
    def __init__(
        self,
        network: Network,
        backend: Backend,
        seed: int,
        state_names: tuple[str, ...],
        learned: Learned | None,
    ) -> None:
        self.network = network
        self.backend = backend
        self.seed = seed
        (state,) = State.allocate(network, backend, state_names)
        state.load(learned, seed)
        self.state, self.storage = state, state.storage
        self._programs = Programs()

    def compiled(self, key: Hashable, capacity: int, trace: Callable[[], Traced]) -> Compiled:
        """The program for `key`. Only the most recently used ones keep their memory."""
        compiled: Compiled | None = self._programs.by_last_use.pop((key, capacity), None)
        if compiled is None:
            self._programs.trim(lambda kept: len(kept) < _KEPT_PROGRAMS)
            traced = trace()
            compiled = Compiled(traced, self.backend.compile(traced.graph, capacity, self.storage))
        self._programs.by_last_use[key, capacity] = compiled
        return compiled

    @functools.cached_property
    def operations(self) -> Operations:
        return self.backend.operations()

    def batch_capacity(self, rows: int) -> int:
        return shared_capacity(self.network, self.backend.real, rows)

    def inference_capacity(self, rows: int) -> int:
        """Large images get more room, since a few of them would leave most cores idle."""
        rows_in = functools.partial(_rows_in, self.network, self.backend.real)
        fewest = min(_FEWEST_INFERENCE_ROWS, rows_in(_LARGEST_TENSOR_BYTES))
        largest = min(max(rows_in(_TENSOR_BYTES), fewest), _LARGEST_INFERENCE_CAPACITY)
        return min(_power_of_two(rows), largest)

    def place(self, compiled: Compiled, examples: Examples) -> dict[Source, Buffer]:
        """The arrays on the device. They are valid until the next call for this program."""
        buffers = dict(examples.placed)
        for source, array in examples.arrays.items():
            if array.nbytes > _STAGING_BYTES:
                buffers[source] = self.backend.place(array)
            else:
                buffers[source] = self.scratch(compiled, source, array.shape, array.dtype)
                self.backend.upload(buffers[source], array)
        return buffers

    def supply(
        self, compiled: Compiled, examples: Examples
    ) -> tuple[Program, dict[Source, Buffer]]:
        """For passes over a data set, which is streamed if the device has no room for it."""
        if (
            not examples.placed
            and (room := self.backend.room_for(examples.nbytes)) < examples.nbytes
        ):
            return StreamedProgram(compiled.program, examples, room), {}
        return compiled.program, self.place(compiled, examples)

    def scratch(
        self, compiled: Compiled, source: Source, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Buffer:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes > _STAGING_BYTES:
            self.backend.require_memory(nbytes, "the results")
            return self.backend.allocate(shape, dtype)
        if source not in compiled.staging or compiled.staging[source].nbytes < nbytes:
            compiled.staging[source] = self.backend.reserve(nbytes)
        return compiled.staging[source].view(shape, dtype)

    def run_once(
        self, compiled: Compiled, stage: str, examples: Examples, settings: tuple[float, ...] = ()
    ) -> Any:
        """Run a stage on `examples` as one batch, and return the `RUN` record."""
        rows = examples.rows if examples.sources else 1
        feed = Feed(self.place(compiled, examples), rows, rows, self.seed, settings=settings)
        with bound(compiled.program, feed) as program:
            program.run(stage, 1)
            return program.status()


def shared_capacity(network: Network, real: np.dtype[Any], rows: int) -> int:
    """A power of two, so that similar sizes share a program; but large ones waste no memory."""
    if rows > _LARGEST_ROUNDED_CAPACITY:
        return rows
    return max(rows, min(_power_of_two(rows), _rows_in(network, real, _TENSOR_BYTES)))


def _rows_in(network: Network, real: np.dtype[Any], nbytes: int) -> int:
    """Of the network's widest tensor: a power of two."""
    fitting = max(1, nbytes // (network.widest * real.itemsize))
    return 1 << (fitting.bit_length() - 1)


def _power_of_two(rows: int) -> int:
    return max(_SMALLEST_CAPACITY, 1 << (rows - 1).bit_length())


@contextmanager
def bound(program: Program, feed: Feed) -> Iterator[Program]:
    try:
        program.bind(feed)
        yield program
    finally:
        program.unbind()
