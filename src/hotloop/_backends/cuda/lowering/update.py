"""The jobs of update.cuh."""

import bisect
import math
from collections.abc import Iterable, Iterator, Sequence

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.job import DIVERGED, SMALL_JOBS, Job, Scratch, Stored, job_for
from hotloop._backends.cuda.limits import THREADS
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.rounding import RoundedCopy
from hotloop._graph import ops
from hotloop._graph.values import Gradient, Parameter

_HEADER = "update.cuh"
_SQUARES_A_THREAD = 16


def updating_sink(context: Context, job: Job, parameters: Sequence[Parameter]) -> str:
    """For neighbours in the storage, which share their rule."""
    first, rules = parameters[0], context.rules
    code, offset = rules[first], context.layout.placements[first].offset
    job.reads += [DIVERGED, rules.prepared]
    job.writes += parameters
    rounded = "nullptr"
    if context.rounded_weights:  # null at run time for a bias, which then shares a weight's code
        rounded = job.argument("Half*", *context.rounded_weights.get(first, (0, 0)))
    return emitter.call(
        "updating_sink",
        [code.state_size],
        "run",
        job.argument("Coefficients*", rules.prepared, rules.prepared_offset(code)),
        job.argument("Real*", Stored("parameters", offset)),
        job.argument("Real*", Stored("optimizer_state", offset)),
        job.argument("int64", context.layout.trained_size),
        rounded,
        code.function,
    )


def update(context: Context, op: ops.Update) -> list[Job]:
    # One thread's float64 takes microseconds, so it runs beside the step's first job.
    rules, prepare = context.rules, job_for(op, _HEADER)
    prepare.title, prepare.writes = "PrepareUpdate", [rules.prepared, DIVERGED]
    prepare.blocks_a_multiprocessor, prepare.takes_any_threads = SMALL_JOBS, True
    prepared = prepare.argument("Prepared*", rules.prepared)
    prepare.calling("prepare_update", [], "run", "counters", prepared, rules.coefficient_function)
    if context.updates_directly:
        return [prepare]
    norms = [_sum_squares(context, parameters) for parameters in op.norms]
    jobs = [prepare, *(job for _, summing in norms for job in summing)]
    for rule in op.rules:
        for is_rounded in (True, False):
            some = [p for p in rule.parameters if (p in context.rounded_weights) == is_rounded]
            jobs += [
                _update_span(context, span, parameters, [squares for squares, _ in norms])
                for span, parameters in _spans(context, some)
            ]
    return jobs


def _spans(
    context: Context, parameters: Iterable[Parameter]
) -> Iterator[tuple[range, list[Parameter]]]:
    placements = context.layout.placements
    ordered = sorted(parameters, key=lambda parameter: placements[parameter].offset)
    offsets = [placements[parameter].offset for parameter in ordered]
    for span in context.layout.spans(ordered):
        first, end = (bisect.bisect_left(offsets, each) for each in (span.start, span.stop))
        yield span, ordered[first:end]


def _sum_squares(context: Context, parameters: Iterable[Parameter]) -> tuple[Scratch, list[Job]]:
    """A double for each block of the jobs. Each warp of an update adds those itself."""
    spans, most = list(_spans(context, parameters)), context.limits.multiprocessors
    counts = [min(most, math.ceil(len(span) / (THREADS * _SQUARES_A_THREAD))) for span, _ in spans]
    squares, jobs, first = Scratch(8 * sum(counts)), [], 0
    for (span, members), blocks in zip(spans, counts, strict=True):
        job = Job("SumSquares", _HEADER, blocks, blocks_a_multiprocessor=SMALL_JOBS)
        job.reads, job.writes = [*map(Gradient, members)], [squares]
        arguments = [
            job.argument("Real*", Stored("gradients", span.start)),
            job.argument("int64", len(span)),
            job.argument("double*", squares, 8 * first),
        ]
        jobs.append(job.calling("sum_squares", [], "block", *arguments))
        first += blocks
    return squares, jobs


def _update_span(
    context: Context, span: range, parameters: Sequence[Parameter], norms: Sequence[Scratch]
) -> Job:
    job = Job("Update", _HEADER, context.blocks_for(len(span) // 4), placement="last")
    job.reads += map(Gradient, parameters)
    lines = []
    for own, index in enumerate(context.rules[parameters[0]].norms):
        parts = job.reading("double*", norms[index]), job.argument("int", norms[index].nbytes // 8)
        lines.append(f"const Real norm{own} = {emitter.call('squared_norm', [], *parts)};")
    arguments = [
        job.argument("Real*", Stored("gradients", span.start)),
        job.argument("int64", len(span)),
        updating_sink(context, job, parameters),
    ]
    job.calling("update", [], "block", *arguments)
    job.call = "\n".join([*lines, job.call])
    return job


def round_weights(context: Context, copy: RoundedCopy) -> Job:
    job = Job("RoundWeights", _HEADER, context.blocks_for(len(copy.span) // 4), writes=[copy])
    arguments = [
        job.argument("Real*", Stored(copy.buffer, copy.span.start)),
        job.argument("Half*", copy),
        job.argument("int64", len(copy.span)),
    ]
    return job.calling("round_weights", [], "block", *arguments)
