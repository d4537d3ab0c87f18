"""Where the CPU keeps what it needs to orthogonalize one weight's direction."""

from typing import NamedTuple

from hotloop._backends.cpu.machine import CACHE_LINE, Target
from hotloop._backends.layout import Layout
from hotloop._backends.memory import round_up
from hotloop._graph.orthogonal import matrix_shape
from hotloop._graph.values import Parameter


class OrthogonalBuffers(NamedTuple):
    """Offsets in the reduction buffer, in bytes."""

    sums: range  # each partition's: two float64, and then the weight's rescaling
    directions: int  # in the weight's layout
    held: tuple[int, int]  # a step reads one, and writes the other
    gram: int
    polynomial: int
    end: int


def lay_out(
    parameter: Parameter, start: int, layout: Layout, target: Target, partitions: int
) -> OrthogonalBuffers:
    (short, long), grain = sorted(matrix_shape(parameter)), 2 * CACHE_LINE
    sums = range(start, start + partitions * grain, grain)
    stored, stride = len(layout.spans([parameter])[0]), target.stride(short)
    offsets = [sums.stop]
    for size in (stored, long * stride, long * stride, short * stride, short * stride):
        offsets.append(offsets[-1] + round_up(size * target.itemsize, grain))
    directions, first, second, gram, polynomial, end = offsets
    return OrthogonalBuffers(sums, directions, (first, second), gram, polynomial, end)
