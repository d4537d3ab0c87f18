"""Walks over the taps of windows, for convolutions and poolings.

A table for each axis gives every position's taps that lie inside the image. So nothing is spent on
padding, nor on the gaps that a stride leaves in an input gradient.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from hotloop._backends.cpu.code import INT64, Code, Pointer, Value
from hotloop._backends.cpu.kernel import Arguments
from hotloop._graph.window import Axis, Window

_COUNT, _FIRST_SOURCE, _FIRST_TAP = range(3)
_ENTRY = 3


def walk_arguments(window: Window, is_gradient: bool) -> Arguments:
    """For a walk over the windows; or, for a gradient, over the pixels that they cover."""
    arguments: Arguments = {}
    for name, axis in (("y", window.y), ("x", window.x)):
        arguments |= {f"{name}_{key}": value for key, value in _walk(axis, is_gradient).items()}
    return arguments


def _walk(axis: Axis, is_gradient: bool) -> Arguments:
    positions, sources = (axis.size, axis.outputs) if is_gradient else (axis.outputs, axis.size)
    table = np.zeros((positions, _ENTRY), np.int64)
    for tap in reversed(range(axis.kernel)):
        outputs = np.array(axis.outputs_inside(tap), np.int64)
        places = axis.place(0, tap) + outputs * axis.stride
        at, source = (places, outputs) if is_gradient else (outputs, places)
        table[at, _COUNT] += 1
        table[at, _FIRST_SOURCE], table[at, _FIRST_TAP] = source, tap
    common = math.gcd(axis.stride, axis.dilation)
    return {
        "table": table,
        "positions": positions,
        "sources": sources,
        "kernel": axis.kernel,
        "source_step": -axis.dilation // common if is_gradient else axis.dilation,
        "tap_step": axis.stride // common if is_gradient else 1,
    }


class Position:
    """A pixel of the result."""

    def __init__(self, code: Code, y: Value, x: Value) -> None:
        self._code = code
        self.y, self.x = y, x
        self.pixel = y * code.argument("x_positions") + x
        self._entries = {
            name: _entry(code.pointer(f"{name}_table", INT64) + index * _ENTRY)
            for name, index in (("y", y), ("x", x))
        }

    @property
    def first_tap(self) -> Value:
        y, x = self._entries.values()
        return y[_FIRST_TAP] * self._code.argument("x_kernel") + x[_FIRST_TAP]

    @contextmanager
    def each_tap(self) -> Iterator[tuple[Value, Value, Value]]:
        """The y and the x of each pixel that this one is made from, and the tap between them."""
        with self._along("y") as (y, down), self._along("x") as (x, across):
            yield y, x, down * self._code.argument("x_kernel") + across

    @contextmanager
    def _along(self, name: str) -> Iterator[tuple[Value, Value]]:
        code, (count, source, tap) = self._code, self._entries[name]
        with code.loop(0, count) as index:
            yield (
                source + index * code.argument(f"{name}_source_step"),
                tap + index * code.argument(f"{name}_tap_step"),
            )


def _entry(pointer: Pointer) -> list[Value]:
    return [pointer[index] for index in range(_ENTRY)]


@contextmanager
def each_position(code: Code) -> Iterator[Position]:
    with (
        code.loop(0, code.argument("y_positions")) as y,
        code.loop(0, code.argument("x_positions")) as x,
    ):
        yield Position(code, y, x)


def source_offset(code: Code, y: Value, x: Value) -> Value:
    """Of a pixel, within an image of the argument `input`."""
    return (y * code.argument("x_sources") + x) * code.argument("input_line")
