"""A `Network` as plain data: its graphs, weights' shapes, layers, loss and metrics."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from hotloop import _checks as checks
from hotloop import losses, nn
from hotloop._errors import InputError
from hotloop._graph.traced import stored
from hotloop._graph.traced.nodes import Call, Function
from hotloop._graph.traced.stored import checked_list, checked_object
from hotloop._graph.values import FrozenArray, Role
from hotloop._model.arrays import Array, require_finite
from hotloop._model.comparison import LOSSES, Comparison, checked_metrics, squeezed
from hotloop._model.network import MOST_ARRAYS, Modes, Network, checked_input_shapes, layers_of
from hotloop._model.state import Arrays
from hotloop.nn._description import (
    INITS,
    describe_init,
    describe_tree,
    is_built_in,
    restore_init,
    restore_tree,
)
from hotloop.nn._scope import Initial, WeightSpec
from hotloop.nn._tree import ModuleTree

Constant = Callable[[str], FrozenArray]

# In all of a file.
_MOST_STORED_NODES, _MOST_GRAPHS = 400_000, 1000
_ROLES = {"weight": Role.WEIGHT, "bias": Role.BIAS, "untrained": Role.RUNNING}
_MODES = {"training": True, "evaluation": False}
_BUILT_IN_LOSSES = {kind.__name__: kind for kind in LOSSES.values()}


def describe_network(network: Network) -> tuple[dict[str, Any], Arrays]:
    constants, roles = (
        stored.Constants(network.weights),
        {role: name for name, role in _ROLES.items()},
    )

    def modes(functions: Modes) -> dict[str, Any]:
        return {
            name: stored.describe(functions[mode], constants)
            for name, mode in _MODES.items()
            if mode in functions
        }

    def graphs(comparison: Comparison) -> list[Any]:
        traces = () if comparison.built_in else comparison.traces.items()
        return [{"several": several, **stored.describe(f, constants)} for (_, several), f in traces]

    def initial(value: Initial) -> Any:
        if isinstance(value, FrozenArray):
            return constants.name(value)
        if callable(value):
            return describe_init(value) if type(value) in INITS.values() else None
        return value

    description: dict[str, Any] = {
        **describe_outline(network),
        "weights": [
            {
                "name": name,
                "shape": spec.shape,
                "role": roles[spec.role],
                "init": initial(spec.initial),
            }
            for name, spec in network.weights.items()
        ],
        "graphs": {
            "network": modes(network.forward),
            "others": list(map(modes, network.others)),
            "loss": graphs(network.loss),
            "metrics": {name: graphs(each) for name, each in network.metrics.items()},
        },
    }
    _require_few_enough(_graphs_in(description["graphs"]))
    return description, constants.arrays


def describe_outline(network: Network) -> dict[str, Any]:
    """All that there is to say of built-in layers with a built-in loss."""
    shapes = network.input_shapes
    return {
        "layers": describe_tree(network.tree),
        "input_shape": shapes if network.has_several_inputs else shapes[0],
        "loss": describe_loss(network.loss),
    }


def describe_loss(loss: Comparison) -> dict[str, Any]:
    if loss.built_in is None:
        return {"type": "Traced", "name": loss.name}
    options = {
        field.name: getattr(loss.built_in, field.name)
        for field in dataclasses.fields(loss.built_in)
    }
    if options.get("ignore_index", 0) is None:
        del options["ignore_index"]  # checkpoints of format 1 hold a digest of this without it
    return {"type": type(loss.built_in).__name__, **options}


def restore_loss(description: Any) -> losses.Loss:
    loss: losses.Loss = stored.constructed("hotloop.losses", _BUILT_IN_LOSSES, description)
    return loss


def _graphs_in(graphs: Any) -> list[Any]:
    checked_object("graphs", graphs, ("network", "others", "loss", "metrics"))
    in_modes = [graphs["network"], *checked_list("others", graphs["others"], _MOST_GRAPHS)]
    compared = [graphs["loss"], *checked_object("metrics", graphs["metrics"]).values()]
    return [
        *(graph for each in in_modes for graph in checked_object("a mode", each, _MODES).values()),
        *(graph for each in compared for graph in checked_list("traces", each, _MOST_GRAPHS)),
    ]


def _require_few_enough(graphs: list[Any]) -> None:
    """Before any is built."""
    checks.integer("the number of graphs", len(graphs), high=_MOST_GRAPHS)
    parts = (checked_object("a graph", each)[key] for each in graphs for key in ("nodes", "calls"))
    if sum(len(checked_list("a graph", part)) for part in parts) > _MOST_STORED_NODES:
        raise InputError(f"its graphs have more than {_MOST_STORED_NODES:,} nodes and calls")


def restore_network(description: Mapping[str, Any], arrays: Arrays) -> Network:
    """It takes the graphs' constants out of `arrays`."""

    @cache
    def constant(name: str) -> FrozenArray:
        if not name.startswith("constant.") or arrays[name].dtype != np.float64:
            raise InputError(f"{name} is not a constant in float64")
        return FrozenArray(arrays.pop(name), np.float64)

    def modes(given: Mapping[str, Any]) -> Modes:
        return {
            m: stored.restore(given[name], constant) for name, m in _MODES.items() if name in given
        }

    graphs = description["graphs"]
    _require_few_enough(_graphs_in(graphs))
    weights = _weights(description["weights"], constant)
    forward, others = modes(graphs["network"]), tuple(map(modes, graphs["others"]))
    shapes, has_several_inputs = checked_input_shapes(description["input_shape"])
    if len(forward) < 2 or tuple(node.shape[1:] for node in forward[False].inputs) != shapes:
        raise InputError("its graph does not fit its input_shape")
    calls: dict[bool, list[Call]] = {mode: [] for mode in _MODES.values()}
    for mode, each in (item for some in (forward, *others) for item in some.items()):
        calls[mode] += each.calls
    root = restore_tree(description["layers"], calls, weights)
    loss, metrics = _comparisons(description["loss"], graphs, forward[False], constant)
    tree, layers = ModuleTree(root, shares_lists=True), layers_of(root)
    network = Network(tree, layers, has_several_inputs, forward, weights, loss, metrics, others)
    _check_layers(network, calls[False])
    network.check_loss()
    return network


def weight_shapes(entries: Any) -> dict[str, tuple[int, ...]]:
    """From a description's `weights`."""
    shapes = {}
    for entry in checked_list("weights", entries):
        checked_object("a weight", entry, ("name", "shape", "role", "init"))
        if (name := stored.checked_name(entry["name"])) in shapes:
            raise InputError(f"two weights have the name {name}")
        sizes = stored.checked_shape("a weight's shape", entry["shape"])
        shapes[name] = tuple(checks.integer("a weight's size", size) for size in sizes)
    return shapes


def _weights(entries: Any, constant: Constant) -> dict[str, WeightSpec]:
    return {
        name: WeightSpec(
            shape,
            _ROLES[stored.known("the table of roles", entry["role"], _ROLES)],
            _initial(name, entry["init"], shape, constant),
        )
        for entry, (name, shape) in zip(entries, weight_shapes(entries).items(), strict=True)
    }


def require_floats(name: str, array: Array, shape: tuple[int, ...]) -> None:
    if array.shape != shape or array.dtype.kind != "f":
        raise InputError(
            f"{name} is {array.dtype} of shape {array.shape}, not floats of shape {shape}"
        )


def _initial(name: str, value: Any, shape: tuple[int, ...], constant: Constant) -> Initial:
    if isinstance(value, str):
        require_floats(title := f"the init of {name}", constant(value).array, shape)
        require_finite(title, constant(value).array)
        return constant(value)
    if isinstance(value, dict):
        initial: Initial = restore_init(value)
        return initial
    return None if value is None else checks.number(f"the init of {name}", value)


def _comparisons(
    loss: Any, graphs: Any, forward: Function, constant: Constant
) -> tuple[Comparison, dict[str, Comparison]]:
    """The loss and the metrics."""

    def traced(metric: str | None, name: Any, traces: list[Any]) -> Comparison:
        comparison = Comparison(None, metric, stored.checked_name(name))
        title = comparison.title
        for graph in map(dict, traces):
            is_several = checks.flag("several", graph.pop("several"))
            function = stored.restore(graph, constant)
            count = len(forward.outputs)
            outputs, targets = function.inputs[:count], function.inputs[count:]
            fits = [node.shape for node in outputs] == [node.shape for node in forward.outputs]
            if not fits or not 1 <= len(targets) <= (MOST_ARRAYS if is_several else 1):
                raise InputError(f"{title} does not fit the network's outputs")
            if metric is not None and function.packing is not None:
                raise InputError(f"{title} has several outputs")
            comparison.traces[tuple(squeezed(node.sizes) for node in targets), is_several] = (
                function
            )
        return comparison

    checked_metrics(dict.fromkeys(graphs["metrics"], traced))  # their number and their names
    metrics = {name: traced(name, name, traces) for name, traces in graphs["metrics"].items()}
    if checked_object("the loss", loss)["type"] == "Traced":
        checked_object("the loss", loss, ("type", "name"))
        return traced(None, loss["name"], graphs["loss"]), metrics
    if graphs["loss"]:
        raise InputError("a built-in loss has no graph")
    return Comparison(restore_loss(loss)), metrics


def _check_layers(network: Network, calls: list[Call]) -> None:
    """The built-in ones are called anew by an objective, and must then fit the graph's weights.

    Only shapes are compared, since a later release may trace a layer in another way.
    """
    scope = network.scope(False)
    for path, call in {call.path: call for call in calls if call.inputs}.items():
        layer = network.tree.members.get(path)
        if is_built_in(layer) and callable(layer) and not isinstance(layer, nn.Residual):
            traced = scope.trace(f"layer {path}", layer, [node.shape for node in call.inputs])
            fits = [node.shape for node in traced.outputs] == [node.shape for node in call.outputs]
            if not fits or len(scope.weights) > len(network.weights):
                raise InputError(f"layer {path} does not fit the graph")
            scope.calls.clear()
