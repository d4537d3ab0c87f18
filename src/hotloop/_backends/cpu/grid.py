"""A hash grid's look-up, and its table's gradient. Each lane has a column, and so its own level."""

import functools
import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from hotloop._backends.cpu.code import FLOAT64, INT32, INT64, Code, Value
from hotloop._backends.cpu.kernel import Arguments, Kernel
from hotloop._backends.cpu.pointwise import Pointwise
from hotloop._backends.cpu.sums import accumulates
from hotloop._graph.grid import PRIMES, Grid


def without_levels(grid: Grid) -> Grid:
    """What a kernel's code depends on."""
    return replace(grid, scales=())


def by_column(grid: Grid, lanes: int) -> Arguments:
    """The levels. A vector may start at any column, and past the last it finds the first's."""
    columns = np.pad(np.arange(grid.width), (0, 2 * lanes))
    scale, resolution, entries, first, is_hashed = (
        np.array(values)[columns // grid.features] for values in zip(*grid.levels, strict=True)
    )
    return {
        "scales": scale.astype(np.float64),
        "resolutions": np.where(is_hashed, 0, resolution).astype(np.int32),
        "entries": entries.astype(np.int32),
        "starts": (first * grid.features + columns % grid.features).astype(np.int32),
    }


def _corners(
    code: Code, grid: Grid, row: Value, pixel: Value, column: Value
) -> Iterator[tuple[Value, Value]]:
    """Each corner's offsets in the table, and its weights, as `_graph.grid.corners` has them."""
    scale = code.pointer("scales", FLOAT64).vector(column)
    resolution, entries, start = (
        code.pointer(name, INT32).vector(column) for name in ("resolutions", "entries", "starts")
    )
    is_hashed = resolution.equals(0)
    point = code.tensor("input", "input_stride") + (
        row * code.argument("input_stride") + pixel * code.argument("input_pixel_stride")
    )
    axes, stride = [], code.constant(1, INT32, code.lanes)
    for axis, order in enumerate(grid.orders):
        x = point[axis]
        clamped = code.where(x >= 0, code.where(x <= 1, x, 1), 0)
        # In float32, a fine level's position would keep few digits of its fraction.
        position = scale * clamped.to_float(FLOAT64) + 0.5
        cell = position.cast("fptosi", INT32)
        fraction = (position - cell.cast("sitofp", FLOAT64)).to_float(code.real)
        factor = code.where(x.is_nan(), x, 1)
        for _ in range(order):
            factor *= code.where(x.equals(clamped), scale.to_float(code.real), 0)
        step = code.where(is_hashed, PRIMES[axis], stride)
        weights = [factor * weight for weight in grid.weights(axis, fraction)]
        axes.append(list(zip(weights, [cell * step, (cell + 1) * step], strict=True)))
        stride *= resolution
    for corner in itertools.product(*axes):
        factors, parts = zip(*corner, strict=True)
        plain = functools.reduce(operator.add, parts)
        # The corners past the far edge wrap round, at most once unless the table is tiny.
        plain = plain % entries if grid.table_size < 8 else plain
        plain -= code.where(plain >= entries, entries, 0)
        entry = code.where(
            is_hashed, functools.reduce(operator.xor, parts) % grid.table_size, plain
        )
        yield (
            (entry * grid.features + start).cast("sext", INT64),
            functools.reduce(operator.mul, factors),
        )


@dataclass(frozen=True)
class GridLookup(Kernel):
    grid: Grid
    epilogue: Pointwise

    def emit(self, code: Code) -> None:
        table = code.pointer("weight")
        with code.each_pixel() as (row, pixel), code.each_vector() as column:
            corners, inside = _corners(code, self.grid, row, pixel, column), code.inside(column)
            terms = (table.gathered(offsets, inside) * weight for offsets, weight in corners)
            self.epilogue.apply(code, row, column, functools.reduce(operator.add, terms), pixel)


@dataclass(frozen=True)
class GridGradient(Kernel):
    """Of the columns from `first` to `width`, whose levels lie from `start` to `stop` in the table.

    No two lanes share an offset, since they differ in their level or their feature.
    """

    grid: Grid
    is_long: bool

    def emit(self, code: Code) -> None:
        gradients = code.pointer("gradients")
        sums = code.pointer("totals", FLOAT64) if self.is_long else gradients
        start, stop = code.argument("start"), code.argument("stop")
        with code.when(accumulates(code) ^ 1), code.loop(start, stop) as offset:
            gradients[offset] = code.constant(0, code.real)
            sums[offset] = code.constant(0, sums.element)
        with (
            code.each_pixel() as (row, pixel),
            code.loop(code.argument("first"), code.argument("width"), code.lanes) as column,
        ):
            inside = code.inside(column)
            grad = (code.tensor("grad") + (code.pixel_offset(row, pixel) + column)).masked_vector(
                inside
            )
            for offsets, weight in _corners(code, self.grid, row, pixel, column):
                total = sums.gathered(offsets, inside) + (grad * weight).to_float(sums.element)
                sums.scatter(offsets, total, inside)
                if self.is_long:
                    gradients.scatter(offsets, total.to_float(code.real), inside)
