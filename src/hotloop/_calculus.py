"""`hl.grad` and `hl.laplacian`."""

from collections.abc import Callable
from typing import Any

from hotloop._errors import InputError
from hotloop._graph.traced.calculus.derivatives import Derivatives, by
from hotloop._graph.traced.nodes import Node
from hotloop._graph.traced.tensor import Tensor, unwrapped


def grad(y: Tensor, x: Tensor) -> Any:
    """The derivative of each row's one value of `y` by that row of `x`, in `x`'s shape.

    It is a tensor like any other, so it nests, and an objective that uses it trains the weights.
    """
    return _taken("grad", Derivatives.gradient, y, x)


def laplacian(y: Tensor, x: Tensor) -> Any:
    """The sum of the second derivatives of each value of `y` by its row of `x`, in `y`'s shape."""
    return _taken("laplacian", Derivatives.laplacian, y, x)


def _taken(name: str, method: Callable[[Derivatives, Node], Node], y: Any, x: Any) -> Tensor:
    for role, value in (("y", y), ("x", x)):
        if type(value).__module__.startswith("torch"):
            raise InputError(f"{role} is a torch.Tensor: use torch.autograd.grad, not hl.{name}")
        if not isinstance(value, Tensor):
            raise InputError(
                f"hl.{name} takes tensors, but {role} is a {type(value).__name__}. Call it inside "
                f"a function that minimize or apply traces, as hl.{name}(u(p), p). Fixed points "
                "are arrays of those, and one point a is hl.random.uniform((1, d), low=a, high=a)"
            )
    try:
        return Tensor(method(by(unwrapped(x)), unwrapped(y)))
    except InputError as error:
        raise type(error)(f"hl.{name}: {error}") from None
