"""The jobs of wide_groups.cuh."""

import math
from dataclasses import dataclass, replace

from hotloop._backends.cuda import tiling
from hotloop._backends.cuda.job import Job
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.convolution import phases_of
from hotloop._backends.cuda.lowering.dense import tiled_job
from hotloop._backends.cuda.lowering.gradients import gradient_sink
from hotloop._backends.cuda.lowering.operands import InMemory, row_count
from hotloop._backends.cuda.lowering.row_loop import Place, call_with_epilogue, walk_type
from hotloop._graph import ops
from hotloop._graph.values import Parameter

_HEADER = "wide_groups.cuh"
_BUNDLE_WIDTH = 64


@dataclass(frozen=True)
class _BundlePlace(Place):
    bundles: int

    @property
    def blocks(self) -> int:
        return self.parts * self.bundles * math.ceil(self.vec4s // self.bundles / self.across)

    @property
    def type(self) -> str:
        return f"BundlePlace<{self.across}, {self.vec4s}, {self.bundles}>"


def suit(op: ops.Convolution | ops.ConvolveWeightGradient) -> bool:
    """Whether each group's channels start at a place from which 16 bytes can be copied."""
    return all(tensor.width % (8 * op.groups) == 0 for tensor in op.tensors)


def _bundles(context: Context, weight: Parameter, groups: int) -> tuple[int, str]:
    """Their number and their type. Only tensor cores have arithmetic to spare for the zeros."""
    sizes = weight.outputs // groups, weight.channels
    most = _BUNDLE_WIDTH // max(sizes) if context.is_rounded else 1
    size = max((each for each in range(1, most + 1) if groups % each == 0), default=1)
    return groups // size, f"Bundle<{size}, {sizes[0]}, {sizes[1]}>"


def convolve(context: Context, op: ops.Fused) -> Job:
    producer = op.producer
    assert isinstance(producer, ops.Convolution)
    (source, result), window = producer.tensors, producer.window
    is_forward, weight = isinstance(producer, ops.Convolve), producer.weight
    phases, positions = (1, result.pixels) if is_forward else phases_of(window)
    bundles, bundle = _bundles(context, weight, producer.groups)
    depth = source.width // bundles
    # The bundles fill the GPU as more rows would.
    rows = bundles * context.tiled_matrix_rows(result.rows, result.pixels)
    usual_depth = math.ceil(window.taps / phases) * depth
    shape = tiling.MatmulShape(rows, result.width // bundles, usual_depth, (True, is_forward))
    tile, part_depth = context.choose_tile(shape)
    tile = tile.for_depth(window.taps * depth)
    job = tiled_job(op, _HEADER, tile, shape, part_depth)
    parts = phases * math.ceil(context.matrix_rows(result.rows, positions) / tile.rows)
    place = _BundlePlace(tile.columns // 4, result.width // 4, parts, bundles)
    template = [tile, walk_type(window, not is_forward), bundle, is_forward]
    name = InMemory(context, job)
    arguments = "place", row_count(result.rows), name(source), name.weight(weight)
    return call_with_epilogue(
        context, job, place, op.epilogue, "convolve_groups", template, *arguments
    )


def weight_gradient(context: Context, op: ops.ConvolveWeightGradient) -> Job:
    weight, pixels = op.output.parameter, context.matrix_rows(op.grad.rows, op.grad.pixels)
    bundles, bundle = _bundles(context, weight, op.groups)
    outputs, inputs = weight.outputs // bundles, weight.taps * op.input.width // bundles
    shape = tiling.MatmulShape(outputs, inputs, pixels, (False, False), can_be_cut=True)
    share = max(1, context.limits.multiprocessors // bundles)
    limits = replace(context.limits, multiprocessors=share)
    tile, part_pixels = tiling.choose(shape, context.unit, limits, context.wanted_tile)
    job, parts = tiled_job(op, _HEADER, tile, shape, part_pixels), math.ceil(pixels / part_pixels)
    job.blocks = parts * bundles * tile.tiles(shape)
    sink, name = gradient_sink(context, job, op, op.output, parts), InMemory(context, job)
    template = [tile, walk_type(op.window, is_gradient=False), bundle]
    counts = row_count(op.grad.rows), job.argument("int", part_pixels)
    arguments = "block", *counts, name(op.input), name(op.grad), sink
    return job.calling("groups_weight_gradient", template, *arguments)
