"""Whether a whole training step fits on chip, and the kernel that then runs it."""

import math
from dataclasses import dataclass
from itertools import accumulate

from hotloop._backends.cuda.fused.layout import (
    NARROW_INPUTS,
    BlockShape,
    FusedRegion,
    Needs,
    fragments,
    lay_out,
    layers_of,
)
from hotloop._backends.cuda.fused.search import NOT_PLAIN, fusable, obstacle
from hotloop._backends.cuda.limits import THREADS, WARP
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.rowwise import LOSS_BYTES_A_WARP
from hotloop._backends.cuda.resident.source import PREPARED_STEPS, resident_source
from hotloop._backends.memory import round_up
from hotloop._backends.records import COUNTERS, RUN

_WARPS = THREADS // WARP
# One multiprocessor is no match for all of them long before this.
_MOST_ROWS = 4096
_AHEAD_REGISTERS = 32
_UPDATE_INSTRUCTIONS = 340  # for a fragment, with loading and saving its state


@dataclass(frozen=True)
class ResidentPlan:
    source: str
    threads: int
    shared_bytes: int

    @property
    def sources(self) -> list[str]:
        return [self.source]


def find_resident_region(context: Context, most_instructions: int) -> FusedRegion | str:
    """With as many rows at a time as fit; or why there is none."""
    stage = context.graph.ops
    if not all(op.is_plain for op in stage):
        return NOT_PLAIN
    if not (layers := layers_of(stage)):
        return "the network has no dense layer"
    if context.capacity > _MOST_ROWS:
        return f"a batch has at most {_MOST_ROWS:,} rows there, not {context.capacity:,}"
    all_row_tiles = fragments(context.capacity)
    even_splits = {
        math.ceil(all_row_tiles / iterations) for iterations in range(1, all_row_tiles + 1)
    }
    for row_tiles in sorted((count for count in even_splits if count <= _WARPS), reverse=True):
        region = lay_out(context, fusable(stage), layers, BlockShape(_WARPS, row_tiles), math.inf)
        problem = obstacle(context, region, resident_needs(context, region), most_instructions)
        if problem is None:
            return region
    return f"the network {problem}"


def make_resident_plan(context: Context, region: FusedRegion, members: int) -> ResidentPlan:
    blocks = 1
    if members > context.limits.multiprocessors:
        region, blocks = _sharing_multiprocessors(context, region)
    offsets, shared_bytes = _offsets(context, region)
    gathers_ahead = blocks == 1 and _can_gather_ahead(context, region)
    source = resident_source(context, region, offsets, blocks, gathers_ahead)
    return ResidentPlan(source, WARP * region.block_shape.warps, shared_bytes)


def _sharing_multiprocessors(context: Context, region: FusedRegion) -> tuple[FusedRegion, int]:
    """Members fill each other's waits. Half the warps give the same bits, in fewer registers."""
    blocks = resident_needs(context, region).blocks_a_multiprocessor(
        region.block_shape, context.limits
    )
    if blocks == 1 and region.block_shape.row_tiles <= _WARPS // 2:
        block_shape, layers = (
            BlockShape(_WARPS // 2, region.block_shape.row_tiles),
            layers_of(context.graph.ops),
        )
        half = lay_out(context, region.ops, layers, block_shape, math.inf)
        needs = resident_needs(context, half)
        fitting = needs.blocks_a_multiprocessor(block_shape, context.limits)
        has_same_units = [g.unit for g in half.gradients] == [g.unit for g in region.gradients]
        if fitting > 1 and has_same_units and needs.registers <= block_shape.most_registers:
            return half, fitting
    return region, blocks


def _can_gather_ahead(context: Context, region: FusedRegion) -> bool:
    width = region.ops[0].tensors[0].width
    registers = resident_needs(context, region).registers + _AHEAD_REGISTERS
    has_room = width <= NARROW_INPUTS and registers <= region.block_shape.most_registers
    return has_room and context.capacity <= region.block_shape.rows


def resident_needs(context: Context, region: FusedRegion) -> Needs:
    assert context.update is not None
    copies = context.update.state_size + (context.precision == "bfloat16")  # of the exact weights
    state = copies * region.gradient_registers
    # With one iteration a step, the gradients are computed once the region's registers are free.
    has_one_iteration = context.capacity <= region.block_shape.rows
    working = region.working_registers if has_one_iteration else region.needs.registers
    updating = _UPDATE_INSTRUCTIONS * sum(each.down * each.across for each in region.gradients)
    # The optimizer's state is used only once a step, so the compiler may spill it.
    return Needs(
        _offsets(context, region)[1], region.needs.instructions + updating, working + state, state
    )


def _offsets(context: Context, region: FusedRegion) -> tuple[dict[str, int], int]:
    """Of what the kernel keeps in shared memory after the region's values, and their end."""
    sizes = {
        "run": RUN.itemsize,
        "counters": COUNTERS.itemsize,
        "table": PREPARED_STEPS * context.coefficient_bytes,
        "by_warp": _WARPS * LOSS_BYTES_A_WARP,
        "orders": 2 * 4 * context.capacity,
    }
    padded = (round_up(size, 16) for size in sizes.values())
    *starts, end = accumulate(padded, initial=region.shared_bytes)
    return dict(zip(sizes, starts, strict=True)), end
