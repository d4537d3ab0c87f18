"""Writes the resident kernel."""

from collections.abc import Mapping

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.fused.layout import FusedRegion
from hotloop._backends.cuda.fused.source import RegionWriter
from hotloop._backends.cuda.job import Job, Stored
from hotloop._backends.cuda.limits import WARP
from hotloop._backends.cuda.lowering import step
from hotloop._backends.cuda.lowering.context import Context
from hotloop._graph import ops
from hotloop._graph.values import Role, Source

NAME = "hotloop_resident"
PREPARED_STEPS = 32
_KINDS = {
    "run": "Run",
    "counters": "Counters",
    "table": "Coefficients",
    "by_warp": "double2",
    "orders": "uint32",
}


def resident_source(
    context: Context,
    region: FusedRegion,
    offsets: Mapping[str, int],
    blocks: int,
    gathers_ahead: bool,
) -> str:
    """`blocks` share a multiprocessor. `gathers_ahead` loads a batch during the last update."""
    update, layout, job = context.update, context.layout, Job("", "")
    assert update is not None
    writer = RegionWriter(context, region, job)
    loads: list[str] = []
    updates, saves = [], []
    for index, gradient in enumerate(region.gradients):
        for parameter in (op.output.parameter for op in gradient.layer.gradient_ops):
            name, offset = f"parameter{len(loads)}", layout.placements[parameter].offset
            storage = (
                f"{{parameters + {offset}, optimizer_state + {offset}, {layout.trained_size}}}"
            )
            kind = f"ResidentBias<{gradient}, {region.unit.name}::Bias, {update.state_size}>"
            if parameter.role == Role.WEIGHT:
                kind = f"ResidentWeight<{gradient}, {region.unit.element}, {update.state_size}>"
            loads.append(f"{kind} {name}({writer.on_chip(parameter)}, {storage});")
            updates.append(f"overflowed |= {name}.update(gradient{index}, now, rule);")
            saves.append(f"{name}.save({storage});")
    first_batch = []
    if gathers_ahead:
        first_batch = [writer.declare_ahead(), _gather_ahead(context, writer, "orders")]
        updates.insert(0, _gather_ahead(context, writer, "next_order"))
    one_step = _one_step(context, region, writer, update, writer.iteration(gathers_ahead), updates)
    sources = ", ".join(writer.sources)
    body = [
        "const int64 member = blockIdx.x;",
        "stored_run += member;",
        "stored_counters += member;",
        "history += member * kHistoryLength;",
        f"parameters += member * {layout.size};",
        f"optimizer_state += member * {update.state_size * layout.trained_size};",
        "if (stored_run->diverged || stored_run->overflowed) return;",
        *(f"{kind}* {name} = on_chip<{kind}>({offsets[name]});" for name, kind in _KINDS.items()),
        *(f"{a.kind} a{index} = {_constant(a.value)};" for index, a in enumerate(job.arguments)),
        f"const auto rule = {step.rule_function(update)};",
        "copy_record(run, stored_run);",
        "copy_record(counters, stored_counters);",
        *writer.declare_sources("stored_run"),
        f"compute_row_indices<{context.capacity}>(stored_run, stored_counters, orders, {sources});",
        *loads,
        writer.barrier(),
        *first_batch,
        "#pragma unroll 1",
        emitter.braced("for (int step = 0; step < steps; ++step)", one_step),
        "__syncthreads();",
        "copy_record(stored_run, run);",
        "copy_record(stored_counters, counters);",
        *saves,
    ]
    head = (
        f'\nextern "C" __global__ __launch_bounds__(kThreads, {blocks})\n'
        f"void {NAME}(Run* stored_run, Counters* stored_counters, Totals* history,\n"
        "    Real* parameters, Real* optimizer_state, int steps)"
    )
    preamble = context.preamble(WARP * region.block_shape.warps)
    return "\n".join([preamble, '#include "resident.cuh"', emitter.braced(head, body), ""])


def _gather_ahead(context: Context, writer: RegionWriter, order: str) -> str:
    row = f"row_to_gather(WarpRows{{kFragmentSize * own_warp()}}, {context.capacity})"
    return writer.with_rows([writer.gather_ahead(f"{order}[{row}]")])


def _one_step(
    context: Context,
    region: FusedRegion,
    writer: RegionWriter,
    update: ops.Update,
    through_region: str,
    updates: list[str],
) -> list[str]:
    capacity, block_rows = context.capacity, region.block_shape.rows
    row_tiles, sources = region.block_shape.row_tiles, ", ".join(writer.sources)
    is_weighted = any(isinstance(op, ops.SumWeights) for op in context.graph.ops)
    weight_sum = (
        f"warp_weight_sum(run, order, {Source.MEAN_WEIGHTS.value})" if is_weighted else "rows"
    )
    preparing = emitter.call(
        "prepare_updates",
        [PREPARED_STEPS],
        *("step", "run", "counters", "table", step.coefficient_function(update)),
    )
    is_last = "true" if capacity <= block_rows else f"first + {block_rows} >= rows"
    body = [
        f"const bool is_last = {is_last};",
        "const WarpRows warp{first + kFragmentSize * own_warp()};",
        f"const uint32 index = order[row_to_gather(warp, {capacity})];",
        through_region,
        "if (!isfinite(losses.x)) run->diverged = 1;",
        *writer.accumulate(),
        "if (is_last) break;",
        "__syncthreads();",
    ]
    return [
        "const int rows = run->rows;",
        f"const uint32* order = orders + step % 2 * {capacity};",
        f"const double weight_sum = {weight_sum};",
        f"{preparing};",
        f"uint32* next_order = orders + (step + 1) % 2 * {capacity};",
        f"compute_next_row_indices<{capacity}>(run, counters, next_order, {sources});",
        "double2 losses{};",
        *writer.declare_gradients(),
        "#pragma unroll 1",
        emitter.braced(f"for (int first = 0;; first += {block_rows})", body),
        "if (has_diverged(run)) break;",
        "chip_advance(run, counters);",
        writer.with_rows(["store_warp_loss(losses, by_warp + own_warp());"]),
        f"const Coefficients now = table[step % {PREPARED_STEPS}];",
        "bool overflowed = false;",
        *updates,
        *["publish_to_warpgroups();"] * region.uses_warpgroups,
        "overflowed = __syncthreads_or(overflowed);",
        f"chip_count<{row_tiles}>(run, history, by_warp, weight_sum, overflowed);",
        "if (overflowed) break;",
    ]


def _constant(value: object) -> str:
    return f"{value.buffer} + {value.offset}" if isinstance(value, Stored) else str(value)
