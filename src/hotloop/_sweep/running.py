"""Shares the members among lanes.

The backend says how many lanes run at once, and how many members one program trains side by side:
a lane for each core on the CPU, and one lane with a block for each member in the resident plan.
"""

import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import partial

from hotloop._backends.interface import Backend
from hotloop._backends.memory import require_host_memory
from hotloop._backends.workers import workers
from hotloop._model.arrays import Examples
from hotloop._model.training import Course
from hotloop._sweep.lane import Lane, PlacedSplit
from hotloop._sweep.members import Member, Split
from hotloop._sweep.scoring import Sources

_REPORT_SECONDS = 0.1


def train_members(
    backend: Backend,
    members: Sequence[Member],
    courses: Mapping[Split, Course],
    report: Callable[[float], None],
) -> None:
    """Fill in each member's state and metrics. `report` gets the share of the work that is done."""
    network, optimizer = members[0].state.network, members[0].state.optimizer
    layout = backend.layout(network.parameters)
    member_values = layout.size + len(optimizer._moments) * layout.trained_size
    require_host_memory(
        len(members) * member_values * backend.real.itemsize, f"{len(members):,} trained models"
    )
    variant = courses[members[0].split].variant
    graph = network.training(variant, optimizer._emit(), keeps_gradients=False).graph
    capacity = max(course.batch_size for course in courses.values())
    splits = {
        split: PlacedSplit(
            course, _place(backend, split.training), _place(backend, split.validation)
        )
        for split, course in courses.items()
    }
    backends, width = backend.lanes(graph, capacity, layout, len(members))
    lanes = [Lane(each, members[0].state, graph, capacity, width, splits) for each in backends]

    groups: queue.SimpleQueue[list[Member]] = queue.SimpleQueue()
    for steps in dict.fromkeys(course.steps for course in courses.values()):
        alike = [member for member in members if courses[member.split].steps == steps]
        for start in range(0, len(alike), width):
            groups.put(alike[start : start + width])
    _run(lanes, groups, lambda: report(sum(lane.members_done for lane in lanes) / len(members)))
    report(1)


def _place(backend: Backend, examples: Examples) -> Sources:
    return {source: backend.place(array) for source, array in examples.arrays.items()}


def _run(
    lanes: Sequence[Lane], groups: queue.SimpleQueue[list[Member]], report: Callable[[], None]
) -> None:
    """The first lane runs in this thread, where Ctrl-C reaches it as it reaches `fit`.

    After Ctrl-C or an error nobody waits for the others: they write only their own memory, and
    stop after their current steps.
    """
    stopped = threading.Event()

    def work(lane: Lane, between_steps: Callable[[], None] = lambda: None) -> None:
        try:
            while not stopped.is_set():
                for _ in lane.train(groups.get_nowait()):
                    if stopped.is_set():
                        return
                    between_steps()
        except queue.Empty:
            return
        except BaseException:
            stopped.set()
            raise

    helpers: list[Future[None]] = []
    try:
        for lane in lanes[1:]:
            helpers.append(workers("sweep").submit(partial(work, lane), len(lanes)))
        work(lanes[0], report)
        while wait(helpers, _REPORT_SECONDS).not_done:
            report()
    finally:
        stopped.set()
    for helper in helpers:
        helper.result()
