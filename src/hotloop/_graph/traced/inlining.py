"""Calls a function that is already a graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from hotloop._errors import InputError
from hotloop._graph.traced import operations as op
from hotloop._graph.traced.building import node_of
from hotloop._graph.traced.nodes import Node, Operation, reachable


def substituted(
    roots: Sequence[Node], inputs: Mapping[Node, Node], weight: Callable[[str], Node] | None = None
) -> dict[Node, Node]:
    """A copy of each node that leads to `roots`, computed from the new `inputs`.

    Those may have a fixed number of rows in place of the batch. `weight` gives the caller's own
    node for a weight's name.
    """
    rows = next((new.shape[0] for old, new in inputs.items() if old.has_batch), None)
    copies = dict(inputs)
    for node in reachable(roots, inputs):
        if isinstance(node.operation, op.Input):
            raise InputError("it reads a tensor that is not among its arguments")
        if isinstance(node.operation, op.BatchSize) and rows is not None:
            copies[node] = node_of(rows)
            continue
        if weight and isinstance(node.operation, op.Weight):
            copies[node] = weight(node.operation.name)
            continue
        operands = [copies[each] for each in node.operands]
        copies[node] = new_node(_with_rows(node.operation, rows), operands)
        copies[node].is_boolean, copies[node].origin = node.is_boolean, node.origin
    return copies


def _with_rows(operation: Operation, rows: int | None) -> Operation:
    if isinstance(operation, op.Reshape | op.Broadcast | op.Sample) and None in operation.shape:
        return replace(operation, shape=(rows, *operation.shape[1:]))
    return operation


def new_node(operation: Operation, operands: Sequence[Node]) -> Node:
    """A cross-entropy of a softmax or of a sigmoid starts from the logits, and applies it once."""
    if operands and is_folded(operands[0], operation):
        operands = [operands[0].operands[0], *operands[1:]]
    return Node(operation, *operands)


def is_folded(output: Node, loss: Operation) -> bool:
    if isinstance(loss, op.CrossEntropy):
        return isinstance(output.operation, op.Softmax) and len(output.shape) == 2
    return loss == op.Map("binary_cross_entropy") and output.operation == op.Map("sigmoid")
