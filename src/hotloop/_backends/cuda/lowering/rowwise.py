"""The jobs of rowwise.cuh."""

import math

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.job import DIVERGED, Job, LossSums, Scratch, job_for
from hotloop._backends.cuda.limits import WARP
from hotloop._backends.cuda.lowering import pointwise
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.operands import InMemory, Namer, row_count
from hotloop._backends.cuda.lowering.writers import stops_update
from hotloop._backends.cuda.rows import stride
from hotloop._graph import ops

_HEADER = "rowwise.cuh"
LOSS_BYTES_A_WARP = 16
_WEIGHT_SUMS = Scratch(8 * WARP)
# A row that is wider than this is reduced in parts, each by a warp.
_WIDE_ROW = 8192
_PART_COLUMNS = 2048


def _lanes(width: int) -> int:
    """That share a row."""
    return min(WARP, 1 << (stride(width) // 4 - 1).bit_length())


def row_reduce_call(name: Namer, op: ops.Fused, lanes: int, worker: str, rows: str) -> str:
    assert isinstance(op.producer, ops.RowReduce)
    arguments = name(op.producer.input), pointwise.epilogue_function(name, op.epilogue)
    return emitter.call("row_reduce", [lanes, op.producer.is_max], worker, rows, *arguments)


def row_reduce(context: Context, op: ops.Fused) -> list[Job]:
    assert isinstance(op.producer, ops.RowReduce)
    x, is_max = op.producer.input, op.producer.is_max
    rows, most_rows = row_count(x.rows, x.pixels), context.matrix_rows(x.rows, x.pixels)
    # Parts past the row's end are neutral, and leave no padding unwritten.
    parts = stride(math.ceil(x.width / _PART_COLUMNS)) if x.width > _WIDE_ROW else 0
    lanes = _lanes(parts or x.width)
    job = job_for(op, _HEADER, context.blocks_for(most_rows * lanes))
    job.function, name = "row_reduce", InMemory(context, job)
    if not parts:
        job.call = row_reduce_call(name, op, lanes, "block", rows)
        return [job]
    scratch = Scratch(most_rows * parts * context.unit.sum_itemsize)
    blocks = context.blocks_for(most_rows * parts * WARP)
    first = Job("RowReduceParts", _HEADER, blocks, reads=[x], writes=[scratch])
    results = f"Rows<Real, {parts}>{{{first.argument('Real*', scratch)}}}"
    arguments = "block", rows, InMemory(context, first)(x), results
    first.calling("reduce_row_parts", [_PART_COLUMNS, is_max], *arguments)
    reduced = f"Rows<Real, {parts}>{{{job.reading('Real*', scratch)}}}"
    job.call = row_reduce_call(
        lambda value: reduced if value is x else name(value), op, lanes, "block", rows
    )
    return [first, job]


def loss_call(
    name: Namer,
    op: ops.Loss,
    lanes: int,
    worker: str,
    rows: str,
    statements: pointwise.Statements = pointwise.vec4_statements,
) -> str:
    """Gives its thread's (loss, hits). A mean needs `weight_sum`. `lanes` share a row of logits."""
    scale = emitter.literal(op.scale)
    if needs_weight_sum(op):
        scale += " * inverse_weight_sum(weight_sum)"
    if op.writes:
        scale += " * loss_scale(run, counters)"
    if isinstance(op, ops.CrossEntropy):
        labels, weights = name(op.target), name(op.row_weights)
        if (pixels := op.prediction.pixels) > 1:
            labels = emitter.call("pixel_labels", [], labels)
            weights = emitter.call("for_all_pixels", [pixels], weights)
        operands = name(op.prediction), labels, weights, name(op.class_weights), name(op.output)
        arguments = [scale, *operands, emitter.literal(op.smoothing)]
        return emitter.call("cross_entropy", [lanes], worker, rows, *arguments)
    lines = pointwise.load_inputs(name, enumerate(op.inputs), op.extent)
    lines += statements(op.formula)
    for index, output in enumerate(op.outputs, 1):
        lines.append(f"{name(output)}.store(row, column, weighted(y{index}));")
    formula = emitter.function(f"{pointwise.PLACE}, auto weighted", [*lines, "return y0;"])
    arguments = [scale, name(op.row_weights), formula]
    return emitter.call("pointwise_loss", [op.extent.width], worker, rows, *arguments)


def needs_weight_sum(op: ops.Loss) -> bool:
    return bool(op.writes) and (isinstance(op, ops.CrossEntropy) or op.is_mean)


def loss(context: Context, op: ops.Loss) -> Job:
    if isinstance(op, ops.CrossEntropy):
        extent, lanes = op.prediction.extent, _lanes(op.prediction.width)
        job = job_for(op, _HEADER, context.blocks_for(context.matrix_rows(*extent[:2]) * lanes))
    else:
        extent, lanes = op.extent, 1
        job = pointwise.vec4_job(context, op, _HEADER, extent)
    sums = loss_call(InMemory(context, job), op, lanes, "block", row_count(*extent[:2]))
    lines = [declare_weight_sum(context, job, op)] if needs_weight_sum(op) else []
    job.function, job.call = "loss", "\n".join([*lines, report_loss(job, op, sums)])
    return job


def sum_weights(context: Context, op: ops.SumWeights) -> Job:
    job = job_for(op, _HEADER, WARP)
    job.takes_any_threads = True
    job.writes.append(_WEIGHT_SUMS)
    arguments = [context.graph.sources.index(op.source), job.argument("double*", _WEIGHT_SUMS)]
    return job.calling("sum_weights", [], "block", "run", "BatchOrder(run, counters)", *arguments)


def weight_sums(context: Context, job: Job, op: ops.Op) -> str:
    """What `batch_weight_sum` takes in the op's stage."""
    return job.reading("double*", _WEIGHT_SUMS) if op in context.weighted_ops else "nullptr"


def declare_weight_sum(context: Context, job: Job, op: ops.Op) -> str:
    return f"const double weight_sum = batch_weight_sum(rows, {weight_sums(context, job, op)});"


def report_loss(job: Job, op: ops.Loss, sums: str) -> str:
    """Leaves each thread's `sums` for the stage's `Advance`. The job's grid must be settled."""
    warps = job.blocks * job.threads // WARP
    by_warp = Scratch(LOSS_BYTES_A_WARP * warps)
    job.loss_sums.append(LossSums(op, by_warp, warps))
    job.writes += [by_warp, *[DIVERGED] * stops_update(op)]
    arguments = "block", "run", sums, job.argument("double2*", by_warp)
    return emitter.call("report_loss", [stops_update(op)], *arguments)
