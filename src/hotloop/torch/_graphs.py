"""The graphs of a `Module`: a forward one, and a backward one that goes forward again; or both as
two stages of one graph, which keeps the activations between them.

Input i is the array "x{i}" and output i "y{i}". The gradients by them are "dx{i}" and "dy{i}".
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from hotloop._graph import ops
from hotloop._graph.formula import trace
from hotloop._graph.graph import Graph
from hotloop._graph.lowering.layouts import Placed
from hotloop._graph.lowering.lowering import Lowering
from hotloop._graph.pooling import pool_before_maps
from hotloop._graph.pruning import prune
from hotloop._graph.traced import building as build
from hotloop._graph.traced import operations as op
from hotloop._graph.traced.nodes import Function, Node, reachable
from hotloop._graph.values import Parameter, Tensor
from hotloop._graph.verifier import verified
from hotloop._graph.vjp import vjp
from hotloop._model.network import Network
from hotloop._model.steps import lowering_for, merged, plain_variant, single_stage

FORWARD, BACKWARD = "forward", "backward"
BAD_IDS = "bad_ids"  # for each row, and each of `ids_of`: whether it has a bad one

_GIVEN_GRADIENT = trace(lambda y, dy: y * dy, 2)


def ids_of(function: Function) -> list[Node]:
    return [node for node in reachable(function.outputs) if isinstance(node.operation, op.Index)]


def forward_graph(network: Network, training: bool, frozen: Collection[str]) -> Graph:
    lowering = _lowered(network, training, frozen)
    scatters = _scatters(lowering, network.forward[training])
    return single_stage(merged([*lowering.ops, *scatters, *lowering.closing_ops]), False)


def _scatters(lowering: Lowering, function: Function) -> list[ops.Scatter]:
    results = {f"y{index}": node for index, node in enumerate(function.outputs)}
    if checked := ids_of(function):
        results[BAD_IDS] = build.concatenate(map(_has_bad_id, checked), 1)
        lowering.lower([results[BAD_IDS]])
    return [ops.Scatter(lowering.flat(node), name) for name, node in results.items()]


def backward_graph(
    network: Network,
    training: bool,
    frozen: Collection[str],
    by_inputs: Sequence[int],
    by_weights: Sequence[Parameter],
) -> Graph:
    """It leaves out a gradient that the outputs do not give."""
    function = network.forward[training]
    lowering = _lowered(network, training, frozen)
    for index, node in enumerate(function.outputs):
        y = lowering.flat(node)
        dy = lowering.emit(ops.Gather(f"dy{index}", "real", y.like()))
        # As a loss, so that the rows that pad a fused region's batch get no gradient.
        slot = ops.WEIGHT_SUM + 1 + index
        lowering.ops.append(ops.PointwiseLoss(_GIVEN_GRADIENT, (y, dy), y.extent, slot, True))
    inputs = _input_tensors(lowering, function, by_inputs)
    with_losses = pool_before_maps(merged(lowering.ops, list(inputs.values())))
    forward, backward, grads = vjp(with_losses, [*inputs.values(), *by_weights], saves_slopes=True)
    lowering.ops = [*forward, *backward]
    _scatter_input_gradients(lowering, function, inputs, grads)
    return single_stage(lowering.ops, keeps_gradients=True)


def staged_graph(
    network: Network,
    training: bool,
    frozen: Collection[str],
    by_inputs: Sequence[int],
    by_weights: Sequence[Parameter],
) -> Graph:
    """The two as the stages FORWARD and BACKWARD."""
    function = network.forward[training]
    lowering = _lowered(network, training, frozen)
    scatters = _scatters(lowering, function)
    inputs = _input_tensors(lowering, function, by_inputs)
    kept = [*inputs.values(), *(t for op in (*scatters, *lowering.closing_ops) for t in op.tensors)]
    forward = pool_before_maps(merged(lowering.ops, kept), kept)
    lowering.ops, seeds = [], defaultdict(list)
    for index, y in enumerate(each.input for each in scatters[: len(function.outputs)]):
        seeds[y].append(lowering.emit(ops.Gather(f"dy{index}", "real", y.like())))
    forward, backward, grads = vjp(
        forward, [*inputs.values(), *by_weights], seeds, saves_slopes=True
    )
    lowering.ops += backward
    _scatter_input_gradients(lowering, function, inputs, grads)
    stages = {FORWARD: (*forward, *scatters, *lowering.closing_ops), BACKWARD: tuple(lowering.ops)}
    return verified(prune(Graph(stages)))


def _input_tensors(
    lowering: Lowering, function: Function, indices: Sequence[int]
) -> dict[int, Tensor]:
    return {
        index: x
        for index in indices
        if (node := function.inputs[index]) in lowering.placed
        and isinstance(x := lowering[node].value, Tensor)
    }


def _scatter_input_gradients(
    lowering: Lowering,
    function: Function,
    inputs: Mapping[int, Tensor],
    grads: Mapping[Tensor, Tensor],
) -> None:
    for index, x in inputs.items():
        if x in grads:
            grad = Node(op.Reshape((node := function.inputs[index]).shape), node)
            lowering.placed[grad] = Placed(grads[x], lowering[node].is_planar)
            dx = lowering.flat(grad)
            lowering.ops.append(ops.Scatter(dx, f"dx{index}"))


def _lowered(network: Network, training: bool, frozen: Collection[str]) -> Lowering:
    """The same for both graphs, so that they draw the same samples."""
    function = network.forward[training]
    variant = plain_variant(f"x{index}" for index in range(len(function.inputs)))
    lowering = lowering_for(network, variant, function.outputs, training, frozen)
    lowering.lower(function.outputs)
    return lowering


def _has_bad_id(ids: Node) -> Node:
    """Of shape (batch, 1)."""
    assert isinstance(ids.operation, op.Index)
    nearest = build.mapped("clip", build.mapped("floor", ids), 0, ids.operation.count - 1)
    is_bad = build.mapped("where", build.mapped("equal", ids, nearest), 0, 1)
    rows = build.reshape(is_bad, (None if ids.has_batch else 1, ids.size))
    return build.broadcast(build.reduce("sum", rows, 1, keepdims=True), (None, 1))
