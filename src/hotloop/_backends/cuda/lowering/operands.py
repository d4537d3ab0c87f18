"""How the kernels name the values that ops read and write."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from hotloop._backends.cuda.job import Job, Stored
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.rows import flat_width, stored_width
from hotloop._graph import random
from hotloop._graph.values import (
    Extent,
    Operand,
    Parameter,
    Role,
    Sample,
    Tensor,
    is_per_image,
    is_vector,
)

# Gives an expression with `load(row, column)` and `first(row)`, and for a tensor `store`.
Namer = Callable[[Operand | None], str]


@dataclass(frozen=True)
class InMemory:
    """The `Namer` for values in memory. Their addresses become arguments of `job`."""

    context: Context
    job: Job

    def __call__(self, value: Operand | None) -> str:
        if value is None:
            return "Absent{}"
        if isinstance(value, Sample):
            return self._sample(value)
        if isinstance(value, Tensor) and value in self.context.column_major:
            self.job.operand_headers.append("column_major.cuh")
            return f"ColumnMajor<{self.kind(value)}, {value.width}>{{{self.pointer(value)}}}"
        width = stored_width(value) if isinstance(value, Parameter) else value.width
        return f"Rows<{self.kind(value)}, {width}>{{{self.pointer(value)}}}"

    def kind(self, value: Tensor | Parameter) -> str:
        return self.context.kind(value) if isinstance(value, Tensor) else "Real"

    def pointer(self, value: Tensor | Parameter) -> str:
        if isinstance(value, Tensor):
            return self.job.argument(f"{self.kind(value)}*", value)
        offset = self.context.layout.placements[value].offset
        stored = Stored("constants" if value.role is Role.CONSTANT else "parameters", offset)
        return self.job.argument("Real*", stored)

    def flattened(self, tensor: Tensor) -> str:
        return f"Rows<{self.kind(tensor)}, {flat_width(tensor)}>{{{self.pointer(tensor)}}}"

    def weight(self, weight: Parameter) -> str:
        """As the layered matmuls read it."""
        if weight not in self.context.rounded_weights:
            return self(weight)
        pointer = self.job.argument("Half*", *self.context.rounded_weights[weight])
        return f"Rows<Half, {stored_width(weight)}>{{{pointer}}}"

    def _sample(self, sample: Sample) -> str:
        words = f"{{run->seed, counters->draws, {self.job.argument('uint32', sample.stream)}}}"
        if sample.threshold is None:
            return f"Uniform{{{words}}}"
        assert sample.threshold <= random.WORD
        size = self.context.unit.sum_itemsize
        scale_bits = int(np.array(sample.scale, f"f{size}").view(f"u{size}"))
        threshold = self.job.argument("uint32", sample.threshold)
        scale = self.job.argument(f"uint{8 * size}", scale_bits)
        return f"Bernoulli{{{words}, {threshold}, from_bits({scale})}}"


def loaded(name: Namer, value: Operand, extent: Extent) -> str:
    """Its vec4 at the `row` and `column` of a map over `extent`, which may repeat it."""
    row = "0" if is_vector(value) else "row"
    if is_per_image(value, extent):
        row = f"uint32(row) / {extent.pixels}"
    if value.width < extent.width:
        return f"repeated({name(value)}.first({row}))"
    return f"{name(value)}.load({row}, column)"


def row_count(rows: int | None, pixels: int = 1) -> str:
    """The rows of a stored matrix, where `rows` are the batch's."""
    if rows:
        return str(rows * pixels)
    return "rows" if pixels == 1 else f"rows * {pixels}"
