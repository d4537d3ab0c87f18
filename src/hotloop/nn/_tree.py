"""Gives each module and parameter of a network its path, which names its weights."""

import copy
from collections.abc import Mapping
from typing import Any

from hotloop._errors import InputError
from hotloop._graph.traced.stored import MOST_NESTING
from hotloop.nn._module import Module, Parameter
from hotloop.nn._scope import WeightSpec, joined
from hotloop.nn._sequential import MOST_LAYERS

Copies = dict[int, Module | Parameter]

# With the containers round them.
_MOST_MEMBERS = 4 * MOST_LAYERS


class ModuleTree:
    """A copy of a network, in which an object has one path.

    An object that is two attributes is shared. One at a second position of a list is copied again,
    so each position has its own weights. Later changes to the user's objects do not reach the copy.
    """

    def __init__(self, network: Module) -> None:
        self.members: dict[str, Module | Parameter] = {}
        # A closure, such as a lambda that uses `self`, still refers to the originals.
        self._originals: list[tuple[Module | Parameter, str]] = []
        self._listed: set[int] = set()
        self.root: Module = self._bound(network, "", {}, 0)

    @property
    def paths(self) -> dict[int, str]:
        originals = {id(original): path for original, path in reversed(self._originals)}
        return originals | {id(member): path for path, member in self.members.items()}

    @property
    def parameters(self) -> dict[str, WeightSpec]:
        members = self.members.items()
        return {path: each._spec(path) for path, each in members if isinstance(each, Parameter)}

    def _bound(self, value: Any, path: str, copies: Copies, depth: int) -> Any:
        if isinstance(value, Module | Parameter):
            return (
                copies[id(value)]
                if id(value) in copies
                else self._copied(value, path, copies, depth)
            )
        if not holds_members(value):
            return value
        if isinstance(value, dict):
            bound = copy.copy(value)
            bound.update(
                {k: self._bound(v, joined(path, k), copies, depth + 1) for k, v in value.items()}
            )
            return bound
        items = []
        for index, item in enumerate(value):
            is_repeated = id(item) in self._listed
            self._listed.add(id(item))
            items.append(
                self._bound(item, joined(path, index), {} if is_repeated else copies, depth + 1)
            )
        return getattr(type(value), "_make", type(value))(items)

    def _copied(self, value: Module | Parameter, path: str, copies: Copies, depth: int) -> Any:
        if depth > MOST_NESTING:
            raise InputError(f"modules and their lists nest at most {MOST_NESTING} deep")
        if len(self.members) >= _MOST_MEMBERS:
            raise InputError(f"a network has at most {_MOST_MEMBERS:,} modules and parameters")
        if path in self.members:
            raise InputError(f"two of the network's attributes have the name {path}")
        own = copies[id(value)] = self.members[path] = copy.copy(value)
        self._originals.append((value, path))
        if isinstance(own, Module):
            places: Mapping[str, Any] = {
                name: self._bound(member, joined(path, name) if name else path, copies, depth + 1)
                for name, member in own._members().items()
            }
            own._replace_members(places)
        return own


def holds_members(value: Any, depth: int = 0) -> bool:
    """Whether it is a module or a parameter, or a list, tuple or dict with one inside."""
    if isinstance(value, Module | Parameter):
        return True
    if depth > 8 or not isinstance(value, list | tuple | dict):
        return False
    items = value.values() if isinstance(value, dict) else value
    return any(holds_members(item, depth + 1) for item in items if not isinstance(item, float))
