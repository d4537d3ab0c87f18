"""Finds the fused plan's regions: their layers, their block shapes and their on-chip gradients."""

import bisect
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hotloop._backends.cuda.cost import Costs
from hotloop._backends.cuda.fused.dataflow import Dataflow, RowSum, both_ways, fragments
from hotloop._backends.cuda.fused.layout import BlockShape, FusedRegion, Layouts, Needs
from hotloop._backends.cuda.fused.structure import (
    RowOp,
    extent_of,
    growing_parts,
    is_worth_a_kernel,
    largest_regions,
)
from hotloop._backends.cuda.job import MOST_ARGUMENTS
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.memory import format_bytes

_BLOCK_SHAPES = (
    BlockShape(8, 8),
    BlockShape(4, 4),
    BlockShape(8, 4),
    BlockShape(8, 2),
    BlockShape(8, 1),
)
# Without gradients, the block shape is the same for any number of rows: the first that fits.
_INFERENCE_BLOCK_SHAPES = (BlockShape(16, 16), BlockShape(8, 8))
_MOST_ROWS_ALONE = 1024


def obstacle(
    context: Context, region: FusedRegion, needs: Needs, most_instructions: int
) -> str | None:
    """Why a kernel around this region cannot run, as the end of a sentence."""
    if needs.shared_bytes > (limit := context.limits.shared_bytes):
        return (
            f"would need {format_bytes(needs.shared_bytes)} of shared memory, "
            f"and a block has {format_bytes(limit)}"
        )
    if needs.registers - needs.spillable > region.block_shape.most_registers:
        return "would need more registers than a block has"
    if 2 * region.flow.operand_count + 6 * len(region.sums) > MOST_ARGUMENTS:
        return "would have too many operands for one kernel"
    if needs.instructions > most_instructions:
        return "would take too long to compile"
    return None


def find_regions(context: Context, costs: Costs, most_instructions: int) -> list[FusedRegion] | str:
    """Those that save time, or else the one that loses least; or why there is none."""
    found, reason = [], "it is for dense layers on flat rows, apart from images and BatchNorm"
    stages = context.graph.stages.values()
    largest = [
        each for stage in stages for each in largest_regions(stage) if is_worth_a_kernel(each)
    ]
    # They share the time to compile, so those with the most work go first.
    largest.sort(key=lambda each: -len(each) * (extent_of(each[0]).rows or context.tiled_rows))
    for index, each in enumerate(largest):
        best = _best_part(context, costs, each, most_instructions)
        if isinstance(best, FusedRegion):
            found.append(best)
            most_instructions -= best.needs.instructions * (costs.fused(best) < 0)
        elif index == 0:
            reason = best
    if not found:
        return reason
    return [region for region in found if costs.fused(region) < 0] or [min(found, key=costs.fused)]


def _best_part(
    context: Context, costs: Costs, largest: Sequence[RowOp], most_instructions: int
) -> FusedRegion | str:
    candidates: list[FusedRegion] = []
    problem = None
    for part in growing_parts(largest):
        problems = []
        for flow in both_ways(context, part):
            layouts, has_sums = Layouts(context, flow), bool(flow.gradients or flow.partial_sums)
            bare = layouts.lay_out([], _INFERENCE_BLOCK_SHAPES[-1], 0)
            problems.append(problem := obstacle(context, bare, bare.needs, most_instructions))
            block_shapes = _BLOCK_SHAPES if has_sums else _INFERENCE_BLOCK_SHAPES
            fitting = [
                region
                for block_shape in (() if problem else block_shapes)
                for region in _forms(context, layouts, block_shape, most_instructions)
            ]
            candidates += fitting if has_sums else fitting[:1]
            whole = layouts.lay_out(flow.gradients, block_shapes[0], 0)
            if whole.needs.instructions <= most_instructions:  # so calls would gain nothing
                break
        if all(problems):
            break
    if not candidates:
        return f"even its last layer {problem or 'would not fit a block'}"
    return min(candidates, key=costs.fused)


def _forms(
    context: Context, layouts: Layouts, block_shape: BlockShape, most_instructions: int
) -> Iterator[FusedRegion]:
    """With no gradient on chip, and with as many as fit: first those that take least room.

    Then also with the others' biases, which would each read a whole tensor again.
    """
    ranked = sorted(layouts.flow.gradients, key=_fragments_of)
    # Two small blocks share a multiprocessor.
    spare_bytes = context.limits.room_for_each_of(max(1, 8 // block_shape.warps))

    @functools.cache
    def with_first(count: int, has_all_biases: bool = False) -> FusedRegion | None:
        biases = [replace(each, products=()) for each in ranked[count:] if each.vector]
        sums = ranked[:count] + biases * has_all_biases
        region = layouts.lay_out(sums, block_shape, spare_bytes)
        return None if obstacle(context, region, region.needs, most_instructions) else region

    if not with_first(most := len(ranked)):
        most = bisect.bisect(range(1, most), False, key=lambda count: not with_first(count))
    yield from filter(None, map(with_first, dict.fromkeys((0, most))))
    if 0 < most < len(ranked) and (region := with_first(most, has_all_biases=True)):
        yield region


def _fragments_of(gradient: RowSum) -> int:
    return math.prod(map(fragments, gradient.shape))


def find_whole_pass(context: Context, most_instructions: int) -> FusedRegion | None:
    """For one block, which then has the whole of each gradient and needs no other launch."""
    stage = context.graph.ops
    if len(context.graph.stages) > 1 or len(largest := largest_regions(stage)) != 1:
        return None
    flow = Dataflow(context, largest[0])
    op_count = len(flow.ops) + sum(len(gradient.ops) for gradient in flow.gradients)
    if op_count < len(stage) or context.matrix_rows(flow.rows) > _MOST_ROWS_ALONE:
        return None
    room = context.limits.shared_bytes
    region = Layouts(context, flow).lay_out(flow.gradients, _BLOCK_SHAPES[-1], room)
    return None if obstacle(context, region, region.needs, most_instructions) else region
