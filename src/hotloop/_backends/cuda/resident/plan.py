"""Chooses the resident kernel's blocks."""

import itertools
import math
from dataclasses import dataclass, replace

from hotloop._backends.cuda.fused.dataflow import fragments
from hotloop._backends.cuda.fused.layout import NARROW_INPUTS, BlockShape, Layouts
from hotloop._backends.cuda.fused.search import obstacle
from hotloop._backends.cuda.limits import WARP
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.resident.layout import WARPS, ResidentStep, resident_parts
from hotloop._backends.cuda.resident.source import resident_source

_AHEAD_REGISTERS = 32


@dataclass(frozen=True)
class ResidentPlan:
    source: str
    numbers: list[int]
    threads: int
    shared_bytes: int

    @property
    def sources(self) -> list[str]:
        return [self.source]


def find_resident_step(
    context: Context, most_instructions: int, spills: int = 0
) -> ResidentStep | str:
    """With as many rows at a time as fit; or why there is none.

    So many more of a thread's registers than the optimizer's state may wait in the L1 cache.
    """
    if isinstance(parts := resident_parts(context), str):
        return parts
    ways, vector_ops = parts
    all_row_tiles = fragments(context.matrix_rows(ways[0].flow.rows))
    even_splits = {
        math.ceil(all_row_tiles / iterations) for iterations in range(1, all_row_tiles + 1)
    }
    counts = sorted((count for count in even_splits if count <= WARPS), reverse=True)
    for row_tiles, layouts in itertools.product(counts, ways):
        region = layouts.lay_out(layouts.flow.gradients, BlockShape(WARPS, row_tiles), math.inf)
        step = ResidentStep(context, region, vector_ops)
        needs = replace(step.needs, spillable=step.needs.spillable + spills)
        if (problem := obstacle(context, region, needs, most_instructions)) is None:
            return step
    return f"the network {problem}"


def make_resident_plan(step: ResidentStep, members: int) -> ResidentPlan:
    blocks = 1
    if members > step.context.limits.multiprocessors:
        step, blocks = _sharing_multiprocessors(step)
    kernel = resident_source(step, blocks, gathers_ahead=blocks == 1 and _can_gather_ahead(step))
    return ResidentPlan(*kernel, WARP * step.region.block_shape.warps, step.needs.shared_bytes)


def _sharing_multiprocessors(step: ResidentStep) -> tuple[ResidentStep, int]:
    """Members fill each other's waits. Half the warps give the same bits, in fewer registers."""
    context, region = step.context, step.region
    blocks = step.needs.blocks_a_multiprocessor(region.block_shape, context.limits)
    # They would add up a norm in another order.
    if blocks == 1 and region.block_shape.row_tiles <= WARPS // 2 and not step.update.norms:
        shape, flow = BlockShape(WARPS // 2, region.block_shape.row_tiles), region.flow
        half = replace(step, region=Layouts(context, flow).lay_out(flow.gradients, shape, math.inf))
        fitting = half.needs.blocks_a_multiprocessor(shape, context.limits)
        units, half_units = ([s.grid.unit for s in each.region.sums] for each in (step, half))
        if fitting > 1 and units == half_units and half.needs.registers <= shape.most_registers:
            return half, fitting
    return step, blocks


def _can_gather_ahead(step: ResidentStep) -> bool:
    gathers, shape = step.region.flow.gathers, step.region.block_shape
    has_room = step.needs.registers + _AHEAD_REGISTERS <= shape.most_registers
    is_narrow = bool(gathers) and gathers[0].output.width <= NARROW_INPUTS
    return has_room and is_narrow and step.iterations == 1
