"""Turns each op into the jobs that compute it."""

from collections.abc import Callable
from typing import Any

from hotloop._backends.cuda.job import Job
from hotloop._backends.cuda.lowering import (
    convolution,
    dense,
    pointwise,
    reduction,
    row_loop,
    rowwise,
    step,
)
from hotloop._backends.cuda.lowering.context import Context
from hotloop._graph import ops

# A `Fused` goes by its producer.
_LOWERINGS: dict[type[ops.Op], Callable[[Context, Any], list[Job]]] = {
    ops.Gather: pointwise.gather,
    ops.Scatter: pointwise.pointwise,
    ops.Map: pointwise.pointwise,
    ops.Vec4Map: pointwise.pointwise,
    ops.Dense: dense.matmul,
    ops.DenseInputGradient: dense.matmul,
    ops.DenseWeightGradient: dense.weight_gradient,
    ops.BiasGradient: dense.bias_gradient,
    ops.Convolve: convolution.convolve,
    ops.ConvolveInputGradient: convolution.convolve,
    ops.ConvolveWeightGradient: convolution.weight_gradient,
    ops.Reduce: reduction.reduce,
    ops.Softmax: rowwise.rowwise,
    ops.SoftmaxGradient: rowwise.rowwise,
    ops.SumWeights: rowwise.sum_weights,
    ops.CrossEntropy: rowwise.rowwise,
    ops.PointwiseLoss: rowwise.rowwise,
    ops.Update: step.update,
    ops.Advance: step.advance,
}


def lower_op(context: Context, op: ops.Op) -> list[Job]:
    producer = ops.unfused(op)
    if isinstance(producer, ops.Gather | ops.Map | ops.Reorder | ops.Pooling) and not op.is_plain:
        assert isinstance(op, ops.Fused | ops.Map)
        return row_loop.by_rows(context, op)
    return _LOWERINGS[type(producer)](context, op)
