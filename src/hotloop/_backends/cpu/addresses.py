"""The address of each value for one partition, as the arguments of its kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hotloop._backends.cpu.kernel import Arguments
from hotloop._backends.cpu.machine import CACHE_LINE
from hotloop._backends.cpu.plan import Plan, partial_sum_bytes
from hotloop._backends.cpu.pointwise import Pointwise
from hotloop._backends.interface import Storage
from hotloop._backends.memory import Buffer
from hotloop._backends.records import RUN, field_offset
from hotloop._graph import ops
from hotloop._graph.values import (
    Gradient,
    Mask,
    Parameter,
    PartialSums,
    Source,
    Statistic,
    Tensor,
    Value,
    Vector,
)


@dataclass(frozen=True)
class Workspace:
    """One partition's view of a program's memory."""

    slots: Sequence[Buffer]
    reduction_buffer: Buffer
    scratch: Buffer
    coefficients: Buffer
    private_gradients: Buffer  # [partitions, trained size], or empty
    record: Buffer


@dataclass(frozen=True)
class Addresses:
    plan: Plan
    storage: Storage
    workspace: Workspace
    partition: int

    def of(self, value: Value) -> int:
        if isinstance(value, Parameter):
            return self.element(self.storage.parameters, self.offset(value))
        if isinstance(value, Gradient):
            gradients = self.storage.gradients
            if self.plan.private_gradient_bytes:
                gradients = self.workspace.private_gradients.row(self.partition)
            return self.element(gradients, self.offset(value.parameter))
        if isinstance(value, Statistic | PartialSums):
            partition = self.partition if isinstance(value, PartialSums) else 0
            offset = self.plan.reduction_offsets[value] + partition * partial_sum_bytes(
                value.width, self.plan.target
            )
            return self.workspace.reduction_buffer.address + offset
        return self.workspace.slots[self.plan.buffers.slots[value]].address

    def numbered(self, name: str, values: Sequence[Value]) -> Arguments:
        return {f"{name}{index}": self.of(value) for index, value in enumerate(values)}

    def offset(self, parameter: Parameter) -> int:
        return self.storage.layout.placements[parameter].offset

    def element(self, buffer: Buffer, offset: int) -> int:
        return buffer.address + offset * self.plan.target.itemsize

    def run_field(self, name: str) -> int:
        return self.workspace.record.address + field_offset(RUN, name)

    def source(self, source: Source) -> Arguments:
        return {"source": self.run_field("sources") + 8 * source.value}

    def operands(self, like: Tensor | Mask, **operands: Value | None) -> Arguments:
        """The addresses of operands, and the sizes of those that are `like` the first argument."""
        target = self.plan.target
        return {
            "width": like.width,
            "padded": target.padded(like.width),
            "pixels": like.pixels,
            "pixel_stride": target.stride(like.width),
            "stride": target.row_stride(like),
            **{name: self.of(value) for name, value in operands.items() if value},
        }

    def input(self, tensor: Tensor) -> Arguments:
        """An operand whose sizes are its own."""
        return {
            "input": self.of(tensor),
            "input_stride": self.plan.target.row_stride(tensor),
            "input_pixel_stride": self.plan.target.stride(tensor.width),
            "input_pixels": tensor.pixels,
        }

    def weight(self, weight: Parameter) -> Arguments:
        return {
            "weight": self.of(weight),
            "gradients": self.of(Gradient(weight)),
            "weight_inputs": self.storage.layout.placements[weight].inputs,
            "scratch": self.workspace.scratch.address,
        }

    def totals(self, gradient: Gradient) -> Arguments:
        """Nothing, unless the gradient is a long sum."""
        if gradient not in self.plan.totals:
            return {}
        offset = self.plan.totals[gradient][0 if self.plan.holds_whole_batch else self.partition]
        return {"totals": self.workspace.reduction_buffer.address + offset}

    def pointwise(self, op: ops.Map, is_epilogue: bool) -> tuple[Pointwise, Arguments]:
        inputs: list[Literal["produced", "tensor", "vector"]] = [
            "vector" if isinstance(value, Vector) else "tensor" for value in op.inputs
        ]
        outputs: list[Literal["tensor", "sums", "moments"]] = [
            "tensor" if isinstance(value, Tensor) else "moments" if value.has_moments else "sums"
            for value in op.outputs
        ]
        operands = {f"input{i}": value for i, value in enumerate(op.inputs) if i >= is_epilogue}
        if is_epilogue:
            inputs[0] = "produced"
        arguments = self.operands(op.tensors[0], **operands) | self.numbered("output", op.outputs)
        return Pointwise(op.formula, tuple(inputs), tuple(outputs)), arguments

    @property
    def cache_line(self) -> int:
        """In elements."""
        return CACHE_LINE // self.plan.target.itemsize

    def own(self, whole: range, unit: int) -> range:
        """This partition's part of `whole`, cut at multiples of `unit`."""
        units = math.ceil(len(whole) / unit)
        start, stop = (
            units * partition // self.plan.partitions * unit
            for partition in (self.partition, self.partition + 1)
        )
        return whole[start:stop]
