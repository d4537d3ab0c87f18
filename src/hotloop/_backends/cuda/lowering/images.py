"""The job of augment.cuh."""

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.job import Job, job_for
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.pointwise import gathered
from hotloop._backends.cuda.lowering.row_loop import loop_over_rows
from hotloop._graph import ops, random


def gather(context: Context, fused: ops.Fused) -> Job:
    op, job = fused.producer, job_for(fused, "augment.cuh")
    assert isinstance(op, ops.Gather)
    across = op.output.shape[-1] if op.output.pixels > 1 else 1
    margin = random.CROP_MARGIN * ("crop" in op.augment)
    flips, resizes = "flip" in op.augment, "resized_crop" in op.augment
    view = [op.output.pixels // across, across, flips, margin, resizes]
    producer = emitter.call("gather_images", view, "run", "counters", gathered(context, op, "run"))
    return loop_over_rows(context, job, fused.epilogue, "gather_images", producer, 4)
