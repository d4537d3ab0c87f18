"""Where a job puts a gradient: in its storage, into its update, or in parts that are summed."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from hotloop._backends.cuda.job import SMALL_JOBS, GradientParts, Job, Scratch, Stored
from hotloop._backends.cuda.limits import THREADS, most_terms
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.update import updating_sink
from hotloop._graph import ops
from hotloop._graph.values import Gradient


def gradient_sink(
    context: Context, job: Job, op: ops.Op, gradient: Gradient, parts: int = 1
) -> str:
    """A sink (see update.cuh) for so many parts of what `op` adds to a gradient."""
    if parts == 1 and (op, gradient) in context.finished_gradients:
        return _final_sink(context, job, gradient)
    return f"storing_sink({gradient_parts(context, job, gradient, parts)})"


def gradient_parts(context: Context, job: Job, gradient: Gradient, count: int) -> str:
    """A pointer to so many arrays of the parameter's stored size, which the job must fill."""
    size = context.layout.placements[gradient.parameter].size
    scratch = Scratch(count * size * context.unit.sum_itemsize)
    job.gradient_parts.append(GradientParts(gradient, scratch, count))
    job.writes = [*(value for value in job.writes if value != gradient), scratch]
    return job.argument("Real*", scratch)


def _final_sink(context: Context, job: Job, gradient: Gradient) -> str:
    if context.updates_directly:
        job.title += "+Update"
        return updating_sink(context, job, [gradient.parameter])
    offset = context.layout.placements[gradient.parameter].offset
    return f"storing_sink({job.argument('Real*', Stored('gradients', offset))})"


def with_sums(context: Context, jobs: Sequence[Job]) -> list[Job]:
    """A stage's jobs, and one that sums the parts of each gradient that has any."""
    by_gradient: dict[Gradient, list[GradientParts]] = defaultdict(list)
    for parts in (parts for job in jobs for parts in job.gradient_parts):
        by_gradient[parts.gradient].append(parts)
    # The parts of all of a gradient's writers lie in one buffer, one after another.
    places: dict[object, tuple[Scratch, int]] = {}
    sums: dict[Scratch, Job] = {}  # by the last part that each needs
    for gradient, all_parts in by_gradient.items():
        whole, offset = Scratch(sum(parts.scratch.nbytes for parts in all_parts)), 0
        for parts in all_parts:
            places[parts.scratch] = whole, offset
            offset += parts.scratch.nbytes
        count = sum(parts.length for parts in all_parts)
        sums[all_parts[-1].scratch] = _sum_parts(context, gradient, whole, count)
    result = []
    for job in jobs:
        result.append(_moved(job, places) if job.gradient_parts else job)
        result += [sums[parts.scratch] for parts in job.gradient_parts if parts.scratch in sums]
    return result


def _moved(job: Job, places: dict[object, tuple[Scratch, int]]) -> Job:
    arguments = [
        replace(each, value=places[each.value][0], offset=places[each.value][1])
        if each.value in places
        else each
        for each in job.arguments
    ]
    writes = [places[value][0] if value in places else value for value in job.writes]
    return replace(job, arguments=arguments, writes=writes)


def _sum_parts(context: Context, gradient: Gradient, whole: Scratch, parts: int) -> Job:
    size = context.layout.placements[gradient.parameter].size
    vec4s = 8 if parts > 32 else 64
    most_vec4s = THREADS // math.ceil(parts / most_terms("float32"))  # the rest share the parts
    while 2 * vec4s <= most_vec4s and size // (8 * vec4s) >= 2 * context.limits.multiprocessors:
        vec4s *= 2
    title, blocks = f"SumParts({gradient.parameter.name})", math.ceil(size / (4 * vec4s))
    job = Job(title, "dense.cuh", blocks, blocks_a_multiprocessor=SMALL_JOBS, writes=[gradient])
    arguments = [
        job.reading("Real*", whole),
        job.argument("int", parts),
        job.argument("int64", size),
        _final_sink(context, job, gradient),
    ]
    return job.calling("sum_parts", [vec4s], "block", *arguments)
