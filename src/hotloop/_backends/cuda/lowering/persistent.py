"""Convolutions in half precision on Hopper, whose blocks each keep a multiprocessor to the end."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from hotloop._backends.cuda import batch_tiles, halos, narrow_gradient
from hotloop._backends.cuda.job import Candidate, Job, TensorMap, job_for
from hotloop._backends.cuda.limits import WARP, enough_parts, most_terms
from hotloop._backends.cuda.lowering import pooling
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.gradients import gradient_parts
from hotloop._backends.cuda.lowering.operands import InMemory, row_count
from hotloop._backends.cuda.lowering.row_loop import (
    MOST_UNROLLED_COST,
    Place,
    call_with_epilogue,
    prefetch_function,
    tiles_type,
    walk_type,
)
from hotloop._backends.cuda.rows import has_whole_pieces, stride
from hotloop._graph import ops
from hotloop._graph.values import FrozenArray, Parameter, Tensor, is_vector

_LOADS_IN_FLIGHT = 16  # of a thread's epilogue


@dataclass(frozen=True)
class _BatchTilePlace(Place):
    cluster: int

    @property
    def type(self) -> str:
        return f"BatchTilePlace<{self.across}, {self.vec4s}, {self.cluster}>"


def _may_persist(context: Context, weight: Parameter) -> bool:
    is_free = context.is_half and context.limits.has_warpgroups and not context.wanted_tile
    return is_free and has_whole_pieces(weight)


def _alone(job: Job, threads: int, shared_bytes: int, cycles: float) -> Job:
    job.run_alone(threads)
    job.shared_bytes, job.block_cycles = shared_bytes, cycles
    return job


def _in_batch_tiles(job: Job, plan: batch_tiles.BatchPlan) -> Job:
    job.title += f" in 128x{plan.pipeline.boxes * batch_tiles.BOX} tiles along the batch"
    job.cluster, job.early_reads = plan.pipeline.cluster, []
    return _alone(job, batch_tiles.CONSUMERS + WARP, plan.shared_bytes, plan.cycles)


def _image_map(context: Context, job: Job, image: Tensor) -> str:
    assert image in context.rounded_tensors
    shape = TensorMap(stride(image.width), image.pixels, context.matrix_rows(image.rows))
    return job.tensor_map(shape, image)


def convolve(
    context: Context, op: ops.Fused, pool: ops.Fused | None, images: int
) -> Iterator[Candidate]:
    """The sums are rounded before the epilogue."""
    producer = op.producer
    assert isinstance(producer, ops.Convolution)
    (source, result), window = producer.tensors, producer.window
    stored = (value for value in (pool or op).epilogue.outputs if isinstance(value, Tensor))
    if not (_may_persist(context, producer.weight) and context.rounded_tensors.issuperset(stored)):
        return
    is_gradient = isinstance(producer, ops.ConvolveInputGradient)
    widths = stride(source.width), stride(result.width)
    if plan := halos.plan_stationary(window, is_gradient, images, *widths, context.limits):
        yield Candidate(plan, partial(_with_stationary_weights, context, op, pool, plan))
    matmul = batch_tiles.Matmul(window, is_gradient, 2 if pool else 1, *widths)
    if batch := matmul.plan(images, context.limits):
        yield Candidate(batch, partial(_along_the_batch, context, op, pool, matmul, batch))


def _along_the_batch(
    context: Context,
    op: ops.Fused,
    pool: ops.Fused | None,
    matmul: batch_tiles.Matmul,
    plan: batch_tiles.BatchPlan,
) -> Job:
    producer, epilogue, pipeline = op.producer, (pool or op).epilogue, plan.pipeline
    assert isinstance(producer, ops.Convolution)
    (source, result), weight = producer.tensors, producer.weight
    job = _in_batch_tiles(pooling.joint_job(op, pool, "batch_tiles.cuh"), plan)
    across = pipeline.boxes * batch_tiles.BOX // 4
    # A thread adds half as many rows of a tile to its partial sums as the tile has vec4s across.
    most_iterations = most_terms("float32") // across if epilogue.has_sums else None
    tiles = matmul.schedule(
        pipeline, context.matrix_rows(result.rows), most_iterations, context.limits
    )
    place = _BatchTilePlace(across, stride(result.width) // 4, tiles.shape[1], pipeline.cluster)
    loads = sum(not is_vector(value) for value in epilogue.inputs)
    is_light = loads <= 2 and _LOADS_IN_FLIGHT * epilogue.formula.cost <= MOST_UNROLLED_COST
    is_forward = isinstance(producer, ops.Convolve)
    template = [pipeline, "kStartsEarly", walk_type(producer.window, not is_forward), matmul.side]
    template += [matmul.chunks, is_forward, _LOADS_IN_FLIGHT // (1 if is_light else 2)]
    weight_shape = TensorMap(stride(weight.channels), producer.window.taps, weight.outputs)
    arguments = [
        job.argument("const BatchTile*", FrozenArray(tiles, np.int32)),
        job.argument("int", len(tiles) - 1),
        job.argument("int", place.parts),
        _image_map(context, job, source),
        job.tensor_map(weight_shape, *context.rounded_weights[weight]),
        pooling.choices_of(name := InMemory(context, job), pool),
        prefetch_function(name, epilogue),
    ]
    leading = "convolve_batch_tiles", template, "place", row_count(result.rows)
    return call_with_epilogue(context, job, place, epilogue, *leading, *arguments)


def _with_stationary_weights(
    context: Context, op: ops.Fused, pool: ops.Fused | None, plan: halos.StationaryPlan
) -> Job:
    producer, epilogue, tiles = op.producer, (pool or op).epilogue, plan.spatial_tiles
    assert isinstance(producer, ops.Convolution)
    (source, result), weight = producer.tensors, producer.weight
    job = pooling.joint_job(op, pool, "stationary_halos.cuh")
    job.title += f" in {tiles.down}x{tiles.across} spatial tiles, with stationary weights"
    job.early_reads = [weight]
    _alone(job, halos.WARPGROUPS * halos.WARPGROUP, plan.shared_bytes, plan.cycles)
    groups = tiles.groups(context.matrix_rows(result.rows))
    parts = min(plan.parts, groups)
    if epilogue.has_sums:  # a thread adds 16 rows of a group
        parts = enough_parts(parts, 16 * math.ceil(groups / halos.WARPGROUPS), "float32")
    place = Place(halos.TILE_CHANNELS // 4, stride(result.width) // 4, parts)
    name = InMemory(context, job)
    template = [tiles_type(tiles), "kStartsEarly", bool(pool)]
    template += [not tiles.is_gradient, weight.outputs, stride(weight.channels)]
    arguments = [job.argument("int", parts), name(source), name.weight(weight)]
    arguments += [pooling.choices_of(name, pool), prefetch_function(name, epilogue)]
    leading = "convolve_stationary_halos", template, "place", row_count(result.rows)
    return call_with_epilogue(context, job, place, epilogue, *leading, *arguments)


def weight_gradient(
    context: Context, op: ops.ConvolveWeightGradient, unpool: ops.Fused | None
) -> Iterator[Candidate]:
    """One may also cover `unpool`, which writes the output gradient for it alone."""
    if not _may_persist(context, op.output.parameter):
        return
    images, widths = context.matrix_rows(op.grad.rows), (stride(op.input.width), op.grad.width)
    sizes = op.window, images, *widths, context.precision, context.limits
    if plan := batch_tiles.plan_weight_gradient(*sizes):
        yield Candidate(plan, partial(_gradient_along_the_batch, context, op, plan))
    if narrow := narrow_gradient.plan_weight_gradient(*sizes, is_pooled=bool(unpool)):
        saved = pooling.pass_cycles(context, op.grad) if unpool else 0
        yield Candidate(narrow, partial(_narrow_gradient, context, op, narrow, unpool), saved)


def _gradient_along_the_batch(
    context: Context, op: ops.ConvolveWeightGradient, plan: batch_tiles.GradientPlan
) -> Job:
    job = _in_batch_tiles(job_for(op, "batch_tiles_gradient.cuh", len(plan.tasks)), plan)
    arguments = [
        job.argument("const GradientTask*", FrozenArray(plan.tasks, np.int32)),
        _image_map(context, job, op.grad),
        _image_map(context, job, op.input),
        job.argument("int", plan.copies),
        gradient_parts(context, job, op.output, plan.copies),
    ]
    widths = op.grad.width, stride(op.input.width)
    template = [plan.pipeline, "kStartsEarly", walk_type(op.window, False), *widths]
    rows = row_count(op.grad.rows)
    return job.calling("batch_tiles_weight_gradient", template, "block", rows, *arguments)


def _narrow_gradient(
    context: Context,
    op: ops.ConvolveWeightGradient,
    plan: narrow_gradient.NarrowPlan,
    unpool: ops.Fused | None,
) -> Job:
    job = pooling.joint_job(unpool or op, unpool and op, "narrow_gradient.cuh")
    job.title += f" in {plan.down}x16 spatial tiles of few channels"
    job.blocks = plan.parts * halos.tiles_of(op.grad.width)
    _alone(job, plan.warpgroups * halos.WARPGROUP, plan.shared_bytes, plan.cycles)
    name, pooled = InMemory(context, job), pooling.plain_unpooling(unpool)
    grads = (name(pooled.grad), name(pooled.choices)) if pooled else (name(op.grad), "nullptr")
    parts = gradient_parts(context, job, op.output, plan.parts)
    template = [walk_type(op.window, False), plan.down, plan.columns, bool(pooled)]
    arguments = "block", row_count(op.grad.rows), name(op.input), *grads, parts
    return job.calling("narrow_weight_gradient", template, *arguments)
