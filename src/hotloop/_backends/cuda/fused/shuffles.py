"""A `Take` as moves between a warp's registers.

Four lanes share a row, and lane t holds the columns 16 * fragment + 4 * t + element. So a slice or
a join at a multiple of 16 only renames registers, and any other has to shuffle them.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hotloop._graph import ops
from hotloop._graph.takes import input_starts
from hotloop._graph.values import FrozenArray

_LANES = 4
_OWN_LANES = 0x3210
# A larger table is too much code in any case.
_MOST_INDICES = 1 << 13


class Pull(NamedTuple):
    """Each lane reads a register of an input, from the lane that its hex digit of `lanes` names."""

    input: int
    fragment: int
    element: int
    lanes: int


class Move(NamedTuple):
    """What is pulled goes to a register of the output, in the lanes that have a bit in `mask`."""

    pull: Pull
    fragment: int
    element: int
    mask: int
    is_first: bool  # or else it is combined with what is there


def moves(op: ops.Take) -> tuple[Move, ...]:
    return _moves(op.indices, tuple(input_starts(op)))


def take_instructions(op: ops.Take) -> int:
    """Roughly, for a lane's two rows."""
    if (size := op.indices.array.size) > _MOST_INDICES:
        return 2 * size
    shuffles = {move.pull for move in moves(op) if move.pull.lanes != _OWN_LANES}
    return 4 * len(shuffles) + 2 * sum(m.mask != 0xF or not m.is_first for m in moves(op))


@functools.lru_cache(maxsize=256)
def _moves(indices: FrozenArray, starts: tuple[int, ...]) -> tuple[Move, ...]:
    table = np.pad(indices.array, [(0, 0), (0, -indices.array.shape[1] % 16)], constant_values=-1)
    inputs = np.searchsorted(starts, table, side="right") - 1
    places = np.stack([inputs, table - np.array(starts)[inputs]], axis=-1)
    by_register = places.reshape(len(table), -1, _LANES, 4, 2).transpose(0, 1, 3, 2, 4).tolist()
    return tuple(
        Move(pull, fragment, element, mask, term == 0)
        for term, fragments in enumerate(by_register)
        for fragment, elements in enumerate(fragments)
        for element, wanted in enumerate(elements)
        for pull, mask in _pulls(wanted)
    )


def _pulls(wanted: list[list[int]]) -> Iterator[tuple[Pull, int]]:
    """One for each register that the lanes want. Each wants an input's column, or has input -1."""
    by_register: dict[tuple[int, int, int], dict[int, int]] = {}
    for lane, (position, column) in enumerate(wanted):
        if position >= 0:
            by_register.setdefault((position, column // 16, column % 4), {})[lane] = column // 4 % 4
    for register, sources in by_register.items():
        lanes = sum(sources.get(lane, lane) << 4 * lane for lane in range(_LANES))
        yield Pull(*register, lanes), sum(1 << lane for lane in sources)
