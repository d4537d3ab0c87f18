"""A hash grid's jobs go level by level, so its tensors are copies that are stored by columns.

Only maps and epilogues make and read them, which a fused region does at no extra cost.
"""

from collections.abc import Sequence
from dataclasses import replace

from hotloop._graph import ops
from hotloop._graph.formula import IDENTITY
from hotloop._graph.graph import Graph
from hotloop._graph.values import Tensor

BAND_ROWS = 256
_GridOp = ops.GridLookup | ops.GridGradient


def with_copied_operands(stage: Sequence[ops.Op]) -> list[ops.Op]:
    """Before fusion, which moves each copy into the op that makes its original."""
    rewritten: list[ops.Op] = []
    copies: dict[Tensor, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        if tensor not in copies:
            copies[tensor] = tensor.like()
            rewritten.append(ops.Map(IDENTITY, (tensor,), (copies[tensor],)))
        return copies[tensor]

    for op in stage:
        if isinstance(op, ops.GridGradient):
            op = replace(op, points=copy(op.points), grad=copy(op.grad))
        elif isinstance(op, ops.GridLookup):
            op = replace(op, points=copy(op.points))
        rewritten.append(op)
    return rewritten


def tensors_of(graph: Graph) -> frozenset[Tensor]:
    return frozenset(
        tensor for op in graph.ops if isinstance(ops.unfused(op), _GridOp) for tensor in op.tensors
    )


def with_rounded(graph: Graph, rounded: frozenset[Tensor]) -> frozenset[Tensor]:
    """Adds the features that are then rounded anyway, and the gradients that matmuls make."""
    stored = tensors_of(graph)
    points = {op.points for op in map(ops.unfused, graph.ops) if isinstance(op, _GridOp)}
    more: set[object] = set()
    for op in graph.ops:
        if isinstance(op, ops.Map) and op.formula == IDENTITY and op.outputs[0] in rounded:
            more.update(op.inputs)
        elif isinstance(ops.unfused(op), ops.Matmul):
            more.update(op.writes)
    return rounded - stored | ((stored - points) & more)
