"""Calls on one small batch, as in a loop of the user's own: planned once for each kind of arrays.

The full checks see the first batch of a kind. Later ones get quick checks, which only say that all
is well. After anything else the caller takes its full path, which has the last word.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from hotloop._backends.interface import NO_SETTINGS, Feed, Settings
from hotloop._backends.launcher import Outcome, Port
from hotloop._backends.view import View
from hotloop._graph.lowering.lowering import Source
from hotloop._graph.ops import ALIGNMENT
from hotloop._model import arrays, rounding
from hotloop._model.arrays import Array
from hotloop._model.engine import Compiled, Engine
from hotloop._model.examples import scalings_of
from hotloop._model.steps import STAGE, Variant

Given = Array | View
T = TypeVar("T")
# Beyond this, a copy takes longer than the planning that it saves.
_MOST_COPIED_BYTES = 1 << 20
_KEPT_SHAPES = 1024
_STORE: Callable[..., None] = operator.setitem
_QUIET_STORE = np.errstate(all="ignore")(_STORE)


class Intake(NamedTuple):
    """How an array gets to its port. `is_sound` looks at the digits that the copy would lose."""

    port: Port
    is_sound: Callable[[Array], bool] | None = None


class SmallCall:
    """It takes any of `rows`. The first of its ports are the `intakes`, in the order of `given`."""

    def __init__(
        self,
        engine: Engine,
        compiled: Compiled,
        rows: range,
        given: Sequence[Given],
        intakes: Sequence[Intake],
    ) -> None:
        self.step, self.program, self.rows = compiled.step, compiled.program, rows
        self.launcher = self.program.launcher(STAGE, rows[-1], [each.port for each in intakes])
        self._copies = [
            (
                index,
                staged.reshape(rows[-1], *given[index].shape[1:]),
                _QUIET_STORE if is_narrowed(given[index].dtype, port.dtype) else _STORE,
                is_sound,
            )
            for index, (port, is_sound) in enumerate(intakes)
            if (staged := self.launcher.arrays[index]) is not None and not port.is_result
        ]
        self.configure(engine.seed, NO_SETTINGS)

    def configure(self, seed: int, settings: Settings) -> None:
        feed = Feed({}, 1, 1, seed, settings=settings)
        record, self._rate_tables = self.program.records([feed])
        self.launcher.configure(record)

    def run(self, rows: int, given: Sequence[Any]) -> Outcome:
        first = slice(rows)
        for index, staged, store, is_sound in self._copies:
            if is_sound and not is_sound(given[index]):
                return Outcome.REFUSED
            store(staged, first, given[index])
        return self.launcher.launch(rows, given)


def is_narrowed(dtype: np.dtype[Any], real: np.dtype[Any]) -> bool:
    return dtype.kind == "f" and dtype.itemsize > real.itemsize


def as_given(engine: Engine, name: str, value: Any) -> Any:
    """A plain NumPy array, unless it lies on the device. A full path need not convert it again."""
    if type(value) is np.ndarray and value.dtype.kind in "buif":
        return value
    return value if engine.backend.holds(value) else arrays.numeric(name, value)


def planned(
    engine: Engine, purpose: str, values: Sequence[Any], plan: Callable[..., T | None], *more: Any
) -> tuple[T | None, list[Given]]:
    """What `plan(engine, given, *more)` has made for such arrays, or None if they do not suit.

    That has the `rows` that it takes, and serves all arrays that differ only in those.
    """
    given: list[Given] = []
    key: tuple[Any, ...] = (purpose,)
    for value in values:
        if type(value) is np.ndarray:
            key += value.shape, value.dtype
        elif value := engine.backend.glance(value):
            key += value.shape, (value.dtype, value.address % ALIGNMENT == 0)
        else:
            return None, []
        given.append(value)
    try:
        return engine.small_calls.by_last_use[key], given
    except KeyError:
        pass
    found, kept = None, engine.small_calls
    if engine.backend.has_launchers and (rows := _rows_of_small(given)):
        kind = purpose, (rows - 1).bit_length(), *(shape[1:] for shape in key[1::2]), *key[2::2]
        if (found := kept.by_last_use.get(kind)) is None or rows not in found.rows:
            found = plan(engine, given, *more)
            kept.by_last_use[kind] = found
    kept.trim(lambda calls: len(calls) < _KEPT_SHAPES)
    kept.by_last_use[key] = found
    return found, given


def _rows_of_small(given: Sequence[Given]) -> int:
    """0 unless they have the same rows, and are small enough for their checks to be run twice."""
    least_bytes = sum(each.size for each in given if isinstance(each, np.ndarray))
    if len({each.shape[:1] for each in given}) > 1 or least_bytes > _MOST_COPIED_BYTES:
        return 0
    return given[0].shape[0] if given[0].shape else 0


def shared_rows(rows: int, capacity_for: Callable[[int], int]) -> range:
    """The row counts around this one that the same program runs as one batch."""
    most = 1 << (rows - 1).bit_length()
    if capacity_for(most // 2 + 1) == capacity_for(most) >= most:
        return range(most // 2 + 1, most + 1)
    return range(rows, rows + (capacity_for(rows) >= rows))


def port_for(source: str, array: Given, real: np.dtype[Any], bounds: Array | None) -> Port | None:
    """Bytes stay bytes, unless they are targets. None if that leaves them unchecked or unread."""
    is_bytes = source.startswith("x") and array.dtype in (np.uint8, np.bool_)
    dtype, width = np.dtype(np.uint8) if is_bytes else real, math.prod(array.shape[1:])
    if is_bytes and bounds is not None and bounds[2].any():
        return None
    port = Port(source, width, dtype, False, None if is_bytes else bounds, isinstance(array, View))
    if not isinstance(array, View):
        return port
    if (is_bytes or array.dtype == real) and array.address % ALIGNMENT == 0:
        return port
    return None if is_bytes else port._replace(copied_from=array.dtype)


def are_small(rows: range, ports: Sequence[Port]) -> bool:
    copied = (port for port in ports if port.copied_from is not None or not port.is_placed)
    row_bytes = sum(port.width * port.dtype.itemsize for port in copied)
    return bool(rows) and rows[-1] * row_bytes <= _MOST_COPIED_BYTES


def variant_of(ports: Sequence[Port]) -> Variant:
    read = (port for port in ports if not port.is_result)
    return Variant(
        tuple(Source(p.source, "uint8" if p.dtype == np.uint8 else "real") for p in read)
    )


def new_bounds(width: int, low: float, high: float, is_whole: bool, real: np.dtype[Any]) -> Array:
    return np.repeat(np.array([[low], [high], [is_whole]], real), width, axis=1)


def with_ids(bounds: Array, counts: Array | None) -> Array:
    """`counts` has for each column the number of its ids, or infinity if it holds none."""
    if counts is not None:
        columns = np.isfinite(counts)
        bounds[0, columns], bounds[2, columns] = 0, 1
        bounds[1, columns] = np.minimum(bounds[1, columns], counts[columns] - 1)
    return bounds


def may_lose_inputs(engine: Engine, given: Sequence[Given]) -> bool:
    """Whether `rounding.check_inputs` would have to look at their values."""
    network, real = engine.network, engine.backend.real
    return any(
        scaling and rounding.may_lose_inputs(array.dtype, scaling.mean, scaling.std, real)
        for array, scaling in zip(given, scalings_of(network, network.forward[False]), strict=True)
    )
