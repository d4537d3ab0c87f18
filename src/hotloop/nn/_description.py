"""A network's modules as plain data, and those that stand in for the user's once it is loaded.

The graph is the model. This only gives a loaded model its `layers`, and an objective its `net`.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from hotloop import _checks as checks
from hotloop._errors import InputError
from hotloop._graph.traced.building import in_shape, node_of
from hotloop._graph.traced.inlining import substituted
from hotloop._graph.traced.nodes import Call, Node, packed, text
from hotloop._graph.traced.stored import MOST_NESTING, checked_name
from hotloop._graph.traced.tensor import Tensor, unwrapped
from hotloop.nn import (
    _activations,
    _convolution,
    _dense,
    _dropout,
    _embedding,
    _normalization,
    _pooling,
    init,
)
from hotloop.nn._module import Layer, Module
from hotloop.nn._scope import joined
from hotloop.nn._sequential import Residual, Sequential
from hotloop.nn._tree import ModuleTree, holds_members

_HOMES = _activations, _convolution, _dense, _dropout, _embedding, _normalization, _pooling
_BASES = Layer, _dense.Linear, _pooling.Pooling
LAYERS: dict[str, type[Layer]] = {
    name: kind
    for home in _HOMES
    for name, kind in vars(home).items()
    if isinstance(kind, type) and issubclass(kind, Layer) and kind not in _BASES
} | {"Residual": Residual}
INITS: dict[str, Any] = {name: getattr(init, name) for name in init.__all__}

# The calls of a network's graphs: in training, and in evaluation.
Calls = Mapping[bool, Sequence[Call]]


class Traced(Module):
    """A user's module or function, without its code. It repeats the calls that were traced."""

    def __init__(self, name: str, path: str, members: dict[str, Any], calls: Calls) -> None:
        self._name, self._path, self._inner, self._calls = name, path, members, calls

    def __repr__(self) -> str:
        return f"<traced {self._name}>"

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_inner", ()):
            return self._inner[name]
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise AttributeError(
                f"{vars(self).get('_name')} has no {name!r} once it is loaded, since a file holds no "
                "code; make the Model from your class, and call set_weights(loaded.weights())"
            ) from None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = [node_of(unwrapped(each)) for each in args]
        calls = [c for c in self._calls[self.training] if c.path == self._path and c.inputs]
        for call in () if kwargs else calls:
            if list(map(_row_sizes, call.inputs)) == list(map(_row_sizes, given)):
                pairs = zip(call.inputs, given, strict=True)
                inputs = {old: in_shape(new, (new.shape[0], *old.shape[1:])) for old, new in pairs}
                copies = substituted(call.outputs, inputs)
                return packed([Tensor(copies[node]) for node in call.outputs], call.packing)
        known = " or ".join(", ".join(text(node.shape) for node in call.inputs) for call in calls)
        raise InputError(
            f"a file holds no code, so the loaded {self._name} takes only what it was traced with: "
            f"{known or 'nothing that can be repeated'}; make the Model from your class, and call "
            "set_weights(loaded.weights())"
        )

    def _members(self) -> Mapping[str, Any]:
        return self._inner

    def _replace_members(self, members: Mapping[str, Any]) -> None:
        self._inner = dict(members)


def _row_sizes(node: Node) -> list[int | None]:
    return [len(node.shape) > 0, *(size for size in node.shape[1:] if size != 1)]


def name_of(layer: Any) -> str:
    if isinstance(layer, Traced):
        return layer._name
    own = None if isinstance(layer, Module) else getattr(layer, "__name__", None)
    return str(own or type(layer).__name__)[:100]


def is_built_in(layer: Any) -> bool:
    """And so with options that a file can hold."""
    if type(layer) not in LAYERS.values():
        return False
    start = vars(layer).get("init")
    return not callable(start) or type(start) in INITS.values()


def describe_tree(tree: ModuleTree) -> Any:
    """A list, for a `Sequential`."""
    paths = {id(member): path for path, member in tree.members.items()}

    def described(value: Any, path: str) -> Any:
        if paths.get(id(value), path) != path:
            return {"type": "Shared", "path": paths[id(value)]}
        if isinstance(value, list | tuple) or type(value) is Sequential:
            items = [described(item, joined(path, index)) for index, item in enumerate(value)]
            return (
                {"type": "Sequential", "layers": items}
                if path and isinstance(value, Module)
                else items
            )
        if isinstance(value, dict):
            return {"type": "Dict", "members": members_of(value, path)}
        if is_built_in(value):
            options = {f.name: vars(value)[f.name] for f in dataclasses.fields(value)}
            if isinstance(value, Residual):
                options = {
                    name: described(each, joined(path, name)) for name, each in options.items()
                }
            elif callable(start := options.get("init")):
                options["init"] = describe_init(start)
            return {"type": type(value).__name__, **options}
        inner = value._members() if isinstance(value, Module) else {}
        return {"type": "Traced", "name": name_of(value), "members": members_of(inner, path)}

    def members_of(members: Mapping[Any, Any], path: str) -> dict[str, Any]:
        return {
            str(name): described(member, joined(path, name) if name != "" else path)
            for name, member in members.items()
            if holds_members(member) and not isinstance(member, Tensor)
        }

    return described(tree.root, "")


def describe_init(start: Any) -> dict[str, Any]:
    return {"type": type(start).__name__, **vars(start)}


def restore_init(description: Mapping[str, Any]) -> Any:
    options = dict(description)
    return INITS[checks.choice("an init", options.pop("type"), INITS)](**options)


def restore_tree(description: Any, calls: Calls) -> Module:
    made: dict[str, Any] = {}

    def restored(value: Any, path: str, depth: int) -> Any:
        if depth > MOST_NESTING:
            raise InputError(f"modules and their lists nest at most {MOST_NESTING} deep")
        if isinstance(value, list):
            return [restored(item, joined(path, i), depth + 1) for i, item in enumerate(value)]
        options = dict(value)
        kind = options.pop("type")
        if kind == "Shared":  # with one that is still being made, it would be a cycle
            return made.get(options["path"]) or Traced("module", options["path"], {}, calls)
        if kind == "Sequential":
            made[path] = Sequential(*restored(options["layers"], path, depth))
        elif kind in ("Dict", "Traced"):
            members = {
                name: restored(member, joined(path, name) if name else path, depth + 1)
                for name, member in options["members"].items()
            }
            if kind == "Dict":
                return members
            made[path] = Traced(checked_name(options["name"]), path, members, calls)
        elif kind not in LAYERS:
            raise InputError(f"hotloop.nn has no {kind!r}; a newer hotloop may have it")
        else:
            if kind == "Residual":
                options = {k: restored(v, joined(path, k), depth + 1) for k, v in options.items()}
            elif isinstance(options.get("init"), dict):
                options["init"] = restore_init(options["init"])
            made[path] = LAYERS[kind](**options)
        return made[path]

    root = restored(description, "", 0)
    if not isinstance(root, list | Module):
        raise InputError("its layers are neither a list nor a module")
    return Sequential(*root) if isinstance(root, list) else root
