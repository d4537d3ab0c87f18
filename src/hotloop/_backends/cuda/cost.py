"""Rough times of a step in each plan, in cycles of a Hopper GPU. They only have to rank them.

They follow from the shapes and the device's limits, never from a timing.
"""

import math
from collections.abc import Iterable

from hotloop._backends.cuda.chain.job import spread
from hotloop._backends.cuda.chain.layout import MOST_REGISTERS, PATCH, Chain, weight_patches
from hotloop._backends.cuda.lowering.context import Context, stride
from hotloop._graph import ops
from hotloop._graph.values import Source, Tensor

_LAUNCH = 4000
_MEMORY_BYTES_A_CYCLE = 11  # for each multiprocessor
_CACHE_BYTES_A_CYCLE = 25
_WAIT_FOR_MEMORY = 600
_WAIT_A_LINK = 120
_CYCLES_AN_INSTRUCTION = 2
_SCHEDULERS = 4
# The share of its time in which a warp keeps the others from its scheduler.
_BUSY = 0.6
_UPDATE_A_PATCH = 450
_SPILLED_REGISTER = 40
_RESIDENT_STEP = 1500


def layered(context: Context, stage: Iterable[ops.Op]) -> float:
    rows = context.tiled_rows / context.limits.multiprocessors
    total = 0.0
    for op in stage:
        producer, multiplying = ops.unfused(op), 0.0
        if isinstance(producer, ops.Product | ops.DenseWeightGradient):
            products = math.prod(stride(tensor.width) for tensor in producer.tensors)
            multiplying = rows * products / context.unit.products_per_cycle
        moving = rows * _row_bytes(context, op.tensors) / _MEMORY_BYTES_A_CYCLE
        if isinstance(producer, ops.Gather):
            moving += rows * 4 * producer.output.width / _MEMORY_BYTES_A_CYCLE
        total += max(multiplying, moving) + min(multiplying, moving) / 2
        total += _LAUNCH * _has_own_launch(context, producer)
    return total


def _has_own_launch(context: Context, op: ops.Op) -> bool:
    if isinstance(op, ops.Gather):  # a small training batch is gathered ahead
        return op.source == Source.INPUTS and not context.updates_directly
    return not isinstance(op, ops.GradientOp | ops.SumMasses | ops.Update)


def _row_bytes(context: Context, tensors: Iterable[Tensor]) -> float:
    return sum(map(context.nbytes, tensors)) / context.capacity


def fused(context: Context, chain: Chain) -> float:
    multiprocessors, real_size = context.limits.multiprocessors, context.unit.sum_itemsize
    turns, blocks = spread(chain, context.tiled_rows, context.limits)
    together = math.ceil(blocks / multiprocessors)
    rows = context.tiled_rows / multiprocessors
    moving = rows * _row_bytes(context, chain.in_memory) / _MEMORY_BYTES_A_CYCLE
    working = turns * _turn(chain, together)
    weights = PATCH * PATCH * sum(map(weight_patches, chain.weights))
    loading = len(chain.weights) * _WAIT_FOR_MEMORY / 2
    loading += together * weights * real_size / (2 * _CACHE_BYTES_A_CYCLE)
    gradients = sum(each.layer.weight.output.parameter.size for each in chain.gradients)
    summing = (together + blocks / multiprocessors) * gradients * real_size / _CACHE_BYTES_A_CYCLE
    inside = set(map(id, chain.all_ops))
    others = layered(context, (op for op in context.graph.ops if id(op) not in inside))
    return others + _LAUNCH + loading + max(working, moving) + min(working, moving) / 3 + summing


def resident(context: Context, chain: Chain, registers: int) -> float:
    turns = math.ceil(context.capacity / chain.team.rows)
    updating = _UPDATE_A_PATCH * sum(each.down * each.across for each in chain.gradients)
    updating += _SPILLED_REGISTER * max(0, registers - MOST_REGISTERS)
    return _RESIDENT_STEP + turns * _turn(chain, 1) + updating


def _turn(chain: Chain, blocks_together: int) -> float:
    def slowed(warps: int) -> float:
        return max(1, _BUSY * blocks_together * warps / _SCHEDULERS)

    waits = sum(
        _WAIT_A_LINK + _WAIT_FOR_MEMORY / 2 * any(t not in chain.offsets for t in link.recalled)
        for link in chain.links
    )
    working = chain.products * chain.unit.cycles
    working += chain.pointwise_instructions * _CYCLES_AN_INSTRUCTION
    summing = sum(
        _WAIT_A_LINK + chain.team.strips * each.down * each.across * each.unit.cycles
        for each in chain.gradients
    )
    return waits + working * slowed(chain.team.strips) + summing * slowed(chain.team.warps)
