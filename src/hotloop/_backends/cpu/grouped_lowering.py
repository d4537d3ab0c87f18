"""The kernel calls of a convolution with several groups."""

import math
from collections.abc import Iterator

from hotloop._backends.cpu import grouped
from hotloop._backends.cpu.addresses import Addresses
from hotloop._backends.cpu.geometry import Geometry
from hotloop._backends.cpu.kernel import Arguments, Call
from hotloop._backends.cpu.pointwise import Pointwise
from hotloop._backends.cpu.sums import is_long
from hotloop._backends.cpu.windows import most_taps, walk_arguments
from hotloop._graph import ops

_MOST_SUMS = 8  # in registers, which is enough to hide the latency of an FMA
_SPAN_BYTES = 16 << 10


def convolve(
    at: Addresses, op: ops.Convolution, epilogue: Pointwise, its_arguments: Arguments
) -> Iterator[Call]:
    (source, result), target, taps = op.tensors, at.plan.target, op.window.taps
    share, depth = result.width // op.groups, source.width // op.groups
    is_gradient = isinstance(op, ops.ConvolveInputGradient)
    weight = at.weight(op.weight) | {"share": share, "depth": depth}
    if is_gradient and (share, depth) != (1, 1):
        sizes = {"groups": op.groups, "taps": taps, "transposed_inputs": taps * depth}
        yield grouped.TransposeGroups(), weight | sizes
        weight |= {
            "weight": weight["scratch"],
            "weight_inputs": taps * depth,
            "panel": target.lanes,
        }
    arguments = its_arguments | at.input(source) | weight | walk_arguments(op.window, is_gradient)
    arguments["span"] = target.lanes * max(
        1, _SPAN_BYTES // (taps * depth * target.lanes * target.itemsize)
    )
    rows = min(at.rows(op).chunk_rows, math.ceil(at.rows(op).capacity / at.plan.partitions))
    height = math.ceil(rows / math.ceil(rows / _MOST_SUMS))
    reader = grouped.Reader.suited_to(share, depth, target.lanes)
    long = is_long(most_taps(arguments) * depth, target)
    yield grouped.Convolve(reader, height, epilogue, long), arguments


def weight_gradient(
    at: Addresses, op: ops.ConvolveWeightGradient, geometry: Geometry
) -> Iterator[Call]:
    target, share, depth = at.plan.target, op.grad.width // op.groups, geometry.depth
    reader = grouped.Reader.suited_to(share, depth, target.lanes)
    height = reader.unrolled_depth or max(n for n in range(1, _MOST_SUMS + 1) if depth % n == 0)
    vectors = target.panel(op.grad.width) // target.lanes if height <= 2 else 1
    count = (
        target.padded(op.grad.width) // (vectors * target.lanes) * geometry.taps * depth // height
    )
    tiles = at.own(range(count), 1) if at.rows(op).is_whole else range(count)
    arguments = at.operands(op.grad, grad=op.grad) | at.input(op.input)
    arguments |= at.weight(op.output.parameter) | geometry.weight_gradient(op.grad)
    arguments |= {"share": share, "first_tile": tiles.start, "last_tile": tiles.stop}
    lengths = is_long(op.window.x.outputs, target), at.is_long(op.output)
    if tiles:
        kernel = grouped.WeightGradient(reader, height, vectors, *lengths)
        yield kernel, arguments | at.gradient(op, op.output)
