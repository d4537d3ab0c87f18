"""The fused plan's job: a chain on every multiprocessor, each with its share of the batch."""

import math

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.chain.layout import NARROW_INPUTS, Chain, weight_patches
from hotloop._backends.cuda.chain.source import ChainWriter
from hotloop._backends.cuda.job import Job, Stored
from hotloop._backends.cuda.limits import WARP, Limits, enough_parts
from hotloop._backends.cuda.lowering.context import Context, done_with
from hotloop._backends.cuda.lowering.dense import sum_parts
from hotloop._backends.cuda.lowering.pointwise import find_results
from hotloop._backends.cuda.lowering.rowwise import Loss, find_mass, report_loss
from hotloop._graph import ops
from hotloop._graph.values import Parameter, Role

# As many as the registers of the smallest kernels have room for.
_PATCHES_IN_FLIGHT = 10


def spread(chain: Chain, rows: int, precision: str, limits: Limits) -> tuple[int, int]:
    """The fewest turns that a block can have, and the fewest blocks that then suffice."""
    at_once = chain.needs.blocks_a_multiprocessor(chain.team, limits)
    all_turns = math.ceil(rows / chain.team.rows)
    turns = math.ceil(all_turns / enough_parts(at_once * limits.multiprocessors, rows, precision))
    return turns, math.ceil(all_turns / turns)


def lower_chain(context: Context, chain: Chain) -> list[Job]:
    """The chain's job, and those that sum the blocks' copies of each gradient."""
    written = [value for op in chain.ops for value in op.writes]
    is_alone = context.is_watched  # see `find_whole_pass`
    blocks = (
        1 if is_alone else spread(chain, context.capacity, context.precision, context.limits)[1]
    )
    together = chain.needs.blocks_a_multiprocessor(chain.team, context.limits)
    if context.has_gradients:  # a kernel for inference serves any number of blocks
        together = min(together, math.ceil(blocks / context.limits.multiprocessors))
    job = Job(
        str(chain),
        "chain.cuh",
        blocks,
        chain.shared_bytes,
        WARP * chain.team.warps,
        together,
        "chain",
        reads=[value for op in chain.ops for value in op.reads if value not in written],
        writes=[*written, *map(done_with, chain.weights)],
    )
    writer = ChainWriter(context, chain, job)
    has_loss = any(isinstance(op, Loss) for op in chain.ops)
    lines = [find_results(op) for op in chain.ops if isinstance(op, ops.Scatter)]
    if has_loss:
        lines += [find_mass(context, job), "double2 losses{};"]
    loads = _load_parameters(context, chain, writer, job)
    # Only a training step's last launch writes them, and only a whole chain follows that.
    if context.update is None or not writer.sources:
        job.prelude, loads = "\n".join(loads), []
    if writer.sources:
        lines += [*writer.declare_sources("run"), writer.declare_ahead()]
        is_narrow = chain.ops[0].tensors[0].width <= NARROW_INPUTS
        loads.insert(0 if is_narrow else len(loads), writer.gather_ahead("index"))
    turn = [writer.turn(gathers_ahead=True, next_index="next_index")]
    if chain.gradients:
        turn += [*writer.accumulate(), "__syncthreads();"]
    arguments = [
        *("block", "rows", "BatchOrder(run, counters)" if writer.sources else "BatchOrder()"),
        emitter.function("uint32 index", loads),
        emitter.function("WarpRows warp, uint32 index, uint32 next_index", turn),
    ]
    lines += writer.declare_gradients()
    template = chain.team.strips, chain.uses_warpgroups
    lines.append(emitter.call("for_each_turn", template, *arguments) + ";")
    totals = []
    for index, gradient in enumerate(chain.gradients):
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


def _load_parameters(context: Context, chain: Chain, writer: ChainWriter, job: Job) -> list[str]:
    fetches: list[str] = []
    puts: list[str] = []
    lines, in_flight = [], 0

    def fetch(kind: str, parameter: Parameter) -> None:
        name = f"fetched{len(fetches)}"
        fetches.append(f"const {kind} {name}({context.operand(job, parameter)});")
        puts.append(f"{name}.put({writer.on_chip(parameter)});")

    for value in chain.offsets:
        if isinstance(value, Parameter) and value.role == Role.BIAS:
            fetch(f"FetchedBias<{value.size}>", value)
    for weight in chain.weights:
        first, end = 0, math.ceil(weight_patches(weight) / chain.team.warps)
        while first < end:
            if in_flight == _PATCHES_IN_FLIGHT:
                lines.append(emitter.braced("", fetches + puts))
                fetches, puts, in_flight = [], [], 0
            count = min(end - first, _PATCHES_IN_FLIGHT - in_flight)
            fetch(f"FetchedWeight<{weight.shape[0]}, {weight.shape[1]}, {first}, {count}>", weight)
            first, in_flight = first + count, in_flight + count
    return [*lines, emitter.braced("", fetches + puts)]
