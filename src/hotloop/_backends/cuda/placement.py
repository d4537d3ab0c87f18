"""Keeps a launch's long blocks on multiprocessors of their own, and short jobs out of their way."""

from collections.abc import Sequence

from hotloop._backends.cuda.job import Job
from hotloop._backends.cuda.limits import Limits
from hotloop._backends.cuda.schedule import can_join, dependencies

_TINY_CYCLES = 400  # of a block, as are the next three
_SHORT_CYCLES = 1500
_LONG_CYCLES = 2000
_VERY_LONG_CYCLES = 5000
_NEARLY_ALL = 0.85
_MOST_WAVES = 4  # of short blocks, which then run one at a time


def _blocks(jobs: Sequence[Job], over_cycles: float = -1) -> int:
    return sum(job.blocks for job in jobs if job.block_cycles > over_cycles)


def _lone_blocks(jobs: Sequence[Job], limits: Limits) -> int:
    """Its very long ones, if each can have a multiprocessor and all others are short."""
    blocks = _blocks(jobs, _VERY_LONG_CYCLES)
    return blocks if blocks == _blocks(jobs, _LONG_CYCLES) <= limits.multiprocessors else 0


def _is_full(jobs: Sequence[Job], limits: Limits) -> bool:
    return _lone_blocks(jobs, limits) > _NEARLY_ALL * limits.multiprocessors


def move_to_idle_launch(sets: list[list[Job]], job: Job, limits: Limits) -> None:
    """To the first before the last in which its blocks get multiprocessors of their own."""
    first = next(index for index, jobs in enumerate(sets) if job in jobs)
    sets[first].remove(job)
    fitting = (
        jobs
        for jobs in sets[first:-1]
        if job.blocks + _blocks(jobs) <= limits.multiprocessors and can_join(jobs, job)
    )
    next(fitting, sets[first]).append(job)


def defer_from_full_launches(sets: list[list[Job]], jobs: Sequence[Job], limits: Limits) -> None:
    """Short blocks would run after the long ones there, so they move to a later launch."""
    full = [index for index, each in enumerate(sets) if _is_full(each, limits)]
    waits = dependencies(jobs) if full else []
    place = {job: index for index, each in enumerate(sets) for job in each}
    for index in reversed(full):
        # A single block stays. The update's is one, and later launches read its result early.
        most = max(1, limits.multiprocessors - _blocks(sets[index], _LONG_CYCLES))
        for job in [j for j in sets[index] if j.block_cycles <= _LONG_CYCLES and j.blocks > most]:
            number = jobs.index(job)
            followers = (
                place[other]
                for other, own in zip(jobs, waits, strict=True)
                if number in own or other.placement == "last"
            )
            for later in reversed(range(index + 1, min(followers, default=len(sets)))):
                if later not in full and job.cluster == 1 and can_join(sets[later], job):
                    sets[index].remove(job)
                    sets[later].append(job)
                    place[job] = later
                    break


def bytes_to_spread(jobs: Sequence[Job], limits: Limits) -> int:
    """Over half of an SM's shared memory, to keep two long blocks off one SM while another idles.

    They would pair up if they start early, on those that come free first; or if short blocks
    follow. Those then run one at a time, which pays if they are few.
    """
    blocks, count = _blocks(jobs), limits.multiprocessors
    if blocks <= count:
        spreads = limits.overlaps_launches and _blocks(jobs, _TINY_CYCLES) > 0
    elif lone := _lone_blocks(jobs, limits):
        idle_cycles = (count - lone) * max(job.block_cycles for job in jobs)
        are_hidden = (blocks - lone) * _SHORT_CYCLES <= idle_cycles
        spreads = blocks <= _MOST_WAVES * count and (are_hidden or _is_full(jobs, limits))
    else:
        spreads = False
    return limits.room_for_each_of(2) + 1 if spreads else 0


def would_crowd(jobs: Sequence[Job], limits: Limits) -> bool:
    """Whether long blocks could have a multiprocessor each, but must leave room for short ones."""
    has_both = 0 < _blocks(jobs, _LONG_CYCLES) <= limits.multiprocessors < _blocks(jobs)
    return has_both and not bytes_to_spread(jobs, limits)
