"""Checks that several operations make of their operands."""

from hotloop._errors import InputError
from hotloop._graph.traced.nodes import Node, Operation, Shape, ShapeError, text


def require_count(operation: Operation, operands: tuple[Node, ...], *counts: int) -> None:
    if len(operands) not in counts:
        raise InputError(f"{type(operation).__name__} does not take {len(operands)} operands")


def size_of_axis(shape: Shape, axis: int, verb: str) -> int:
    if not 0 <= axis < len(shape):
        raise ShapeError(f"{text(shape)} has no axis {axis}")
    if (size := shape[axis]) is None:
        raise ShapeError(f"the first axis of {text(shape)} is the batch, which cannot be {verb}")
    return size


def stored_shape(node: Node, axes: int) -> tuple[int, ...]:
    """Kernels read these where they lie, in a layout of their own."""
    if not node.operation.is_stored:
        raise InputError("it takes a weight or a constant there, and not a computed tensor")
    if len(node.shape) != axes:
        raise ShapeError(f"it takes an array of {axes} axes there, not one of shape {node.shape}")
    return node.sizes
