"""A function as plain data, for a model file. docs/file-format.md has the form.

What is read is untrusted. Every field is checked for its type here, and then every node for its
operands as it is made. Nothing of it but numbers ever reaches generated code.

An operation's fields that have their default are left out. So a release can add one, with a
default that means what the operation meant before, and earlier files and digests stay as they are.
"""

import copyreg
import dataclasses
import hashlib
import json
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop import _checks as checks
from hotloop._errors import InputError
from hotloop._graph.primitives import PRIMITIVES
from hotloop._graph.traced import operations as op
from hotloop._graph.traced.nodes import (
    MOST_AXES,
    MOST_NODES,
    MOST_VALUES,
    Call,
    Function,
    Node,
    Operation,
    Packing,
    Shape,
)
from hotloop._graph.values import FrozenArray

MOST_NESTING = 64
LONGEST_NAME = 1000


class UnknownPartError(InputError):
    """A file names something that this release lacks."""


class Constants:
    """The arrays of a file's graphs, by names that are not `taken`. Equal ones are stored once."""

    def __init__(self, taken: Collection[str] = ()) -> None:
        self._names: dict[FrozenArray, str] = {}
        self._prefix = "constant."
        while any(name.startswith(self._prefix) for name in taken):
            self._prefix += "_"

    def name(self, values: FrozenArray) -> str:
        return self._names.setdefault(values, f"{self._prefix}{len(self._names)}")

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: values.array for values, name in self._names.items()}


def describe(function: Function, constants: Constants) -> dict[str, Any]:
    numbers = {node: index for index, node in enumerate(function.nodes)}

    def numbered(nodes: tuple[Node, ...]) -> list[int]:
        return [numbers[node] for node in nodes]

    def plain(value: Any) -> Any:
        if isinstance(value, range):  # its own stop and step may be of any size
            step = value.step if len(value) > 1 else 1
            return {"start": value.start, "stop": value.start + len(value) * step, "step": step}
        if not isinstance(value, FrozenArray):
            return value
        is_number = not value.array.shape and np.isfinite(value.array)
        return float(value.array) if is_number else constants.name(value)

    def entry(node: Node) -> dict[str, Any]:
        kind, values = type(node.operation), vars(node.operation)
        fields = {
            name: plain(values[name])
            for name, field in _fields_of(kind).items()
            if values[name] != field.default
        }
        return {"op": kind.__name__, "operands": numbered(node.operands), **fields}

    calls = [
        call._asdict()
        | {"path": checked_name(call.path)}
        | {"inputs": numbered(call.inputs), "outputs": numbered(call.outputs)}
        for call in checked_list("calls", function.calls)
    ]
    return {
        "nodes": list(map(entry, function.nodes)),
        "outputs": numbered(function.outputs),
        "packing": function.packing,
        "calls": calls,
    }


def digest(function: Function) -> str:
    """Of what it computes. Unlike `Function.digest`, it is the same in later releases."""
    constants = Constants()
    described = describe(Function(function.inputs, function.outputs, function.packing), constants)
    shapes = [array.shape for array in constants.arrays.values()]
    total = hashlib.blake2b(json.dumps([described, shapes]).encode(), digest_size=16)
    for array in constants.arrays.values():
        total.update(array.tobytes())
    return total.hexdigest()


def restore(description: Any, constant: Callable[[str], FrozenArray]) -> Function:
    """Raises `InputError`, or for a missing part `KeyError`."""
    nodes: list[Node] = []

    def earlier(numbers: Any) -> tuple[Node, ...]:
        last = len(nodes) - 1
        given = checked_list("nodes", numbers)
        return tuple(nodes[checks.integer("a node's number", n, 0, last)] for n in given)

    def call(entry: Any) -> Call:
        checked_object("a call", entry, Call._fields)
        inputs, outputs = earlier(entry["inputs"]), earlier(entry["outputs"])
        if len({node for node in inputs if node.has_batch}) < len(inputs):
            raise InputError("a call's inputs are not distinct batches")
        depth = checks.integer("a call's depth", entry["depth"], 0, MOST_NESTING)
        packing = _packing(entry["packing"], len(outputs))
        return Call(checked_name(entry["path"]), depth, inputs, outputs, packing)

    checked_object("a graph", description, ("nodes", "outputs", "packing", "calls"))
    for entry in checked_list("nodes", description["nodes"]):
        try:
            nodes.append(Node(_operation(entry, constant), *earlier(entry["operands"])))
        except UnknownPartError:
            raise
        except InputError as error:
            raise InputError(f"in a graph's node {len(nodes)}, {error}") from None
    inputs = tuple(node for node in nodes if isinstance(node.operation, op.Input))
    if [node.operation for node in inputs] != [op.Input(i, n.shape) for i, n in enumerate(inputs)]:
        raise InputError("a graph's inputs are not numbered in order")
    if not all(node.has_batch for node in inputs):
        raise InputError("an input of a graph has no batch")
    calls = tuple(map(call, checked_list("calls", description["calls"])))
    outputs = earlier(description["outputs"])
    return Function(inputs, outputs, _packing(description["packing"], len(outputs)), calls)


@cache
def _fields_of(kind: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(kind)}


def _operation(entry: Any, constant: Callable[[str], FrozenArray]) -> Operation:
    name = checked_name(checked_object("a node", entry)["op"])
    kind = op.OPERATIONS[known("the table of operations", name, op.OPERATIONS)]
    fields = _fields_of(kind)
    checked_object(name, entry, ("op", "operands", *fields))

    def value(field: dataclasses.Field[Any]) -> Any:
        stored = entry[field.name]
        if field.type is not FrozenArray:
            return _READERS[field.type](field.name, stored)
        if isinstance(stored, str):
            return constant(stored)
        return FrozenArray(checks.number(field.name, stored), np.float64)

    needed = (f for f in fields.values() if f.name in entry or f.default is dataclasses.MISSING)
    operation = kind(**{field.name: value(field) for field in needed})
    if isinstance(operation, op.Map):
        known("the table of primitives", operation.primitive, PRIMITIVES)
    return operation


def known(owner: str, name: Any, names: Collection[str]) -> str:
    if checked_name(name) not in names:
        raise UnknownPartError(f"{owner} has no {name!r:.60}")
    return str(name)


def checked_object(title: str, value: Any, keys: Collection[str] | None = None) -> dict[str, Any]:
    """Another key may have a meaning in a later release, so it is never ignored."""
    if not isinstance(value, dict):
        raise InputError(f"{title} must be an object, not {value!r:.40}")
    for key in value if keys is not None else ():
        known(title, key, keys or ())
    return value


def checked_list(title: str, value: Any, longest: int = MOST_NODES) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise InputError(f"{title} must be a list, not {value!r:.40}")
    if len(value) > longest:
        raise InputError(f"{title} has {len(value):,} entries, and the limit is {longest:,}")
    return list(value)


def constructed(owner: str, kinds: Mapping[str, Any], description: Any) -> Any:
    """From its class's name as `type`, and its arguments, which that class checks."""
    options = dict(checked_object(f"a part of {owner}", description))
    kind = kinds[known(owner, options.pop("type"), kinds)]
    arguments = [name for name, field in _fields_of(kind).items() if field.compare]
    return kind(**checked_object(kind.__name__, options, arguments))


def checked_name(name: Any) -> str:
    if not isinstance(name, str) or len(name) > LONGEST_NAME:
        raise InputError(f"a name is a text of at most {LONGEST_NAME:,} letters, not {name!r:.40}")
    if name != name.encode(errors="replace").decode():
        raise InputError(f"the name {name!r:.40} is not valid Unicode")
    return name


def _packing(packing: Any, outputs: int) -> Packing:
    names = tuple(map(checked_name, packing)) if isinstance(packing, list | tuple) else None
    count = len(set(names)) if names is not None else 1 if packing is None else packing
    if checks.integer("a number of outputs", count) != outputs or len(names or ()) > outputs:
        raise InputError(f"there are {outputs} outputs for {packing!r:.40}")
    return names or packing


def checked_shape(title: str, shape: Any) -> Shape:
    sizes = checked_list(title, shape, MOST_AXES)
    return tuple(n if n is None else checks.integer("a size", n) for n in sizes)


def _whole(title: str, value: Any) -> int:
    return checks.integer(title, value, -(2**31) + 1)


def _wholes(title: str, values: Any, longest: int = MOST_AXES) -> tuple[int, ...]:
    return tuple(_whole(title, value) for value in checked_list(title, values, longest))


def _pair(title: str, values: Any) -> tuple[int, ...]:
    if len(pair := _wholes(title, values)) != 2:
        raise InputError(f"{title} must be a pair, not {list(pair)}")
    return pair


def _indices(title: str, value: Any) -> range | tuple[int, ...]:
    if not isinstance(value, dict):
        return _wholes(title, value, MOST_VALUES)
    checked_object(title, value, keys := ("start", "stop", "step"))
    start, stop, step = (_whole(key, value[key]) for key in keys)
    if not step:
        raise InputError("a slice's step is 0")
    return range(start, stop, step)


# By a field's type.
_READERS: dict[Any, Callable[[str, Any], Any]] = {
    int: _whole,
    bool: checks.flag,
    float: checks.number,
    float | None: lambda title, value: None if value is None else checks.number(title, value),
    str: lambda title, value: checked_name(value),
    Shape: checked_shape,
    tuple[int, ...]: _wholes,
    tuple[float, ...]: lambda title, v: tuple(
        checks.number(title, n) for n in checked_list(title, v)
    ),
    tuple[int, int]: _pair,
    tuple[int, int] | str: lambda title, v: v if isinstance(v, str) else _pair(title, v),
    range | tuple[int, ...]: _indices,
}


def _reduce(function: Function) -> tuple[Any, ...]:
    constants = Constants()
    return _unpickle, (describe(function, constants), constants.arrays)


def _unpickle(description: Any, arrays: Mapping[str, NDArray[Any]]) -> Function:
    return restore(description, lambda name: FrozenArray(arrays[name], np.float64))


# Node by node, `pickle` would recurse as deep as the graph is, and lose the nodes' order.
copyreg.pickle(Function, _reduce)
