"""A PyTorch module as one of ours, with its weights.

One that is only lists of modules that have a built-in layer is read at once. Any other is captured
by `torch.export`, whose first use takes seconds, and stand-ins repeat its modules' graphs.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hotloop import nn
from hotloop._errors import InputError
from hotloop._exchange import torch_layers
from hotloop._exchange.aten_graph import function_of
from hotloop._exchange.torch_built_ins import BATCH_NORMS, RowShape, layer_like
from hotloop._exchange.torch_capture import captured, refusal
from hotloop._exchange.torch_changes import (
    has_global_hooks,
    has_hooks,
    has_own_call,
    with_own_modes,
)
from hotloop._exchange.torch_weights import Weights
from hotloop._graph.traced.inlining import substituted
from hotloop._graph.traced.nodes import Call, Function, packed
from hotloop._graph.traced.stored import MOST_NESTING
from hotloop._graph.traced.tensor import Tensor, unwrapped
from hotloop.nn._description import Traced
from hotloop.nn._scope import Scope, WeightSpec, current_scope, joined

_PASSING_THEIR_INPUT_ON = torch.nn.Dropout, torch.nn.Flatten, torch.nn.Identity
_NEVER_CALLED = torch.nn.ParameterList, torch.nn.ParameterDict
Fitted = tuple[nn.Module, RowShape]  # with the shape of its output's rows


def network_of(module: Any, shapes: Sequence[RowShape]) -> tuple[nn.Module, Weights]:
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}")
    _require_plain(module)
    weights = Weights(module)
    built_ins = _BuiltIns(weights, with_own_modes(module))
    if len(shapes) == 1 and (fitted := built_ins.lists(module, "", shapes[0])):
        return fitted[0], weights
    tensors = (*module.parameters(), *module.buffers(), torch.zeros(()))
    like = next(each.detach() for each in tensors if each.is_floating_point())
    kind = type(module).__name__
    functions = {
        mode: function_of(captured(module, shapes, like, mode), weights.names, weights.frozen, kind)
        for mode in (True, False)
    }
    members = _StandIns(built_ins, functions).members(module, "")
    return _Captured(kind, members, functions, weights.specs), weights


def _require_plain(root: torch.nn.Module) -> None:
    if has_global_hooks():
        problem = "PyTorch has hooks for all modules; remove them first"
        raise refusal("", type(root).__name__, problem)
    for path, module in root.named_modules():
        if path.count(".") >= MOST_NESTING // 2:
            raise InputError(f"modules nest at most {MOST_NESTING // 2} deep")
        if has_hooks(module):
            problem = "it has hooks, as pruning and weight_norm leave; remove them first"
        elif isinstance(module, torch.jit.ScriptModule):
            problem = "it is TorchScript; convert the module that it was made from"
        elif has_own_call(module) and type(module) not in _NEVER_CALLED:
            problem = "it has a forward or a __call__ of its own"
        elif type(module) in BATCH_NORMS.values() and module.momentum is None:
            problem = "hotloop has no momentum=None"
        else:
            continue
        raise refusal(path, type(module).__name__, problem)


def _is_sequential(module: Any) -> bool:
    """A subclass with a `forward` or an `__iter__` of its own may do anything."""
    kind, plain = type(module), torch.nn.Sequential
    return kind.forward is plain.forward and kind.__iter__ is plain.__iter__


def _is_numbered(members: Mapping[str, Any]) -> bool:
    return list(members) == list(map(str, range(len(members))))


class _NamedLayers(nn.Module):
    """A `Sequential` whose layers have names."""

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        self._layers = dict(layers)

    def __getattr__(self, name: str) -> Any:
        layers = vars(self).get("_layers", {})
        return layers[name] if name in layers else super().__getattr__(name)

    def forward(self, x: Tensor) -> Any:
        for layer in self._layers.values():
            x = layer(x)
        return x

    def _member_attributes(self) -> Mapping[str, Any]:
        return self._layers

    def _replace_members(self, members: Mapping[str, Any]) -> None:
        self._layers = dict(members)


class _BuiltIns:
    """Finds the built-in layers that compute just what some modules do, with the same weights."""

    def __init__(self, weights: Weights, with_own_modes: set[torch.nn.Module]) -> None:
        self._weights, self._with_own_modes = weights, with_own_modes

    def layer(self, module: Any, path: str, shape: RowShape | None) -> nn.Layer | None:
        if module in self._with_own_modes or self._has_others_weights(module, path):
            return None
        return layer_like(module, shape)

    def _has_others_weights(self, module: Any, path: str) -> bool:
        tensors = (module._parameters | module._buffers).items()
        names = ((key, self._weights.names.get(id(tensor))) for key, tensor in tensors)
        return any(name not in (None, joined(path, key)) for key, name in names)

    def fitted(self, module: Any, path: str, shape: RowShape) -> Fitted | None:
        if (layer := self.layer(module, path, shape)) is None:
            return None
        scope = Scope({id(layer): path}, {}, training=False)
        try:
            (output,) = scope.trace("a layer", layer, [(None, *shape)]).outputs
        except InputError:
            return None
        ours = {name: spec[:2] for name, spec in scope.weights.items()}
        theirs = {name: self._weights.specs[name][:2] for name in self._own_weights(module)}
        return (layer, output.sizes) if ours == theirs else None

    def _own_weights(self, module: Any) -> list[str]:
        names, tensors = self._weights.names, (module._parameters | module._buffers).values()
        return [names[id(each)] for each in tensors if id(each) in names]

    def lists(self, module: Any, path: str, shape: RowShape) -> Fitted | None:
        if fitted := self.fitted(module, path, shape):
            return fitted
        if self._own_weights(module):
            return None
        if type(module) is torch_layers.Residual:
            return self._residual(module, path, shape)
        if not _is_sequential(module):
            return None
        layers = {}
        for key, child in module._modules.items():  # `named_children` leaves out repeated ones
            if child is None or not (fitted := self.lists(child, joined(path, key), shape)):
                return None
            layers[key], shape = fitted
        is_list = _is_numbered(layers)
        return nn.Sequential(*layers.values()) if is_list else _NamedLayers(layers), shape

    def _residual(self, module: Any, path: str, shape: RowShape) -> Fitted | None:
        branches, shapes = [], set()
        for name in ("body", "shortcut"):
            branch = getattr(module, name)
            fitted = self.lists(branch, joined(path, name), shape)
            if not fitted or _writes_its_input(branch):
                return None
            if isinstance(fitted[0], nn.Sequential):
                branches.append(list(fitted[0]))
            elif not list(branch.parameters()):  # which a position in a list would rename
                branches.append([fitted[0]])
            shapes.add(fitted[1])
        if len(branches) < 2 or not branches[0] or len(shapes) > 1:
            return None
        return nn.Residual(*branches), shapes.pop()


def _writes_its_input(branch: torch.nn.Module) -> bool:
    for _, module in branch.named_modules(remove_duplicate=False):
        if getattr(module, "inplace", False):
            return True
        if type(module) not in _PASSING_THEIR_INPUT_ON and not _is_sequential(module):
            return False
    return False


class _StandIns:
    """They give the model its `layers`, and an objective its `net.encoder`."""

    def __init__(self, built_ins: _BuiltIns, functions: Mapping[bool, Function]) -> None:
        self._built_ins = built_ins
        self._calls = {mode: function.calls for mode, function in functions.items()}
        self._plain_calls: dict[str, list[Call]] = {}
        for call in (call for calls in self._calls.values() for call in calls if call.inputs):
            self._plain_calls.setdefault(call.path, []).append(call)
        self._first_paths: dict[torch.nn.Module, str] = {}

    def members(self, module: torch.nn.Module, path: str) -> dict[str, Any]:
        children = ((key, child) for key, child in module._modules.items() if child is not None)
        return {key: self._stand_in(child, joined(path, key)) for key, child in children}

    def _stand_in(self, module: torch.nn.Module, path: str) -> Any:
        first = self._first_paths.setdefault(module, path)
        calls = self._plain_calls.get(first, [])
        shapes = {call.inputs[0].sizes for call in calls}
        if all(self._built_ins.fitted(module, path, shape) for shape in shapes):
            shape = next(iter(shapes)) if len(shapes) == 1 else None
            if layer := self._built_ins.layer(module, path, shape):
                return layer
        members = self.members(module, path) if first == path else {}
        if type(module) is torch.nn.ModuleDict and first == path:
            return members
        if members and _is_numbered(members):
            if type(module) is torch.nn.ModuleList:
                return list(members.values())
            if _is_sequential(module) and all(self._is_layer(path, *m) for m in members.items()):
                return nn.Sequential(*members.values())
        return Traced(type(module).__name__, first, members, self._calls)

    def _is_layer(self, path: str, key: str, member: Any) -> bool:
        calls = self._plain_calls.get(joined(path, key))
        is_built_in = isinstance(member, nn.Layer | nn.Sequential)
        return is_built_in or bool(calls and all(call.packing is None for call in calls))


class _Captured(Traced):
    """The whole module. It declares the weights, and notes the calls inside it for a file."""

    def __init__(
        self,
        name: str,
        members: dict[str, Any],
        functions: Mapping[bool, Function],
        specs: Mapping[str, WeightSpec],
    ) -> None:
        wholes = {m: [Call("", 0, f.inputs, f.outputs, f.packing)] for m, f in functions.items()}
        super().__init__(name, "", members, wholes)
        self._functions, self._specs = functions, specs

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        scope, function = current_scope(), self._functions[self.training]
        assert scope
        for name, spec in self._specs.items():
            scope.weight(name, spec)
        given = unwrapped(args)
        if kwargs or [getattr(x, "shape", 0) for x in given] != [x.shape for x in function.inputs]:
            return super().forward(*args, **kwargs)
        copies = substituted(function.nodes, dict(zip(function.inputs, given, strict=True)))
        for path, depth, inputs, outputs, packing in function.calls:
            if depth:
                first, last = (tuple(copies[node] for node in nodes) for nodes in (inputs, outputs))
                scope.calls.append(Call(path, scope.depth + depth - 1, first, last, packing))
        return packed([Tensor(copies[node]) for node in function.outputs], function.packing)
