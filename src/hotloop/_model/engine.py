"""A network on a device: its stored state and its compiled programs."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from hotloop._backends.interface import NO_SETTINGS, Backend, Feed, Program, Settings
from hotloop._backends.memory import Buffer, Programs, frees_on_failure
from hotloop._backends.records import COUNTERS
from hotloop._backends.tasks import Operations, operations_of
from hotloop._model.arrays import Examples, named_weights
from hotloop._model.network import Network
from hotloop._model.objective import widest_row
from hotloop._model.state import Arrays, Learned, State, StateNames
from hotloop._model.steps import Step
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
    step: Step
    program: Program
    staging: dict[str, Buffer] = field(default_factory=dict)


class Engine:
    @frees_on_failure
    def __init__(
        self,
        network: Network,
        backend: Backend,
        seed: int,
        state_names: StateNames,
        learned: Learned | None,
        averages: bool = False,
        first_weights: Arrays | None = None,
    ) -> None:
        """Unless it has `learned`, it starts with `first_weights`, and draws the others."""
        self.network = network
        self.backend = backend
        self.seed = seed
        (state,) = State.allocate(network, backend, state_names, averages=averages)
        self.averages = averages
        if first_weights:  # only to load them: a file would store them again, as inits
            network = network.starting_with(named_weights(first_weights, network, backend.real))
        replace(state, network=network).load(learned, seed)
        self.state, self.storage = state, state.storage
        self._programs = Programs()
        self.small_calls = Programs()
        # For each model whose weights it has taken: the last blend, and its steps on the device.
        self.blends: WeakKeyDictionary[Engine, tuple[float, Any]] = WeakKeyDictionary()
        self.widest = max(map(widest_row, network.forward.values()))
        self._own_counters: dict[str, Buffer] = {}

    def compiled(
        self, key: Hashable, capacity: int, build: Callable[[], Step], counters: str = ""
    ) -> Compiled:
        """The program for `key`. Only the most recently used ones keep their memory.

        One that must leave the model as it is counts its random draws in `counters` of that name.
        """
        compiled: Compiled | None = self._programs.by_last_use.pop((key, capacity), None)
        if compiled is None:
            if len(self._programs.by_last_use) >= _KEPT_PROGRAMS:
                self._programs.trim(lambda kept: len(kept) < _KEPT_PROGRAMS)
                self.small_calls.clear()  # which hold their programs
            step, storage = build(), self.storage
            if counters and step.draws:
                if counters not in self._own_counters:
                    self._own_counters[counters] = self.backend.zeros((1,), COUNTERS)
                storage = replace(storage, counters=self._own_counters[counters])
            compiled = Compiled(step, self.backend.compile(step.graph, capacity, storage))
        self._programs.by_last_use[key, capacity] = compiled
        return compiled

    def restart_draws(self) -> None:
        """Those of the programs that leave the model as it is."""
        for counters in self._own_counters.values():
            self.backend.fill(counters, 0)

    def copy_for(self, network: Network) -> "Engine":
        """For inference, with the weights in that network's layouts. Its draws count as these."""
        copy = Engine(network, self.backend, self.seed, {}, self.state.learned())
        copy._own_counters = self._own_counters
        return copy

    @functools.cached_property
    def operations(self) -> Operations:
        return operations_of(self.backend)

    def batch_capacity(self, rows: int, widest: int = 1) -> int:
        """`widest` counts a row's values, where they may be more than in the network."""
        return shared_capacity(max(self.widest, widest), self.backend.real, rows)

    def inference_capacity(self, rows: int, widest: int = 1, mixes_rows: bool = False) -> int:
        """Large images get more room, since a few of them would leave most cores idle."""
        if mixes_rows:  # so that no result depends on how they are cut into batches
            return rows
        rows_in = functools.partial(_rows_in, max(self.widest, widest), self.backend.real)
        fewest = min(_FEWEST_INFERENCE_ROWS, rows_in(_LARGEST_TENSOR_BYTES))
        largest = min(max(rows_in(_TENSOR_BYTES), fewest), _LARGEST_INFERENCE_CAPACITY)
        return min(_power_of_two(rows), largest)

    def large_inference_capacity(self, rows: int) -> int:
        """For passes over many images, whose last layers have few pixels to fill a device with."""
        largest = _rows_in(self.widest, self.backend.real, _LARGEST_TENSOR_BYTES)
        return min(_power_of_two(rows), largest, _LARGEST_INFERENCE_CAPACITY)

    def place(self, compiled: Compiled, examples: Examples) -> dict[str, Buffer]:
        """The arrays on the device. They are valid until the next call for this program."""
        buffers = dict(examples.placed)
        for source, array in examples.arrays.items():
            if array.nbytes > _STAGING_BYTES:
                buffers[source] = self.backend.place(array)
            else:
                buffers[source] = self.scratch(compiled, source, array.shape, array.dtype)
                self.backend.upload(buffers[source], array)
        return buffers

    def supply(self, compiled: Compiled, examples: Examples) -> tuple[Program, dict[str, Buffer]]:
        """For passes over a data set, which is streamed if the device has no room for it."""
        if (
            not examples.placed
            and (room := self.backend.room_for(examples.nbytes)) < examples.nbytes
        ):
            return StreamedProgram(compiled.program, compiled.step.graph, examples, room), {}
        return compiled.program, self.place(compiled, examples)

    def scratch(
        self, compiled: Compiled, source: str, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Buffer:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes > _STAGING_BYTES:
            self.backend.require_memory(nbytes, "the results")
            return self.backend.allocate(shape, dtype)
        if source not in compiled.staging or compiled.staging[source].nbytes < nbytes:
            compiled.staging[source] = self.backend.reserve(nbytes)
        return compiled.staging[source].view(shape, dtype)

    def run_once(
        self, compiled: Compiled, stage: str, examples: Examples, settings: Settings = NO_SETTINGS
    ) -> Any:
        """Run a stage on `examples` as one batch, and return the `RUN` record."""
        rows = examples.rows
        feed = Feed(self.place(compiled, examples), rows, rows, self.seed, settings=settings)
        with bound(compiled.program, feed) as program:
            program.run(stage, 1)
            return program.status()


def shared_capacity(widest: int, real: np.dtype[Any], rows: int) -> int:
    """A power of two, so that similar sizes share a program; but large ones waste no memory."""
    if rows > _LARGEST_ROUNDED_CAPACITY:
        return rows
    return max(rows, min(_power_of_two(rows), _rows_in(widest, real, _TENSOR_BYTES)))


def _rows_in(widest: int, real: np.dtype[Any], nbytes: int) -> int:
    """Of a tensor with so many values in a row: a power of two."""
    fitting = max(1, nbytes // (widest * real.itemsize))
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
