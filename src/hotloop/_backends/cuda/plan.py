"""The layered and the fused plan: jobs, and a launch for each set of independent ones.

The layered plan has a job for each op. In the fused plan, one job runs a whole chain of them.
Planning needs no GPU, only its `Limits`.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from hotloop._backends.cuda.chain.job import lower_chain
from hotloop._backends.cuda.chain.layout import Chain
from hotloop._backends.cuda.job import Job, Launch, Scratch, Stored, schedule
from hotloop._backends.cuda.lowering import lower_op
from hotloop._backends.cuda.lowering.ahead import gather_ahead
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.step import round_weights
from hotloop._graph import ops
from hotloop._graph.buffers import BufferPlan, plan_buffers
from hotloop._graph.values import Tensor


@dataclass(frozen=True)
class Plan:
    stages: Mapping[str, Sequence[Launch]]
    # Runs before each series of steps, since the weights or the data may have changed.
    prologue: Sequence[Launch]
    buffers: BufferPlan
    rounded_tensors: frozenset[Tensor]

    @property
    def launches(self) -> list[Launch]:
        return [*self.prologue, *(launch for stage in self.stages.values() for launch in stage)]


def make_plan(context: Context, chain: Chain | None = None) -> Plan:
    stages, first_jobs = {}, []
    for name, stage in context.graph.stages.items():
        stage, before, ahead = gather_ahead(context, stage, chain.ops if chain else ())
        *jobs, advance = _lower(context, stage, chain)
        advance.reads += [value for job in ahead for value in job.writes]
        stages[name] = _launches(context, schedule([*jobs, *ahead, advance]))
        first_jobs += before
    if context.rounded_weights:
        first_jobs.append(round_weights(context))
    prologue = _launches(context, [first_jobs] if first_jobs else [])

    launches = [*prologue, *(launch for stage in stages.values() for launch in stage)]
    moments = [[argument.value for argument in launch.arguments] for launch in launches]
    sizes: dict[Hashable, int] = {
        value: context.nbytes(value) if isinstance(value, Tensor) else value.nbytes
        for moment in moments
        for value in moment
        if isinstance(value, Tensor | Scratch)
    }
    lasting = {*context.graph.lasting, *(a.value for job in first_jobs for a in job.arguments)}
    return Plan(
        stages, prologue, plan_buffers(moments, sizes, lasting), frozenset(context.rounded_tensors)
    )


def _launches(context: Context, sets: Sequence[Sequence[Job]]) -> list[Launch]:
    """The last launch writes the record, and a step's first launch the prepared copy of it."""
    launches = []
    for index, jobs in enumerate(sets):
        preamble = context.preamble(min(job.threads for job in jobs))
        if context.updates_directly and 0 < index == len(sets) - 1:
            launches.append(Launch(preamble, jobs, context.prepared, rows_are_settled=index > 1))
        else:
            launches.append(Launch(preamble, jobs, Stored("record"), rows_are_settled=index > 0))
    return launches


def _lower(context: Context, stage: Sequence[ops.Op], chain: Chain | None) -> list[Job]:
    """Each job comes after all that it must wait for."""

    chained = set(chain.all_ops if chain else ())

    def rank(op: ops.Op) -> int:
        if isinstance(ops.unfused(op), ops.Gather | ops.SumMasses):  # a chain may need them
            return int(op in chained)
        if isinstance(op, ops.Update):  # prepares the updates that gradients go straight into
            return 0 if context.updates_directly else 3
        if isinstance(op, ops.GradientOp):  # such an update waits for the input gradient
            return 2
        return 3 if isinstance(op, ops.Advance) else 1

    context.mass_sums = context.loss_sums = None
    jobs = []
    for op in sorted(stage, key=rank):
        if chain and op == chain.ops[0]:
            jobs += lower_chain(context, chain)
        elif op not in chained:
            jobs += lower_op(context, op)
    return jobs
