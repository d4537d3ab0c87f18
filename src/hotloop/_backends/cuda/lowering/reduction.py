"""The jobs that merge partial sums, and apply a formula to each column's results."""

from collections.abc import Mapping

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.job import DIVERGED, SMALL_JOBS, Job, Scratch, job_for
from hotloop._backends.cuda.limits import THREADS, most_terms
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.gradients import gradient_sink
from hotloop._backends.cuda.lowering.operands import InMemory, row_count
from hotloop._backends.cuda.lowering.pointwise import load_inputs, vec4_statements
from hotloop._backends.cuda.lowering.row_loop import Place, loop_place, part_bytes, part_type
from hotloop._backends.cuda.rows import stride
from hotloop._graph import ops
from hotloop._graph.values import Extent, Gradient, Parameter, PartialSums

_PARTS_A_THREAD = 4
_MAXIMA_TOGETHER = 4


def _merging_place(vec4s: int, parts: int) -> Place:
    down = min(THREADS, 1 << (parts // _PARTS_A_THREAD).bit_length())
    return Place(THREADS // down, vec4s, 1)


def reduce(context: Context, op: ops.Reduce, partial_sums: Mapping[PartialSums, Scratch]) -> Job:
    all_sums = [value for value in op.inputs if isinstance(value, PartialSums)]
    assert len(all_sums) == len(op.inputs), "fusion leaves it no tensor to sum"
    vec4s = stride(op.width) // 4
    counts = [partial_sums[s].nbytes // (vec4s * part_bytes(context, s)) for s in all_sums]
    place = _merging_place(vec4s, max(counts, default=0))
    job = job_for(op, "dense.cuh", place.blocks)
    name = InMemory(context, job)
    if not all_sums:  # it must not slow a large job beside it
        job.blocks_a_multiprocessor = SMALL_JOBS
    job.shared_bytes = max(
        [job.shared_bytes, *(THREADS * part_bytes(context, s) for s in all_sums)]
    )

    # All that can be loaded is asked for before the sums are.
    lines = [place.declaration, f"const int column = min(place.column(), {4 * vec4s - 4});"]
    vectors = enumerate(op.vectors, op.formula.arity - len(op.vectors))
    lines += load_inputs(name, vectors, Extent(1, 1, op.width))
    stores = []
    for index, value in enumerate(op.outputs):
        if isinstance(value, Gradient):
            lines.append(f"const auto to{index} = {gradient_sink(context, job, op, value)};")
            lines.append(f"const auto sink{index} = to{index}(column)();")
            stores.append(f"sink{index}(padded<{op.width}>(column, y{index}));")
        else:
            stores.append(f"{name(value)}.store(0, column, y{index});")
    for index, (sums, count) in enumerate(zip(all_sums, counts, strict=True)):
        parts = job.argument(f"{part_type(sums)}*", partial_sums[sums])
        is_long = count > THREADS // place.across * most_terms("float32")
        merge = "collect_in_runs" if is_long else "collect"
        lines.append(f"auto total{index} = {merge}(place, {parts}, {job.argument('int', count)});")
    grid = f"ThreadGrid<{place.across}>"
    lines += [f"total{i} = merge_down<{grid}>(total{i});" for i in range(len(all_sums))]

    arguments = ["count", *(f"total{index}.sums[i]" for index in range(len(all_sums)))]
    if op.has_moments:
        arguments[1:] = "total0.means[i]", "total0.squares[i] / count"
    lines.append(f"const Real count = {row_count(*all_sums[0].extent[:2]) if all_sums else 0};")
    condition = f"{grid}::down() == 0 && place.has_column()"
    if any(isinstance(value, Parameter) for value in op.outputs):
        condition += " && !run->diverged"
        job.reads.append(DIVERGED)
    lines.append(
        emitter.braced(f"if ({condition})", vec4_statements(op.formula, arguments) + stores)
    )
    job.function, job.call = "reduce", "\n".join(lines)
    return job


def column_max(context: Context, op: ops.ColumnMax) -> list[Job]:
    x, place = op.input, loop_place(context, op.input.extent, _MAXIMA_TOGETHER)
    parts = Scratch(place.parts * place.vec4s * 4 * context.unit.sum_itemsize)
    first = Job("ColumnMaxParts", "row_loop.cuh", place.blocks, reads=[x], writes=[parts])
    arguments = [InMemory(context, first)(x), first.argument("Maxima*", parts)]
    template = [_MAXIMA_TOGETHER, place.type]
    first.calling("partial_maxima", template, "block", row_count(x.rows, x.pixels), *arguments)
    merging = _merging_place(place.vec4s, place.parts)
    job = job_for(op, "row_loop.cuh", merging.blocks)
    arguments = [job.reading("Maxima*", parts), job.argument("int", place.parts)]
    output = InMemory(context, job)(op.output)
    return [first, job.calling("merge_maxima", [merging.type], "block", *arguments, output)]
