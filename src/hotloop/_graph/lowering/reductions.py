"""Lowers sums, means and maxima over any axes, and the moves that are takes too."""

import math
from collections.abc import Sequence

import numpy as np

from hotloop._graph import ops
from hotloop._graph.emission import vector_like
from hotloop._graph.formula import IDENTITY, trace
from hotloop._graph.lowering.layouts import (
    Indices,
    Layout,
    Placed,
    is_large_image,
    planar,
    varying_axes,
)
from hotloop._graph.lowering.placement import Placement
from hotloop._graph.pointwise import MOST_OPERANDS
from hotloop._graph.traced import operations as op
from hotloop._graph.traced.evaluation import moved
from hotloop._graph.traced.nodes import Node
from hotloop._graph.values import Tensor
from hotloop._graph.window import Axis, Window

_MOST_TAPS_AT_ONCE = 32
_DIVIDE = trace(lambda a, b: a / b, 2)


def is_spatial_mean(node: Node) -> bool:
    return node.operation == op.Reduce("mean", (2, 3)) and len(node.shape) == 4


def takes_an_image(node: Node) -> bool:
    """Whether it is a reduction for which its operand should be stored as one."""
    is_sum = node.operation == op.Reduce("sum", (2, 3))
    return is_spatial_mean(node) or (is_sum and is_large_image(node.operands[0]))


def lower_reduce(at: Placement, node: Node, reduction: op.Reduce) -> Placed:
    (x,), kind = node.operands, reduction.kind
    layout = planar(x) if takes_an_image(node) else at[x].layout
    varying = varying_axes(x, len(x.shape))
    reduced, axes = varying.intersection(reduction.axes), layout.axes(x)
    if not reduced:
        return at[x]
    if not axes:
        layout = Layout(layout.rows)
        axes = layout.axes(x)
        assert axes
    pixels, columns = axes.pixels & varying, axes.columns & varying
    if layout.rows != 1 and 0 in reduced:
        if reduced == pixels | {0}:
            return Placed(_over_rows(at, at.tensor(x, layout), kind))
        if reduced == {0}:
            return Placed(_over_rows(at, at.flat(x), kind))
        # Within each row first.
        inner = Node(op.Reduce(kind, reduction.axes[1:]), x)
        at.placed[inner] = lower_reduce(at, inner, op.Reduce(kind, reduction.axes[1:]))
        return Placed(_over_rows(at, at.flat(inner), kind))
    count = x.size // node.size
    if reduced == pixels and kind == "sum" and layout.is_planar and layout.rows != 1:
        image, sums = at.tensor(x, layout), Layout(layout.rows).new_tensor(node)
        return Placed(at.emit(ops.PixelSum(IDENTITY, (image,), image.extent, (sums,))))
    if reduced == pixels and kind != "max":
        sides = [x.shape[axis] or 1 for axis in sorted(axes.pixels)]
        window = Window(*(Axis(n, 1, n, n) for n in (math.prod(sides[:-1]), sides[-1])))
        means = average(
            at, at.tensor(x, layout), window, True, Layout(layout.rows).new_tensor(node)
        )
        return Placed(means if kind == "mean" else _scaled(at, means, count))
    if reduced == columns:
        result = at.emit(
            ops.RowReduce(at.tensor(x, layout), layout.new_tensor(node), kind == "max")
        )
    else:

        def move(numbers: Sequence[Indices]) -> Indices:
            first = range(len(reduction.axes))
            return np.moveaxis(numbers[0], reduction.axes, first).reshape(count, -1)

        layout = layout if reduced <= columns else Layout(layout.rows)
        source = at.in_layout(x, at[x].layout) if kind == "max" else x  # a gradient compares it
        result = at.take(node, [source], layout, move, reduced, kind == "max")
    return Placed(_scaled(at, result, 1 / count) if kind == "mean" else result, layout.is_planar)


def _scaled(at: Placement, x: Tensor, factor: float) -> Tensor:
    return at.emit(ops.Map(trace(lambda value: value * factor, 1), (x,), (x.like(),)))


def _over_rows(at: Placement, x: Tensor, kind: str) -> Tensor:
    if kind == "max":
        return at.emit(ops.ColumnMax(x, vector_like(x)))
    sums = at.emit(ops.ColumnSum(x, vector_like(x), count := vector_like(x)))
    return sums if kind == "sum" else at.emit(ops.Map(_DIVIDE, (sums, count), (sums.like(),)))


def average(
    at: Placement, x: Tensor, window: Window, counts_padding: bool, output: Tensor
) -> Tensor:
    """A large window goes across and then down: the sums are shorter, and more run at once."""
    down, across = window.y, window.x
    if window.taps > _MOST_TAPS_AT_ONCE and min(down.kernel, across.kernel) > 1:
        rows = Window(Axis(down.size, down.size, 1), across)
        between = Tensor((x.width, down.size, across.outputs), rows.outputs, x.rows)
        x = average(at, x, rows, counts_padding, between)
        window = Window(down, Axis(across.outputs, across.outputs, 1))
    return at.emit(ops.AveragePool(x, window, counts_padding, output))


def lower_move(at: Placement, node: Node) -> Placed:
    """A transpose, a slice or a join. It keeps the pixels if it touches only the columns."""
    operation, operands = node.operation, node.operands
    if isinstance(operation, op.Transpose):
        touched = {axis for axis, source in enumerate(operation.axes) if axis != source}
    else:
        assert isinstance(operation, op.Slice | op.Concat)
        touched = {operation.axis}
    if len(operands) > MOST_OPERANDS:
        starts = range(0, len(operands), MOST_OPERANDS)
        parts = [Node(operation, *operands[i : i + MOST_OPERANDS]) for i in starts]
        at.placed.update((part, lower_move(at, part)) for part in parts)
        return lower_move(at, Node(operation, *parts))
    has_rows = any(at[each].layout.rows != 1 for each in operands)
    layout = Layout(node.shape[0] if has_rows else 1)
    for each in operands:
        own = at[each].layout
        if own.rows == layout.rows and (axes := own.axes(each)) and touched <= axes.columns:
            layout = max(layout, own, key=lambda candidate: candidate.pixels)
    if layout.pixels > 1:
        operands = tuple(at.in_layout(each, layout) for each in operands)
    result = at.take(node, operands, layout, lambda n: moved(node, n).reshape(1, -1), touched)
    return Placed(result, layout.is_planar)
