"""A convolution's jobs: implicit GEMM, or whichever of its other kernels seems faster."""

import math
from collections.abc import Iterable
from dataclasses import replace

from hotloop._backends.cuda import tiling
from hotloop._backends.cuda.job import Candidate, Job
from hotloop._backends.cuda.limits import most_terms
from hotloop._backends.cuda.lowering import few_channels, halos, persistent, pooling
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.dense import tile_place, tiled_job
from hotloop._backends.cuda.lowering.gradients import gradient_sink
from hotloop._backends.cuda.lowering.operands import InMemory, row_count
from hotloop._backends.cuda.lowering.row_loop import call_convolution, walk_type
from hotloop._backends.cuda.rows import has_whole_pieces, stride
from hotloop._graph import ops
from hotloop._graph.window import Window

_HEADER = "convolution.cuh"


def phases_of(window: Window) -> tuple[int, int]:
    """An input gradient's `Phase::kPhases` and `Phase::kPositions`."""
    axes = window.y, window.x
    phases = math.prod(min(axis.stride, axis.size) for axis in axes)
    return phases, math.prod(math.ceil(axis.size / axis.stride) for axis in axes)


def _most_taps_a_phase(window: Window) -> int:
    """They lie `AxisPhase::kTapStep` apart."""
    axes = window.y, window.x
    return math.prod(math.ceil(a.kernel * math.gcd(a.stride, a.dilation) / a.stride) for a in axes)


def _fastest(candidates: Iterable[Candidate | None], cycles: float) -> Candidate | None:
    """The one that beats implicit GEMM's `cycles` and the others, if any."""
    chosen = None
    for each in filter(None, candidates):
        chosen = each if each.plan.beats(cycles + each.saved_cycles) else chosen
        cycles = min(cycles, each.plan.cycles - each.saved_cycles)
    return chosen


def convolve(context: Context, op: ops.Fused) -> Job:
    """Any job has implicit GEMM's tiling, which `tune` starts from."""
    producer = op.producer
    assert isinstance(producer, ops.Convolution)
    (source, result), weight, window = producer.tensors, producer.weight, producer.window
    is_forward, columns = isinstance(producer, ops.Convolve), stride(result.width)
    phases, positions = (1, result.pixels) if is_forward else phases_of(window)
    channels = context.layout.placements[weight].channels if is_forward else stride(source.width)
    depth = stride(math.ceil(window.taps / phases * channels))  # on average
    pixels = context.tiled_matrix_rows(result.rows, result.pixels)
    shape = tiling.MatmulShape(
        pixels, columns, depth, (True, is_forward), has_whole_pieces=has_whole_pieces(weight)
    )
    tile, part_depth = context.choose_tile(shape)
    if not is_forward:
        tile = tile.for_depth(_most_taps_a_phase(window) * stride(source.width))
    images = math.ceil(pixels / result.pixels)
    others = [few_channels.convolve(context, op, images)]
    if window.taps * stride(source.width) <= most_terms(context.precision):  # in one running sum
        pool = pooling.pooling_after(context, op)  # which these take in, and so save its pass
        saved = pooling.pass_cycles(context, result) if pool else 0
        given = context, op, pool, images
        pooled = filter(None, [halos.convolve(*given), *persistent.convolve(*given)])
        others += (each._replace(saved_cycles=saved) for each in pooled)
    if other := _fastest(others, tiling.cycles(tile, part_depth, shape, context.limits)):
        return replace(other.lower(), tiling=tile)
    job = tiled_job(op, _HEADER, tile, shape, part_depth)
    place = tile_place(tile, context.matrix_rows(result.rows) * positions, columns)
    place = replace(place, parts=phases * place.parts)
    function = "convolve" if is_forward else "convolve_input_gradient"
    template = [tile, walk_type(window, not is_forward)]
    return call_convolution(context, job, place, op, function, template)


def weight_gradient(
    context: Context, op: ops.ConvolveWeightGradient, unpool: ops.Fused | None = None
) -> Job:
    """It may also cover `unpool`, which writes the output gradient for it alone."""
    weight, pixels = op.output.parameter, context.matrix_rows(op.grad.rows, op.grad.pixels)
    placement = context.layout.placements[weight]
    sizes = op.grad.width, placement.inputs, pixels
    shape = tiling.MatmulShape(
        *sizes, (False, False), can_be_cut=True, has_whole_pieces=has_whole_pieces(weight)
    )
    tile, part_pixels = context.choose_tile(shape)
    others = [few_channels.weight_gradient(context, op), halos.weight_gradient(context, op)]
    others += persistent.weight_gradient(context, op, unpool)
    if other := _fastest(others, tiling.cycles(tile, part_pixels, shape, context.limits)):
        return replace(other.lower(), tiling=tile)
    job, parts = tiled_job(op, _HEADER, tile, shape, part_pixels), math.ceil(pixels / part_pixels)
    job.blocks = parts * tile.tiles(shape)
    sink, name = gradient_sink(context, job, op, op.output, parts), InMemory(context, job)
    template = [tile, walk_type(op.window, is_gradient=False), placement.channels]
    counts = row_count(op.grad.rows), job.argument("int", part_pixels)
    arguments = "block", *counts, name(op.input), name(op.grad), sink
    return job.calling("convolve_weight_gradient", template, *arguments)
