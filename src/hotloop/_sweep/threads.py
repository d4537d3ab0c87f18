"""Runs a device's workers side by side, each on group after group of members."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, Protocol, TypeVar

from hotloop._backends.workers import workers

_REPORT_SECONDS = 0.1


class Worker(Protocol):
    def train(self, group: Any) -> Iterator[None]:
        """It yields several times a second, and may be left there."""


_Worker = TypeVar("_Worker", bound=Worker)
_Group = TypeVar("_Group")


def run_workers(
    device_workers: Sequence[_Worker],
    next_group: Callable[[_Worker], _Group | None],
    report: Callable[[], None],
    keep: Callable[[_Group], None] = lambda group: None,
) -> None:
    """The first worker runs in this thread, where Ctrl-C reaches it as it reaches `fit`.

    After Ctrl-C or an error nobody waits for the others: they write only their own memory, and
    stop after their current steps. `keep` gets each finished group, on its worker's thread.
    """
    stopped, choosing = threading.Event(), threading.Lock()

    def take(worker: _Worker) -> _Group | None:
        with choosing:
            return None if stopped.is_set() else next_group(worker)

    def work(worker: _Worker, between_steps: Callable[[], None] = lambda: None) -> None:
        try:
            while (group := take(worker)) is not None:
                for _ in worker.train(group):
                    if stopped.is_set():
                        return
                    between_steps()
                keep(group)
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
