"""From a `Take`'s indices to the pieces that the kernels of `take.py` read."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotloop._backends.cpu.kernel import Arguments
from hotloop._backends.cpu.machine import Target
from hotloop._backends.cpu.sums import is_long
from hotloop._backends.cpu.take import Access, Combination, Reader
from hotloop._backends.layout import Layout
from hotloop._graph import ops
from hotloop._graph.takes import input_starts, unit_size
from hotloop._graph.values import Gradient, Parameter, Tensor

Integers = NDArray[np.int64]
Table = tuple[Reader, Arguments]

# A gather takes about as long as one plain load for every so many lanes, and one more.
_LANES_PER_LOAD = 4


class _Entries(NamedTuple):
    """One for each index that is not -1, in the order of the groups and then of the lanes."""

    groups: Integers  # the result's vector * terms + the term
    lanes: Integers
    inputs: Integers
    offsets: Integers  # in the input's unit


def inputs_of(op: ops.Take, addresses: Sequence[int], target: Target) -> Integers:
    rows = []
    for value, address in zip(op.inputs, addresses, strict=True):
        if op.unit == "all":
            rows.append((address, 0, 0))
        else:
            assert isinstance(value, Tensor)
            pixel_step = target.stride(value.width) if op.unit == "pixel" else 0
            rows.append((address, target.row_stride(value), pixel_step))
    return np.array(rows, np.int64)


def table_of(op: ops.Take, layout: Layout, target: Target) -> Table:
    terms, arguments = len(op.indices.array), Arguments()
    if isinstance(op.output, Gradient):
        placement = layout.placements[op.output.parameter]
        places, size = placement.offsets(op.output.parameter), placement.size
    else:
        width, padded = op.output.width, target.padded(op.output.width)
        pixels, columns = np.divmod(np.arange(unit_size(op.output, op.unit)), width)
        places, size = pixels * padded + columns, len(pixels) // width * padded
        vectors = padded // target.lanes
        arguments["pixel_vectors"] = vectors * (op.unit != "pixel")
        arguments["row_vectors"] = vectors * op.output.pixels * (op.unit == "all")
    access, groups, pieces = _pieces(_entries(op, places, layout, target), len(op.inputs), target)
    starts = np.searchsorted(groups, np.arange(math.ceil(size / target.lanes) + 1) * terms)
    summing: Combination = "long sum" if is_long(terms, target) else "sum"
    combination: Combination = "max" if op.is_max else "move" if terms == 1 else summing
    return Reader(access, combination), arguments | {"starts": starts, "pieces": pieces}


def _offsets(value: Tensor | Parameter, unit: str, layout: Layout, target: Target) -> Integers:
    """Of each of its values in a unit."""
    if isinstance(value, Parameter):
        return layout.placements[value].offsets(value)
    pixels, columns = np.divmod(np.arange(unit_size(value, unit)), value.width)
    rows, pixels = np.divmod(pixels, value.pixels)
    offsets = rows * target.row_stride(value) + pixels * target.stride(value.width) + columns
    return np.asarray(offsets)


def _entries(op: ops.Take, places: Integers, layout: Layout, target: Target) -> _Entries:
    indices = op.indices.array
    terms, values = np.nonzero(indices >= 0)
    vectors, lanes = np.divmod(places[values], target.lanes)
    groups = vectors * len(indices) + terms
    order = np.argsort(groups * target.lanes + lanes, kind="stable")
    numbers = indices[terms, values][order]
    inputs = np.searchsorted(input_starts(op), numbers, side="right") - 1
    offsets = np.concatenate([_offsets(value, op.unit, layout, target) for value in op.inputs])
    return _Entries(groups[order], lanes[order], inputs, offsets[numbers])


def _pieces(entries: _Entries, inputs: int, target: Target) -> tuple[Access, Integers, Integers]:
    """The quickest access; and with it, each piece's group and its row of the table."""
    groups, lanes, _, offsets = entries
    keys = groups * inputs + entries.inputs
    origins: dict[Access, Integers] = {"run": offsets - lanes, "repeat": offsets}
    is_first = {
        access: (np.diff(keys, prepend=-1) != 0) | (np.diff(origin, prepend=0) != 0)
        for access, origin in origins.items()
    }
    access = min(is_first, key=lambda each: int(is_first[each].sum()))
    distinct, piece_of = np.unique(keys, return_inverse=True)
    if len(distinct) * (1 + target.lanes / _LANES_PER_LOAD) < is_first[access].sum():
        access, lane_offsets = "gather", np.zeros((len(distinct), target.lanes), np.int64)
        lane_offsets[piece_of, lanes] = offsets
    else:
        distinct, piece_of = keys[is_first[access]], np.cumsum(is_first[access]) - 1
        lane_offsets = origins[access][is_first[access]]
    masks = np.bincount(piece_of, 1 << lanes, len(distinct)).astype(np.int64)
    return access, distinct // inputs, np.column_stack([distinct % inputs, masks, lane_offsets])
