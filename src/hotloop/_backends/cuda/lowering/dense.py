"""The jobs of dense.cuh."""

import math
from functools import partial

from hotloop._backends.cuda import tiling
from hotloop._backends.cuda.job import SMALL_JOBS, Job, Scratch, Stored
from hotloop._backends.cuda.limits import THREADS
from hotloop._backends.cuda.lowering.context import Context, done_with, job_for, stride
from hotloop._backends.cuda.lowering.pointwise import epilogue_function
from hotloop._backends.cuda.lowering.step import updating_sink
from hotloop._graph import ops
from hotloop._graph.values import Gradient

_HEADER = "dense.cuh"
_BIAS_ROWS_A_THREAD = 32


def product(context: Context, op: ops.Fused) -> list[Job]:
    producer = op.producer
    assert not isinstance(producer, ops.Gather)
    is_forward = isinstance(producer, ops.Dense)
    left = producer.tensors[0]
    shape = tiling.Product(
        context.tiled_rows, stride(producer.output.width), left.width, (True, is_forward)
    )
    tile, _ = tiling.choose(shape, context.unit, context.limits)
    blocks = math.ceil(context.capacity / tile.rows) * math.ceil(shape.columns / tile.columns)
    job = _tiled_job(op, tile, shape, blocks)
    job.early_reads = [producer.weight]
    if not is_forward:
        job.writes.append(done_with(producer.weight))
    arguments = [
        context.operand(job, left),
        context.weight(job, producer.weight),
        epilogue_function(partial(context.operand, job), op.epilogue),
    ]
    return [
        job.calling(
            "dense",
            [tile, "kStartsEarly", is_forward, producer.weight.shape[0]],
            "block",
            "rows",
            *arguments,
        )
    ]


def weight_gradient(context: Context, op: ops.DenseWeightGradient) -> list[Job]:
    shape = tiling.Product(
        op.error.width, stride(op.input.width), context.capacity, (False, False), can_be_cut=True
    )
    tile, part_rows = tiling.choose(shape, context.unit, context.limits)
    parts = math.ceil(context.capacity / part_rows)
    job = _tiled_job(op, tile, shape, parts * tile.tiles(shape))
    job.early_reads = [op.input, op.output.parameter]
    sink, summing = _in_parts(context, job, op.output, parts)
    arguments = [job.argument("int", part_rows), *context.operands(job, op.input, op.error), sink]
    return [
        job.calling("dense_weight_gradient", [tile, "kStartsEarly"], "block", "rows", *arguments),
        *summing,
    ]


def bias_gradient(context: Context, op: ops.BiasGradient) -> list[Job]:
    row_quads = stride(op.error.width) // 4
    quads = min(8, 1 << (row_quads - 1).bit_length())
    across = math.ceil(row_quads / quads)
    most_parts = max(1, 2 * context.limits.multiprocessors // across)
    part_rows = max(
        THREADS // quads * _BIAS_ROWS_A_THREAD, math.ceil(context.capacity / most_parts)
    )
    parts = math.ceil(context.capacity / part_rows)
    job = job_for(op, _HEADER, parts * across)
    sink, summing = _in_parts(context, job, op.output, parts)
    arguments = [job.argument("int", part_rows), context.operand(job, op.error), sink]
    return [job.calling("bias_gradient", [quads], "block", "rows", *arguments), *summing]


def _tiled_job(op: ops.Op, tile: tiling.Tiling, shape: tiling.Product, blocks: int) -> Job:
    job = job_for(op, _HEADER, blocks)
    job.title += f" in {tile.rows}x{tile.columns} tiles"
    job.shared_bytes = tile.shared_bytes(shape)
    return job


def _in_parts(context: Context, job: Job, gradient: Gradient, parts: int) -> tuple[str, list[Job]]:
    """Where `job` puts its gradient, and the job that sums the parts if it is needed."""
    if parts == 1:
        return _sink(context, job, gradient), []
    copies, total = sum_parts(context, job, gradient, parts)
    return f"storing_sink({copies})", [total]


def sum_parts(context: Context, job: Job, gradient: Gradient, parts: int) -> tuple[str, Job]:
    """Where `job` writes its copies of a gradient, and the job that sums them."""
    size = context.layout.placements[gradient.parameter].size
    copies = Scratch(parts * size * context.unit.sum_itemsize)
    job.writes = [*(value for value in job.writes if value != gradient), copies]
    quads = 8 if parts > 32 else 64
    title, blocks = f"SumParts({gradient.parameter.name})", math.ceil(size / (4 * quads))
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
        _sink(context, total, gradient),
    ]
    return job.argument("Real*", copies), total.calling("sum_parts", [quads], "block", *arguments)


def _sink(context: Context, job: Job, gradient: Gradient) -> str:
    offset = context.layout.placements[gradient.parameter].offset
    if not context.updates_directly:
        return f"storing_sink({job.argument('Real*', Stored('gradients', offset))})"
    job.title += "+Update"
    job.reads.append(done_with(gradient.parameter))
    job.writes.append(gradient.parameter)
    return updating_sink(context, job, offset)
