"""Turns a plan's ops into kernel calls, with one partition's addresses and sizes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from functools import singledispatchmethod

from hotloop._backends.cpu import gemm, image_lowering, pointwise, reduction, rowwise, update
from hotloop._backends.cpu.addresses import Addresses
from hotloop._backends.cpu.geometry import geometry_of
from hotloop._backends.cpu.kernel import Arguments, Call
from hotloop._backends.cpu.plan import Phase, partial_sum_bytes
from hotloop._backends.cpu.sums import is_long
from hotloop._graph import ops
from hotloop._graph.formula import Formula
from hotloop._graph.values import Mask, Parameter, PartialSums, Source, Tensor

# The gather asks for rows about this far ahead of their use, but at most MOST_ROWS_AHEAD rows.
_PREFETCH_BYTES = 2048
MOST_ROWS_AHEAD = 16
_TILE_ROWS = 6


class Lowering:
    def __init__(self, addresses: Addresses) -> None:
        self._at = addresses
        self._plan = addresses.plan
        self._target = addresses.plan.target
        self._storage = addresses.storage
        self._workspace = addresses.workspace

    def calls(self, phase: Phase) -> Iterator[Call]:
        if isinstance(phase.ops[-1], ops.Update):
            return self._updates(phase.ops)
        return (call for op in phase.ops for call in self._lower(op))

    def _prepare(self, op: ops.Map) -> Iterator[Call]:
        """Fills a map's masks, and clears its partial sums."""
        for value in (*op.inputs, *op.outputs):
            if isinstance(value, Mask):
                draw: Arguments = {"stream": value.stream, "threshold": value.threshold}
                yield pointwise.FillMask(), self._at.operands(value, output=value) | draw
            elif isinstance(value, PartialSums):
                yield reduction.ClearPartialSums(), self._at.operands(op.tensors[0], partial=value)

    @singledispatchmethod
    def _lower(self, op: ops.Op) -> Iterator[Call]:
        raise NotImplementedError(type(op).__name__)

    @_lower.register
    def _fused(self, op: ops.Fused) -> Iterator[Call]:
        yield from self._prepare(op.epilogue)
        epilogue, arguments = self._at.pointwise(op.epilogue, is_epilogue=True)
        geometry = geometry_of(op.producer, self._target)
        if geometry and isinstance(op.producer, ops.Dense | ops.Convolve):
            yield from image_lowering.pack(self._at, geometry)
        kernel, own = self._produce(op.producer, epilogue)
        yield kernel, arguments | own

    def _produce(self, op: ops.Producer, epilogue: pointwise.Pointwise) -> Call:
        at, target, width = self._at, self._target, op.output.width
        if isinstance(op, ops.Gather) and not op.is_plain:
            return image_lowering.gather(at, op, epilogue)
        if isinstance(op, ops.Gather):
            ahead = min(MOST_ROWS_AHEAD, math.ceil(_PREFETCH_BYTES / (width * target.itemsize)))
            gather = pointwise.Gather(op.dtype == "uint8", epilogue)
            return gather, at.source(op.source) | {"rows_ahead": ahead}
        if isinstance(op, ops.Reorder):
            return image_lowering.reorder(at, op, epilogue)
        if isinstance(op, ops.Pooling):
            return image_lowering.pool(at, op, epilogue)
        if geometry := geometry_of(op, target):
            return image_lowering.convolve(at, op, geometry, epilogue)
        left = op.tensors[0]
        weight_panel = None if isinstance(op, ops.Dense) else target.panel(left.width)
        arguments = at.input(left) | at.weight(op.weight) | {"depth": left.width}
        panel = target.panel(width)
        column_tiles = gemm.ColumnTiles.of(
            width, panel if weight_panel else target.tile_width, target.lanes
        )
        kernel = gemm.Dense(
            panel, column_tiles, epilogue, is_long(left.width, target), weight_panel
        )
        return kernel, arguments

    @_lower.register
    def _map(self, op: ops.Map) -> Iterator[Call]:
        yield from self._prepare(op)
        formula, arguments = self._at.pointwise(op, is_epilogue=False)
        yield pointwise.Map(formula), arguments

    @_lower.register
    def _reduce(self, op: ops.Reduce) -> Iterator[Call]:
        # Partial sums, and private gradients, are addressed from the first partition's.
        first = replace(self._at, partition=0)
        partials = [value for value in op.inputs if isinstance(value, PartialSums)]
        columns = self._at.own(range(self._target.padded(op.width)), self._at.cache_line)
        yield (
            reduction.Reduce(op.formula, len(partials), op.has_moments),
            {
                "width": op.width,
                "padded": self._target.padded(op.width),
                "first": columns.start,
                "last": columns.stop,
                "pixels": partials[0].pixels if partials else 0,
                "partitions": self._plan.partitions,
                "partition_stride": partial_sum_bytes(op.width, self._target) // 8,
                **first.numbered("partial", partials),
                **first.numbered("vector", op.vectors),
                **first.numbered("output", op.outputs),
            },
        )

    @_lower.register
    def _scatter(self, op: ops.Scatter) -> Iterator[Call]:
        yield (
            pointwise.Scatter(),
            self._at.operands(op.input, input=op.input) | self._at.source(Source.RESULTS),
        )

    @_lower.register
    def _vec4_map(self, op: ops.Vec4Map) -> Iterator[Call]:
        inputs = {f"input{index}": tensor for index, tensor in enumerate(op.inputs)}
        yield (
            pointwise.Vec4Map(op.formula),
            self._at.operands(op.output, output=op.output, **inputs),
        )

    def _has_long_rows(self, tensor: Tensor) -> bool:
        """Each lane has a sum of its own."""
        return is_long(tensor.width // self._target.lanes, self._target)

    @_lower.register
    def _softmax(self, op: ops.Softmax) -> Iterator[Call]:
        kernel = rowwise.Softmax(self._has_long_rows(op.input))
        yield kernel, self._at.operands(op.input, **_named_operands(op))

    @_lower.register
    def _softmax_gradient(self, op: ops.SoftmaxGradient) -> Iterator[Call]:
        kernel = rowwise.SoftmaxGradient(self._has_long_rows(op.grad))
        yield kernel, self._at.operands(op.grad, **_named_operands(op))

    @_lower.register
    def _sum_weights(self, op: ops.SumWeights) -> Iterator[Call]:
        yield rowwise.SumWeights(), self._at.source(Source.MEAN_WEIGHTS)

    def _loss_operands(self, op: ops.CrossEntropy | ops.PointwiseLoss) -> Arguments:
        operands = _named_operands(op)
        return self._at.operands(op.prediction, **operands) | {
            "scalar_stride": self._target.stride(1)
        }

    @_lower.register
    def _cross_entropy(self, op: ops.CrossEntropy) -> Iterator[Call]:
        options = bool(op.row_weights), bool(op.class_weights), bool(op.output), op.smoothing
        kernel = rowwise.CrossEntropy(*options, self._has_long_rows(op.prediction))
        yield kernel, self._loss_operands(op)

    @_lower.register
    def _pointwise_loss(self, op: ops.PointwiseLoss) -> Iterator[Call]:
        kernel = rowwise.PointwiseLoss(op.formula, bool(op.row_weights), bool(op.output), op.mean)
        yield kernel, self._loss_operands(op)

    @_lower.register
    def _weight_gradient(
        self, op: ops.WeightGradient, rule: Formula | None = None
    ) -> Iterator[Call]:
        if geometry := geometry_of(op, self._target):
            yield from image_lowering.weight_gradient(self._at, op, geometry)
            return
        weight, width = op.output.parameter, op.grad.width
        panel, padded = self._target.panel(width), self._target.padded(width)
        column_tiles = gemm.ColumnTiles.of(width, self._target.tile_width, self._target.lanes)
        inputs, outputs = range(op.input.width), range(padded)
        if (
            self._plan.holds_whole_batch
            and len(inputs) // _TILE_ROWS >= padded // column_tiles.width
        ):
            inputs = self._at.own(inputs, _TILE_ROWS)
        elif self._plan.holds_whole_batch:
            outputs = self._at.own(outputs, column_tiles.width)
        arguments = self._at.operands(op.grad, grad=op.grad) | self._at.input(op.input)
        arguments |= {"first_input": inputs.start, "inputs": len(inputs)}
        arguments |= {"first_output": outputs.start, "last_output": outputs.stop}
        arguments |= self._at.weight(weight)
        arguments |= self._update_operands(self._at.offset(weight)) if rule else {}
        totals = self._at.totals(op.output)
        yield gemm.DenseWeightGradient(panel, column_tiles, rule, bool(totals)), arguments | totals

    @_lower.register
    def _bias_gradient(self, op: ops.BiasGradient) -> Iterator[Call]:
        outputs, width = self._bias_outputs(op), op.grad.width
        arguments = self._at.operands(op.grad, grad=op.grad, gradients=op.output)
        arguments |= {"first_output": outputs.start, "last_output": outputs.stop}
        totals = self._at.totals(op.output)
        yield gemm.BiasGradient(self._target.panel(width), bool(totals)), arguments | totals

    def _bias_outputs(self, op: ops.BiasGradient) -> range:
        outputs = range(self._target.padded(op.grad.width))
        if not self._plan.holds_whole_batch:
            return outputs
        return self._at.own(outputs, max(self._target.panel(op.grad.width), self._at.cache_line))

    def _update_operands(self, offset: int) -> Arguments:
        state = self._storage.optimizer_state
        return {
            "weights": self._at.element(self._storage.parameters, offset),
            "coefficients": self._workspace.coefficients.address,
            "overflowed": self._at.run_field("overflowed"),
            **{f"state{i}": self._at.element(state.row(i), offset) for i in range(state.shape[0])},
        }

    def _updates(self, phase_ops: Sequence[ops.Op]) -> Iterator[Call]:
        """The update, with any gradient ops that feed it directly."""
        *gradient_ops, op = phase_ops
        assert isinstance(op, ops.Update)
        coefficients = self._workspace.coefficients.address
        yield (
            update.Coefficients(op.coefficients),
            {"settings": self._at.run_field("settings"), "coefficients": coefficients},
        )
        for gradient_op in gradient_ops:
            assert isinstance(gradient_op, ops.DenseWeightGradient | ops.BiasGradient)
            if isinstance(gradient_op, ops.DenseWeightGradient):
                yield from self._weight_gradient(gradient_op, op.rule)
            else:
                yield from self._bias_gradient(gradient_op)
                outputs, offset = (
                    self._bias_outputs(gradient_op),
                    self._at.offset(gradient_op.output.parameter),
                )
                yield self._update(
                    op, range(offset + outputs.start, offset + outputs.stop), is_bias=True
                )
        if not gradient_ops:
            layout = self._storage.layout
            yield self._update(
                op, self._at.own(range(layout.first_bias), self._at.cache_line), is_bias=False
            )
            biases = range(layout.first_bias, layout.trained_size)
            yield self._update(op, self._at.own(biases, self._at.cache_line), is_bias=True)

    def _update(self, op: ops.Update, elements: range, is_bias: bool) -> Call:
        is_private = bool(self._plan.private_gradient_bytes)
        gradients = self._workspace.private_gradients if is_private else self._storage.gradients
        return update.Update(op.rule, is_bias), self._update_operands(elements.start) | {
            "count": len(elements),
            "gradients": self._at.element(gradients, elements.start),
            "parts": self._plan.partitions if is_private else 1,
            "part_stride": self._storage.layout.trained_size,
        }


def _named_operands(op: ops.Op) -> dict[str, Tensor | Parameter]:
    """An op's fields are named as its kernel's arguments."""
    values = {field.name: getattr(op, field.name) for field in fields(op)}
    return {name: value for name, value in values.items() if isinstance(value, Tensor | Parameter)}
