"""Resizes images, by the stencils of hotloop/_graph/resampling.py."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hotloop._backends.cpu.addresses import Addresses
from hotloop._backends.cpu.code import INT64, Code, Value
from hotloop._backends.cpu.kernel import Call, Kernel
from hotloop._backends.cpu.pointwise import Pointwise
from hotloop._backends.cpu.sums import RunningSum, is_long
from hotloop._backends.cpu.windows import source_offset
from hotloop._graph import ops

_MOST_UNROLLED_TAPS = 4


@dataclass(frozen=True)
class Resample(Kernel):
    epilogue: Pointwise
    unrolled_taps: tuple[int | None, ...]  # for each axis
    is_long: bool

    def emit(self, code: Code) -> None:
        across = code.argument("x_positions")
        with (
            code.loop(0, code.rows) as row,
            code.loop(0, code.argument("y_positions")) as y,
            code.loop(0, across) as x,
            code.each_vector() as column,
        ):
            image = code.tensor("input", "input_stride") + row * code.argument("input_stride")
            total = RunningSum(code, self.is_long)
            for top, y_weight in _taps(code, "y", y, self.unrolled_taps[0]):
                for left, x_weight in _taps(code, "x", x, self.unrolled_taps[1]):
                    weight = y_weight * x_weight
                    value = image.vector(source_offset(code, top, left) + column)
                    total.add(code.where(weight.equals(0), 0, value * weight))
            self.epilogue.apply(code, row, column, total.value, y * across + x)


def _taps(
    code: Code, axis: str, position: Value, unrolled: int | None
) -> Iterator[tuple[Value, Value]]:
    """Each source of a position along one axis, and its weight."""
    places, weights = code.pointer(f"{axis}_places", INT64), code.pointer(f"{axis}_weights")
    first = position * (count := code.argument(f"{axis}_taps"))
    if unrolled:
        yield from ((places[first + tap], weights[first + tap]) for tap in range(unrolled))
        return
    with code.loop(first, first + count) as index:
        yield places[index], weights[index]


def resample(at: Addresses, op: ops.Resample, epilogue: Pointwise) -> Call:
    arguments = at.input(op.input) | {"x_sources": op.x.sources}
    for name, stencil in (("y", op.y), ("x", op.x)):
        arguments |= {
            f"{name}_positions": stencil.positions,
            f"{name}_taps": stencil.taps,
            f"{name}_places": np.ascontiguousarray(stencil.places, np.int64),
            f"{name}_weights": stencil.weights.array.astype(at.storage.parameters.dtype),
        }
    unrolled = tuple(s.taps if s.taps <= _MOST_UNROLLED_TAPS else None for s in (op.y, op.x))
    return Resample(epilogue, unrolled, is_long(op.y.taps * op.x.taps, at.plan.target)), arguments
