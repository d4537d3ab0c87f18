"""Distributes a sweep's members among one device's workers.

The backend says how many workers run at once, and how many members each trains side by side: on the
CPU a worker for each core, and in the resident plan one worker with a block for each member.
"""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial

from hotloop._backends.interface import Backend
from hotloop._backends.workers import workers
from hotloop._model.arrays import Examples
from hotloop._sweep.device_worker import DeviceWorker, PlacedSplit
from hotloop._sweep.members import Member, grouped, member_count
from hotloop._sweep.scoring import Sources
from hotloop._sweep.spec import SweepSpec
from hotloop._sweep.step import SharedStep

_REPORT_SECONDS = 0.1


class Trainer:
    """A sweep's data and programs on one device. They suit all members, whichever it trains."""

    def __init__(self, backend: Backend, spec: SweepSpec) -> None:
        step = SharedStep(spec)
        splits = {
            split: PlacedSplit(
                _place(backend, split.config.examples),
                _place(backend, held_out.examples) if (held_out := split.config.validation) else {},
            )
            for split in spec.splits
        }
        layout = backend.layout(spec.start.network.parameters.values())
        backends, self._width = backend.sweep_workers(
            step.graph, step.capacity, layout, member_count(spec.grid, spec.splits)
        )
        self._workers = [DeviceWorker(each, spec, step, self._width, splits) for each in backends]

    @property
    def at_once(self) -> int:
        """How many members fill the device."""
        return len(self._workers) * self._width

    def train(
        self,
        members: Sequence[Member],
        report: Callable[[float], None] = lambda done: None,
        keep: Callable[[Sequence[Member]], None] = lambda group: None,
    ) -> None:
        """Fill in each member's results. `report` gets how many members' work is done.

        `keep` gets each finished group, on its worker's thread.
        """
        groups: queue.SimpleQueue[list[Member]] = queue.SimpleQueue()
        for group in grouped(members, self._width):
            groups.put(group)
        for worker in self._workers:
            worker.members_done = 0
        _run(
            self._workers, groups, lambda: report(sum(e.members_done for e in self._workers)), keep
        )
        report(len(members))


def _place(backend: Backend, examples: Examples) -> Sources:
    return {source: backend.place(array) for source, array in examples.arrays.items()}


def _run(
    device_workers: Sequence[DeviceWorker],
    groups: queue.SimpleQueue[list[Member]],
    report: Callable[[], None],
    keep: Callable[[Sequence[Member]], None],
) -> None:
    """The first worker runs in this thread, where Ctrl-C reaches it as it reaches `fit`.

    After Ctrl-C or an error nobody waits for the others: they write only their own memory, and
    stop after their current steps.
    """
    stopped = threading.Event()

    def work(worker: DeviceWorker, between_steps: Callable[[], None] = lambda: None) -> None:
        try:
            while not stopped.is_set():
                for _ in worker.train(group := groups.get_nowait()):
                    if stopped.is_set():
                        return
                    between_steps()
                keep(group)
        except queue.Empty:
            return
        except BaseException:
            stopped.set()
            raise

    helpers: list[Future[None]] = []
    try:
        for worker in device_workers[1:]:
            helpers.append(workers("sweep").submit(partial(work, worker), len(device_workers)))
        work(device_workers[0], report)
        # One that has not started is queued behind another sweep's.
        helpers = [helper for helper in helpers if not helper.cancel()]
        while wait(helpers, _REPORT_SECONDS).not_done:
            report()
    finally:
        stopped.set()
    for helper in helpers:
        helper.result()
