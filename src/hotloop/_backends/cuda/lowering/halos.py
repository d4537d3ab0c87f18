"""The jobs of halo.cuh and halo_gradient.cuh, on Hopper's warpgroups or on `mma.sync`."""

import math
from functools import partial

from hotloop._backends.cuda import halos, warp_halos
from hotloop._backends.cuda.job import Candidate, Job, job_for
from hotloop._backends.cuda.lowering import pooling
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.gradients import gradient_parts
from hotloop._backends.cuda.lowering.operands import InMemory, row_count
from hotloop._backends.cuda.lowering.row_loop import (
    Place,
    call_with_epilogue,
    prefetch_function,
    tiles_type,
)
from hotloop._backends.cuda.rows import has_whole_pieces, stride
from hotloop._graph import ops


def convolve(
    context: Context, op: ops.Fused, pool: ops.Fused | None, images: int
) -> Candidate | None:
    producer = op.producer
    assert isinstance(producer, ops.Convolution)
    (source, result), window, limits = producer.tensors, producer.window, context.limits
    if not (context.is_rounded and has_whole_pieces(producer.weight)):
        return None
    planner = halos if limits.has_warpgroups else warp_halos
    sizes = images, source.width, stride(result.width), context.precision
    plan = planner.plan_matmul(window, not isinstance(producer, ops.Convolve), *sizes, limits)
    return plan and Candidate(plan, partial(_convolve, context, op, pool, plan))


def weight_gradient(context: Context, op: ops.ConvolveWeightGradient) -> Candidate | None:
    if not (context.is_rounded and has_whole_pieces(op.output.parameter)):
        return None
    planner = halos if context.limits.has_warpgroups else warp_halos
    sizes = context.matrix_rows(op.grad.rows), op.input.width, op.grad.width, context.precision
    plan = planner.plan_weight_gradient(op.window, *sizes, context.limits)
    return plan and Candidate(plan, partial(_weight_gradient, context, op, plan))


def _header(context: Context, kernel: str) -> str:
    return f"{kernel}_{'warpgroups' if context.limits.has_warpgroups else 'warps'}.cuh"


def _with_halos(job: Job, plan: halos.HaloPlan) -> Job:
    tiles = plan.spatial_tiles
    job.title += f" in {tiles.down}x{tiles.across} spatial tiles with halos"
    job.shared_bytes, job.block_cycles = plan.shared_bytes, plan.block_cycles
    job.threads = plan.threads
    return job


def _convolve(context: Context, op: ops.Fused, pool: ops.Fused | None, plan: halos.HaloPlan) -> Job:
    producer = op.producer
    assert isinstance(producer, ops.Convolution)
    (source, result), weight, epilogue = producer.tensors, producer.weight, (pool or op).epilogue
    job = _with_halos(pooling.joint_job(op, pool, _header(context, "halo")), plan)
    parts = math.ceil(plan.spatial_tiles.groups(context.matrix_rows(result.rows)) / 2)
    place = Place(halos.TILE_CHANNELS // 4, stride(result.width) // 4, parts)
    sizes = [tiles_type(plan.spatial_tiles), context.kind(source)]
    sizes.append(str(isinstance(producer, ops.Convolve)).lower())
    if context.limits.has_warpgroups:
        strategy = f"WarpgroupHalos<{', '.join(sizes)}>"
    else:
        strategy = f"WarpHalos<{', '.join(sizes)}, {plan.slot_bytes // 16}, {plan.bands}>"
    channels, name = context.layout.placements[weight].channels, InMemory(context, job)
    template = [strategy, plan.stages, plan.halos, plan.shared_bytes]
    template += [bool(pool), weight.outputs, channels]
    arguments = ["place", row_count(result.rows), name(source), name.weight(weight)]
    arguments += [pooling.choices_of(name, pool), prefetch_function(name, epilogue)]
    return call_with_epilogue(context, job, place, epilogue, "convolve_halos", template, *arguments)


def _weight_gradient(context: Context, op: ops.ConvolveWeightGradient, plan: halos.HaloPlan) -> Job:
    job = _with_halos(job_for(op, _header(context, "halo_gradient")), plan)
    spatial_tiles = tiles_type(plan.spatial_tiles)
    job.blocks = plan.parts * halos.tiles_of(op.input.width) * halos.tiles_of(op.grad.width)
    job.run_alone(halos.WARPGROUPS * halos.WARPGROUP)
    parts, name = gradient_parts(context, job, op.output, plan.parts), InMemory(context, job)
    arguments = "block", row_count(op.grad.rows), name(op.input), name(op.grad), parts
    if not context.is_half:
        return job.calling("tf32_halo_weight_gradient", [spatial_tiles], *arguments)
    strategy = "WarpgroupGradient" if context.limits.has_warpgroups else "WarpGradient"
    template = [f"{strategy}<{spatial_tiles}>", plan.stages, plan.shared_bytes]
    return job.calling("halo_weight_gradient", template, *arguments)
