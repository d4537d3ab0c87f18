"""Ops on vectors in the resident plan: what follows from parameters alone, or from sums over rows.

One warp runs them, before and after the region, on vectors in shared memory.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeGuard

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.fused.source import loss_sums
from hotloop._backends.cuda.lowering import pointwise, rowwise
from hotloop._backends.cuda.lowering.operands import Namer
from hotloop._graph import ops
from hotloop._graph.values import (
    Gradient,
    Operand,
    Parameter,
    PartialSums,
    Sample,
    Tensor,
    Value,
    is_vector,
)

VectorOp = ops.Reduce | ops.Map | ops.Fused | ops.PointwiseLoss
_WORKER = "VectorWarp{}"


class GradientTerm(NamedTuple):
    """What one op adds to the gradient of a vector."""

    op: ops.Op
    parameter: Parameter

    @property
    def width(self) -> int:
        return self.parameter.size


ChipValue = Tensor | Parameter | PartialSums | GradientTerm


def is_vector_op(op: ops.Op) -> TypeGuard[VectorOp]:
    if isinstance(op, ops.Reduce):
        return not op.has_moments and not any(isinstance(value, Parameter) for value in op.writes)
    if not isinstance(ops.unfused(op), ops.Map | ops.RowReduce | ops.PointwiseLoss):
        return False
    values = *op.reads, *op.writes
    is_one_row = not isinstance(op, ops.PointwiseLoss) or op.extent[:2] == (1, 1)
    return is_one_row and all(isinstance(v, Tensor | Parameter) and is_vector(v) for v in values)


def split(vector_ops: Sequence[VectorOp]) -> tuple[list[VectorOp], list[VectorOp]]:
    """Those that need no sum over rows, and the others."""
    late: set[Value] = set()
    before: list[VectorOp] = []
    after: list[VectorOp] = []
    for op in vector_ops:
        if any(isinstance(value, PartialSums) or value in late for value in op.reads):
            late.update(op.writes)
            after.append(op)
        else:
            before.append(op)
    return before, after


def values_of(op: VectorOp) -> list[ChipValue]:
    values = (value for value in (*op.reads, *op.writes) if not isinstance(value, Sample))
    return [GradientTerm(op, v.parameter) if isinstance(v, Gradient) else v for v in values]


def run_vector_ops(some_ops: Sequence[VectorOp], offsets: Mapping[ChipValue, int]) -> list[str]:
    """They need `run` and `rows`, and add to `loss_sums`."""

    def place(value: ChipValue) -> str:
        return f"Rows<Real, {value.width}>{{on_chip<Real>({offsets[value]})}}"

    def name(value: Operand | None) -> str:
        assert not isinstance(value, Sample)
        return place(value) if value else "Absent{}"

    def statements(op: VectorOp) -> list[str]:
        if isinstance(op, ops.Reduce):
            return [_reduce(op, [place(value) for value in values_of(op)])]
        return _statements(op, name)

    functions = [emitter.function("", statements(op)) for op in some_ops]
    return [emitter.call("run_vector_ops", [], *functions) + ";"] if functions else []


def _statements(op: ops.Map | ops.Fused | ops.PointwiseLoss, name: Namer) -> list[str]:
    if isinstance(op, ops.Map):
        return [pointwise.map_call(name, op, _WORKER, "1") + ";"]
    if isinstance(op, ops.Fused):
        return [rowwise.row_reduce_call(name, op, 32, _WORKER, "1") + ";"]
    call = rowwise.loss_call(name, op, 1, _WORKER, "1")
    checking = [f"require_finite(run, {loss_sums(op)});"] * op.trains
    return [f"{loss_sums(op)} = {call};", *checking]


def _reduce(op: ops.Reduce, places: Sequence[str]) -> str:
    inputs, outputs = places[: len(op.reads)], places[len(op.reads) :]
    lines = [f"const Vec4<Real> x{n} = {x}.load(0, column);" for n, x in enumerate(inputs, 1)]
    lines += pointwise.vec4_statements(op.formula, ["Real(rows)" if op.inputs else "Real(0)"])
    lines += [f"{output}.store(0, column, y{n});" for n, output in enumerate(outputs)]
    function = emitter.function(pointwise.PLACE, lines)
    return emitter.call("for_each_vec4", [op.width], _WORKER, 1, function) + ";"
