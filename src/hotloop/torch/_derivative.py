"""A network's gradient by its inputs, as a network. So it can be differentiated in turn."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from hotloop._errors import InputError
from hotloop._graph.traced import building as build
from hotloop._graph.traced import operations as op
from hotloop._graph.traced.calculus import derivatives
from hotloop._graph.traced.inlining import substituted
from hotloop._graph.traced.nodes import Function, Node, reachable
from hotloop._graph.values import Parameter
from hotloop._model.network import MOST_ARRAYS, Network


@dataclass(frozen=True, eq=False)
class _Derivative(Network):
    origin: Network = field(kw_only=True)

    @functools.cached_property
    def parameters(self) -> dict[str, Parameter]:
        """So that a call's copy of the weights serves both."""
        return self.origin.parameters


def derivative_of(network: Network, training: bool, by: Sequence[int]) -> Network:
    """From the inputs and the gradients by the outputs, to the gradients `by` those inputs."""
    try:
        function = _pulled_back(network.forward[training], by)
    except InputError as error:
        raise InputError(f"create_graph=True cannot differentiate this Module: {error}") from None
    forward = dict.fromkeys((True, False), function)
    parts = network.tree, network.layers, True, forward, network.weights, network.loss
    return _Derivative(*parts, metrics={}, origin=network)


def _pulled_back(function: Function, by: Sequence[int]) -> Function:
    if any(isinstance(node.operation, op.Sample) for node in reachable(function.outputs)):
        raise InputError("it draws random numbers, as a Dropout does in training")
    shapes = [node.shape for node in (*function.inputs, *function.outputs)]
    if len(shapes) > MOST_ARRAYS:
        raise InputError(f"it has more than {MOST_ARRAYS} inputs and outputs")
    inputs = tuple(Node(op.Input(index, shape)) for index, shape in enumerate(shapes))
    copies = substituted(function.outputs, dict(zip(function.inputs, inputs, strict=False)))
    products = (
        build.reshape(build.mapped("multiply", copies[y], dy), (None, -1))
        for y, dy in zip(function.outputs, inputs[len(function.inputs) :], strict=True)
    )
    total = build.reduce("sum", build.concatenate(products, 1), 1)
    used = reachable([total])
    gradients = tuple(
        derivatives.by(x).gradient(total) if x in used else build.broadcast(0, x.shape)
        for x in (inputs[index] for index in by)
    )
    return Function(inputs, gradients, len(gradients))
