"""The jobs of grid.cuh."""

import math

import numpy as np

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.job import Job, job_for
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.lookup import FixedPointSums
from hotloop._backends.cuda.lowering.operands import InMemory
from hotloop._backends.cuda.lowering.row_loop import loop_over_rows
from hotloop._graph import ops
from hotloop._graph.grid import Grid
from hotloop._graph.values import FrozenArray

_HEADER = "grid.cuh"


def _hash_grid(job: Job, grid: Grid) -> str:
    levels = [
        (int(np.float32(scale).view(np.int32)), 0 if is_hashed else resolution, entries, first)
        for scale, resolution, entries, first, is_hashed in grid.levels
    ]
    orders = sum(order << 4 * axis for axis, order in enumerate(grid.orders))
    template = grid.dimensions, grid.features, grid.table_size, str(grid.smoothstep).lower(), orders
    pointer = job.argument("const int*", FrozenArray(levels, np.int32))
    return f"HashGrid<{', '.join(map(str, template))}>{{{pointer}}}"


def blend(context: Context, op: ops.Fused) -> Job:
    producer, job = op.producer, job_for(op, _HEADER)
    assert isinstance(producer, ops.GridLookup)
    name, grid = InMemory(context, job), producer.grid
    operands = _hash_grid(job, grid), name(producer.points), name.pointer(producer.table)
    blending = emitter.call("blending", [grid.width], *operands)
    return loop_over_rows(context, job, op.epilogue, "grid", blending, 2 << grid.dimensions)


def _headroom(grid: Grid) -> int:
    """The bits by which the magnitudes of a point's weights can add up to more than 1."""
    derived = (axis for axis, order in enumerate(grid.orders) if order)
    return math.ceil(sum(math.log2(2 * sum(map(abs, grid.coefficients(n)))) for n in derived))


def gradient(context: Context, op: ops.GridGradient) -> list[Job]:
    def scale(job: Job, plain: str) -> str:
        headroom = job.argument("int", _headroom(op.grid))
        return emitter.call("with_headroom", [op.grid.dimensions], plain, headroom)

    sums = FixedPointSums(context, op, _HEADER, scale)
    add = sums.adding_job()
    operands = _hash_grid(add, op.grid), *map(InMemory(context, add), (op.points, op.grad))
    add.calling("add_grid_gradients", [], "block", sums.terms, *operands, *sums.arguments(add))
    last, arguments = sums.converting_job()
    last.calling(
        "grid_gradient", [len(op.grid.levels)], "block", _hash_grid(last, op.grid), *arguments
    )
    return [*sums.first_jobs(), add, last]
