"""Operations on views of any strides: checks their shapes, and turns them into tasks."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hotloop import _checks as checks
from hotloop._backends import tasks
from hotloop._backends.view import Shape, View
from hotloop._errors import InputError
from hotloop._graph.expr import Expr, sigmoid
from hotloop._graph.formula import IDENTITY, Formula, trace
from hotloop._matrix.queue import Queue

_MOST_MATMUL_SIZE = 2**30


def _sigmoid_derivative(x: Expr) -> Expr:
    """It is even, and for a negative x nothing cancels."""
    lower = sigmoid(-abs(x))
    return lower * (1 - lower)


ADD = trace(lambda a, b: a + b, 2)
SUBTRACT = trace(lambda a, b: a - b, 2)
MULTIPLY = trace(lambda a, b: a * b, 2)
DIVIDE = trace(lambda a, b: a / b, 2)
NEGATE = trace(lambda x: -x, 1)
ABSOLUTE = trace(abs, 1)
SIGMOID = trace(sigmoid, 1)
SIGMOID_DERIVATIVE = trace(_sigmoid_derivative, 1)


def copy(queue: Queue, source: View, out: View) -> None:
    """They have one shape, and do not overlap."""
    if out.size:
        queue.submit(tasks.Copy(source, out))


def copied(queue: Queue, source: View, dtype: np.dtype[Any] | None = None) -> View:
    out = queue.empty(source.shape, dtype or source.dtype)
    copy(queue, source, out)
    return out


def contiguous(queue: Queue, view: View) -> View:
    return view if view.is_contiguous else copied(queue, view)


def assign(queue: Queue, source: View, out: View) -> None:
    """As in NumPy, they may overlap in any way."""
    if not (source.is_same(out) and source.dtype == out.dtype):
        copy(queue, copied(queue, source, out.dtype) if source.overlaps(out) else source, out)


def require_writable(out: View, name: str) -> None:
    if not out.is_writable:
        raise InputError(f"{name} is read-only")
    if out.repeats_elements:
        raise InputError(f"{name} cannot be written, since its elements share memory")


def _check_out(out: View, shape: Shape, inputs: Sequence[View], may_be_input: bool = False) -> None:
    if out.shape != shape:
        raise InputError(f"the result has shape {shape}, but goes to a matrix of shape {out.shape}")
    require_writable(out, "the result's matrix")
    for each in inputs:
        if not (may_be_input and each.is_same(out)) and each.overlaps(out):
            extent = "partly overlaps" if may_be_input else "overlaps"
            raise InputError(f"the result's matrix {extent} an input; use a copy() of the input")


def _produce(queue: Queue, out: View, task_for: Callable[[View], tasks.Task]) -> View:
    """Runs a task that needs a contiguous result."""
    if out.size:
        plain = out if out.is_contiguous else queue.empty(out.shape, out.dtype)
        queue.submit(task_for(plain))
        if plain is not out:
            copy(queue, plain, out)
    return out


def _apart_from(queue: Queue, value: View | float, out: View) -> View | float:
    """A number may be one of the elements that are about to change."""
    if isinstance(value, View) and not value.shape and out.size > 1 and value.overlaps(out):
        return copied(queue, value)
    return value


def fill(queue: Queue, out: View, value: View | float) -> View:
    value = _apart_from(queue, value, out)
    return _produce(queue, out, lambda plain: tasks.Map(IDENTITY, (value,), plain))


def draw(
    queue: Queue, out: View, how: Formula, numbers: tuple[float, ...], seed: int, time: View | None
) -> View:
    return _produce(queue, out, lambda plain: tasks.Draw(how, numbers, seed, time, plain))


def apply(queue: Queue, how: Formula, inputs: Sequence[View | float], out: View | None) -> View:
    """A view of no dimensions stands for a number. At least one input is a view."""
    views = [each for each in inputs if isinstance(each, View)]
    shapes = [view.shape for view in views if view.shape] or [()]
    if shapes[0] != shapes[-1]:
        raise InputError(
            f"the shapes {shapes[0]} and {shapes[-1]} differ; a matrix is never broadcast"
        )
    if out is None:
        out = queue.empty(shapes[0], views[0].dtype)
    else:
        _check_out(out, shapes[0], [view for view in views if view.shape], may_be_input=True)
        inputs = [_apart_from(queue, each, out) for each in inputs]
    plain = tuple([contiguous(queue, x) if isinstance(x, View) else x for x in inputs])
    return _produce(queue, out, lambda result: tasks.Map(how, plain, result))


def transpose(queue: Queue, source: View, out: View | None) -> View:
    if out is None:
        return copied(queue, source.transposed())
    _check_out(out, source.shape[::-1], [source])
    copy(queue, source.transposed(), out)
    return out


def matmul(queue: Queue, a: View, b: View, out: View | None, bias: View | None = None) -> View:
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise InputError(f"a matmul needs two dimensions, not the shapes {a.shape} and {b.shape}")
    if a.shape[1] != b.shape[0]:
        raise InputError(
            f"cannot multiply the shapes {a.shape} and {b.shape}: "
            f"the first has {a.shape[1]:,} columns, and the second {b.shape[0]:,} rows"
        )
    if max(*a.shape, *b.shape) > _MOST_MATMUL_SIZE:
        raise InputError(f"a matmul's matrices have at most {_MOST_MATMUL_SIZE:,} rows or columns")
    shape = (a.shape[0], b.shape[1])
    if out is None:
        out = queue.empty(shape, a.dtype)
    else:
        _check_out(out, shape, [a, b])
    if not a.shape[1]:
        if bias is None:
            return fill(queue, out, 0.0)
        copy(queue, bias.strided(shape, (0, *bias.strides)), out)
        return out
    a, b = (x if x.transposed().is_contiguous else contiguous(queue, x) for x in (a, b))
    bias = bias and contiguous(queue, bias)
    return _produce(queue, out, lambda plain: tasks.Matmul(a, b, bias, plain))


def total(queue: Queue, source: View, axis: object) -> View:
    count = len(source.shape)
    first, stop = 0, count
    if axis is not None:
        if not count:
            raise InputError("a matrix of no dimensions has no axis")
        first = checks.integer("axis", axis, -count, count - 1) % count
        stop = first + 1
    out = queue.empty(source.shape[:first] + source.shape[stop:], source.dtype)
    if not source.size:
        return fill(queue, out, 0.0)
    if len(out.shape) < 2 and not source.is_contiguous and source.transposed().is_contiguous:
        source, first, stop = source.transposed(), count - stop, count - first
    shape = source.shape
    outer, length, inner = map(math.prod, (shape[:first], shape[first:stop], shape[stop:]))
    terms = contiguous(queue, source).reshaped(outer, length, inner)
    queue.submit(tasks.Sum(terms, out.reshaped(outer, inner)))
    return out
