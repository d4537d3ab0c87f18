"""Rough times of a step in each plan, in cycles of a Hopper GPU. They only have to rank them.

They follow from the shapes and the device's limits alone, so a choice is the same on every run. The
constants were fitted to about a hundred timings of twenty networks, and are typically 15% off.
"""

import math
from collections.abc import Iterable

from hotloop._backends.cuda.fused.job import spread
from hotloop._backends.cuda.fused.layout import FRAGMENT, FusedRegion, fragments, weight_fragments
from hotloop._backends.cuda.lowering.ahead import can_gather_ahead
from hotloop._backends.cuda.lowering.context import Context, stride
from hotloop._graph import ops
from hotloop._graph.values import Source, Tensor

# Of the layered plan's jobs.
_LAUNCH = 2700
_A_WEIGHT = 2.6  # that a matmul reads, with its update
_A_DEPTH = 8.8  # a matmul's block goes through its depth in order
_A_GRADIENT = 250
_CUT_GRADIENT = 1800
_CUT_ROWS = 512
_MEMORY_BYTES_A_CYCLE = 11  # this and the next two are for each multiprocessor
_CACHE_BYTES_A_CYCLE = 21
_SUMMED_BYTES_A_CYCLE = 12
# Of a fused region.
_FETCHING_AN_INSTRUCTION = 0.57  # when a kernel first runs it
_AN_INSTRUCTION = 2
_A_RELOAD_FROM_MEMORY = 4900
_WAIT_A_NODE = 67
_A_MOVED_FRAGMENT = 21  # to or from memory, which all of a multiprocessor's warps queue for
_SCHEDULERS = 4
# The fraction of its time in which a warp keeps the others from its scheduler.
_BUSY = 0.72
_BUSY_IN_STEP = 0.85  # the warps of one block all want the same unit at the same time
# Of the resident plan.
_RESIDENT_STEP = 860
_UPDATE_A_FRAGMENT = 680
_SPILLED_REGISTER = 76


def layered(context: Context, stage: Iterable[ops.Op]) -> float:
    return sum(_layered_op(context, op) for op in stage)


def _layered_op(context: Context, op: ops.Op) -> float:
    producer, multiprocessors = ops.unfused(op), context.limits.multiprocessors
    rows = context.tiled_rows / multiprocessors
    waiting: float = _LAUNCH * _has_own_launch(context, producer)
    moving = rows * _row_bytes(context, op.tensors) / _MEMORY_BYTES_A_CYCLE
    multiplying = 0.0
    if isinstance(producer, ops.Matmul | ops.DenseWeightGradient):
        weights = math.prod(stride(tensor.width) for tensor in producer.tensors)
        multiplying = rows * weights / context.unit.fmas_per_cycle
        moving += weights * _A_WEIGHT / multiprocessors / 2
    if isinstance(producer, ops.Matmul):
        waiting += _A_DEPTH * producer.tensors[0].width
    elif isinstance(producer, ops.DenseWeightGradient):
        waiting += _A_GRADIENT + _CUT_GRADIENT * (context.tiled_rows >= _CUT_ROWS)
    elif isinstance(producer, ops.Gather):
        moving += rows * 4 * producer.output.width / _MEMORY_BYTES_A_CYCLE
    return waiting + max(multiplying, moving) + min(multiplying, moving) / 2


def _has_own_launch(context: Context, op: ops.Op) -> bool:
    if isinstance(op, ops.Gather):
        return op.source == Source.INPUTS and not can_gather_ahead(context, op.output)
    return not isinstance(op, ops.GradientOp | ops.SumWeights | ops.Update)


def _row_bytes(context: Context, tensors: Iterable[Tensor]) -> float:
    return sum(map(context.nbytes, tensors)) / context.capacity


def fused(context: Context, region: FusedRegion) -> float:
    """What the region adds to the layered plan's time: less than zero if it pays."""
    multiprocessors, real_size = context.limits.multiprocessors, context.unit.sum_itemsize
    iterations, blocks = spread(region, context.tiled_rows, context.precision, context.limits)
    most_blocks = math.ceil(blocks / multiprocessors)  # that one multiprocessor gets
    together = min(
        most_blocks, region.needs.blocks_a_multiprocessor(region.block_shape, context.limits)
    )
    rows = context.tiled_rows / multiprocessors
    moving = rows * _row_bytes(context, region.in_memory) / _MEMORY_BYTES_A_CYCLE
    working = most_blocks / together * iterations * _iteration(region, together)
    weights = FRAGMENT * FRAGMENT * sum(map(weight_fragments, region.weights))
    loading = _FETCHING_AN_INSTRUCTION * region.needs.instructions
    loading += most_blocks * weights * real_size / _CACHE_BYTES_A_CYCLE
    gradients = sum(each.layer.weight.output.parameter.size for each in region.gradients)
    copies = most_blocks + blocks / multiprocessors  # written, and then read
    summing = copies * gradients * real_size / _SUMMED_BYTES_A_CYCLE
    running = max(working, moving) + min(working, moving) / 3
    return _LAUNCH + loading + running + summing - layered(context, region.all_ops)


def resident(context: Context, region: FusedRegion, registers: int) -> float:
    iterations = math.ceil(context.capacity / region.block_shape.rows)
    updating = _UPDATE_A_FRAGMENT * sum(each.down * each.across for each in region.gradients)
    updating += _SPILLED_REGISTER * max(0, registers - region.block_shape.most_registers)
    return _RESIDENT_STEP + iterations * _iteration(region, 1) + updating


def _iteration(region: FusedRegion, blocks_together: int) -> float:
    def slowed(warps: int) -> float:
        busy = _BUSY if blocks_together > 1 else _BUSY_IN_STEP
        return max(1, busy * blocks_together * warps / _SCHEDULERS)

    def is_from_memory(tensor: Tensor) -> bool:
        return tensor not in region.offsets and tensor.width > FRAGMENT  # a narrow one comes early

    waits = sum(
        _WAIT_A_NODE + _A_RELOAD_FROM_MEMORY * any(map(is_from_memory, node.reloaded))
        for node in region.nodes
    )
    working = region.fragment_matmuls * region.unit.cycles
    working += region.other_instructions * _AN_INSTRUCTION
    moved = sum(fragments(tensor.width) for tensor in region.in_memory)
    waits += moved * region.block_shape.row_tiles * blocks_together * _A_MOVED_FRAGMENT
    summing = sum(
        _WAIT_A_NODE + region.block_shape.row_tiles * each.down * each.across * each.unit.cycles
        for each in region.gradients
    )
    return (
        waits
        + working * slowed(region.block_shape.row_tiles)
        + summing * slowed(region.block_shape.warps)
    )
