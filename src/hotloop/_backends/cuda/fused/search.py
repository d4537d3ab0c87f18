"""Finds the fused plan's region: its layers, its block shape and its on-chip gradients."""

from collections.abc import Iterator, Sequence
from itertools import islice

from hotloop._backends.cuda import cost
from hotloop._backends.cuda.fused.layout import (
    BlockShape,
    FusedRegion,
    GradientOps,
    Needs,
    lay_out,
    layers_of,
    weight_fragments,
)
from hotloop._backends.cuda.job import MOST_ARGUMENTS
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.memory import format_bytes
from hotloop._graph import ops

_BLOCK_SHAPES = (
    BlockShape(8, 8),
    BlockShape(4, 4),
    BlockShape(8, 4),
    BlockShape(8, 2),
    BlockShape(8, 1),
)
# Without gradients, the block shape is the same for any number of rows: the first that fits.
_INFERENCE_BLOCK_SHAPES = (BlockShape(16, 16), BlockShape(8, 8))
_MOST_LAYERS = 16
_MOST_ROWS_ALONE = 1024
NOT_PLAIN = "it is for dense layers, apart from images and BatchNorm"


def fusable(stage: Sequence[ops.Op]) -> list[ops.Op]:
    """The ops that treat each row by itself."""
    others = ops.GradientOp | ops.SumWeights | ops.Update | ops.Advance
    return [op for op in stage if not isinstance(op, others)]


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
    if 2 * sum(len(op.reads) + len(op.writes) for op in region.all_ops) > MOST_ARGUMENTS:
        return "would have too many operands for one kernel"
    if needs.instructions > most_instructions:
        return "would take too long to compile"
    return None


def find_region(context: Context, most_instructions: int) -> FusedRegion | str:
    """The fastest by `cost`, or why there is none."""
    stage = context.graph.ops
    all_layers = layers_of(stage)
    candidates: list[FusedRegion] = []
    reason = "the network has no dense layer"
    for fused_ops in _tails(fusable(stage)):
        if not all(op.is_plain for op in fused_ops):
            reason = NOT_PLAIN
            break
        bare = lay_out(context, fused_ops, [], _INFERENCE_BLOCK_SHAPES[-1], 0)
        if problem := obstacle(context, bare, bare.needs, most_instructions):
            reason = f"even its last layer {problem}"
            break
        layers = [layer for layer in all_layers if layer.weight.output.parameter in bare.offsets]
        block_shapes = _BLOCK_SHAPES if layers else _INFERENCE_BLOCK_SHAPES
        fitting = [
            each
            for block_shape in block_shapes
            for each in _forms(context, fused_ops, layers, block_shape, most_instructions)
        ]
        candidates += fitting if layers else fitting[:1]
    return min(candidates, key=lambda region: cost.fused(context, region)) if candidates else reason


def find_whole_pass(context: Context, most_instructions: int) -> FusedRegion | None:
    """For one block, which then has the whole of each gradient and needs no other launch."""
    stage = context.graph.ops
    is_lone_pass = not any(isinstance(op, ops.Advance) for op in stage)
    if not (is_lone_pass and context.capacity <= _MOST_ROWS_ALONE):
        return None
    room = context.limits.shared_bytes
    region = lay_out(context, fusable(stage), layers_of(stage), _BLOCK_SHAPES[-1], room)
    return None if obstacle(context, region, region.needs, most_instructions) else region


def _tails(path: Sequence[ops.Op]) -> Iterator[Sequence[ops.Op]]:
    """From the last dense layer's matmul to its input gradient, then from each earlier one's."""
    producers = [ops.unfused(op) for op in path]
    forward = [(i, op.weight) for i, op in enumerate(producers) if isinstance(op, ops.Dense)]
    ends = {
        op.weight: i for i, op in enumerate(producers) if isinstance(op, ops.DenseInputGradient)
    }
    for start, weight in reversed(forward[-_MOST_LAYERS:]):
        if start == forward[0][0] and all(op.is_plain for op in path):
            yield path
        else:  # the targets are gathered beside an earlier layer, off the step's path
            tail = path[start : ends.get(weight, len(path)) + 1]
            yield [op for op in tail if not isinstance(ops.unfused(op), ops.Gather)]


def _forms(
    context: Context,
    fused_ops: Sequence[ops.Op],
    layers: Sequence[GradientOps],
    block_shape: BlockShape,
    most_instructions: int,
) -> Iterator[FusedRegion]:
    """With no gradient on chip, and with as many as fit: first those that take least room."""
    ranked = sorted(layers, key=lambda layer: weight_fragments(layer.weight.output.parameter))
    # Two small blocks share a multiprocessor.
    spare_bytes = context.limits.room_for_each_of(max(1, 8 // block_shape.warps))
    for counts in ([0], range(len(ranked), 0, -1)):
        regions = (
            lay_out(context, fused_ops, ranked[:count], block_shape, spare_bytes)
            for count in counts
        )
        yield from islice(
            (c for c in regions if not obstacle(context, c, c.needs, most_instructions)), 1
        )
