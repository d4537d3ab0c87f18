"""The fused plan's job: a fused region on every SM, each with its partition of the batch."""

import math

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.fused.layout import NARROW_INPUTS, FusedRegion, weight_fragments
from hotloop._backends.cuda.fused.source import RegionWriter
from hotloop._backends.cuda.job import Job, Stored
from hotloop._backends.cuda.limits import WARP, Limits, enough_parts
from hotloop._backends.cuda.lowering.context import Context, done_with
from hotloop._backends.cuda.lowering.dense import sum_parts
from hotloop._backends.cuda.lowering.pointwise import declare_results
from hotloop._backends.cuda.lowering.rowwise import Loss, declare_weight_sum, report_loss
from hotloop._graph import ops
from hotloop._graph.values import Parameter, Role

# As many as the registers of the smallest kernels have room for.
_FRAGMENTS_IN_FLIGHT = 10


def spread(region: FusedRegion, rows: int, precision: str, limits: Limits) -> tuple[int, int]:
    """The fewest iterations that a block can have, and the fewest blocks that then suffice."""
    at_once = region.needs.blocks_a_multiprocessor(region.block_shape, limits)
    all_iterations = math.ceil(rows / region.block_shape.rows)
    iterations = math.ceil(
        all_iterations / enough_parts(at_once * limits.multiprocessors, rows, precision)
    )
    return iterations, math.ceil(all_iterations / iterations)


def lower_region(context: Context, region: FusedRegion) -> list[Job]:
    """The region's job, and those that sum the blocks' copies of each gradient."""
    written = [value for op in region.ops for value in op.writes]
    is_alone = context.is_watched  # see `find_whole_pass`
    blocks = (
        1 if is_alone else spread(region, context.capacity, context.precision, context.limits)[1]
    )
    together = region.needs.blocks_a_multiprocessor(region.block_shape, context.limits)
    if context.has_gradients:  # a kernel for inference serves any number of blocks
        together = min(together, math.ceil(blocks / context.limits.multiprocessors))
    job = Job(
        str(region),
        "fused.cuh",
        blocks,
        region.shared_bytes,
        WARP * region.block_shape.warps,
        together,
        "fused",
        reads=[value for op in region.ops for value in op.reads if value not in written],
        writes=[*written, *map(done_with, region.weights)],
    )
    writer = RegionWriter(context, region, job)
    has_loss = any(isinstance(op, Loss) for op in region.ops)
    lines = [declare_results(op) for op in region.ops if isinstance(op, ops.Scatter)]
    if has_loss:
        lines += [declare_weight_sum(context, job), "double2 losses{};"]
    loads = _load_parameters(context, region, writer, job)
    # Only a training step's last launch writes them, and only a whole region follows that.
    if context.update is None or not writer.sources:
        job.prelude, loads = "\n".join(loads), []
    if writer.sources:
        lines += [*writer.declare_sources("run"), writer.declare_ahead()]
        is_narrow = region.ops[0].tensors[0].width <= NARROW_INPUTS
        loads.insert(0 if is_narrow else len(loads), writer.gather_ahead("index"))
    body = [writer.iteration(gathers_ahead=True, next_index="next_index")]
    if region.gradients:
        body += [*writer.accumulate(), "__syncthreads();"]
    arguments = [
        *("block", "rows", "BatchOrder(run, counters)" if writer.sources else "BatchOrder()"),
        emitter.function("uint32 index", loads),
        emitter.function("WarpRows warp, uint32 index, uint32 next_index", body),
    ]
    lines += writer.declare_gradients()
    template = region.block_shape.row_tiles, region.uses_warpgroups
    lines.append(emitter.call("for_each_iteration", template, *arguments) + ";")
    totals = []
    for index, gradient in enumerate(region.gradients):
        for op in gradient.layer.gradient_ops:
            if is_alone:
                offset = context.layout.placements[op.output.parameter].offset
                copies = job.argument("Real*", Stored("gradients", offset))
            else:
                copies, total = sum_parts(context, job, op.output, job.blocks)
                totals.append(total)
            method = "write_biases" if isinstance(op, ops.BiasGradient) else "write_weights"
            lines.append(f"gradient{index}.{method}(block, {copies});")
    if has_loss:
        lines.append(report_loss(context, job, "losses"))
    job.call = "\n".join(lines)
    return [job, *totals]


def _load_parameters(
    context: Context, region: FusedRegion, writer: RegionWriter, job: Job
) -> list[str]:
    fetches: list[str] = []
    puts: list[str] = []
    lines, in_flight = [], 0

    def fetch(kind: str, parameter: Parameter) -> None:
        name = f"fetched{len(fetches)}"
        fetches.append(f"const {kind} {name}({context.operand(job, parameter)});")
        puts.append(f"{name}.put({writer.on_chip(parameter)});")

    for value in region.offsets:
        if isinstance(value, Parameter) and value.role == Role.BIAS:
            fetch(f"FetchedBias<{value.size}>", value)
    for weight in region.weights:
        first, end = 0, math.ceil(weight_fragments(weight) / region.block_shape.warps)
        while first < end:
            if in_flight == _FRAGMENTS_IN_FLIGHT:
                lines.append(emitter.braced("", fetches + puts))
                fetches, puts, in_flight = [], [], 0
            count = min(end - first, _FRAGMENTS_IN_FLIGHT - in_flight)
            fetch(f"FetchedWeight<{weight.shape[0]}, {weight.shape[1]}, {first}, {count}>", weight)
            first, in_flight = first + count, in_flight + count
    return [*lines, emitter.braced("", fetches + puts)]
