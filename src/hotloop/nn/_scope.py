"""One trace under way: the weights that it has met, and the calls of modules."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from hotloop._errors import InputError
from hotloop._graph.traced import operations as op
from hotloop._graph.traced.broadcasting import guarded
from hotloop._graph.traced.building import node_of
from hotloop._graph.traced.nodes import Call, Function, Node, Packing, Shape, ShapeError
from hotloop._graph.traced.origins import users_line_of
from hotloop._graph.traced.stored import LONGEST_NAME, MOST_NESTING, checked_name
from hotloop._graph.traced.tensor import Tensor, unwrapped
from hotloop._graph.values import Form, FrozenArray, Parameter, Role
from hotloop._mistakes import hint_in_trace, with_hint

# One value for all, the values, or a function of a shape and a generator. None if a file lacks it.
Initial = float | FrozenArray | Callable[..., Any] | None

_current: ContextVar["Scope | None"] = ContextVar("scope", default=None)


class WeightSpec(NamedTuple):
    shape: tuple[int, ...]
    role: Role
    initial: Initial


def as_vectors(weights: Mapping[str, WeightSpec]) -> dict[str, Parameter]:
    """Before it is known what reads them."""
    return {name: Parameter(name, w.shape, w.role, Form.VECTOR) for name, w in weights.items()}


def current_scope() -> "Scope | None":
    return _current.get()


def joined(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


class Scope:
    """`paths` has the place of each module and parameter, by its `id`."""

    def __init__(
        self, paths: Mapping[int, str], weights: Mapping[str, WeightSpec], training: bool
    ) -> None:
        self.paths = paths
        self.weights = dict(weights)
        self.training = training
        self.calls: list[Call] = []
        self.depth = 0
        self._nodes: dict[str, Node] = {}

    def trace(self, name: str, function: Callable[..., Any], shapes: Sequence[Shape]) -> Function:
        """Any error in `function` becomes an `InputError` with the user's line."""
        inputs = tuple(Node(op.Input(index, shape)) for index, shape in enumerate(shapes))
        token = _current.set(self)
        try:
            with guarded(True):
                outputs, packing = unpacked(name, function(*map(Tensor, inputs)))
        except MemoryError:
            raise
        except Exception as error:
            raise _untraceable(name, error) from error
        finally:
            _current.reset(token)
        traced = Function(inputs, outputs, packing, tuple(self.calls))
        for node in traced.nodes:
            is_foreign = isinstance(node.operation, op.Input) and node not in inputs
            if is_foreign or not self._is_declared(node):
                raise InputError(
                    f"{name} uses a tensor that an earlier trace has left behind, as in an "
                    "attribute; nothing is kept from one step to the next but the weights"
                )
        return traced

    def trace_for_training(
        self, name: str, function: Callable[..., Any], shapes: Sequence[Shape]
    ) -> Function:
        """Twice, since what Python draws or counts in it would be the same at every step."""
        traced = self.trace(name, function, shapes)
        if (
            Scope(self.paths, self.weights, self.training).trace(name, function, shapes).digest
            != traced.digest
        ):
            raise InputError(
                f"{name} computes something else each time that it is traced, but Python runs only "
                "then and not at every step; draw with hotloop.random, and make constants "
                "outside it"
            )
        return traced

    def _is_declared(self, node: Node) -> bool:
        weight = node.operation
        if not isinstance(weight, op.Weight):
            return True
        return weight.name in self.weights and self.weights[weight.name].shape == weight.shape

    def weight(self, name: str, spec: WeightSpec | None = None) -> Node:
        """The first use declares it."""
        if spec is not None:
            if len(name) > LONGEST_NAME:
                raise InputError(f"a weight's name has at most {LONGEST_NAME:,} letters")
            if (known := self.weights.setdefault(name, spec)).shape != spec.shape:
                raise ShapeError(
                    f"its weight {name} would need shape {spec.shape}, but has shape {known.shape} "
                    "from its first call"
                )
        if name not in self._nodes:
            self._nodes[name] = Node(op.Weight(name, self.weights[name].shape))
        return self._nodes[name]

    @guarded(False)
    def call(
        self, path: str | None, function: Callable[..., Any], args: Any, kwargs: Any = None
    ) -> Any:
        """Notes the call, if it has a place and returns tensors."""
        if path is None:
            return function(*args, **kwargs or {})
        if self.depth > MOST_NESTING:
            raise InputError(f"modules nest at most {MOST_NESTING} deep")
        inputs = unwrapped(args)
        self.depth += 1
        try:
            result = function(*args, **kwargs or {})
        finally:
            self.depth -= 1
        values, packing = values_in(result)
        outputs = tuple(map(unwrapped, values))
        if outputs and all(isinstance(each, Node) for each in outputs):
            are_batches = all(isinstance(each, Node) and each.has_batch for each in inputs)
            is_plain = are_batches and len(set(inputs)) == len(inputs) and not kwargs
            self.calls.append(Call(path, self.depth, inputs if is_plain else (), outputs, packing))
        return result


def values_in(result: Any) -> tuple[list[Any], Packing]:
    """The items of a dict, a tuple or a list, or else the result alone; and how to pack them."""
    if isinstance(result, Mapping):
        return list(result.values()), tuple(map(checked_name, result))
    return (list(result), len(result)) if isinstance(result, tuple | list) else ([result], None)


def unpacked(name: str, result: Any) -> tuple[tuple[Node, ...], Packing]:
    values, packing = values_in(result)
    if not any(isinstance(value, Tensor) for value in values):
        got = "nothing" if result is None else f"a {type(result).__name__}"
        raise InputError(f"{name} returns {got}, and not a tensor or a tuple or dict of tensors")
    return tuple(node_of(unwrapped(value)) for value in values), packing


def _untraceable(name: str, error: Exception) -> InputError:
    cause = error.__cause__ if isinstance(error, InputError) and error.__cause__ else error
    line = users_line_of(cause) or users_line_of(error)
    message = str(error).rstrip(".")
    if not isinstance(error, InputError):
        message = f"{name} cannot be traced: {type(error).__name__}: {message}"
    message = with_hint(message, hint_in_trace(error, message))
    is_about_shapes = type(error) in (ShapeError, IndexError, ValueError, AssertionError)
    kind = ShapeError if is_about_shapes else InputError
    return kind(f"{message}. See {line}" if line else message)
