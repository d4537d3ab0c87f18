"""Turns a plan's ops into kernel calls, with one share's addresses and sizes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import singledispatchmethod
from typing import Literal

from hotloop._backends.cpu import pointwise, products, rowwise, update
from hotloop._backends.cpu.kernel import Kernel
from hotloop._backends.cpu.machine import CACHE_LINE
from hotloop._backends.cpu.plan import Phase, Plan
from hotloop._backends.cpu.team import PhaseKind
from hotloop._backends.interface import Storage
from hotloop._backends.memory import Buffer
from hotloop._backends.records import RUN, field_offset
from hotloop._graph import ops
from hotloop._graph.formula import Formula
from hotloop._graph.values import Mask, Operand, Parameter, Source, Tensor

Arguments = dict[str, int]
Call = tuple[Kernel, Arguments]
# The gather asks for rows about this far ahead of their use, but at most MOST_ROWS_AHEAD rows.
_PREFETCH_BYTES = 2048
MOST_ROWS_AHEAD = 16
_TILE_ROWS = 6


@dataclass(frozen=True)
class Workspace:
    """One share's view of a program's memory."""

    slots: Sequence[Buffer]
    transposed: Buffer
    coefficients: Buffer
    private_gradients: Buffer  # [shares, trained size], or empty
    record: Buffer


class Lowering:
    def __init__(self, plan: Plan, storage: Storage, workspace: Workspace, share: int) -> None:
        self._plan = plan
        self._target = plan.target
        self._storage = storage
        self._workspace = workspace
        self._share = share

    def calls(self, phase: Phase) -> Iterator[Call]:
        if phase.kind == PhaseKind.ONCE:
            return self._updates(phase.ops)
        return (call for op in phase.ops for call in self._lower(op))

    def _address(self, value: Operand) -> int:
        if isinstance(value, Parameter):
            return self._element(self._storage.parameters, self._offset(value))
        return self._workspace.slots[self._plan.buffers.slots[value]].address

    def _offset(self, parameter: Parameter) -> int:
        return self._storage.layout.placements[parameter].offset

    def _element(self, buffer: Buffer, offset: int) -> int:
        return buffer.address + offset * self._target.itemsize

    def _run_field(self, name: str) -> int:
        return self._workspace.record.address + field_offset(RUN, name)

    def _source(self, source: Source) -> Arguments:
        return {"source": self._run_field("sources") + 8 * source.value}

    def _operands(self, width: int, **operands: Operand | None) -> Arguments:
        """The addresses of operands, and the sizes of those that have `width` columns."""
        target = self._target
        addresses = {name: self._address(value) for name, value in operands.items() if value}
        return {
            "width": width,
            "padded": target.padded(width),
            "stride": target.stride(width),
            **addresses,
        }

    def _left_operand(self, tensor: Tensor, weight: Parameter) -> Arguments:
        return {
            "input": self._address(tensor),
            "input_stride": self._target.stride(tensor.width),
            "weight_inputs": self._storage.layout.placements[weight].inputs,
        }

    def _pointwise(self, op: ops.Map, is_epilogue: bool) -> tuple[pointwise.Pointwise, Arguments]:
        kinds: list[Literal["produced", "tensor", "vector"]] = [
            "vector" if isinstance(value, Parameter) else "tensor" for value in op.inputs
        ]
        operands: dict[str, Operand] = {f"input{i}": value for i, value in enumerate(op.inputs)}
        operands |= {f"output{i}": value for i, value in enumerate(op.outputs)}
        if is_epilogue:
            kinds[0] = "produced"
            del operands["input0"]
        return pointwise.Pointwise(op.formula, tuple(kinds)), self._operands(
            op.outputs[0].width, **operands
        )

    def _fill_masks(self, op: ops.Map) -> Iterator[Call]:
        for mask in op.inputs:
            if isinstance(mask, Mask):
                draw = {"stream": mask.stream, "threshold": mask.threshold}
                yield pointwise.FillMask(), self._operands(mask.width, output=mask) | draw

    @singledispatchmethod
    def _lower(self, op: ops.Op) -> Iterator[Call]:
        raise NotImplementedError(type(op).__name__)

    @_lower.register
    def _fused(self, op: ops.Fused) -> Iterator[Call]:
        yield from self._fill_masks(op.epilogue)
        epilogue, arguments = self._pointwise(op.epilogue, is_epilogue=True)
        producer, target = op.producer, self._target
        width = producer.output.width
        if isinstance(producer, ops.Gather):
            ahead = min(MOST_ROWS_AHEAD, math.ceil(_PREFETCH_BYTES / (width * target.itemsize)))
            arguments |= self._source(producer.source) | {"rows_ahead": ahead}
            yield pointwise.Gather(producer.dtype == "uint8", epilogue), arguments
            return
        left = producer.input if isinstance(producer, ops.Dense) else producer.error
        arguments |= self._left_operand(left, producer.weight)
        arguments |= {"depth": left.width, "weight": self._address(producer.weight)}
        if isinstance(producer, ops.Dense):
            yield products.Dense(target.panel(width), epilogue), arguments
        else:
            kernel = products.Dense(target.panel(width), epilogue, target.panel(left.width))
            yield kernel, arguments | {"scratch": self._workspace.transposed.address}

    @_lower.register
    def _map(self, op: ops.Map) -> Iterator[Call]:
        yield from self._fill_masks(op)
        formula, arguments = self._pointwise(op, is_epilogue=False)
        yield pointwise.Map(formula), arguments

    @_lower.register
    def _scatter(self, op: ops.Scatter) -> Iterator[Call]:
        yield (
            pointwise.Scatter(),
            self._operands(op.input.width, input=op.input) | self._source(Source.RESULTS),
        )

    @_lower.register
    def _quad_map(self, op: ops.QuadMap) -> Iterator[Call]:
        inputs = {f"input{index}": tensor for index, tensor in enumerate(op.inputs)}
        yield (
            pointwise.QuadMap(op.formula),
            self._operands(op.output.width, output=op.output, **inputs),
        )

    @_lower.register
    def _softmax(self, op: ops.Softmax) -> Iterator[Call]:
        yield rowwise.Softmax(), self._operands(op.input.width, **_named_operands(op))

    @_lower.register
    def _softmax_gradient(self, op: ops.SoftmaxGradient) -> Iterator[Call]:
        yield rowwise.SoftmaxGradient(), self._operands(op.error.width, **_named_operands(op))

    @_lower.register
    def _sum_masses(self, op: ops.SumMasses) -> Iterator[Call]:
        yield rowwise.SumMasses(), self._source(Source.MASSES)

    def _loss_operands(self, op: ops.CrossEntropy | ops.PointwiseLoss) -> Arguments:
        operands = _named_operands(op)
        return self._operands(op.prediction.width, **operands) | {
            "scalar_stride": self._target.stride(1)
        }

    @_lower.register
    def _cross_entropy(self, op: ops.CrossEntropy) -> Iterator[Call]:
        options = bool(op.row_weights), bool(op.class_weights), bool(op.output), op.smoothing
        yield rowwise.CrossEntropy(*options), self._loss_operands(op)

    @_lower.register
    def _pointwise_loss(self, op: ops.PointwiseLoss) -> Iterator[Call]:
        kernel = rowwise.PointwiseLoss(op.formula, bool(op.row_weights), bool(op.output), op.mean)
        yield kernel, self._loss_operands(op)

    @_lower.register
    def _weight_gradient(
        self, op: ops.DenseWeightGradient, rule: Formula | None = None
    ) -> Iterator[Call]:
        weight, width = op.output.parameter, op.error.width
        panel, padded = self._target.panel(width), self._target.padded(width)
        inputs, outputs = range(op.input.width), range(padded)
        if self._plan.holds_whole_batch and len(inputs) // _TILE_ROWS >= padded // panel:
            inputs = self._own(inputs, _TILE_ROWS)
        elif self._plan.holds_whole_batch:
            outputs = self._own(outputs, panel)
        arguments = self._operands(width, error=op.error) | self._left_operand(op.input, weight)
        arguments |= {"first_input": inputs.start, "inputs": len(inputs)}
        arguments |= {"first_output": outputs.start, "last_output": outputs.stop}
        arguments |= self._update_operands(self._offset(weight)) if rule else self._gradient(weight)
        yield products.DenseWeightGradient(panel, rule), arguments

    @_lower.register
    def _bias_gradient(self, op: ops.BiasGradient) -> Iterator[Call]:
        outputs, width = self._bias_outputs(op), op.error.width
        arguments = self._operands(width, error=op.error) | self._gradient(op.output.parameter)
        arguments |= {"first_output": outputs.start, "last_output": outputs.stop}
        yield products.BiasGradient(self._target.panel(width)), arguments

    def _bias_outputs(self, op: ops.BiasGradient) -> range:
        outputs = range(self._target.padded(op.error.width))
        if not self._plan.holds_whole_batch:
            return outputs
        return self._own(outputs, max(self._target.panel(op.error.width), self._line))

    @property
    def _line(self) -> int:
        return CACHE_LINE // self._target.itemsize

    def _own(self, whole: range, unit: int) -> range:
        """This share's part of `whole`, cut at multiples of `unit`."""
        units = math.ceil(len(whole) / unit)
        start, stop = (
            units * share // self._plan.shares * unit for share in (self._share, self._share + 1)
        )
        return whole[start:stop]

    def _gradient(self, parameter: Parameter) -> Arguments:
        gradients = self._storage.gradients
        if self._plan.private_gradient_bytes:
            gradients = self._workspace.private_gradients.rows(self._share, self._share + 1)
        return {"gradients": self._element(gradients, self._offset(parameter))}

    def _update_operands(self, offset: int) -> Arguments:
        moments = self._storage.moments
        return {
            "weights": self._element(self._storage.parameters, offset),
            "coefficients": self._workspace.coefficients.address,
            "overflowed": self._run_field("overflowed"),
        } | {
            f"moment{i}": self._element(moments.rows(i, i + 1), offset)
            for i in range(moments.shape[0])
        }

    def _updates(self, phase_ops: Sequence[ops.Op]) -> Iterator[Call]:
        """The update, with any gradient ops that feed it directly."""
        *gradient_ops, op = phase_ops
        assert isinstance(op, ops.Update)
        coefficients = self._workspace.coefficients.address
        yield (
            update.Coefficients(op.coefficients),
            {"settings": self._run_field("settings"), "coefficients": coefficients},
        )
        for gradient_op in gradient_ops:
            assert isinstance(gradient_op, ops.GradientOp)
            if isinstance(gradient_op, ops.DenseWeightGradient):
                yield from self._weight_gradient(gradient_op, op.rule)
            else:
                yield from self._bias_gradient(gradient_op)
                outputs, offset = (
                    self._bias_outputs(gradient_op),
                    self._offset(gradient_op.output.parameter),
                )
                yield self._update(
                    op, range(offset + outputs.start, offset + outputs.stop), is_bias=True
                )
        if not gradient_ops:
            layout = self._storage.layout
            yield self._update(op, self._own(range(layout.first_bias), self._line), is_bias=False)
            biases = range(layout.first_bias, layout.trained_size)
            yield self._update(op, self._own(biases, self._line), is_bias=True)

    def _update(self, op: ops.Update, elements: range, is_bias: bool) -> Call:
        is_private = bool(self._plan.private_gradient_bytes)
        gradients = self._workspace.private_gradients if is_private else self._storage.gradients
        return update.Update(op.rule, is_bias), self._update_operands(elements.start) | {
            "count": len(elements),
            "gradients": self._element(gradients, elements.start),
            "parts": self._plan.shares if is_private else 1,
            "part_stride": self._storage.layout.trained_size,
        }


def _named_operands(op: ops.Op) -> dict[str, Tensor | Parameter]:
    """An op's fields are named as its kernel's arguments."""
    values = {field.name: getattr(op, field.name) for field in fields(op)}
    return {name: value for name, value in values.items() if isinstance(value, Tensor | Parameter)}
