"""Gives each module and parameter of a network its path, which names its weights."""

import copy
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from hotloop._errors import InputError
from hotloop._graph.traced.stored import MOST_NESTING
from hotloop.nn._module import Module, Parameter
from hotloop.nn._scope import WeightSpec, joined
from hotloop.nn._sequential import MOST_LAYERS, Residual, Sequential

# With the containers round them.
_MOST_MEMBERS = 4 * MOST_LAYERS


@dataclass
class _Copies:
    """By the `id` of the originals. A repeated item of a list starts anew."""

    made: dict[int, Any] = field(default_factory=dict)
    named: set[int] = field(default_factory=set)  # as an attribute, or in a dict
    listed: set[int] = field(default_factory=set)


class ModuleTree:
    """A shallow copy of each module of a network, in which an object has one path.

    Each position of a list has its own weights, so an object at a second one is copied again. But
    one with a name is shared with its first position in each list, as is a slice with its whole.
    """

    def __init__(self, network: Module, shares_lists: bool = False) -> None:
        """`shares_lists` is for a file's modules, which are one object only if they are shared."""
        self.members: dict[str, Module | Parameter] = {}
        self._originals: list[tuple[Module | Parameter, str]] = []
        self._shares_lists = shares_lists
        self.root: Module = self._bound(network, "", _Copies(), 0)

    @property
    def paths(self) -> dict[int, str]:
        """A closure, such as a lambda that uses `self`, still refers to the originals."""
        counts = Counter(id(original) for original, _ in self._originals)
        originals = {id(each): path for each, path in self._originals if counts[id(each)] == 1}
        return originals | {id(member): path for path, member in self.members.items()}

    @property
    def parameters(self) -> dict[str, WeightSpec]:
        members = self.members.items()
        return {path: each._spec(path) for path, each in members if isinstance(each, Parameter)}

    @cached_property
    def has_users_code(self) -> bool:
        layers: list[Any] = list(self.members.values())
        for each in self.members.values():
            layers += each if isinstance(each, Sequential) else ()
            layers += [*each.body, *each.shortcut] if isinstance(each, Residual) else ()
        return any(not type(each).__module__.startswith("hotloop.") for each in layers)

    def _bound(self, value: Any, path: str, copies: _Copies, depth: int) -> Any:
        if isinstance(value, Module | Parameter):
            is_copied = id(value) in copies.made
            return copies.made[id(value)] if is_copied else self._copied(value, path, copies, depth)
        if not holds_members(value):
            return value
        if isinstance(value, dict):
            bound = copy.copy(value)
            bound.update(self._bound_by_name(value, path, copies, depth))
            return bound
        items, seen = [], set()
        for index, item in enumerate(value):
            is_listed = id(item) in copies.listed and id(item) not in copies.named
            is_repeated = (id(item) in seen or is_listed) and not self._shares_lists
            seen.add(id(item))
            copies.listed.add(id(item))
            items.append(
                self._bound(
                    item, joined(path, index), _Copies() if is_repeated else copies, depth + 1
                )
            )
        return getattr(type(value), "_make", type(value))(items)

    def _bound_by_name(
        self, values: Mapping[Any, Any], path: str, copies: _Copies, depth: int
    ) -> dict[Any, Any]:
        copies.named.update(map(id, values.values()))
        return {
            name: self._bound(value, joined(path, name) if name != "" else path, copies, depth + 1)
            for name, value in values.items()
        }

    def _copied(self, value: Module | Parameter, path: str, copies: _Copies, depth: int) -> Any:
        if depth > MOST_NESTING:
            raise InputError(f"modules and their lists nest at most {MOST_NESTING} deep")
        if len(self.members) >= _MOST_MEMBERS:
            raise InputError(f"a network has at most {_MOST_MEMBERS:,} modules and parameters")
        if path in self.members:
            raise InputError(f"two of the network's attributes have the name {path}")
        own = copies.made[id(value)] = self.members[path] = copy.copy(value)
        self._originals.append((value, path))
        if isinstance(own, Sequential) and (cut := own._cut):
            if id(cut.whole) in copies.made:
                own._layers = copies.made[id(cut.whole)]._layers[cut.positions]
                return own
            copies.named.update(map(id, own))  # for the whole, if that comes later
        if isinstance(own, Module):
            own._replace_members(self._bound_by_name(own._member_attributes(), path, copies, depth))
        return own


def holds_members(value: Any, depth: int = 0) -> bool:
    """Whether it is a module or a parameter, or a list, tuple or dict with one inside."""
    if isinstance(value, Module | Parameter):
        return True
    if hasattr(type(value), "state_dict"):
        raise InputError(
            f"{type(value).__name__} is PyTorch's, and cannot be part of a hotloop Module; "
            "use hotloop.nn's layers, or convert the whole network with from_torch"
        )
    if depth > 8 or not isinstance(value, list | tuple | dict):
        return False
    items = value.values() if isinstance(value, dict) else value
    return any(holds_members(item, depth + 1) for item in items if not isinstance(item, float))
