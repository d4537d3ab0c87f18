"""Which scores measure the same thing in all of a sweep's models, so that they can rank them."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from hotloop._graph.traced import operations as op
from hotloop._graph.traced.calculus.derivatives import Derivatives
from hotloop._graph.traced.nodes import Function, Node, reachable
from hotloop._graph.values import FrozenArray, Role
from hotloop._model.arrays import Array
from hotloop._model.comparison import Comparison
from hotloop._model.network import Network
from hotloop._model.snapshot import Snapshot
from hotloop._sweep.spec import SweepSpec

# These follow a network's widths, and compute nothing.
_OF_SHAPES = op.Input, op.Broadcast, op.Reshape, op.Transpose, op.Slice, op.Concat


class _Measure(NamedTuple):
    formula: Hashable
    function_id: int | None = None  # of the user's function that it was traced from
    shapes: Hashable = ()  # that it was traced with


def comparable_scores(specs: Sequence[SweepSpec]) -> set[str]:
    if len(specs) == 1:
        return set(specs[0].score_names)
    measures = [_measures(spec) for spec in specs]
    common = set(measures[0]).intersection(*measures)
    return {name for name in common if _are_alike({each[name] for each in measures})}


def _are_alike(measures: set[_Measure]) -> bool:
    if len({each.formula for each in measures}) == 1:
        return True
    # One function has another graph for each shape of outputs, as for mixtures of several sizes.
    functions, shapes = {m.function_id for m in measures}, {m.shapes for m in measures}
    return len(functions) == 1 and None not in functions and len(shapes) == len(measures)


def _measures(spec: SweepSpec) -> dict[str, _Measure]:
    network, objective = spec.start.network, spec.splits[0].config.objective
    # Those that hotloop computes itself; and an objective's terms, which rank only if named.
    measures = dict.fromkeys(spec.score_names, _Measure("by its name"))
    if not objective.target_count:  # it is the user's
        formulas = (_own_formula(each, spec.start) for each in objective.functions.values())
        return measures | {"loss": _Measure(tuple(formulas))}
    for index, name in enumerate(objective.term_names):
        measures[name] = _measure(network, network.loss, slice(index, index + 1))
    compared = {**network.metrics, "loss": network.loss}
    return measures | {name: _measure(network, each) for name, each in compared.items()}


def _measure(network: Network, comparison: Comparison, terms: slice = slice(None)) -> _Measure:
    if comparison.built_in:
        return _Measure(comparison.built_in)
    forward = network.forward[False]
    traced = comparison.traced(forward, *network.loss.usual_targets(forward), network.scope)
    outputs = traced.outputs[terms]
    weights = [
        node.operation for node in reachable(outputs) if isinstance(node.operation, op.Weight)
    ]
    return _Measure(
        Function(traced.inputs, outputs).digest,
        None if comparison.function is None else id(comparison.function),
        (network.output_shapes, *weights),
    )


def _own_formula(objective: Function, model: Snapshot) -> Hashable:
    """What it computes around its calls of modules and their derivatives, whatever the shapes.

    All models have one objective, but it may read a factor from each, as `net.beta * kl` does.
    """
    calls = [call for call in objective.calls if not call.depth]
    opaque = {node for call in calls for node in call.outputs if node not in call.inputs}
    for node in objective.nodes:
        if isinstance(node.derivatives, Derivatives):
            opaque |= node.derivatives._results
    roots = [*objective.outputs, *(node for call in calls for node in call.inputs)]
    nodes = reachable(roots, opaque)
    return tuple(_step(node, model) for node in nodes if not isinstance(node.operation, _OF_SHAPES))


def _step(node: Node, model: Snapshot) -> Hashable:
    assert model.learned is not None
    match node.operation:
        case op.Constant(values):
            return _values(values.array)
        case op.Weight(name) if model.network.weights[name].role is Role.RUNNING:
            return name, _values(model.learned.weights[name])
        case op.Weight(name):
            return name
        case op.Sample(_, zero_probability):
            return "sample", zero_probability
    return node.operation


def _values(array: Array) -> FrozenArray:
    """One value stands for an array that is full of it."""
    return FrozenArray(array.flat[0] if array.min() == array.max() else array, np.float64)
