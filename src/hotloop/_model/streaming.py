"""Passes over a data set that stays on the host, because the device has no room for it."""

import math
from collections.abc import Mapping
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop._backends.interface import Feed, Program
from hotloop._backends.memory import Buffer
from hotloop._backends.records import HISTORY_LENGTH
from hotloop._backends.workers import workers
from hotloop._graph import ops, random
from hotloop._graph.graph import Graph
from hotloop._graph.values import Tensor
from hotloop._model.arrays import Examples

_MOST_PART_BYTES = 32 << 20
# On the device. One is in use, and a thread gathers each of the others, which limits the speed.
_FEWEST_PARTS, _MOST_PARTS = 2, 12
_FRACTION_OF_ROOM = 0.5
Place = tuple[int, int]  # the model's count of epochs, and the position in that


def keep_mirrors(part: NDArray[Any], width: int, indices: NDArray[Any], seed: int) -> None:
    """For alternating flips of these images of a data set, in a program that sees only them.

    It goes by their places in `part`. So those are mirrored here that it would get wrong.
    """
    wrong = random.first_mirrors(indices, seed) != random.first_mirrors(np.arange(len(part)), seed)
    rows = part.reshape(len(part), -1, width, copy=False)
    rows[wrong] = rows[wrong][..., ::-1]


class _Slot:
    """Room for a part, with a stream of its own to fill it."""

    def __init__(self, program: Program, graph: Graph, examples: Examples, rows: int) -> None:
        self._backend, self._examples = program.backend.beside(), examples
        self._alternating = {  # the images' widths
            op.source: op.output.shape[-1]
            for op in map(ops.unfused, graph.ops)
            if isinstance(op, ops.Gather) and "alternating_flip" in op.augment
        }
        shapes = {s: ((rows, *a.shape[1:]), a.dtype) for s, a in examples.arrays.items()}
        self.buffers = {source: program.backend.allocate(*each) for source, each in shapes.items()}
        self._gathered = {
            source: self._backend.staging_array(*each) for source, each in shapes.items()
        }

    def fill(self, feed: Feed, place: Place, rows: int) -> Mapping[str, Buffer]:
        epoch, position = place
        order = np.arange(position, position + rows)
        order = random.shuffled(order, feed.rows, feed.seed, epoch) if feed.shuffle else order
        for source, array in self._examples.arrays.items():
            # Any mode but "raise" writes straight into `out`.
            part = np.take(array, order, 0, self._gathered[source][:rows], mode="clip")
            if source in self._alternating:
                keep_mirrors(part, self._alternating[source], order, feed.seed)
            self._backend.upload(self.buffers[source].rows(0, rows), part)
        return self.buffers


class StreamedProgram(Program):
    """Behaves as `program` would on all the rows, to the bit. A feed's sources are not used.

    The host gathers whole batches in the order of the shuffle, and `program` goes through each such
    part as a data set of its own, while other threads gather and upload the next ones.
    """

    def __init__(self, program: Program, graph: Graph, examples: Examples, room: float) -> None:
        self.backend, self.capacity, self.storage = (
            program.backend,
            program.capacity,
            program.storage,
        )
        self._program, self.total_count = program, program.total_count
        batch_bytes = program.capacity * examples.nbytes / examples.rows
        parts = max(_FEWEST_PARTS, min(int(room * _FRACTION_OF_ROOM / batch_bytes), _MOST_PARTS))
        batches = int(min(_MOST_PART_BYTES, room * _FRACTION_OF_ROOM / parts) / batch_bytes)
        self._part_rows = min(max(1, batches) * program.capacity, examples.rows)
        self._slots = [_Slot(program, graph, examples, self._part_rows) for _ in range(parts)]
        self.backend.synchronize()
        self._coming: list[tuple[Place, Future[Mapping[str, Buffer]]]] = []

    def bind(self, *feeds: Feed) -> None:
        (self._feed,) = self.feeds = feeds
        assert self._feed.batch_size == self.capacity
        epoch = int(self.backend.download(self.storage.counters)[0]["epoch"])
        self._place = epoch, self._feed.position
        self._passes: list[tuple[float, ...]] = []
        self._count = 0  # of the passes, of which only the last ones are kept
        self._begin_part(self._feed.totals)

    def _rows_at(self, position: int) -> int:
        return min(self._part_rows, self._feed.rows - position)

    def _after(self, place: Place) -> Place:
        epoch, position = place[0], place[1] + self._rows_at(place[1])
        return (epoch + self._feed.shuffle, 0) if position == self._feed.rows else (epoch, position)

    def _begin_part(self, totals: tuple[float, ...]) -> None:
        if self._coming and self._coming[0][0] != self._place:
            self._drop_parts()
        while len(self._coming) < len(self._slots):
            place = self._after(self._coming[-1][0]) if self._coming else self._place
            slot = self._slots[len(self._coming)]
            task = partial(slot.fill, self._feed, place, self._rows_at(place[1]))
            self._coming.append((place, workers("streaming").submit(task, _MOST_PARTS)))
        rows, sources = self._rows_at(self._place[1]), self._coming[0][1].result()
        part = replace(self._feed, sources=sources, rows=rows, shuffle=False, position=0)
        self._program.bind(replace(part, totals=totals))
        self._steps_left = math.ceil(rows / self.capacity)

    def _end_part(self) -> None:
        status = self._program.status()
        if status["diverged"] or status["overflowed"]:
            return
        totals = tuple(self._program.totals(range(1))[0].tolist())
        self._place = self._after(self._place)
        self._coming.pop(0)
        self._slots.append(self._slots.pop(0))
        if self._place[1] == 0:
            self._passes = [*self._passes[1 - HISTORY_LENGTH :], totals]
            self._count, totals = self._count + 1, ()
            if self._feed.shuffle:
                counters = self.backend.download(self.storage.counters)
                counters["epoch"] = self._place[0]
                self.backend.upload(self.storage.counters, counters)
        self._begin_part(totals)

    def run(self, stage: str, steps: int) -> None:
        while count := min(steps, self._steps_left):
            self._program.run(stage, count)
            steps, self._steps_left = steps - count, self._steps_left - count
            if not self._steps_left:
                self._end_part()

    def _drop_parts(self) -> None:
        wait([future for _, future in self._coming if not future.cancel()])
        self._coming = []

    def unbind(self) -> None:
        self._program.unbind()
        self._drop_parts()

    def statuses(self) -> NDArray[Any]:
        records = self._program.statuses()
        records["position"] += self._place[1]
        records["passes"] = self._count
        return records

    def totals(self, passes: range) -> NDArray[Any]:
        return np.array([self._passes[each - self._count] for each in passes])

    def read(self, tensor: Tensor, rows: int) -> NDArray[Any]:
        return self._program.read(tensor, rows)
