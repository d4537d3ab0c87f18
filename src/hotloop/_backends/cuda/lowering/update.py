"""The jobs of update.cuh."""

from collections.abc import Sequence

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.job import DIVERGED, SMALL_JOBS, Job, Stored, job_for
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.muon import update_matrices
from hotloop._backends.cuda.lowering.norms import (
    NormParts,
    declare_norms,
    spans_of,
    sum_squares,
    unscale,
)
from hotloop._backends.cuda.lowering.rounding import RoundedCopy
from hotloop._graph import ops
from hotloop._graph.values import Gradient, Parameter

_HEADER = "update.cuh"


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
    summed = [sum_squares(context, *each) for each in enumerate(op.norms)]
    norms, jobs = [parts for parts, _ in summed], [job for _, some in summed for job in some]
    for rule in (rule for rule in op.rules if not rule.orthogonalize):
        for is_rounded in (True, False):
            some = [p for p in rule.parameters if (p in context.rounded_weights) == is_rounded]
            jobs += [_update_span(context, *each, norms) for each in spans_of(context, some)]
    return [prepare, *jobs, *update_matrices(context, op, norms)]


def _update_span(
    context: Context, span: range, parameters: Sequence[Parameter], norms: Sequence[NormParts]
) -> Job:
    job = Job("Update", _HEADER, context.blocks_for(len(span) // 4), placement="last")
    job.reads += map(Gradient, parameters)
    lines = declare_norms(context, job, [norms[n] for n in context.rules[parameters[0]].norms])
    arguments = [
        job.argument("Real*", Stored("gradients", span.start)),
        job.argument("int64", len(span)),
        updating_sink(context, job, parameters),
    ]
    if context.loss_scale:
        arguments.append(unscale(context, job))
        job.calling("unscale_and_update", [context.unscales_stored], "block", *arguments)
    else:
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
