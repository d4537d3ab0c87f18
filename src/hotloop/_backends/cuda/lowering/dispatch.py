"""Which lowering each op has."""

from collections.abc import Mapping

from hotloop._backends.cuda.job import Job, Scratch
from hotloop._backends.cuda.lowering import (
    convolution,
    dense,
    grid,
    grid_gradient,
    images,
    lookup,
    narrow_groups,
    pixel_sums,
    pointwise,
    pooling,
    reduction,
    resampling,
    row_loop,
    rowwise,
    take,
    update,
    wide_groups,
)
from hotloop._backends.cuda.lowering.context import Context
from hotloop._graph import ops
from hotloop._graph.values import PartialSums


def lower_op(
    context: Context, op: ops.Op, partial_sums: Mapping[PartialSums, Scratch]
) -> list[Job]:
    """`partial_sums` are those that earlier jobs make. An `Advance` is lowered with its stage.

    A job may also cover the one op that reads this one's result.
    """
    if job := _with_unpooling(context, op):
        return [job]
    match op:
        case ops.Fused():
            return _lower_fused(context, op)
        case ops.Map() if row_loop.is_by_rows(op):
            return [row_loop.map_by_rows(context, op)]
        case ops.Map() | ops.Scatter():
            return [pointwise.pointwise(context, op)]
        case ops.DenseWeightGradient():
            return [dense.weight_gradient(context, op)]
        case ops.BiasGradient():
            return [dense.bias_gradient(context, op)]
        case ops.ConvolveWeightGradient() if op.groups > 1:
            groups = wide_groups if wide_groups.suit(op) else narrow_groups
            return [groups.weight_gradient(context, op)]
        case ops.ConvolveWeightGradient():
            return [convolution.weight_gradient(context, op)]
        case ops.LookupGradient():
            return lookup.lookup_gradient(context, op)
        case ops.GridGradient():
            return grid_gradient.gradient(context, op)
        case ops.Take():
            return [take.take_gradient(context, op)]
        case ops.Reduce():
            return [reduction.reduce(context, op, partial_sums)]
        case ops.PixelSum():
            return pixel_sums.sum_pixels(context, op)
        case ops.ColumnMax():
            return reduction.column_max(context, op)
        case ops.SumWeights():
            return [rowwise.sum_weights(context, op)]
        case ops.CrossEntropy() | ops.PointwiseLoss():
            return [rowwise.loss(context, op)]
        case ops.Update():
            return update.update(context, op)
    raise NotImplementedError(ops.op_name(op))


def _with_unpooling(context: Context, op: ops.Op) -> Job | None:
    """A 2x2 pooling's gradient runs in a narrow weight gradient, or else in the map before it."""
    if isinstance(op, ops.Fused) and pooling.plain_unpooling(op):
        return _unpooling_weight_gradient(context, op) or pooling.unpool(context, op)
    if isinstance(op, ops.Map):
        for reader in (pooling.only_reader(context, value) for value in op.writes):
            if isinstance(reader, ops.Fused) and pooling.plain_unpooling(reader):
                is_taken = _unpooling_weight_gradient(context, reader)
                return None if is_taken else pooling.unpool(context, reader, before=op)
    return None


def _unpooling_weight_gradient(context: Context, op: ops.Fused) -> Job | None:
    unpool = op.producer
    assert isinstance(unpool, ops.MaxPoolGradient)
    match pooling.only_reader(context, unpool.output):
        case ops.ConvolveWeightGradient(groups=1) as reader if reader.input is not unpool.output:
            if unpool.window.follows(reader.window) and unpool.grad in context.rounded_tensors:
                job = convolution.weight_gradient(context, reader, unpool=op)
                return job if op in job.covers else None
    return None


def _lower_fused(context: Context, op: ops.Fused) -> list[Job]:
    match op.producer:
        case ops.Dense() | ops.DenseInputGradient():
            return [dense.matmul(context, op)]
        case ops.Convolve() | ops.ConvolveInputGradient() if op.producer.groups > 1:
            groups = wide_groups if wide_groups.suit(op.producer) else narrow_groups
            return [groups.convolve(context, op)]
        case ops.Convolve() | ops.ConvolveInputGradient():
            return [convolution.convolve(context, op)]
        case ops.Resample():
            return [resampling.resample(context, op)]
        case ops.RowReduce():
            return rowwise.row_reduce(context, op)
        case ops.Take():
            return [take.take(context, op)]
        case ops.GridLookup():
            return [grid.blend(context, op)]
        case ops.Lookup():
            return [lookup.lookup(context, op)]
        case ops.Gather(augment=()) if not row_loop.is_by_rows(op.epilogue):
            return [pointwise.gather(context, op)]
        case ops.Gather():
            return [images.gather(context, op)]
    return [row_loop.image_job(context, op)]
