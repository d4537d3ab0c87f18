"""Derivatives of a hash grid by its points, which are hash grids too."""

from collections.abc import Iterator
from dataclasses import replace

from hotloop._graph.traced import building as build
from hotloop._graph.traced import operations as op
from hotloop._graph.traced.calculus.maps import Maps, Operand
from hotloop._graph.traced.nodes import Node


class Grids:
    """Makes each partial derivative once."""

    def __init__(self, maps: Maps) -> None:
        self._maps = maps
        self._made: dict[tuple[op.HashGrid, tuple[Node, ...]], Node] = {}

    def derivative(self, node: Node, direction: Node, order: int = 1) -> Node | None:
        """Along a `direction` of the points' shape."""
        if not order:
            return node
        terms = []
        for axis, factor in _components(direction):
            partial = self._partial(node, axis)
            if term := partial and self.derivative(partial, direction, order - 1):
                terms.append(term if factor == 1 else self._maps("multiply", term, factor))
        return self._maps.total(terms)

    def transposed(self, node: Node, grad: Node) -> Node:
        """The gradient by the points."""
        points, parts = node.operands[0], []
        for axis in range(points.sizes[-1]):
            partial = self._partial(node, axis)
            terms = self._maps("multiply", partial, grad) if partial else None
            zeros = build.broadcast(0, (*points.shape[:-1], 1))
            parts.append(build.reduce("sum", terms, -1, keepdims=True) if terms else zeros)
        return build.concatenate(parts, -1) if parts[1:] else parts[0]

    def _partial(self, node: Node, axis: int) -> Node | None:
        assert isinstance(node.operation, op.HashGrid)
        if not (grid := op.grid_of(node).along(axis)):
            return None
        operation = replace(node.operation, orders=grid.orders)
        if (key := (operation, node.operands)) not in self._made:
            self._made[key] = Node(operation, *node.operands)
        return self._made[key]


def _components(direction: Node) -> Iterator[tuple[int, Operand]]:
    """By axis, without those that are known to be zero."""
    axes, last = range(direction.sizes[-1]), len(direction.shape) - 1
    spread = direction.operands[0] if isinstance(direction.operation, op.Broadcast) else direction
    if isinstance(spread.operation, op.Constant) and spread.shape == (len(axes),):
        values = spread.operation.values.array.tolist()
        yield from ((axis, value) for axis, value in enumerate(values) if value)
    else:
        yield from ((axis, build.picked(direction, last, axes[axis : axis + 1])) for axis in axes)
