"""The jobs of wide_groups.cuh."""

import math
from dataclasses import dataclass, replace

from hotloop._backends.cuda import tiling
from hotloop._backends.cuda.job import Job
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.dense import tiled_job
from hotloop._backends.cuda.lowering.gradients import gradient_sink
from hotloop._backends.cuda.lowering.operands import InMemory, row_count
from hotloop._backends.cuda.lowering.row_loop import Place, call_with_epilogue, walk_type
from hotloop._graph import ops

_HEADER = "wide_groups.cuh"


@dataclass(frozen=True)
class _GroupPlace(Place):
    groups: int

    @property
    def blocks(self) -> int:
        return self.parts * self.groups * math.ceil(self.vec4s // self.groups / self.across)

    @property
    def type(self) -> str:
        return f"GroupPlace<{self.across}, {self.vec4s}, {self.groups}>"


def suit(op: ops.Convolution | ops.ConvolveWeightGradient) -> bool:
    """Whether each group's channels start at a place from which 16 bytes can be copied."""
    return all(tensor.width % (8 * op.groups) == 0 for tensor in op.tensors)


def convolve(context: Context, op: ops.Fused) -> Job:
    producer = op.producer
    assert isinstance(producer, ops.Convolution)
    (source, result), window, groups = producer.tensors, producer.window, producer.groups
    is_forward, weight = isinstance(producer, ops.Convolve), producer.weight
    phases, positions = 1, result.pixels
    if not is_forward:  # as `Phase` counts them
        phases = math.prod(min(a.stride, a.size) for a in (window.y, window.x))
        positions = math.prod(math.ceil(a.size / a.stride) for a in (window.y, window.x))
    depth = source.width // groups
    # The groups fill the GPU as more rows would.
    rows = groups * context.tiled_matrix_rows(result.rows, result.pixels)
    usual_depth = math.ceil(window.taps / phases) * depth
    shape = tiling.MatmulShape(rows, result.width // groups, usual_depth, (True, is_forward))
    tile, part_depth = context.choose_tile(shape)
    tile = tile.for_depth(window.taps * depth)
    job = tiled_job(op, _HEADER, tile, shape, part_depth)
    parts = phases * math.ceil(context.matrix_rows(result.rows, positions) / tile.rows)
    place = _GroupPlace(tile.columns // 4, result.width // 4, parts, groups)
    sizes = weight.outputs // groups, weight.channels
    template = [tile, walk_type(window, not is_forward), *sizes, is_forward]
    name = InMemory(context, job)
    arguments = "place", row_count(result.rows), name(source), name.weight(weight)
    return call_with_epilogue(
        context, job, place, op.epilogue, "convolve_groups", template, *arguments
    )


def weight_gradient(context: Context, op: ops.ConvolveWeightGradient) -> Job:
    weight, pixels = op.output.parameter, context.matrix_rows(op.grad.rows, op.grad.pixels)
    outputs, inputs = weight.outputs // op.groups, weight.taps * weight.channels
    shape = tiling.MatmulShape(outputs, inputs, pixels, (False, False), can_be_cut=True)
    share = math.ceil(context.limits.multiprocessors / op.groups)
    limits = replace(context.limits, multiprocessors=share)
    tile, part_pixels = tiling.choose(shape, context.unit, limits, context.wanted_tile)
    job, parts = tiled_job(op, _HEADER, tile, shape, part_pixels), math.ceil(pixels / part_pixels)
    job.blocks = parts * op.groups * tile.tiles(shape)
    sink, name = gradient_sink(context, job, op, op.output, parts), InMemory(context, job)
    template = [tile, walk_type(op.window, is_gradient=False), outputs, weight.channels]
    counts = row_count(op.grad.rows), job.argument("int", part_pixels)
    arguments = "block", *counts, name(op.input), name(op.grad), sink
    return job.calling("groups_weight_gradient", template, *arguments)
