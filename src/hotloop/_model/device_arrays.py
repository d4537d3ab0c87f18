"""Other libraries' arrays on the model's GPU: converted and checked there.

A check on the device only says that all is well. Otherwise the host's check has the last word, and
names the fault.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from hotloop._backends import tasks
from hotloop._backends.memory import Buffer
from hotloop._backends.view import MOST_DIMENSIONS, View, copy_axes
from hotloop._errors import InputError
from hotloop._foreign_arrays import resolved
from hotloop._graph.expr import floor, where
from hotloop._graph.formula import Formula, trace
from hotloop._graph.ops import ALIGNMENT
from hotloop._model import arrays, rounding
from hotloop._model.arrays import Examples, Real
from hotloop._model.comparison import RowShape
from hotloop._model.engine import Engine
from hotloop.losses import Loss

_IS_NO_LABEL = trace(lambda y, largest, whole: (y < 0) + (y > largest) + whole * (floor(y) < y), 3)
_IS_FAR_FROM_ZERO = trace(lambda value: where(abs(value) < rounding.FAR_FROM_ZERO, 0, 1), 1)


def inputs(engine: Engine, name: str, x: Any, shape: RowShape) -> Buffer | None:
    """None for host data."""
    if (view := _borrowed(engine, name, x)) is None:
        return None
    arrays.check_input_shape(name, view.shape, shape)
    if view.is_contiguous and view.dtype in (np.uint8, np.bool_):
        return view.buffer.view(view.shape, np.uint8)
    is_ready = view.is_contiguous and view.dtype == engine.backend.real
    return view.buffer if is_ready else _converted(engine, name, view)


def results(engine: Engine, out: Any) -> Buffer | None:
    if (view := engine.backend.borrow("out", out)) is None:
        return None
    arrays.require_real("out", view.dtype)
    if not view.is_contiguous:
        raise InputError("out is on the GPU and not contiguous")
    if not view.is_writable:
        raise InputError("out is read-only")
    return view.buffer


def require_finite(engine: Engine, name: str, values: Buffer) -> None:
    if values.dtype == engine.backend.real and not math.isfinite(_sum(engine, values)):
        arrays.require_finite(name, engine.backend.download(values))


def is_surely_finite(engine: Engine, result: Any) -> bool:
    """Of a model's result, on the host or in the caller's `out` on the device."""
    if engine.backend.holds(result) and (values := results(engine, result)):
        return not values.nbytes or math.isfinite(_sum(engine, values))
    return bool(np.isfinite(np.asarray(result)).all())


def valid_targets(
    engine: Engine,
    name: str,
    y: Any,
    rows: int,
    shape: RowShape,
    rule: tuple[Loss, RowShape] | None,
) -> Buffer | None:
    """None for host data, and for whatever the host must look at, as `arrays.targets` does."""
    real, view = engine.backend.real, _borrowed(engine, name, y)
    if (
        view is None
        or (rule and rule[0]._weighs_rows)
        or not arrays.has_rows_of(view.shape, rows, shape)
    ):
        return None
    is_ready = view.is_contiguous and view.dtype == real and view.address % ALIGNMENT == 0
    targets = view.buffer if is_ready else _converted(engine, name, view)
    if not math.isfinite(_sum(engine, targets)):
        return None
    if rule and (labels := rule[0]._target_rule):
        bounds = float(labels.largest(rule[0]._class_count(rule[1]))), float(labels.is_whole)
        if _any(engine, name, _IS_NO_LABEL, targets, *bounds):
            return None
    elif rounding.may_round(view.dtype, real) and _any(engine, name, _IS_FAR_FROM_ZERO, targets):
        return None
    return targets


def copied(engine: Engine, examples: Examples) -> Examples:
    """Out of the caller's reach, on the host and on the device."""
    backend, placed = engine.backend, {}
    for source, buffer in examples.placed.items():
        if buffer.dtype == backend.real:
            placed[source] = _converted(engine, "a copy of the data", View.of_buffer(buffer))
        else:  # bytes, which the copy kernel cannot write
            placed[source] = backend.place(backend.download(buffer))
    return replace(examples.copy(), placed=placed)


def _any(engine: Engine, name: str, test: Formula, values: Buffer, *numbers: float) -> bool:
    flags = _allocate(engine, name, values.shape)
    _run(engine, tasks.Map(test, (View.of_buffer(values), *numbers), flags))
    return bool(_sum(engine, flags.buffer))


def _borrowed(engine: Engine, name: str, array: Any) -> View | None:
    view = engine.backend.borrow(name, resolved(array))
    if view is not None:
        arrays.require_real(name, view.dtype)
    return view


def may_round(engine: Engine, name: str, array: Any) -> bool:
    """Whether it is on the device, with more digits than the model's type."""
    view = _borrowed(engine, name, array)
    return view is not None and rounding.may_round(view.dtype, engine.backend.real)


def on_host(engine: Engine, name: str, array: Any) -> Any:
    """With all the digits that the host's checks and scores need."""
    if (view := _borrowed(engine, name, array)) is None:
        return array
    if not rounding.may_round(view.dtype, engine.backend.real):
        return engine.backend.download(_converted(engine, name, view))
    is_ready = view.is_contiguous and view.size
    return engine.backend.download(
        view.buffer if is_ready else _converted(engine, name, view, np.dtype(np.float64))
    )


def _converted(engine: Engine, name: str, view: View, real: Real | None = None) -> Buffer:
    """A contiguous copy, by default in the model's float type."""
    out = _allocate(engine, name, view.shape, real)
    if len(copy_axes(view, out)[0]) > MOST_DIMENSIONS:
        raise InputError(f"{name} has too many axes with gaps between; make a contiguous copy")
    if view.size:
        _run(engine, tasks.Copy(view, out))
    return out.buffer


def _sum(engine: Engine, values: Buffer) -> float:
    total = _allocate(engine, "a sum", (1, 1))
    _run(engine, tasks.Sum(View.of_buffer(values).reshaped(1, math.prod(values.shape), 1), total))
    return float(engine.backend.download(total.buffer).item())


def _allocate(engine: Engine, name: str, shape: tuple[int, ...], real: Real | None = None) -> View:
    real = engine.backend.real if real is None else real
    engine.backend.require_memory(math.prod(shape) * real.itemsize, f"{name} as {real}")
    return View.of_buffer(engine.backend.allocate(shape, real))


def _run(engine: Engine, task: tasks.Task) -> None:
    held: list[View] = []  # until the steps are queued

    def scratch(shape: tuple[int, ...]) -> View:
        held.append(_allocate(engine, "a sum", shape))
        return held[-1]

    engine.operations.run(engine.operations.prepare(task, scratch, None))
