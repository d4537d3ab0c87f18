"""NumPy's functions on arrays, on nodes. Their parameters have NumPy's names."""

import functools
import math
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from hotloop._errors import InputError
from hotloop._graph.traced import building as build
from hotloop._graph.traced.building import boolean, checked_axes, checked_axis, mapped, node_of
from hotloop._graph.traced.nodes import Node, ShapeError, text
from hotloop._graph.traced.ufuncs import UFUNCS, power, truth

_Function = TypeVar("_Function", bound=Callable[..., Any])

ARRAY_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}


def _implements(*functions: Callable[..., Any]) -> Callable[[_Function], _Function]:
    def register(implementation: _Function) -> _Function:
        ARRAY_FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


@_implements(np.sum)
def _sum(a: Node, axis: Any = None, *, keepdims: bool = False) -> Node:
    return build.reduce("sum", a, axis, keepdims)


@_implements(np.mean)
def _mean(a: Node, axis: Any = None, *, keepdims: bool = False) -> Node:
    return build.reduce("mean", a, axis, keepdims)


@_implements(np.max, np.amax)
def _max(a: Node, axis: Any = None, *, keepdims: bool = False) -> Node:
    return build.reduce("max", a, axis, keepdims)


@_implements(np.min, np.amin)
def _min(a: Node, axis: Any = None, *, keepdims: bool = False) -> Node:
    return mapped("negate", _max(mapped("negate", a), axis, keepdims=keepdims))


@_implements(np.any)
def _any(a: Node, axis: Any = None, *, keepdims: bool = False) -> Node:
    return mapped("less", 0, _sum(truth(a), axis, keepdims=keepdims))


@_implements(np.all)
def _all(a: Node, axis: Any = None, *, keepdims: bool = False) -> Node:
    return mapped("equal", _sum(mapped("equal", a, 0), axis, keepdims=keepdims), 0)


@_implements(np.prod)
def _prod(a: Node, axis: Any = None, *, keepdims: bool = False) -> Node:
    """Half by half, so that a factor of zero has its gradient."""
    axes = checked_axes(axis, a.shape)
    for each in axes:
        while (size := _size_along(a, each)) > 1:
            half = size // 2
            product = mapped(
                "multiply", *(build.picked(a, each, range(i, i + half)) for i in (0, half))
            )
            odd = [build.picked(a, each, range(size - 1, size))] if size % 2 else []
            a = build.concatenate([product, *odd], each) if odd else product
    return a if keepdims else _squeeze(a, axes)


def _size_along(a: Node, axis: int) -> int:
    if (size := a.shape[checked_axis(axis, a.shape)]) is None:
        raise ShapeError(f"it cannot work along the batch, the first axis of {text(a.shape)}")
    return size


@_implements(np.var)
def _var(a: Node, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Node:
    squares = mapped("square", mapped("subtract", a, _mean(a, axis, keepdims=True)))
    if not ddof:
        return _mean(squares, axis, keepdims=keepdims)
    sizes = [a.shape[each] for each in checked_axes(axis, a.shape)]
    count: Any = math.prod(size or 1 for size in sizes)
    count = mapped("multiply", build.BATCH_SIZE, count) if None in sizes else count
    return mapped("divide", _sum(squares, axis, keepdims=keepdims), mapped("subtract", count, ddof))


@_implements(np.std)
def _std(a: Node, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Node:
    return mapped("norm_sqrt", _var(a, axis, ddof=ddof, keepdims=keepdims))


@_implements(np.linalg.norm)
def _norm(x: Node, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Node:
    is_of_vectors = len(checked_axes(axis, x.shape)) == 1
    if ord is None or ord == (2 if is_of_vectors else "fro"):
        return mapped("norm_sqrt", _sum(mapped("square", x), axis, keepdims=keepdims))
    if not is_of_vectors or isinstance(ord, str):
        raise InputError(f"np.linalg.norm with ord={ord!r} needs one axis")
    size = mapped("absolute", x) if ord else truth(x)
    if math.isinf(ord):
        return (_max if ord > 0 else _min)(size, axis, keepdims=keepdims)
    total = _sum(power(size, ord or 1), axis, keepdims=keepdims)
    # The inner `where` keeps the gradient at zero finite.
    return mapped("where", total, power(mapped("where", total, total, 1), 1 / (ord or 1)), 0)


@_implements(np.argmax)
def _argmax(a: Node, axis: int | None = None, *, keepdims: bool = False) -> Node:
    if axis is None:
        raise InputError("argmax and argmin need an axis, such as axis=1")
    size, after = _size_along(a, axis), len(a.shape) - 1 - checked_axis(axis, a.shape)
    positions = np.arange(size).reshape(size, *[1] * after)
    wins = UFUNCS["logical_or"](
        mapped("equal", a, _max(a, axis, keepdims=True)), UFUNCS["isnan"](a)
    )
    return _min(mapped("where", wins, positions, size), axis, keepdims=keepdims)


@_implements(np.argmin)
def _argmin(a: Node, axis: int | None = None, *, keepdims: bool = False) -> Node:
    return _argmax(mapped("negate", a), axis, keepdims=keepdims)


@_implements(np.cumsum)
def _cumsum(a: Node, axis: int | None = None) -> Node:
    """By doubling distances."""
    axis = checked_axis(0 if axis is None else axis, a.shape)
    size, distance = _size_along(a, axis), 1
    while distance < size:
        later, earlier = (
            build.picked(a, axis, range(i, size - distance + i)) for i in (distance, 0)
        )
        first = build.picked(a, axis, range(distance))
        a, distance = build.concatenate([first, mapped("add", later, earlier)], axis), 2 * distance
    return a


@_implements(np.diff)
def _diff(a: Node, n: int = 1, axis: int = -1) -> Node:
    axis = checked_axis(axis, a.shape)
    for _ in range(n):
        size = _size_along(a, axis)
        a = mapped("subtract", *(build.picked(a, axis, range(i, size - 1 + i)) for i in (1, 0)))
    return a


@_implements(np.where)
def _where(condition: Any, x: Any, y: Any) -> Node:
    x, y = node_of(x), node_of(y)
    return boolean(mapped("where", condition, x, y), x.is_boolean and y.is_boolean)


@_implements(np.clip)
def _clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Node:
    low = next(bound for bound in (a_min, min, -math.inf) if bound is not None)
    high = next(bound for bound in (a_max, max, math.inf) if bound is not None)
    return mapped("clip", a, low, high)


@_implements(np.round, np.around)
def _round(a: Node, decimals: int = 0) -> Node:
    return mapped("divide", mapped("rint", mapped("multiply", a, 10**decimals)), 10**decimals)


@_implements(np.astype)
def _astype(x: Node, dtype: Any) -> Node:
    """Every tensor has the model's float type, so only the values can change."""
    kind = np.dtype(dtype).kind
    if kind not in "buif":
        raise InputError(f"a tensor holds real numbers, not {np.dtype(dtype)}")
    if kind == "b":
        return truth(x)
    return boolean(build.reshape(x, x.shape), False) if kind == "f" else mapped("trunc", x)


@_implements(np.full_like)
def _full_like(a: Node, fill_value: Any, dtype: Any = float) -> Node:
    return build.broadcast(_astype(node_of(fill_value), dtype), a.shape)


_implements(np.zeros_like)(lambda a, dtype=float: build.broadcast(np.zeros((), dtype), a.shape))
_implements(np.ones_like)(lambda a, dtype=float: build.broadcast(np.ones((), dtype), a.shape))
_implements(np.broadcast_to)(
    lambda array, shape: build.broadcast(array, build.shape_argument(shape))
)
_implements(np.copy)(lambda a: a)
_implements(np.ndim)(lambda a: len(a.shape))
_implements(np.shape)(lambda a: tuple(size or build.BATCH_SIZE for size in a.shape))
_implements(np.reshape)(build.reshape)
_implements(np.ravel)(lambda a: build.reshape(a, -1))
_implements(np.transpose)(build.transpose)
_implements(np.swapaxes)(lambda a, axis1, axis2: build.swap_axes(a, axis1, axis2))
_implements(np.expand_dims)(build.expand_dims)
_implements(np.concatenate)(build.concatenate)
_implements(np.stack)(build.stack)


@_implements(np.dot)
def _dot(a: Any, b: Any) -> Node:
    a, b = node_of(a), node_of(b)
    if len(b.shape) > 2:
        raise InputError("np.dot takes a vector or a matrix on its right; use @")
    return build.matmul(a, b) if a.shape and b.shape else mapped("multiply", a, b)


@_implements(np.squeeze)
def _squeeze(a: Node, axis: Any = None) -> Node:
    ones = [index for index, size in enumerate(a.shape) if size == 1]
    axes = ones if axis is None else checked_axes(axis, a.shape)
    if not set(axes).issubset(ones):
        raise ShapeError(f"axis {axis} of {text(a.shape)} does not have size 1")
    return build.reshape(a, [size for index, size in enumerate(a.shape) if index not in axes])


@_implements(np.moveaxis)
def _moveaxis(a: Node, source: int, destination: int) -> Node:
    order = list(range(len(a.shape)))
    order.insert(checked_axis(destination, a.shape), order.pop(checked_axis(source, a.shape)))
    return build.transpose(a, order)


@_implements(np.hstack)
def _hstack(tup: Iterable[Any]) -> Node:
    nodes = list(map(node_of, tup))
    return build.concatenate(nodes, int(len(nodes[0].shape) > 1))


@_implements(np.column_stack)
def _column_stack(tup: Iterable[Any]) -> Node:
    nodes = map(node_of, tup)
    return build.concatenate([n if len(n.shape) > 1 else build.expand_dims(n, 1) for n in nodes], 1)


@_implements(np.vstack)
def _vstack(tup: Iterable[Any]) -> Node:
    nodes = map(node_of, tup)
    return build.concatenate([n if len(n.shape) > 1 else build.expand_dims(n, 0) for n in nodes])


def _split(ary: Node, indices_or_sections: Any, axis: int = 0, *, by: Any) -> list[Node]:
    axis = checked_axis(axis, ary.shape)
    parts = by(np.arange(_size_along(ary, axis)), indices_or_sections)
    ends = np.cumsum([0, *map(len, parts)]).tolist()
    if ends[-1] != ary.shape[axis]:
        raise ShapeError(f"{indices_or_sections} are not in rising order")
    return [build.picked(ary, axis, range(start, stop)) for start, stop in pairwise(ends)]


_implements(np.split)(functools.partial(_split, by=np.split))
_implements(np.array_split)(functools.partial(_split, by=np.array_split))


def _rearranged(a: Node, axis: Any, rearrange: Callable[[Any], Any]) -> Node:
    """`rearrange` does to an axis's positions what is to be done to the axis."""
    for each in checked_axes(axis, a.shape):
        positions = rearrange(np.arange(_size_along(a, each)))
        a = build.picked(a, each, tuple(positions.tolist()))
    return a


def _one_axis(name: str, a: Node, axis: int | None) -> int:
    if axis is None and len(a.shape) != 1:
        raise InputError(f"np.{name} needs an axis, such as axis=1")
    return checked_axis(axis or 0, a.shape)


@_implements(np.flip)
def _flip(m: Node, axis: Any = None) -> Node:
    return _rearranged(m, axis, np.flip)


@_implements(np.roll)
def _roll(a: Node, shift: int, axis: int | None = None) -> Node:
    return _rearranged(a, _one_axis("roll", a, axis), lambda each: np.roll(each, int(shift)))


@_implements(np.repeat)
def _repeat(a: Node, repeats: Any, axis: int | None = None) -> Node:
    return _rearranged(a, _one_axis("repeat", a, axis), lambda each: each.repeat(repeats))


@_implements(np.take)
def _take(a: Any, indices: Any, axis: int | None = None) -> Node:
    axis = _one_axis("take", a := node_of(a), axis)
    if isinstance(indices, Node) and axis == 0:
        return build.lookup(a, indices)
    return build.indexed(a, (*[slice(None)] * axis, indices))


@_implements(np.tile)
def _tile(A: Node, reps: Any) -> Node:  # noqa: N803
    counts = np.atleast_1d(reps).tolist()
    a = build.in_shape(A, (*[1] * (len(counts) - len(A.shape)), *A.shape))
    for axis, count in enumerate(counts, -len(counts)):
        if count != 1:
            a = _rearranged(a, axis, functools.partial(np.tile, reps=count))
    return a


@_implements(np.pad)
def _pad(
    array: Node, pad_width: Any, mode: str = "constant", *, constant_values: float = 0
) -> Node:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise InputError(f"np.pad cannot be traced with mode={mode!r}")
    for axis, widths in enumerate(np.broadcast_to(pad_width, (len(array.shape), 2)).tolist()):
        if any(widths) and mode != "constant":
            array = _rearranged(array, axis, functools.partial(np.pad, pad_width=widths, mode=mode))
        elif any(widths):
            shape = array.shape
            before, after = (
                [build.broadcast(constant_values, (*shape[:axis], n, *shape[axis + 1 :]))]
                if n
                else []
                for n in widths
            )
            array = build.concatenate([*before, array, *after], axis)
    return array
