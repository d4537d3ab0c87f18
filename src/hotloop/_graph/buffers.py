"""Buffer planning: values whose lifetimes do not overlap share memory."""

import bisect
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

_ALIGNMENT = 512  # of a value within its slot


class Place(NamedTuple):
    """A range of bytes."""

    slot: int
    start: int
    stop: int


@dataclass(frozen=True)
class BufferPlan:
    slot_bytes: tuple[int, ...]  # each is allocated alone, so that tests can fence it
    places: Mapping[Hashable, Place]

    @property
    def nbytes(self) -> int:
        return sum(self.slot_bytes)


def plan_buffers(
    timeline: Sequence[Collection[Hashable]],
    sizes: Mapping[Hashable, int],
    lasting: Collection[Hashable],
    *,
    equal_sizes_only: bool = False,
) -> BufferPlan:
    """Place each value in `sizes`. `timeline` lists, in order, what is in use together.

    The largest goes first, and of equals the one that lives latest. Each goes into the tightest gap
    that is free for all of its life, or else into a new slot. A lasting value shares with nothing,
    since stages can run in any order.
    """
    lives: dict[Hashable, tuple[int, int]] = {}
    always = 0, len(timeline)
    for index, in_use in enumerate(timeline):
        for value in filter(sizes.__contains__, in_use):
            lives[value] = always if value in lasting else (lives.get(value, (index,))[0], index)
    # The slots lie in one range of addresses, each between two bytes that are always taken.
    taken = np.empty((1 + 2 * len(lives), 4), np.int64)
    taken[0], count, bases = (-1, 0, *always), 1, [0]
    slot_bytes: list[int] = []
    places, first_usable = {}, 0
    for value in sorted(lives, key=lambda value: (-sizes[value], -lives[value][1])):
        size, (first, last) = sizes[value], lives[value]
        if equal_sizes_only and slot_bytes and size != slot_bytes[-1]:
            first_usable = len(slot_bytes)
        live = taken[:count][(taken[:count, 2] <= last) & (taken[:count, 3] >= first)]
        live = live[np.argsort(live[:, 0], kind="stable")]
        starts = _aligned(np.maximum.accumulate(live[:-1, 1]))
        room = live[1:, 0] - starts
        fitting = np.flatnonzero((room >= max(size, 1)) & (starts >= bases[first_usable]))
        start = int(starts[fitting[room[fitting].argmin()]]) if len(fitting) else bases[-1]
        if not len(fitting):
            taken[count], count = (start + size, start + size + 1, *always), count + 1
            slot_bytes.append(size)
            bases.append(_aligned(start + size + 1))
        taken[count], count = (start, start + size, first, last), count + 1
        slot = bisect.bisect_right(bases, start) - 1
        places[value] = Place(slot, start - bases[slot], start - bases[slot] + size)
    return BufferPlan(tuple(slot_bytes), places)


def _aligned(address: Any) -> Any:
    return address + -address % _ALIGNMENT
