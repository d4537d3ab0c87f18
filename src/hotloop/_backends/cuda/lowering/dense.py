"""The jobs of dense.cuh."""

import math
from functools import partial

from hotloop._backends.cuda import tiling
from hotloop._backends.cuda.job import SMALL_JOBS, Job, Scratch
from hotloop._backends.cuda.limits import THREADS, enough_parts, most_terms
from hotloop._backends.cuda.lowering.context import Context, done_with, flat_width, job_for, stride
from hotloop._backends.cuda.lowering.pointwise import epilogue_function
from hotloop._backends.cuda.lowering.row_loop import Place, call_with_epilogue
from hotloop._backends.cuda.lowering.step import gradient_sink
from hotloop._graph import ops
from hotloop._graph.values import Gradient

_HEADER = "dense.cuh"
_BIAS_ROWS_A_THREAD = 32


def matmul(context: Context, op: ops.Fused) -> list[Job]:
    producer = op.producer
    assert isinstance(producer, ops.Matmul)
    is_forward, (left, result) = isinstance(producer, ops.Dense), producer.tensors
    columns = stride(flat_width(result))
    shape = tiling.MatmulShape(context.tiled_rows, columns, flat_width(left), (True, is_forward))
    tile, depth = context.choose_tile(shape)
    job = tiled_job(op, _HEADER, tile, shape, depth)
    place = tile_place(tile, context.capacity, columns)
    if not is_forward:
        job.writes.append(done_with(producer.weight))
    operands = "rows", context.flattened(job, left), context.weight(job, producer.weight)
    sizes = [is_forward, producer.weight.shape[0]]
    if not op.epilogue.is_plain:
        function, template = "dense_by_rows", [tile, *sizes, result.pixels]
        return [
            call_with_epilogue(
                context, job, place, op.epilogue, function, template, "place", *operands
            )
        ]
    job.blocks, job.early_reads = place.blocks, [producer.weight]
    epilogue = epilogue_function(partial(context.operand, job), op.epilogue)
    return [job.calling("dense", [tile, "kStartsEarly", *sizes], "block", *operands, epilogue)]


def weight_gradient(context: Context, op: ops.DenseWeightGradient) -> list[Job]:
    shape = tiling.MatmulShape(
        op.grad.width,
        stride(flat_width(op.input)),
        context.capacity,
        (False, False),
        can_be_cut=True,
    )
    tile, part_rows = context.choose_tile(shape)
    job = tiled_job(op, _HEADER, tile, shape, part_rows)
    parts = math.ceil(context.capacity / part_rows)
    job.blocks, job.early_reads = parts * tile.tiles(shape), [op.input, op.output.parameter]
    sink, summing = in_parts(context, job, op.output, parts)
    operands = context.flattened(job, op.input), context.operand(job, op.grad)
    arguments = "block", "rows", job.argument("int", part_rows), *operands, sink
    return [job.calling("dense_weight_gradient", [tile, "kStartsEarly"], *arguments), *summing]


def bias_gradient(context: Context, op: ops.BiasGradient) -> list[Job]:
    row_vec4s = stride(op.grad.width) // 4
    vec4s = min(8, 1 << (row_vec4s - 1).bit_length())
    across = math.ceil(row_vec4s / vec4s)
    most_parts = max(1, 2 * context.limits.multiprocessors // across)
    down = THREADS // vec4s
    most_parts = enough_parts(most_parts, math.ceil(context.capacity / down), "float32")
    part_rows = max(down * _BIAS_ROWS_A_THREAD, math.ceil(context.capacity / most_parts))
    parts = math.ceil(context.capacity / part_rows)
    job = job_for(op, _HEADER, parts * across)
    sink, summing = in_parts(context, job, op.output, parts)
    arguments = [job.argument("int", part_rows), context.operand(job, op.grad), sink]
    return [job.calling("bias_gradient", [vec4s], "block", "rows", *arguments), *summing]


def tile_place(tile: tiling.Tiling, rows: int, columns: int) -> Place:
    return Place(tile.columns // 4, columns // 4, math.ceil(rows / tile.rows))


def tiled_job(
    op: ops.Op, header: str, tile: tiling.Tiling, shape: tiling.MatmulShape, part_depth: int
) -> Job:
    job = job_for(op, header)
    job.title += f" in {tile.rows}x{tile.columns} tiles"
    job.title += " on warpgroups" * tile.unit.is_warpgroups
    job.shared_bytes = tile.shared_bytes(shape)
    # Any job beside it would have only one block on a multiprocessor too.
    job.blocks_a_multiprocessor, job.runs_alone = tile.blocks_a_multiprocessor, tile.is_alone
    job.block_cycles = (
        tile.rows * tile.columns * min(part_depth, shape.depth) / tile.unit.fmas_per_cycle
    )
    return job


def in_parts(context: Context, job: Job, gradient: Gradient, parts: int) -> tuple[str, list[Job]]:
    """Where `job` puts its gradient, and the job that sums the parts if it is needed."""
    if parts == 1:
        return gradient_sink(context, job, gradient), []
    copies, total = sum_parts(context, job, gradient, parts)
    return f"storing_sink({copies})", [total]


def sum_parts(context: Context, job: Job, gradient: Gradient, parts: int) -> tuple[str, Job]:
    """Where `job` writes its copies of a gradient, and the job that sums them."""
    size = context.layout.placements[gradient.parameter].size
    copies = Scratch(parts * size * context.unit.sum_itemsize)
    job.writes = [*(value for value in job.writes if value != gradient), copies]
    vec4s = 8 if parts > 32 else 64
    most_vec4s = THREADS // math.ceil(parts / most_terms("float32"))  # the rest share the parts
    while 2 * vec4s <= most_vec4s and size // (8 * vec4s) >= 2 * context.limits.multiprocessors:
        vec4s *= 2
    title, blocks = f"SumParts({gradient.parameter.name})", math.ceil(size / (4 * vec4s))
    total = Job(
        title,
        _HEADER,
        blocks,
        blocks_a_multiprocessor=SMALL_JOBS,
        reads=[copies],
        writes=[gradient],
    )
    arguments = [
        total.argument("Real*", copies),
        total.argument("int", parts),
        total.argument("int64", size),
        gradient_sink(context, total, gradient),
    ]
    return job.argument("Real*", copies), total.calling("sum_parts", [vec4s], "block", *arguments)
