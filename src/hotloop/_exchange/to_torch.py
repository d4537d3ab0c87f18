"""A network's graphs and weights as a PyTorch module.

The graphs say what it computes. Their calls say how to cut them into modules, and a part that
cannot stand alone stays in the graph of the module around it.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from hotloop import nn
from hotloop._errors import InputError
from hotloop._exchange import torch_layers
from hotloop._exchange.torch_built_ins import module_like
from hotloop._exchange.torch_traced import (
    Traced,
    is_inside,
    link_outside_weights,
    nodes_of,
    relative,
    steps_of,
    traced_module,
)
from hotloop._graph.traced import operations as op
from hotloop._graph.traced.inlining import substituted
from hotloop._graph.traced.nodes import Call, Function, Node
from hotloop._graph.values import Role
from hotloop.nn._scope import WeightSpec, joined
from hotloop.nn._tree import ModuleTree


class _Site(NamedTuple):
    """A call, with those that it makes."""

    call: Call
    inner: tuple["_Site", ...]


Sites = Sequence[_Site]  # one module's, in training and in evaluation


def module_of(
    tree: ModuleTree,
    forward: Mapping[bool, Function],
    specs: Mapping[str, WeightSpec],
    weights: Mapping[str, NDArray[Any]],
    frozen: Collection[str],
    real: np.dtype[Any],
) -> torch.nn.Module:
    sites = [_root_site(forward[training]) for training in (True, False)]
    # PyTorch draws initial weights, which must not move the caller's random state.
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.inference_mode(False):
        root = _Builder(tree, frozen).module("", sites).to(getattr(torch, real.name))
        for name, spec in specs.items():
            *path, key = name.split(".")
            owner, tensor = _holder(root, path), torch.from_numpy(np.array(weights[name], real))
            if key in owner._non_persistent_buffers_set:
                raise InputError(f"to_torch needs the name {name} for itself; rename that weight")
            if spec.role is Role.RUNNING:
                owner._buffers[key] = tensor
            else:
                owner._parameters[key] = torch.nn.Parameter(tensor, name not in frozen)
            if key == "running_var" and type(tree.members.get(".".join(path))) is nn.BatchNorm:
                owner._buffers.setdefault("num_batches_tracked", torch.tensor(0))
    for module in root.modules():
        if isinstance(module, Traced):
            link_outside_weights(module, root)
    return root.eval()


def _holder(root: torch.nn.Module, path: Sequence[str]) -> torch.nn.Module:
    for key in path:
        root = root._modules.setdefault(key, torch.nn.Module())
    return root


def _root_site(function: Function) -> _Site:
    sites: list[_Site] = []
    for call in function.calls:
        inner: list[_Site] = []
        while sites and sites[-1].call.depth > call.depth:
            inner.insert(0, sites.pop())
        sites.append(_Site(call, tuple(inner)))
    inside = sites[0].inner if len(sites) == 1 and not sites[0].call.path else tuple(sites)
    return _Site(Call("", 0, function.inputs, function.outputs, function.packing), inside)


class _Builder:
    def __init__(self, tree: ModuleTree, frozen: Collection[str]) -> None:
        self._members, self._frozen = tree.members, frozen

    def module(self, path: str, sites: Sites) -> torch.nn.Module:
        for convert in (self._built_in, self._of_lists):
            if (module := convert(path, sites)) is not None:
                return module
        return self._traced(path, sites)

    def _built_in(self, path: str, sites: Sites) -> torch.nn.Module | None:
        """Unless its calls need different modules. PyTorch has no BatchNorm that stays frozen."""
        layer, calls = self._members.get(path), [site.call for site in sites]
        if not isinstance(layer, nn.Layer) or any(len(call.inputs) != 1 for call in calls):
            return None
        if any(self._is_frozen_norm(node) for call in calls for node in nodes_of(call)):
            return None
        modules = [module_like(layer, shape) for shape in {c.inputs[0].sizes for c in calls}]
        return modules[0] if len(set(map(repr, modules))) == 1 else None

    def _is_frozen_norm(self, node: Node) -> bool:
        norm = node.operation
        return isinstance(norm, op.BatchNorm) and norm.is_frozen(node, self._frozen)

    def _of_lists(self, path: str, sites: Sites) -> torch.nn.Module | None:
        member, calls = self._members.get(path), [site.call for site in sites]
        if len(calls[0].inputs) != 1 or any(_repeats_effects(s, s.inner) for s in sites):
            return None
        if type(member) is nn.Sequential:
            return self._sequential(path, len(member), sites, [call.outputs for call in calls])
        if type(member) is not nn.Residual or any(
            call.outputs[0].operation != op.Map("add") for call in calls
        ):
            return None
        parts = [
            self._sequential(
                joined(path, name),
                len(getattr(member, name)),
                sites,
                [(call.outputs[0].operands[side],) for call in calls],
            )
            for side, name in enumerate(("body", "shortcut"))
        ]
        return None if None in parts else torch_layers.Residual(*parts)

    def _sequential(
        self, path: str, length: int, sites: Sites, ends: Sequence[tuple[Node, ...]]
    ) -> torch.nn.Sequential | None:
        """If each layer takes only what the one before returns, and the last gives `ends`."""
        sequential, values = torch.nn.Sequential(), [site.call.inputs for site in sites]
        is_tuple = False
        for index in range(length):
            place = joined(path, index)
            layer = [
                next((s for s in site.inner if s.call.path == place and s.call.inputs == x), None)
                for site, x in zip(sites, values, strict=True)
            ]
            found = [site for site in layer if site and _stands_alone(site.call)]
            if len(found) < len(sites):
                return None
            # PyTorch's Embedding takes only integers, as the network's own input can be.
            takes_reals = type(self._members.get(place)) is nn.Embedding and place != "0"
            convert = self._traced if is_tuple or takes_reals else self.module
            sequential.append(convert(place, found))
            values = [site.call.outputs for site in found]
            is_tuple = any(site.call.packing is not None for site in found)
        return sequential if values == list(ends) else None

    def _traced(self, path: str, sites: Sites) -> Traced:
        children = {}
        for place, calls in _by_place(path, sites):
            every = [site for some in calls for site in some]
            if all(len(some) == 1 for some in calls):
                children[place] = self.module(place, every)
            elif (built_in := self._built_in(place, every)) is not None:
                children[place] = built_in
        called = [[each for each in site.inner if each.call.path in children] for site in sites]
        if any(map(_repeats_effects, sites, called)):
            children, called = {}, [[], []]
        functions = (self._function(*pair, children) for pair in zip(sites, called, strict=True))
        module = traced_module(path, dict(zip((True, False), functions, strict=True)))
        for place, child in children.items():
            *between, key = relative(place, path)
            _holder(module, between)._modules[key] = child
        return module

    def _function(
        self, site: _Site, called: Sites, children: Mapping[str, torch.nn.Module]
    ) -> Function:
        own, calls = site.call, [each.call for each in called]
        for index, call in enumerate(calls):
            if isinstance(children[call.path], torch.nn.Embedding):  # from ids that are checked
                calls[index] = call._replace(inputs=call.outputs[0].operands[1:])
        inputs = {old: Node(op.Input(i, old.shape)) for i, old in enumerate(own.inputs)}
        calls = [s for s in steps_of(own.inputs, own.outputs, calls) if isinstance(s, Call)]
        roots = [*own.outputs, *(node for call in calls for node in (*call.inputs, *call.outputs))]
        copies = substituted(roots, inputs)
        for old, new in copies.items():
            if isinstance(norm := new.operation, op.BatchNorm) and self._is_frozen_norm(old):
                new.operation = replace(norm, training=False)

        def copied(nodes: Sequence[Node]) -> tuple[Node, ...]:
            return tuple(copies[node] for node in nodes)

        inner = (c._replace(inputs=copied(c.inputs), outputs=copied(c.outputs)) for c in calls)
        return Function(copied(own.inputs), copied(own.outputs), own.packing, tuple(inner))


def _by_place(path: str, sites: Sites) -> Iterator[tuple[str, list[list[_Site]]]]:
    """The modules inside `path` whose calls all stand alone, with those calls in each mode."""
    places: dict[str, list[list[_Site]]] = {}
    for mode, site in enumerate(sites):
        for each in site.inner:
            if is_inside(each.call.path, path):
                places.setdefault(each.call.path, [[] for _ in sites])[mode].append(each)
    for place, calls in places.items():
        outer = (place[:end] for end, letter in enumerate(place) if letter == ".")
        every = (site.call for some in calls for site in some)
        if places.keys().isdisjoint(outer) and all(map(_stands_alone, every)):
            yield place, calls


def _stands_alone(call: Call) -> bool:
    """Whether it computes its outputs from nothing of the batch but its inputs."""
    if not call.inputs or any(isinstance(node.operation, op.Input) for node in nodes_of(call)):
        return False
    latest = max(node.number for node in call.inputs)
    return all(n in call.inputs or (n.has_batch and n.number > latest) for n in call.outputs)


def _repeats_effects(site: _Site, called: Sites) -> bool:
    """Whether, with those calls as modules, a sample would be drawn or a statistic moved twice."""
    calls = [each.call for each in called if _stands_alone(each.call)]
    steps = steps_of(site.call.inputs, site.call.outputs, calls)
    nodes = [node for step in steps for node in nodes_of(step)]
    effects = [node for node in nodes if isinstance(node.operation, op.Sample | op.BatchNorm)]
    return len(set(effects)) < len(effects)
