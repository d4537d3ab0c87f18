"""The jobs of dense.cuh."""

import math
from dataclasses import replace

from hotloop._backends.cuda import tiling
from hotloop._backends.cuda.job import Job, job_for
from hotloop._backends.cuda.limits import THREADS, enough_parts
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.gradients import gradient_sink
from hotloop._backends.cuda.lowering.operands import InMemory, row_count
from hotloop._backends.cuda.lowering.pointwise import epilogue_function
from hotloop._backends.cuda.lowering.row_loop import Place, call_with_epilogue, is_by_rows
from hotloop._backends.cuda.rows import flat_width, stride
from hotloop._graph import ops
from hotloop._graph.pointwise import with_bias_in_epilogue

_HEADER = "dense.cuh"
_BIAS_ROWS_A_THREAD = 32


def matmul(context: Context, op: ops.Fused) -> Job:
    producer, epilogue = op.producer, with_bias_in_epilogue(op).epilogue
    assert isinstance(producer, ops.Matmul)
    is_forward, (left, result) = isinstance(producer, ops.Dense), producer.tensors
    columns, tiled_rows = stride(flat_width(result)), context.tiled_matrix_rows(left.rows, 1)
    shape = tiling.MatmulShape(
        tiled_rows,
        columns,
        flat_width(left),
        (True, is_forward),
        can_span_cluster=context.has_gradients and not is_by_rows(epilogue),
    )
    tile, depth = context.choose_tile(shape)
    job = tiled_job(op, _HEADER, tile, shape, depth)
    place, name = tile_place(tile, context.matrix_rows(left.rows), columns), InMemory(context, job)
    operands = row_count(left.rows), name.flattened(left), name.weight(producer.weight)
    sizes = [is_forward, producer.weight.outputs]
    if is_by_rows(epilogue):
        template = [tile, *sizes, result.pixels]
        return call_with_epilogue(
            context, job, place, epilogue, "dense_by_rows", template, "place", *operands
        )
    job.blocks, job.early_reads = place.blocks * tile.cluster, [producer.weight]
    arguments = "block", *operands, epilogue_function(name, epilogue)
    return job.calling("dense", [tile, "kStartsEarly", *sizes], *arguments)


def _gradient_shape(context: Context, op: ops.DenseWeightGradient) -> tiling.MatmulShape:
    rows, columns = context.matrix_rows(op.grad.rows), stride(flat_width(op.input))
    return tiling.MatmulShape(op.grad.width, columns, rows, (False, False), can_be_cut=True)


def _gradient_tile(context: Context, op: ops.DenseWeightGradient) -> tuple[tiling.Tiling, int]:
    """Those that share a step's last launch each plan for their share of the multiprocessors."""
    shape = _gradient_shape(context, op)
    if op not in context.last_gradients or context.wanted_tile:
        return context.choose_tile(shape)
    shapes = [_gradient_shape(context, each) for each in context.last_gradients]
    if any(context.choose_tile(each)[1] < each.depth for each in shapes):  # parts are summed later
        return context.choose_tile(shape)
    share = shape.rows * shape.columns / sum(each.rows * each.columns for each in shapes)
    own = replace(context.limits, multiprocessors=math.ceil(share * context.limits.multiprocessors))
    return tiling.choose(replace(shape, can_be_cut=False), context.unit, own, None)


def weight_gradient(context: Context, op: ops.DenseWeightGradient) -> Job:
    shape, (tile, part_rows) = _gradient_shape(context, op), _gradient_tile(context, op)
    job, parts = tiled_job(op, _HEADER, tile, shape, part_rows), math.ceil(shape.depth / part_rows)
    job.blocks, job.early_reads = parts * tile.tiles(shape), [op.input, op.output.parameter]
    sink, name = gradient_sink(context, job, op, op.output, parts), InMemory(context, job)
    operands = name.flattened(op.input), name(op.grad)
    arguments = "block", row_count(op.grad.rows), job.argument("int", part_rows), *operands, sink
    return job.calling("dense_weight_gradient", [tile, "kStartsEarly"], *arguments)


def bias_gradient(context: Context, op: ops.BiasGradient) -> Job:
    rows, row_vec4s = context.matrix_rows(op.grad.rows), stride(op.grad.width) // 4
    vec4s = min(8, 1 << (row_vec4s - 1).bit_length())
    across = math.ceil(row_vec4s / vec4s)
    most_parts = max(1, 2 * context.limits.multiprocessors // across)
    down = THREADS // vec4s
    most_parts = enough_parts(most_parts, math.ceil(rows / down), "float32")
    part_rows = max(down * _BIAS_ROWS_A_THREAD, math.ceil(rows / most_parts))
    parts = math.ceil(rows / part_rows)
    job = job_for(op, _HEADER, parts * across)
    sink = gradient_sink(context, job, op, op.output, parts)
    arguments = [job.argument("int", part_rows), InMemory(context, job)(op.grad), sink]
    return job.calling("bias_gradient", [vec4s], "block", row_count(op.grad.rows), *arguments)


def tile_place(tile: tiling.Tiling, rows: int, columns: int) -> Place:
    return Place(tile.columns // 4, columns // 4, math.ceil(rows / tile.rows))


def tiled_job(
    op: ops.Op, header: str, tile: tiling.Tiling, shape: tiling.MatmulShape, part_depth: int
) -> Job:
    job = job_for(op, header)
    job.title += f" in {tile.rows}x{tile.columns} tiles"
    job.title += " on warpgroups" * tile.unit.is_warpgroups
    job.title += f", {tile.cluster} blocks each" * (tile.cluster > 1)
    job.tiling, job.shared_bytes, job.cluster = tile, tile.shared_bytes(shape), tile.cluster
    # Any job beside it would have only one block on a multiprocessor too.
    job.blocks_a_multiprocessor, job.runs_alone = tile.blocks_a_multiprocessor, tile.is_alone
    depth = min(part_depth, shape.depth) / tile.cluster
    job.block_cycles = tile.rows * tile.columns * depth / tile.unit.fmas_per_cycle
    return job
