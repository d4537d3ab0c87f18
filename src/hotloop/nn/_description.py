"""A network's modules as plain data, and those that stand in for the user's once it is loaded.

The graph is the model. This only gives a loaded model its `layers`, and an objective its `net`.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from hotloop._errors import InputError
from hotloop._graph.traced.building import in_shape, node_of
from hotloop._graph.traced.inlining import substituted
from hotloop._graph.traced.nodes import Call, Node, packed, text
from hotloop._graph.traced.stored import (
    MOST_NESTING,
    checked_list,
    checked_name,
    checked_object,
    constructed,
)
from hotloop._graph.traced.tensor import Tensor, unwrapped
from hotloop.nn import (
    _activations,
    _convolution,
    _dense,
    _dropout,
    _embedding,
    _encodings,
    _hash_grid,
    _normalization,
    _pooling,
    _upsampling,
    init,
)
from hotloop.nn._module import Layer, Module, Parameter
from hotloop.nn._scope import WeightSpec, current_scope, joined
from hotloop.nn._sequential import Residual, Sequential
from hotloop.nn._tree import ModuleTree, holds_members

_HOMES = (
    _activations,
    _convolution,
    _dense,
    _dropout,
    _embedding,
    _encodings,
    _hash_grid,
    _normalization,
    _pooling,
    _upsampling,
)
_BASES = Layer, _dense.Linear, _pooling.Pooling
LAYERS: dict[str, type[Layer]] = {
    name: kind
    for home in _HOMES
    for name, kind in vars(home).items()
    if isinstance(kind, type) and issubclass(kind, Layer) and kind not in _BASES
} | {"Residual": Residual}
INITS: dict[str, Any] = {name: kind for name, kind in vars(init).items() if isinstance(kind, type)}

_WAY_OUT = "make the Model from your class, and call set_weights(loaded.weights())"
MOST_ENTRIES = 20_000  # modules, parameters, functions and the lists and dicts round them
# Of what is no built-in layer.
_KEYS = {
    "Dict": ("members",),
    "Parameter": (),
    "Sequential": ("layers",),
    "Shared": ("path",),
    "Traced": ("name", "members"),
}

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
                f"{vars(self).get('_name')} has no {name!r} once it is loaded, since a file holds "
                f"no code; {_WAY_OUT}"
            ) from None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = [node_of(unwrapped(each)) for each in args]
        scope = current_scope()
        assert scope
        calls = [c for c in self._calls[self.training] if c.path == self._path and c.inputs]
        for call in () if kwargs else calls:
            if list(map(_row_sizes, call.inputs)) == list(map(_row_sizes, given)):
                pairs = zip(call.inputs, given, strict=True)
                inputs = {old: in_shape(new, (new.shape[0], *old.shape[1:])) for old, new in pairs}
                copies = substituted(call.outputs, inputs, scope.weight)
                return packed([Tensor(copies[node]) for node in call.outputs], call.packing)
        known = " or ".join(", ".join(text(node.shape) for node in call.inputs) for call in calls)
        raise InputError(
            f"a file holds no code, so the loaded {self._name} takes only what it was traced with: "
            f"{known or 'nothing that can be repeated'}; {_WAY_OUT}"
        )

    def _member_attributes(self) -> Mapping[str, Any]:
        return self._inner

    def _replace_members(self, members: Mapping[str, Any]) -> None:
        self._inner = dict(members)


class _StoredParameter(Parameter):
    def __init__(self, spec: WeightSpec) -> None:
        self._shape, self._stored = spec.shape, spec

    def _spec(self, path: str) -> WeightSpec:
        return self._stored


class _StoredDict(dict[str, Any]):
    """A file has its keys as texts."""

    def __missing__(self, key: object) -> Any:
        if isinstance(key, str):
            raise KeyError(key)
        return self[str(key)]


def _row_sizes(node: Node) -> list[int | None]:
    """A single value a row may have any number of axes."""
    return [len(node.shape) > 0, *(() if set(node.shape[1:]) <= {1} else node.shape[1:])]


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
    entries = itertools.count(1)

    def described(value: Any, path: str) -> Any:
        checked_name(path)
        if next(entries) > MOST_ENTRIES:
            raise InputError(f"its layers have more than {MOST_ENTRIES:,} entries")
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
        if isinstance(value, Parameter):
            return {"type": "Parameter"}
        if is_built_in(value):
            options = {
                f.name: vars(value).get(f.name, f.default) for f in dataclasses.fields(value)
            }
            if options.get("groups") == 1 and isinstance(value, _convolution.Conv2d):
                del options["groups"]  # checkpoints of format 1 hold a digest of this without it
            if isinstance(value, _normalization.BatchNorm) and value.scale:
                del options["scale"]  # likewise, of older checkpoints
            if isinstance(value, Residual):
                options = {
                    name: described(each, joined(path, name)) for name, each in options.items()
                }
            elif callable(start := options.get("init")):
                options["init"] = describe_init(start)
            return {"type": type(value).__name__, **options}
        inner = value._member_attributes() if isinstance(value, Module) else {}
        return {"type": "Traced", "name": name_of(value), "members": members_of(inner, path)}

    def members_of(members: Mapping[Any, Any], path: str) -> dict[str, Any]:
        return {
            checked_name(str(name)): described(member, joined(path, name) if name != "" else path)
            for name, member in members.items()
            if holds_members(member)
        }

    return described(tree.root, "")


def describe_init(start: Any) -> dict[str, Any]:
    return {"type": type(start).__name__, **vars(start)}


def restore_init(description: Any) -> Any:
    return constructed("hotloop.nn.init", INITS, description)


def restore_tree(description: Any, calls: Calls, weights: Mapping[str, WeightSpec]) -> Module:
    root = _TreeReader(calls, weights).restored(description, "", 0)
    if not isinstance(root, list | Module):
        raise InputError("its layers are neither a list nor a module")
    return Sequential(*root) if isinstance(root, list) else root


class _TreeReader:
    def __init__(self, calls: Calls, weights: Mapping[str, WeightSpec]) -> None:
        self._calls, self._weights = calls, weights
        self._made: dict[str, Any] = {}
        self._sizes: dict[str, int] = {}
        self._count = 0  # a shared one in a list counts again, since each would be called

    def restored(self, value: Any, path: str, depth: int) -> Any:
        checked_name(path)
        if depth > 2 * MOST_NESTING:  # `ModuleTree` has the exact rule
            raise InputError(f"modules and their lists nest at most {MOST_NESTING} deep")
        self._count += 1
        if self._count > MOST_ENTRIES:
            raise InputError(f"its layers have more than {MOST_ENTRIES:,} entries")
        if isinstance(value, list):
            return self._items(value, path, depth)
        kind = checked_name(checked_object("a layer", value)["type"])
        if kind in _KEYS:
            checked_object(kind, value, ("type", *_KEYS[kind]))
        if kind == "Dict":
            return _StoredDict(self._members(value, path, depth))
        if kind == "Shared":  # with one that is still being made, it would be a cycle
            other = checked_name(value["path"])
            return self._made.get(other, Traced("module", other, {}, self._calls))
        before = self._count
        self._made[path] = self._member(kind, value, path, depth)
        self._sizes[path] = self._count - before
        return self._made[path]

    def _items(self, values: Any, path: str, depth: int) -> list[Any]:
        items = []
        for index, value in enumerate(checked_list("layers", values)):
            items.append(self.restored(value, joined(path, index), depth + 1))
            if isinstance(value, dict) and value["type"] == "Shared":
                self._count += self._sizes.get(value["path"], 0)
        return items

    def _members(self, value: dict[str, Any], path: str, depth: int) -> dict[str, Any]:
        return {
            checked_name(name): self.restored(each, joined(path, name) if name else path, depth + 1)
            for name, each in checked_object("members", value["members"]).items()
        }

    def _member(self, kind: str, value: dict[str, Any], path: str, depth: int) -> Any:
        if kind == "Parameter":
            return _StoredParameter(self._weights[path])
        if kind == "Sequential":
            return Sequential(*self._items(value["layers"], path, depth))
        if kind == "Traced":
            members = self._members(value, path, depth)
            return Traced(checked_name(value["name"]), path, members, self._calls)
        options = dict(value)
        for name in ("body", "shortcut") if kind == "Residual" else ():
            options[name] = self._items(value[name], joined(path, name), depth + 1)
        if isinstance(value.get("init"), dict):
            options["init"] = restore_init(value["init"])
        return constructed("hotloop.nn", LAYERS, options)
