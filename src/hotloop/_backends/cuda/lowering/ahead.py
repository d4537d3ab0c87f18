"""Takes the gather of a small batch off a training step's path: the step before does it.

The first layer's weight gradient still reads the old batch then. So the first matmul reads a
tensor of its own, and all else a copy that is made beside it.
"""

from collections.abc import Sequence
from dataclasses import replace

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.job import Job
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.pointwise import gather
from hotloop._graph import ops
from hotloop._graph.formula import IDENTITY
from hotloop._graph.values import Tensor

# Copying more values than this takes longer than the launch that it saves.
_MOST_VALUES = 1 << 19


def can_gather_ahead(context: Context, inputs: Tensor) -> bool:
    return context.updates_directly and context.capacity * inputs.width <= _MOST_VALUES


def gather_ahead(
    context: Context, stage: tuple[ops.Op, ...], fused_ops: Sequence[ops.Op]
) -> tuple[tuple[ops.Op, ...], list[Job], list[Job]]:
    """The stage that results, the jobs before a series of steps, and those that each step adds."""
    if not context.updates_directly:
        return stage, [], []
    inputs, matmul, *rest = stage
    if not (
        isinstance(inputs, ops.Fused)
        and isinstance(matmul, ops.Fused)
        and isinstance(matmul.producer, ops.Dense)
        and inputs.is_plain
        and inputs.writes == (matmul.producer.input,)
        and can_gather_ahead(context, matmul.producer.input)
        and matmul not in fused_ops
    ):
        return stage, [], []
    early = Tensor(matmul.producer.input.shape)
    if matmul.producer.input in context.rounded_tensors:
        context.rounded_tensors.add(early)
    early_inputs = replace(inputs, epilogue=replace(inputs.epilogue, outputs=(early,)))
    operands = tuple(early if v in inputs.writes else v for v in matmul.epilogue.inputs)
    matmul = ops.Fused(
        replace(matmul.producer, input=early), replace(matmul.epilogue, inputs=operands)
    )
    copy = ops.Map(IDENTITY, (early,), inputs.epilogue.outputs)
    (job,) = gather(context, early_inputs)
    work = emitter.function("const Run* run, const Counters* counters, int rows", [f"{job.call};"])
    job.call, job.header = emitter.call("for_next_batch", [], "run", "counters", work), "step.cuh"
    job.title += " for the next step"
    job.reads += [*matmul.writes, *copy.writes]
    return (matmul, copy, *rest), gather(context, early_inputs), [job]
