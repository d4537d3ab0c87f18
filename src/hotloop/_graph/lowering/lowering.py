"""Emits the ops that compute a graph's nodes."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from hotloop._errors import InputError
from hotloop._graph import ops
from hotloop._graph.emission import vector_like
from hotloop._graph.expr import Expr, apply, sqrt, where
from hotloop._graph.formula import IDENTITY, trace
from hotloop._graph.lowering.layouts import Held, Layout, Placed, planar, rows_of
from hotloop._graph.lowering.maps import lower_map
from hotloop._graph.lowering.placement import Placement
from hotloop._graph.lowering.reductions import average, lower_move, lower_reduce, takes_an_image
from hotloop._graph.pointwise import ADD
from hotloop._graph.random import Levels
from hotloop._graph.resampling import stencil_for
from hotloop._graph.traced import operations as op
from hotloop._graph.traced.building import in_steps, number_in, sliced_operand
from hotloop._graph.traced.nodes import Node, reachable
from hotloop._graph.values import Form, Parameter, Sample, Tensor, Vector
from hotloop._graph.window import Axis, Window

# An image's channels are padded to a multiple of 8, and so would a dense layer's weights be.
_MOST_PADDING = 1.25
_MOST_SAMPLES = 0x7000
_LARGEST_SCALE = 1e30  # finite in float32
_NORMALIZE = trace(lambda x, scale, shift, mean: (x - mean) * scale + shift, 4)


class Source(NamedTuple):
    """The array that an input is gathered from."""

    name: str
    dtype: str = "real"  # or "uint8"
    is_aligned: bool = True  # a caller's array on the device may not be
    augment: tuple[str, ...] = ()
    levels: Levels = ()


class Lowering(Placement):
    """`sources` has one for each input. `roots` are all that will be asked for."""

    def __init__(
        self,
        parameters: Mapping[str, Parameter],
        sources: Sequence[Source],
        roots: Iterable[Node],
        frozen: Collection[str] = (),
        first_stream: int = 0,
        is_dry: bool = False,
    ) -> None:
        super().__init__(parameters, is_dry)
        # For the end of the stage, since a step whose loss is not finite must change nothing.
        self.closing_ops: list[ops.Op] = []
        self.taps: dict[str, int] = {}  # that would suit each weight's first matmul
        self.copies_reshapes = False  # so that a reshaped tensor has a gradient of its own
        self._sources, self._frozen = sources, frozen
        self._streams = iter(range(first_stream, first_stream + _MOST_SAMPLES))
        self._samples: dict[Node, Sample] = {}
        self._images = _images_among(reachable(roots))

    def __getitem__(self, node: Node) -> Placed:
        """An input is gathered when it is first needed."""
        if isinstance(node.operation, op.Input) and node not in self.placed:
            name, dtype, is_aligned, augment, levels = self._sources[node.operation.index]
            layout = planar(node) if augment or node in self._images else Layout(None)
            output = layout.new_tensor(node)
            x = self.emit(ops.Gather(name, dtype, output, is_aligned, augment, levels))
            self.placed[node] = Placed(x, layout.is_planar)
            if augment and node not in self._images:
                self.placed[node] = Placed(self.flat(node))
        return super().__getitem__(node)

    def lower(self, roots: Iterable[Node]) -> None:
        for node in reachable(roots, self.placed):
            if not isinstance(node.operation, op.Input) and not node.operation.is_stored:
                self.placed[node] = self._lower(node)

    def held(self, node: Node) -> Held:
        """The node as a tensor for the host to read, in its present layout."""
        layout = self[node].layout
        return Held(
            self.tensor(node, layout), layout.pixels > 1 and not layout.is_planar, node.shape
        )

    def _lower(self, node: Node) -> Placed:
        match operation := node.operation:
            case op.Map("multiply") if mask := self._scaled_mask(node):
                return mask
            case op.Map():
                return lower_map(self, node, node.operands, partial(apply, operation.primitive))
            case op.Broadcast():
                return lower_map(self, node, node.operands, lambda x: x)
            case op.Reshape() | op.Index():
                return self._reshaped(node)
            case op.Slice() if (part := sliced_operand(node)) and self._can_stand_for(part):
                return self[part]  # so the other parts of a gradient need not be computed
            case op.Transpose() | op.Slice() | op.Concat():
                return lower_move(self, node)
            case op.Reduce():
                return lower_reduce(self, node, operation)
            case op.CrossEntropy() if self.is_dry:  # its steps have an array of all the classes
                return Placed(Layout(rows_of(node)).new_tensor(node))
            case op.Softmax() | op.CrossEntropy():
                axis = -1 if isinstance(operation, op.Softmax) else 1
                self.spend(node.operands[0].shape[axis] or 1)
                self.lower([steps := in_steps(node)])
                return self[steps]
            case op.Sample():
                return self._sample(node, operation)
            case op.BatchSize():
                ones = self.emit(ops.Map(trace(lambda: 1.0, 0), (), (Tensor((1,)),)))
                return Placed(self.emit(ops.ColumnSum(ones, vector_like(ones), vector_like(ones))))
            case op.Lookup():
                table, ids = (
                    self.parameter(node.operands[0], Form.TABLE),
                    self.flat(node.operands[1]),
                )
                output = Layout(ids.rows, ids.size).new_tensor(node)
                return Placed(self.emit(ops.Lookup(ids, table, output)))
            case op.HashGrid():
                return self._grid(node)
            case op.Dense():
                return self._dense(node, operation)
            case op.Convolution() | op.TransposedConvolution():
                return Placed(self._convolution(node, operation), True)
            case op.Resize():
                return Placed(self._resize(node, operation), True)
            case op.Pool():
                return Placed(self._pool(node, operation), True)
        assert isinstance(operation, op.BatchNorm)
        return Placed(self._batch_norm(node, operation), True)

    def _can_stand_for(self, node: Node) -> bool:
        return not (self.copies_reshapes or node.operation.is_stored)

    def _reshaped(self, node: Node) -> Placed:
        (x,) = node.operands
        keeps_rows = self[x].layout.rows in (1, rows_of(node))
        placed = self[x] if keeps_rows else Placed(self.tensor(x, Layout(1)))
        if not (self.copies_reshapes and isinstance(same := placed.value, Tensor)):
            return placed
        return placed._replace(value=self.emit(ops.Map(IDENTITY, (same,), (same.like(),))))

    def _sample(self, node: Node, operation: op.Sample) -> Placed:
        layout = self[node.operands[0]].layout if node.operands else Layout(rows_of(node))
        output, threshold = layout.new_tensor(node), None
        if operation.zero_probability is not None:
            threshold = min(round(operation.zero_probability * 2**32), 2**32 - 1)
        if (stream := next(self._streams, None)) is None:
            raise InputError(f"it draws more than {_MOST_SAMPLES:,} random tensors")
        sample = Sample(stream, threshold, output.width, output.pixels, output.rows)
        self._samples[node] = sample
        return Placed(self.emit(ops.Map(IDENTITY, (sample,), (output,))), layout.is_planar)

    def _scaled_mask(self, product: Node) -> Placed | None:
        """A mask times a positive number, as in dropout, is the same draw with another scale."""
        mask, factor = product.operands
        sample, scale = self._samples.get(mask), number_in(factor)
        if not (sample and sample.threshold is not None and scale and 0 < scale < _LARGEST_SCALE):
            return None
        if mask.shape != product.shape or not isinstance(drawn := self[mask].value, Tensor):
            return None
        scaled = ops.Map(IDENTITY, (replace(sample, scale=scale),), (drawn.like(),))
        return self[mask]._replace(value=self.emit(scaled))

    def _grid(self, node: Node) -> Placed:
        x, table = node.operands[0], self.parameter(node.operands[1])
        if table.form is not Form.VECTOR:
            raise InputError(f"{table.name} cannot serve both a HashGrid and a matmul or a look-up")
        rows = rows_of(x) if len(x.shape) > 1 else 1
        layout = Layout(rows, Layout(rows).row_size(x) // x.sizes[-1])
        points, output = self.tensor(x, layout), layout.new_tensor(node)
        return Placed(self.emit(ops.GridLookup(points, table, op.grid_of(node), output)))

    def _weight(self, node: Node, taps: int) -> Parameter:
        weight = self.parameter(node, Form.MATRIX, taps)
        if self.is_dry:
            return replace(weight, taps=self.taps.setdefault(weight.name, taps))
        return weight

    def _dense(self, node: Node, operation: op.Dense) -> Placed:
        x, weight_node, *biases = node.operands
        rows = rows_of(x) if len(x.shape) > 1 else 1
        bias = self.parameter(biases[0]) if biases else None
        if (positions := Layout(rows).row_size(x) // x.sizes[-1]) > 1:
            return self._dense_by_position(node, operation, Layout(rows, positions), bias)
        held, taps = self[x].layout, 1
        width = held.row_size(x) // held.pixels
        if held.is_planar and held.rows == rows and operation.transposes:
            taps = held.pixels if math.ceil(width / 8) * 8 <= _MOST_PADDING * width else 1
        weight = self._weight(weight_node, taps)
        image, flat = Layout(rows, weight.taps, weight.taps > 1), Layout(rows)
        if operation.transposes:
            dense = ops.Dense(self.tensor(x, image), weight, flat.new_tensor(node), bias)
            return Placed(self.emit(dense))
        matmul = ops.DenseInputGradient(self.tensor(x, flat), weight, image.new_tensor(node))
        return Placed(self.emit(matmul), image.is_planar)

    def _dense_by_position(
        self, node: Node, operation: op.Dense, layout: Layout, bias: Parameter | None
    ) -> Placed:
        x, weight = self.tensor(node.operands[0], layout), self._weight(node.operands[1], 1)
        if weight.taps > 1:
            raise InputError(f"{weight.name} cannot serve both a flattened image and positions")
        kind = ops.Convolve if operation.transposes else ops.ConvolveInputGradient
        window = Window(Axis(1, 1, 1), Axis(layout.pixels, layout.pixels, 1))
        y = self.emit(kind(x, weight, window, layout.new_tensor(node)))
        return Placed(self.emit(ops.Map(ADD, (y, bias), (y.like(),))) if bias else y)

    def _convolution(
        self, node: Node, operation: op.Convolution | op.TransposedConvolution
    ) -> Tensor:
        window = operation.window(*node.operands)
        weight, x = self._weight(node.operands[1], window.taps), self.image(node.operands[0])
        kind = ops.Convolve if isinstance(operation, op.Convolution) else ops.ConvolveInputGradient
        return self.emit(kind(x, weight, window, planar(node).new_tensor(node), operation.groups))

    def _resize(self, node: Node, operation: op.Resize) -> Tensor:
        (x,), options = node.operands, (operation.mode, operation.align_corners)
        down, across = (stencil_for(x.sizes[i], operation.size[i], *options) for i in (-2, -1))
        return self.emit(ops.Resample(self.image(x), down, across, planar(node).new_tensor(node)))

    def _pool(self, node: Node, operation: op.Pool) -> Tensor:
        x, window = self.image(node.operands[0]), operation.window(node.operands[0])
        output = planar(node).new_tensor(node)
        if operation.kind == "max":
            return self.emit(ops.MaxPool(x, window, output, output.like()))
        return average(self, x, window, operation.counts_padding, output)

    def _batch_norm(self, node: Node, operation: op.BatchNorm) -> Tensor:
        x, eps = self.image(node.operands[0]), operation.eps
        weight, bias, *running = map(self.vector, node.operands[1:])
        mean, variance = running
        if operation.training and not operation.is_frozen(node, self._frozen):
            statistics = vector_like(x), vector_like(x), vector_like(x)
            self.emit(ops.Moments(x, *statistics))
            tracked = trace(partial(_tracked, operation.momentum), 6)
            vectors: tuple[Vector, ...] = (*running, *statistics)
            self.closing_ops.append(ops.Reduce(tracked, (), vectors, tuple(running)))
            mean, variance, _ = statistics
        scaling = trace(lambda weight, variance: weight * (1 / sqrt(variance + eps)), 2)
        scale = self.emit(ops.Map(scaling, (weight, variance), (vector_like(x),)))
        return self.emit(ops.Map(_NORMALIZE, (x, scale, bias, mean), (x.like(),)))


def _tracked(
    momentum: float,
    _: Expr,
    old_mean: Expr,
    old_variance: Expr,
    mean: Expr,
    variance: Expr,
    n: Expr,
) -> list[Expr]:
    pairs = (old_mean, mean), (old_variance, variance * (n / (n - 1)))
    new = [(1 - momentum) * old + momentum * now for old, now in pairs]
    # A single value makes the unbiased variance NaN, and so does NaN in `forward`'s input.
    is_finite = abs(new[0] + new[1]) < math.inf
    return [where(is_finite, new[0], old_mean), where(is_finite, new[1], old_variance)]


def _images_among(nodes: Sequence[Node]) -> set[Node]:
    """The nodes to store as images: those that feed an image op, directly or through maps."""
    images: set[Node] = set()
    for node in reversed(nodes):
        is_by_pixel = isinstance(node.operation, op.CrossEntropy) and len(node.shape) > 1
        is_layer = isinstance(node.operation, op.OnImages | op.BatchNorm)
        if is_layer or is_by_pixel or takes_an_image(node):
            images.add(node.operands[0])
        elif node in images and isinstance(node.operation, op.Map | op.Reshape):
            images.update(each for each in node.operands if each.shape == node.shape)
        elif node in images and node.operation == op.Concat(1):
            images.update(node.operands)
    return images
