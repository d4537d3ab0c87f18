"""A function as plain data, for a model file. docs/file-format.md has the form.

What is read is untrusted. Every field is checked for its type here, and then every node for its
operands as it is made. Nothing of it but numbers ever reaches generated code.
"""

import copyreg
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop import _checks as checks
from hotloop._errors import InputError
from hotloop._graph.traced import operations as op
from hotloop._graph.traced.nodes import (
    MOST_AXES,
    MOST_NODES,
    MOST_VALUES,
    Call,
    Function,
    Node,
    Packing,
    Shape,
)
from hotloop._graph.values import FrozenArray

MOST_NESTING = 64
LONGEST_NAME = 1000


class Constants:
    """The arrays of a file's graphs, by name. Equal ones are stored once."""

    def __init__(self) -> None:
        self._names: dict[FrozenArray, str] = {}

    def name(self, values: FrozenArray) -> str:
        return self._names.setdefault(values, f"constant.{len(self._names)}")

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: values.array for values, name in self._names.items()}


def describe(function: Function, constants: Constants) -> dict[str, Any]:
    numbers = {node: index for index, node in enumerate(function.nodes)}

    def numbered(nodes: tuple[Node, ...]) -> list[int]:
        return [numbers[node] for node in nodes]

    def plain(value: Any) -> Any:
        if isinstance(value, range):
            return {"start": value.start, "stop": value.stop, "step": value.step}
        if not isinstance(value, FrozenArray):
            return value
        is_number = not value.array.shape and np.isfinite(value.array)
        return float(value.array) if is_number else constants.name(value)

    def entry(node: Node) -> dict[str, Any]:
        fields = {name: plain(value) for name, value in vars(node.operation).items()}
        return {"op": type(node.operation).__name__, "operands": numbered(node.operands), **fields}

    calls = [
        call._asdict() | {"inputs": numbered(call.inputs), "outputs": numbered(call.outputs)}
        for call in function.calls
    ]
    return {
        "nodes": list(map(entry, function.nodes)),
        "outputs": numbered(function.outputs),
        "packing": function.packing,
        "calls": calls,
    }


def restore(description: Any, constant: Callable[[str], FrozenArray]) -> Function:
    """Raises `InputError`, or for a missing or mistyped part `KeyError` or `TypeError`."""
    nodes: list[Node] = []

    def earlier(numbers: Any) -> tuple[Node, ...]:
        last = len(nodes) - 1
        return tuple(nodes[checks.integer("a node's number", n, 0, last)] for n in _list(numbers))

    for entry in _list(description["nodes"]):
        kind = op.OPERATIONS[checks.choice("an operation", entry["op"], op.OPERATIONS)]
        names = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
        if unknown := entry.keys() - {"op", "operands", *names}:
            raise InputError(
                f"{kind.__name__} has no {min(unknown)!r}; a newer hotloop may have it"
            )
        fields = {name: _field(name, entry[name], constant) for name in names}
        nodes.append(Node(kind(**fields), *earlier(entry["operands"])))
    inputs = tuple(node for node in nodes if isinstance(node.operation, op.Input))
    if [node.operation for node in inputs] != [op.Input(i, n.shape) for i, n in enumerate(inputs)]:
        raise InputError("a graph's inputs are not numbered in order")
    calls = tuple(
        Call(
            checked_name(call["path"]),
            checks.integer("a call's depth", call["depth"], 0, MOST_NESTING),
            earlier(call["inputs"]),
            outputs := earlier(call["outputs"]),
            _packing(call["packing"], len(outputs)),
        )
        for call in _list(description["calls"])
    )
    outputs = earlier(description["outputs"])
    return Function(inputs, outputs, _packing(description["packing"], len(outputs)), calls)


def _list(value: Any, longest: int = MOST_NODES) -> list[Any]:
    if not isinstance(value, list | tuple) or len(value) > longest:
        raise InputError(f"a list of at most {longest:,} entries is needed, not {value!r:.40}")
    return list(value)


def checked_name(name: Any) -> str:
    if not isinstance(name, str) or len(name) > LONGEST_NAME:
        raise InputError(f"a name is a text of at most {LONGEST_NAME:,} letters, not {name!r:.40}")
    return name


def _packing(packing: Any, outputs: int) -> Packing:
    names = tuple(map(checked_name, packing)) if isinstance(packing, list | tuple) else None
    count = len(set(names)) if names is not None else 1 if packing is None else packing
    if checks.integer("a number of outputs", count) != outputs or len(names or ()) > outputs:
        raise InputError(f"there are {outputs} outputs for {packing!r:.40}")
    return names or packing


def checked_shape(shape: Any) -> Shape:
    return tuple(n if n is None else checks.integer("a size", n) for n in _list(shape, MOST_AXES))


def _whole(value: Any) -> int:
    return checks.integer("a number in a graph", value, -(2**31) + 1)


def _wholes(values: Any) -> tuple[int, ...]:
    return tuple(map(_whole, _list(values, MOST_VALUES)))


def _indices(value: Any) -> range | tuple[int, ...]:
    if isinstance(value, Mapping):
        return range(*(_whole(value[key]) for key in ("start", "stop", "step")))
    return _wholes(value)


def _field(name: str, value: Any, constant: Callable[[str], FrozenArray]) -> Any:
    match name:
        case "values" if isinstance(value, str):
            return constant(value)
        case "values":
            return FrozenArray(checks.number(name, value), np.float64)
        case "shape":
            return checked_shape(value)
        case "indices":
            return _indices(value)
        case "index" | "axis" | "count":
            return _whole(value)
        case "name" | "primitive" | "kind":
            return checked_name(value)
        case "padding" if isinstance(value, str):
            return value
        case "axes" | "kernel_size" | "stride" | "padding" | "dilation":
            return _wholes(value)
        case "transposes" | "ceil_mode" | "counts_padding" | "training":
            return checks.flag(name, value)
        case "zero_probability" if value is None:
            return None
    return checks.number(name, value)


def _reduce(function: Function) -> tuple[Any, ...]:
    constants = Constants()
    return _unpickle, (describe(function, constants), constants.arrays)


def _unpickle(description: Any, arrays: Mapping[str, NDArray[Any]]) -> Function:
    return restore(description, lambda name: FrozenArray(arrays[name], np.float64))


# Node by node, `pickle` would recurse as deep as the graph is, and lose the nodes' order.
copyreg.pickle(Function, _reduce)
