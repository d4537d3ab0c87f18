"""The kernel calls of the ops that work on images."""

import math
from collections.abc import Iterator

import numpy as np

from hotloop._backends.cpu import convolution, images, pooling
from hotloop._backends.cpu.addresses import Addresses
from hotloop._backends.cpu.geometry import Geometry, unrolled
from hotloop._backends.cpu.kernel import Arguments, Call
from hotloop._backends.cpu.pointwise import Pointwise
from hotloop._backends.cpu.sums import is_long
from hotloop._backends.cpu.windows import known_counts, most_taps, walk_arguments
from hotloop._backends.records import COUNTERS, field_offset
from hotloop._graph import ops, random


def gather(at: Addresses, op: ops.Gather, epilogue: Pointwise) -> Call:
    across = op.output.shape[-1] if op.augment else op.output.pixels
    sizes: Arguments = {"down": op.output.pixels // across, "across": across}
    how, arguments = random.Augmentation.of(op.augment), at.source(op.source) | sizes
    if how.views:
        arguments["views"] = at.source(random.VIEWS)["source"]
    if how.alternating_flip:
        arguments["epoch"] = at.storage.counters.address + field_offset(COUNTERS, "epoch")
    if how.jitters:
        padded = at.plan.target.padded(op.output.width)
        table = how.colours(op.levels, op.output.width, padded)
        arguments |= {
            "colours": table.astype(at.storage.parameters.dtype),
            "colours_stride": padded,
        }
    how = how._replace(brightness=how.jitters, contrast=0)  # so that any amounts share the code
    return images.GatherImages(op.dtype == "uint8", how, epilogue), arguments


def reorder(at: Addresses, op: ops.Reorder, epilogue: Pointwise) -> Call:
    kind = images.Flatten if op.output.pixels == 1 else images.Unflatten
    return kind(epilogue), at.input(op.input)


def pool(at: Addresses, op: ops.Pooling, epilogue: Pointwise) -> Call:
    is_gradient = isinstance(op, ops.MaxPoolGradient | ops.AveragePoolGradient)
    arguments = at.input(op.tensors[0]) | walk_arguments(op.window, is_gradient)
    common = epilogue, known_counts(arguments)
    if isinstance(op, ops.MaxPool | ops.AveragePool):
        arguments |= at.numbered("vector", op.vectors)
    if isinstance(op, ops.MaxPool):
        arguments |= {"choices": at.of(op.output_choices)} if op.output_choices else {}
        return pooling.MaxPool(*common, op.formula, bool(op.output_choices)), arguments
    long = is_long(most_taps(arguments), at.plan.target)
    if isinstance(op, ops.MaxPoolGradient):
        return pooling.MaxPoolGradient(*common, long), arguments | {"choices": at.of(op.choices)}
    for name, axis in (("y", op.window.y), ("x", op.window.x)):
        divisors = [axis.divisor(output, op.counts_padding) for output in range(axis.outputs)]
        arguments[f"{name}_divisors"] = np.array(divisors, at.storage.parameters.dtype)
    if isinstance(op, ops.AveragePool):
        return pooling.AveragePool(*common, op.formula, long), arguments
    return pooling.AveragePoolGradient(*common), arguments


def pack(at: Addresses, geometry: Geometry) -> Iterator[Call]:
    if geometry.is_packed:
        arguments = at.operands(geometry.image, input=geometry.image) | geometry.pack()
        yield convolution.Pack(), arguments | {"scratch": at.workspace.scratch.address}


def convolve(
    at: Addresses, op: ops.Matmul | ops.Convolution, geometry: Geometry, epilogue: Pointwise
) -> Call:
    """Forward, it reads what `pack` has left."""
    left, target = op.tensors[0], at.plan.target
    arguments, panel = at.input(left) | at.weight(op.weight), target.panel(op.output.width)
    rows = min(at.rows(op).chunk_rows, math.ceil(at.rows(op).capacity / at.plan.partitions))
    common = panel, convolution.even_tiles(rows, panel // target.lanes)[0][0], epilogue
    if isinstance(op, ops.Dense | ops.Convolve):
        arguments |= geometry.forward()
        long = is_long(most_taps(arguments) * geometry.depth, target)
        kernel = convolution.Convolve(*common, geometry.is_packed, unrolled(geometry.depth), long)
        return kernel, arguments
    depth = left.width
    arguments |= walk_arguments(geometry.window, is_gradient=True) | {"depth": depth}
    long = is_long(most_taps(arguments) * depth, target)
    kernel = convolution.Convolve(*common, False, unrolled(depth), long, target.panel(depth))
    return kernel, arguments


def weight_gradient(at: Addresses, op: ops.WeightGradient, geometry: Geometry) -> Iterator[Call]:
    target = at.plan.target
    panel = target.panel(op.grad.width)
    heights, counts = zip(
        *convolution.even_tiles(geometry.depth, panel // target.lanes), strict=True
    )
    tiles = range(target.padded(op.grad.width) // panel * sum(counts) * geometry.taps)
    if at.rows(op).is_whole:
        tiles = at.own(tiles, 1)
    arguments = at.operands(op.grad, grad=op.grad) | at.input(op.input)
    arguments |= at.weight(op.output.parameter) | geometry.weight_gradient(op.grad)
    arguments |= {f"tiles{index}": count for index, count in enumerate(counts)}
    arguments |= {"first_tile": tiles.start, "last_tile": tiles.stop}
    if tiles:
        yield from pack(at, geometry)
        has_long_pixel_rows = is_long(geometry.window.x.outputs, target)
        options = geometry.is_packed, geometry.rows_are_innermost, has_long_pixel_rows
        kernel = convolution.ConvolveWeightGradient(panel, heights, *options, at.is_long(op.output))
        yield kernel, arguments | at.gradient(op, op.output)
