"""The job that merges partial sums, and applies a formula to each column's results."""

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.job import SMALL_JOBS, Job
from hotloop._backends.cuda.limits import THREADS, most_terms
from hotloop._backends.cuda.lowering.context import Context, job_for, stride
from hotloop._backends.cuda.lowering.pointwise import vec4_statements
from hotloop._backends.cuda.lowering.row_loop import Place, load_inputs, part_bytes, part_type
from hotloop._backends.cuda.lowering.step import gradient_sink
from hotloop._graph import ops
from hotloop._graph.values import Gradient, Parameter, PartialSums

_PARTS_A_THREAD = 4


def reduce(context: Context, op: ops.Reduce) -> list[Job]:
    all_sums, vec4s = (
        [value for value in op.inputs if isinstance(value, PartialSums)],
        stride(op.width) // 4,
    )
    counts = [context.partial_sums[t].nbytes // (vec4s * part_bytes(context, t)) for t in all_sums]
    down = min(THREADS, 1 << (max(counts, default=0) // _PARTS_A_THREAD).bit_length())
    place = Place(THREADS // down, vec4s, 1)
    job = job_for(op, "dense.cuh", place.blocks)
    if not all_sums:  # it must not slow a large job beside it
        job.blocks_a_multiprocessor = SMALL_JOBS
    job.shared_bytes = max(
        [job.shared_bytes, *(THREADS * part_bytes(context, t) for t in all_sums)]
    )

    # All that can be loaded is asked for before the sums are.
    lines = [place.declaration, f"const int column = min(place.column(), {4 * vec4s - 4});"]
    lines += load_inputs(context, job, enumerate(op.vectors, op.formula.arity - len(op.vectors)))
    stores = []
    for index, value in enumerate(op.outputs):
        if isinstance(value, Gradient):
            lines.append(
                f"const auto sink{index} = {gradient_sink(context, job, value)}(column)();"
            )
            stores.append(f"sink{index}(padded<{op.width}>(column, y{index}));")
        else:
            stores.append(f"{context.operand(job, value)}.store(0, column, y{index});")
    for index, (sums, count) in enumerate(zip(all_sums, counts, strict=True)):
        parts = job.argument(f"{part_type(sums)}*", context.partial_sums[sums])
        merge = "collect_in_runs" if count > down * most_terms("float32") else "collect"
        lines.append(f"auto total{index} = {merge}(place, {parts}, {job.argument('int', count)});")
    grid = f"ThreadGrid<{place.across}>"
    lines += [f"total{i} = merge_down<{grid}>(total{i});" for i in range(len(all_sums))]

    arguments = ["count", *(f"total{index}.sums[i]" for index in range(len(all_sums)))]
    if op.has_moments:
        arguments[1:] = "total0.means[i]", "total0.squares[i] / count"
    lines.append(f"const Real count = rows * {all_sums[0].pixels if all_sums else 0};")
    condition = f"{grid}::down() == 0 && place.has_column()"
    if any(isinstance(value, Parameter) for value in op.outputs):
        condition += " && !run->diverged"
        job.reads += [context.loss_sums] if context.loss_sums else []
    lines.append(
        emitter.braced(f"if ({condition})", vec4_statements(op.formula, arguments) + stores)
    )
    job.function, job.call = "reduce", "\n".join(lines)
    return [job]
