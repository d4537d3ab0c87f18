"""`Module` and `Parameter`: what networks and layers are written with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from hotloop import _checks as checks
from hotloop import _hints as hints
from hotloop._errors import InputError
from hotloop._foreign_arrays import as_numpy
from hotloop._graph.traced.building import node_of
from hotloop._graph.traced.nodes import Node, text
from hotloop._graph.traced.tensor import Memory, Tensor, unwrapped
from hotloop._graph.values import FrozenArray, Role
from hotloop._mistakes import missing_attribute
from hotloop.nn._scope import Initial, Scope, WeightSpec, current_scope, joined


class Module:
    """The base of networks and layers. Write `forward` with NumPy, on tensors.

    ```python
    class Gated(nn.Module):
        def __init__(self):
            self.value, self.gate = nn.Dense(64), nn.Dense(64)

        def forward(self, x):
            return self.value(x) * nn.sigmoid(self.gate(x))
    ```

    Modules and `Parameter`s that are its attributes, or in lists or dicts that are, get their names
    from those. A module is a description: the weights belong to the `Model`.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the output from tensors. A subclass defines it, and hotloop traces it."""
        raise InputError(f"{type(self).__name__} needs a forward method: def forward(self, x)")

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        scope = _scope_for(self)
        return scope.call(scope.paths.get(id(self)), self.forward, inputs, options)

    @property
    def training(self) -> bool:
        """Inside `forward`: whether it is being traced for training, or else for evaluation."""
        return _scope_for(self).training

    def parameter(
        self, name: str, shape: tuple[int, ...], init: Any, *, trainable: bool = True
    ) -> Tensor:
        """Inside `forward`: declare a weight of this module, and return it as a tensor.

        Args:
            name: Its name within the module.
            shape: Its shape, which may follow from the input's.
            init: A number, an array, or a function of the shape and a NumPy generator.
            trainable: If false, it is saved with the weights and never updated.
        """
        sizes = tuple(checks.integer("each size of a weight", size) for size in shape)
        scope = _scope_for(self)
        path = joined(_path_of(self, scope), name)
        initial = init if callable(init) else _initial_values(path, init, sizes)
        return Tensor(scope.weight(path, WeightSpec(sizes, _role(path, trainable), initial)))

    def __getattr__(self, name: str) -> Any:
        """A weight that `parameter` has made, such as a dense layer's `weight`."""
        scope = current_scope()
        if scope and id(self) in scope.paths and not name.startswith("_"):
            if (path := joined(scope.paths[id(self)], name)) in scope.weights:
                return Tensor(scope.weight(path))
            if name in ("weight", "bias"):
                raise InputError(f"there is no {path}; a layer gets its weights in its first call")
        if hasattr(type(self), name):  # a property has raised, and Python has dropped its error
            return object.__getattribute__(self, name)
        raise missing_attribute("Module", name, f"{type(self).__name__} has no attribute {name!r}")

    def _member_attributes(self) -> Mapping[str, Any]:
        """Its attributes, of which some may be modules, parameters or collections of them."""
        return vars(self)

    def _replace_members(self, members: Mapping[str, Any]) -> None:
        vars(self).update(members)


@dataclass(frozen=True)
class Layer(Module):
    """The base of the built-in layers, which keep their arguments as read-only attributes.

    A subclass of a built-in layer runs its own `forward`.
    """

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        """Its errors say which layer it is."""
        scope = _scope_for(self)
        if not type(self).__module__.startswith("hotloop."):
            return super().__call__(*inputs, **options)
        path = scope.paths.get(id(self))
        name = f"layer {path}, {type(self).__name__}," if path else type(self).__name__
        if options:
            raise InputError(f"{name} takes no {next(iter(options))}=. {hints.ONLY_INPUT}")
        if len(inputs) != 1 or isinstance(inputs[0], tuple | dict):
            raise InputError(f"{name} takes one tensor; join several with np.concatenate")
        x = Tensor(node_of(unwrapped(inputs[0])))
        try:
            return super().__call__(x)
        except InputError as error:
            shape = unwrapped(x).shape
            given = text(shape[1:] if None in shape else shape)
            raise type(error)(f"{name} does not fit its input of shape {given}: {error}") from error


class Parameter(Tensor):
    """A weight, as an attribute of a `Module`. In `forward` it is a tensor.

    It keeps only its initial values. Those that training finds are in the model's `weights()`.

    Args:
        values: Its initial values, which give its shape.
        trainable: If false, it is saved with the weights and never updated, as a PyTorch buffer is.
    """

    def __init__(self, values: ArrayLike, *, trainable: bool = True) -> None:
        array = as_numpy("a Parameter", values)
        self._shape = array.shape
        self._initial = _initial_values("a Parameter", array, self._shape)
        self._trainable = checks.flag("trainable", trainable)

    def _spec(self, path: str) -> WeightSpec:
        return WeightSpec(self._shape, _role(path, self._trainable), self._initial)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape of its values."""
        return self._shape

    @property
    def _memory(self) -> Memory:  # type: ignore[override]
        """Each use is a copy: only an update changes a weight."""
        return Memory()

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise InputError(
                f"a Parameter has no {name} to set; use the model's freeze and set_weights"
            )
        super().__setattr__(name, value)

    @property
    def _node(self) -> Node:
        scope = _scope_for(self)
        path = _path_of(self, scope)
        return scope.weight(path, self._spec(path))

    def __getattr__(self, name: str) -> NoReturn:
        if current_scope() is None and name in hints.ATTRIBUTES["Parameter"]:
            raise missing_attribute("Parameter", name, f"a Parameter has no {name}")
        super().__getattr__(name)

    def __float__(self) -> NoReturn:
        _refuse_reading_outside_trace()
        super().__float__()

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse_reading_outside_trace()
        super().__array__()

    def __repr__(self) -> str:
        return f"<Parameter of shape {self._shape}>"


def _refuse_reading_outside_trace() -> None:
    if current_scope() is None:
        raise InputError(f"a Parameter only describes a weight. {hints.PARAMETER_VALUES}")


def _scope_for(user: Module | Parameter) -> Scope:
    if (scope := current_scope()) is None:
        raise InputError(
            f"a {type(user).__name__} has no weights or values of its own, and is used only while "
            "a Model traces it: call the model's predict, apply or weights"
        )
    return scope


def _path_of(owner: Module | Parameter, scope: Scope) -> str:
    if id(owner) not in scope.paths:
        raise InputError(
            f"this {type(owner).__name__} is not part of the network, so its weights would have no "
            "name; make it in __init__, as an attribute of a Module. Inside a module that has "
            "several positions in a list, reach it through forward's self, not a closure"
        )
    return scope.paths[id(owner)]


def _role(path: str, trainable: bool) -> Role:
    if not trainable:
        return Role.RUNNING
    return Role.BIAS if path.rpartition(".")[2] == "bias" else Role.WEIGHT


def _initial_values(name: str, values: Any, shape: tuple[int, ...]) -> Initial:
    """One value for all takes no memory, so a file that claims huge layers can still be refused."""
    node = node_of(values)
    array = node.operation.values.array  # type: ignore[attr-defined]
    if not np.isfinite(array).all():
        raise InputError(f"the initial values of {name} are not all finite")
    if node.shape not in ((), shape):
        raise InputError(f"{name} has shape {shape}, but its initial values have {node.shape}")
    return float(array.flat[0]) if array.min() == array.max() else FrozenArray(array, np.float64)
