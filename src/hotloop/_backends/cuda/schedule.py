"""Puts a stage's jobs into launches, each of jobs that do not depend on each other."""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from hotloop._backends.cuda.job import MOST_ARGUMENTS, QUICK_TO_COMPILE, Job
from hotloop._backends.cuda.limits import THREADS
from hotloop._graph.values import Parameter
from hotloop._graph.verifier import InvariantError

# Keeps the time to compile a kernel short.
_MOST_KINDS_OF_JOB = 10


class _Group:
    """The jobs of one launch."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self._arguments = self._instructions = 0
        self._calls: set[str] = set()
        self._threads: set[int] = set()  # that its jobs are written for
        self._cluster = 1

    def has_room_for(self, job: Job) -> bool:
        return not self.jobs or (
            not (job.runs_alone or self.jobs[0].runs_alone)
            and self._arguments + 1 + len(job.arguments) <= MOST_ARGUMENTS
            and self._instructions + job.instructions <= QUICK_TO_COMPILE
            and len(self._calls) + (job.call not in self._calls) <= _MOST_KINDS_OF_JOB
            and (job.takes_any_threads or self._threads <= {job.threads})
            and len({self._cluster, job.cluster} - {1}) <= 1
        )

    def add(self, job: Job) -> None:
        assert job.threads == THREADS or not job.takes_any_threads
        self.jobs.append(job)
        self._arguments += 1 + len(job.arguments)
        self._instructions += job.instructions
        self._calls.add(job.call)
        self._cluster = max(self._cluster, job.cluster)
        self._threads.update([] if job.takes_any_threads else [job.threads])


def can_join(jobs: Sequence[Job], job: Job) -> bool:
    """As far as a kernel's limits go."""
    group = _Group()
    for other in jobs:
        group.add(other)
    return group.has_room_for(job)


def schedule(jobs: Sequence[Job]) -> list[list[Job]]:
    """In the order in which they must run. Where there is a choice, earlier jobs go first."""
    waits = dependencies(jobs)
    groups: list[_Group] = []
    group_of: dict[int, int] = {}
    first_last = None  # the first group after all that are not placed last
    for number in _ordered(jobs, waits):
        job = jobs[number]
        index = max((group_of[other] + 1 for other in waits[number]), default=0)
        if job.placement == "last" and first_last is None:
            first_last = len(groups)
        if job.placement != "early":
            index = max(index, len(groups) - 1, first_last or 0)
        while index < len(groups) and not groups[index].has_room_for(job):
            index += 1
        if index == len(groups):
            groups.append(_Group())
        groups[index].add(job)
        group_of[number] = index
    return [sorted(group.jobs, key=_start_order) for group in groups]


def dependencies(jobs: Sequence[Job]) -> list[set[int]]:
    """A job waits for all that write what it reads, but an update for all that read its weight.

    A running statistic is read and written in the jobs' order.
    """
    writers: dict[Hashable, list[int]] = defaultdict(list)
    for number, job in enumerate(jobs):
        for value in job.writes:
            writers[value].append(number)
    waits: list[set[int]] = [set() for _ in jobs]
    for number, job in enumerate(jobs):
        for value in job.reads:
            for writer in writers.get(value, ()):
                if isinstance(value, Parameter) and (value.is_trained or number < writer):
                    waits[writer].add(number)
                else:
                    waits[number].add(writer)
        for value in job.writes:
            if isinstance(value, Parameter):
                waits[number].update(writer for writer in writers[value] if writer < number)
    return [others - {number} for number, others in enumerate(waits)]


def _ordered(jobs: Sequence[Job], waits: Sequence[set[int]]) -> Iterator[int]:
    followers: list[list[int]] = [[] for _ in jobs]
    for number, others in enumerate(waits):
        for other in others:
            followers[other].append(number)
    missing = [len(others) for others in waits]
    ready = [(job.placement != "early", n) for n, job in enumerate(jobs) if not missing[n]]
    heapq.heapify(ready)
    while ready:
        _, number = heapq.heappop(ready)
        yield number
        for follower in followers[number]:
            missing[follower] -= 1
            if not missing[follower]:
                heapq.heappush(ready, (jobs[follower].placement != "early", follower))
    if any(missing):
        raise InvariantError("the plan's jobs wait for each other")


def _start_order(job: Job) -> tuple[int, bool, int]:
    """Blocks start in order, so the long ones go first: a job's only one, and then large tiles."""
    return -job.cluster, job.blocks > 1, -job.shared_bytes
