"""The jobs of lookup.cuh."""

import math

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.job import SMALL_JOBS, Job, Scratch, job_for
from hotloop._backends.cuda.limits import THREADS
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.gradients import gradient_sink
from hotloop._backends.cuda.lowering.operands import InMemory, Namer, row_count
from hotloop._backends.cuda.lowering.pointwise import epilogue_function, vec4_job
from hotloop._backends.cuda.lowering.row_loop import is_by_rows, loop_over_rows
from hotloop._backends.cuda.rows import stride
from hotloop._graph import ops

_HEADER = "lookup.cuh"


def lookup_call(name: Namer, op: ops.Fused, worker: str, rows: str) -> str:
    """For one id a row."""
    producer = op.producer
    assert isinstance(producer, ops.Lookup) and producer.ids.size == 1
    arguments = name(producer.ids), name(producer.table), epilogue_function(name, op.epilogue)
    return emitter.call("lookup", [producer.table.outputs], worker, rows, *arguments)


def lookup(context: Context, op: ops.Fused) -> Job:
    producer = op.producer
    assert isinstance(producer, ops.Lookup)
    job = vec4_job(context, op, _HEADER, producer.output.extent)
    name = InMemory(context, job)
    if is_by_rows(op.epilogue):
        operands = name(producer.ids), name(producer.table)
        looking_up = emitter.call("looking_up", [producer.table.outputs], *operands)
        return loop_over_rows(context, job, op.epilogue, "lookup", looking_up, loads=2)
    job.function, job.call = "lookup", lookup_call(name, op, "block", row_count(producer.ids.rows))
    return job


def lookup_gradient(context: Context, op: ops.LookupGradient) -> list[Job]:
    """Clears the fixed-point sums and finds their scale; adds the terms; and converts the sums."""
    table, grad = op.output.parameter, op.grad
    size, terms = context.layout.placements[table].size, row_count(grad.rows, grad.pixels)
    vec4s = context.matrix_rows(grad.rows, grad.pixels) * stride(grad.width) // 4
    scanning = min(math.ceil(vec4s / THREADS), context.limits.multiprocessors)
    # As `FixedPointSums` lays them out.
    sums = Scratch(size * (2 * context.unit.sum_itemsize + 1))
    maxima = Scratch(scanning * context.unit.sum_itemsize)

    def new_job(title: str, blocks: int) -> Job:
        return Job(f"{title}({table.name})", _HEADER, blocks, blocks_a_multiprocessor=SMALL_JOBS)

    def fixed_point(job: Job) -> str:
        return f"FixedPointSums{{{job.argument('char*', sums)}, {job.argument('int64', size)}}}"

    def scale(job: Job) -> str:
        parts = job.reading("Real*", maxima), job.argument("int", scanning)
        return emitter.call("FixedPointScale", [], *parts, terms)

    cleared, added = ("cleared", sums), ("added", sums)
    clear = new_job("ClearSums", context.blocks_for(size // 4))
    clear.reads, clear.writes = [grad], [cleared]  # no sooner, so that the buffer is shared longer
    clear.calling("clear_sums", [], "block", fixed_point(clear))

    scan = new_job("LargestGradient", scanning)
    scan.reads, scan.writes = [grad], [maxima]
    arguments = [InMemory(context, scan)(grad), scan.argument("Real*", maxima)]
    scan.calling("largest_finite", [], "block", terms, *arguments)

    add = new_job("AddGradients", context.blocks_for(4 * vec4s))
    add.reads, add.writes = [op.ids, grad, cleared], [added]
    arguments = [*map(InMemory(context, add), (op.ids, grad)), fixed_point(add), scale(add)]
    add.calling("add_lookup_gradients", [table.outputs], "block", terms, *arguments)

    job = job_for(op, _HEADER, context.blocks_for(size // 4))
    job.reads = [added]
    arguments = [fixed_point(job), scale(job), gradient_sink(context, job, op, op.output)]
    return [clear, scan, add, job.calling("lookup_gradient", [], "block", *arguments)]
