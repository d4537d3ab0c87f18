"""The jobs of step.cuh."""

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.job import SMALL_JOBS, Job, Stored
from hotloop._backends.cuda.lowering.context import Context, done_with
from hotloop._backends.cuda.lowering.rowwise import LOSS_BYTES_A_WARP
from hotloop._graph import ops
from hotloop._graph.values import Gradient

_HEADER = "step.cuh"


def _coefficient_names(op: ops.Update) -> list[str]:
    return [f"coefficients[{index}]" for index in range(len(op.coefficients.results))]


def coefficient_function(op: ops.Update) -> str:
    settings = [f"settings[{index}]" for index in range(op.coefficients.arity - 1)]
    return emitter.function(
        "double step, const double* settings, Real* coefficients",
        emitter.statements(op.coefficients, ["step", *settings], _coefficient_names(op), "double"),
    )


def rule_function(op: ops.Update) -> str:
    state = [f"state[{index}]" for index in range(op.state_size)]
    lines = emitter.statements(
        op.rule,
        ["weight", "gradient", "is_bias", *state, *_coefficient_names(op)],
        ["const Real overflowed", "weight", *state],
        is_approximate=True,
    )
    return emitter.function(
        "Real& weight, Real gradient, Real is_bias, Real* state, const Real* coefficients",
        [*lines, "return overflowed > 0;"],
    )


def updating_sink(context: Context, job: Job, offset: int) -> str:
    """For the parameters from `offset` on."""
    op, layout, rounded = context.update, context.layout, "nullptr"
    assert op is not None
    if context.rounded_weights:
        rounded = job.argument("Bfloat16*", context.rounded_weights, 2 * offset)
    return emitter.call(
        "updating_sink",
        [op.state_size],
        "run",
        job.reading("Prepared*", context.prepared),
        job.argument("Real*", Stored("parameters", offset)),
        job.argument("Real*", Stored("optimizer_state", offset)),
        job.argument("int64", layout.trained_size),
        rounded,
        job.argument("int64", layout.first_bias - offset),
        rule_function(op),
    )


def gradient_sink(context: Context, job: Job, gradient: Gradient) -> str:
    offset = context.layout.placements[gradient.parameter].offset
    if not context.updates_directly:
        return f"storing_sink({job.argument('Real*', Stored('gradients', offset))})"
    job.title += "+Update"
    job.reads.append(done_with(gradient.parameter))
    job.writes.append(gradient.parameter)
    return updating_sink(context, job, offset)


def update(context: Context, op: ops.Update) -> list[Job]:
    # One thread's float64 takes microseconds, so it runs beside the step's first job.
    prepare = Job(
        "PrepareUpdate", _HEADER, blocks_a_multiprocessor=SMALL_JOBS, writes=[context.prepared]
    )
    prepared = prepare.argument("Prepared*", context.prepared)
    prepare.calling("prepare_update", [], "run", "counters", prepared, coefficient_function(op))
    if context.updates_directly:
        return [prepare]
    size = context.layout.trained_size
    job = Job("Update", _HEADER, context.blocks_for(size // 4), placement="last")
    arguments = [job.argument("Real*", Stored("gradients")), job.argument("int64", size)]
    return [prepare, job.calling("update", [], "block", *arguments, updating_sink(context, job, 0))]


def round_weights(context: Context) -> Job:
    size = context.layout.trained_size
    job = Job("RoundWeights", _HEADER, context.blocks_for(size // 4))
    arguments = [
        job.argument("Real*", Stored("parameters")),
        job.argument("Bfloat16*", context.rounded_weights),
        job.argument("int64", size),
    ]
    return job.calling("round_weights", [], "block", *arguments)


def advance(context: Context, op: ops.Advance) -> list[Job]:
    job = Job("Advance", _HEADER, blocks_a_multiprocessor=SMALL_JOBS, placement="last")
    losses = context.loss_sums
    if context.updates_directly:
        # Every job that reads the records leads to an update or to the loss, so is over by then.
        job.placement = "late"
        job.reads.append(context.prepared)
    arguments = [
        job.argument("Totals*", Stored("history")),
        job.reading("double2*", losses),
        job.argument("int", losses.nbytes // LOSS_BYTES_A_WARP if losses else 0),
        job.reading("double*", context.weight_sums),
    ]
    return [job.calling("advance", [op.draws], "run", "counters", *arguments)]
