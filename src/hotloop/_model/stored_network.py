"""A `Network` as plain data: its graphs, weights' shapes, layers, loss and metrics."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from hotloop import _checks as checks
from hotloop import losses
from hotloop._errors import InputError
from hotloop._graph.traced import stored
from hotloop._graph.traced.nodes import Call, Function
from hotloop._graph.values import FrozenArray, Role
from hotloop._model.arrays import require_finite
from hotloop._model.comparison import LOSSES, Comparison, checked_score_name, squeezed
from hotloop._model.network import MOST_ARRAYS, Modes, Network, checked_input_shapes, layers_of
from hotloop._model.state import Arrays
from hotloop.nn._description import INITS, describe_init, describe_tree, restore_init, restore_tree
from hotloop.nn._scope import Initial, WeightSpec
from hotloop.nn._tree import ModuleTree

# In all of a file's graphs, so that it is refused before they are built.
MOST_STORED_NODES = 400_000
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

    description = {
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
    return {"type": type(loss.built_in).__name__, **options}


def restore_loss(description: Mapping[str, Any]) -> losses.Loss:
    options = dict(description)
    if (name := options.pop("type")) not in _BUILT_IN_LOSSES:
        raise InputError(f"hotloop.losses has no {name!r}; a newer hotloop may have it")
    loss: losses.Loss = _BUILT_IN_LOSSES[name](**options)
    return loss


def restore_network(description: Mapping[str, Any], arrays: Arrays) -> Network:
    """It takes the graphs' constants out of `arrays`."""
    graphs, budget = description["graphs"], MOST_STORED_NODES

    @cache
    def constant(name: str) -> FrozenArray:
        if not name.startswith("constant.") or arrays[name].dtype != np.float64:
            raise InputError(f"{name} is not a constant in float64")
        return FrozenArray(arrays.pop(name), np.float64)

    def function(graph: Any) -> Function:
        nonlocal budget
        if (budget := budget - len(graph["nodes"]) - len(graph["calls"])) < 0:
            raise InputError(f"its graphs have more than {MOST_STORED_NODES:,} operations")
        return stored.restore(graph, constant)

    def modes(given: Mapping[str, Any]) -> Modes:
        return {mode: function(given[name]) for name, mode in _MODES.items() if name in given}

    forward, others = modes(graphs["network"]), tuple(map(modes, graphs["others"]))
    shapes, has_several_inputs = checked_input_shapes(description["input_shape"])
    if len(forward) < 2 or tuple(node.shape[1:] for node in forward[False].inputs) != shapes:
        raise InputError("its graph does not fit its input_shape")
    calls: dict[bool, list[Call]] = {mode: [] for mode in _MODES.values()}
    for mode, each in (item for some in (forward, *others) for item in some.items()):
        calls[mode] += each.calls
    root = restore_tree(description["layers"], calls)

    def comparison(title: str, name: Any, traces: Any) -> Comparison:
        restored, outputs = (
            Comparison(title, None, stored.checked_name(name)),
            forward[False].outputs,
        )
        for graph in traces:
            traced = function(graph)
            given, targets = traced.inputs[: len(outputs)], traced.inputs[len(outputs) :]
            is_several = checks.flag("several", graph["several"])
            fits = [n.shape for n in given] == [n.shape for n in outputs] and all(
                n.has_batch for n in targets
            )
            if not fits or not 1 <= len(targets) <= (MOST_ARRAYS if is_several else 1):
                raise InputError(f"{title} does not fit the network's outputs")
            if title != "the loss" and traced.packing is not None:
                raise InputError(f"{title} has several outputs")
            restored.traces[tuple(squeezed(node.sizes) for node in targets), is_several] = traced
        return restored

    if (loss := description["loss"])["type"] == "Traced":
        loss = comparison("the loss", loss["name"], graphs["loss"])
    else:
        loss = Comparison("the loss", restore_loss(loss))
    metrics = {
        checked_score_name(name): comparison(f"the metric {name}", name, traces)
        for name, traces in graphs["metrics"].items()
    }
    weights = {
        stored.checked_name(each["name"]): _weight_spec(each, constant)
        for each in description["weights"]
    }
    network = Network(
        ModuleTree(root),
        layers_of(root),
        has_several_inputs,
        forward,
        weights,
        loss,
        metrics,
        others,
    )
    network.check_loss()
    return network


def _weight_spec(entry: Mapping[str, Any], constant: Callable[[str], FrozenArray]) -> WeightSpec:
    shape = tuple(
        checks.integer("a weight's size", size)
        for size in stored.checked_shape("shape", entry["shape"])
    )
    initial = entry["init"]
    if isinstance(initial, str):
        require_finite(initial, (initial := constant(initial)).array)
        if initial.array.shape != shape:
            raise InputError("a weight's initial values have another shape")
    elif isinstance(initial, dict):
        initial = restore_init(initial)
    elif initial is not None:
        initial = checks.number("a weight's initial value", initial)
    return WeightSpec(
        shape, _ROLES[checks.choice("a weight's role", entry["role"], _ROLES)], initial
    )
