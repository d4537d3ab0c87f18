"""The calls of matmul.cuh."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from hotloop._backends import tasks
from hotloop._backends.cuda import tiling
from hotloop._backends.cuda.limits import THREADS, WARP, Limits
from hotloop._backends.cuda.matrix.call import Call, null
from hotloop._backends.cuda.matrix.elements import sum_calls
from hotloop._backends.view import View
from hotloop._graph.ops import ALIGNMENT

_HEADER = "matmul.cuh"
# Few tiles, fitted to any depth: so all sizes together need only a few kernels.
_TILES = ("32x32", "64x64", "128x128")
_ANY_DEPTH = 1 << 20
_PEAK_STEPS = 8192
_PEAK_BLOCKS_A_MULTIPROCESSOR = 4


def _shape(task: tasks.Matmul) -> tiling.MatmulShape:
    contiguous = task.a.is_contiguous, not task.b.is_contiguous
    (rows, depth), columns = task.a.shape, task.b.shape[1]
    return tiling.MatmulShape(rows, columns, depth, contiguous, can_be_cut=True)


@functools.lru_cache(maxsize=4096)
def _choose(
    shape: tiling.MatmulShape, dtype: np.dtype[Any], limits: Limits, setting: tasks.Setting | None
) -> tuple[tiling.Tiling, int]:
    unit, any_depth = tiling.unit_for(dtype.name, limits), replace(shape, depth=_ANY_DEPTH)
    if setting:
        tilings = [tiling.variant(setting, any_depth, unit, limits)]
    else:
        shapes = [tiling.TILES[name] for name in _TILES]
        tilings = tiling.fitting(shapes, any_depth, unit, limits, may_run_alone=True)
    return tiling.fastest(tilings, shape, limits)


def matmul_calls(
    task: tasks.Matmul, scratch: tasks.Scratch, limits: Limits, setting: tasks.Setting | None
) -> list[Call]:
    (a, b, bias, out), shape = task, _shape(task)
    tile, part_depth = _choose(shape, out.dtype, limits, setting)
    parts = -(-shape.depth // part_depth)
    results = scratch((1, parts, out.size)) if parts > 1 else out
    template = tile, not a.is_contiguous, not b.is_contiguous, _is_aligned(a) and _is_aligned(b)
    sizes = shape.rows, shape.columns, shape.depth, part_depth
    call = Call(
        _HEADER,
        "matmul",
        template,
        out.dtype,
        (a, b, bias or null(out.dtype), results, *sizes),
        parts * tile.tiles(shape),
        tile.shared_bytes(shape),
        blocks_a_multiprocessor=tile.blocks_a_multiprocessor,
    )
    return [call, *(sum_calls(tasks.Sum(results, out), scratch) if parts > 1 else [])]


def _is_aligned(matrix: View) -> bool:
    row_bytes = matrix.shape[matrix.is_contiguous] * matrix.dtype.itemsize
    return (matrix.address | row_bytes) % ALIGNMENT == 0


def matmul_variants(task: tasks.Matmul, limits: Limits) -> tasks.Variants:
    return tiling.variants(_choose(_shape(task), task.out.dtype, limits, None)[0])


def peak_call(sink: View, limits: Limits) -> tuple[Call, int]:
    """And its arithmetic. `sink` has an element for each thread of a block."""
    on_tensor_unit = sink.dtype == np.float64 and limits.has_tensor_unit
    blocks = _PEAK_BLOCKS_A_MULTIPROCESSOR * limits.multiprocessors
    instructions = blocks * THREADS // WARP * _PEAK_STEPS * 16
    arguments = sink, _PEAK_STEPS
    call = Call(_HEADER, "multiply_in_registers", (on_tensor_unit,), sink.dtype, arguments, blocks)
    return call, 2 * instructions * (16 * 8 * 4 if on_tensor_unit else WARP)
