"""The job of step.cuh."""

from collections.abc import Sequence

from hotloop._backends.cuda.job import SMALL_JOBS, Job, Stored, job_for
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.norms import NormParts, declare_norms
from hotloop._backends.cuda.lowering.rowwise import weight_sums
from hotloop._graph import ops
from hotloop._graph.values import Parameter

NO_SLOT = -1


def advance(context: Context, op: ops.Advance, others: Sequence[Job]) -> Job:
    """`others` are all the other jobs of its stage."""
    assert op.steps == (context.update is not None)
    job = job_for(op, "step.cuh")
    job.blocks_a_multiprocessor, job.placement = SMALL_JOBS, "last"
    if context.updates_directly:
        # Those that write parameters read `Prepared` instead of the records, so can run beside it.
        job.placement = "late"
        for other in others:
            if not any(isinstance(value, Parameter) for value in other.writes):
                job.reads += other.writes
    arguments = [job.argument("double*", Stored("history")), weight_sums(context, job, op)]
    for loss, by_warp, warps in (sums for other in others for sums in other.loss_sums):
        hits_slot = loss.hits_slot if isinstance(loss, ops.CrossEntropy) else NO_SLOT
        members = job.reading("double2*", by_warp), job.argument("int", warps)
        arguments.append(f"LossSums<{loss.slot}, {hits_slot}>{{{', '.join(members)}}}")
    job.calling("advance", [op.draws], "run", "counters", *arguments)
    if context.loss_scale:
        written = (value for other in others for value in other.writes)
        of_all = next(each for each in written if isinstance(each, NormParts) and not each.index)
        lines = *declare_norms(context, job, [of_all]), f"{job.call};"
        job.call = "\n".join([*lines, "advance_loss_scale(run, counters, norm0)"])
    return job
