"""Takes the gather of a small batch off a training step's path: the step before does it.

The first layer's weight gradient still reads the old batch then. So the first matmul reads a
tensor of its own, and all else a copy that is made beside it.
"""

from dataclasses import replace
from typing import NamedTuple

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.job import Job
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.pointwise import gather
from hotloop._backends.cuda.lowering.row_loop import is_by_rows
from hotloop._graph import ops
from hotloop._graph.formula import IDENTITY
from hotloop._graph.values import Gradient, Tensor

# Copying more values than this takes longer than the launch that it saves.
_MOST_VALUES = 1 << 19


class FirstLayer(NamedTuple):
    gather: ops.Fused
    matmul: ops.Fused


def find_first_layer(context: Context) -> FirstLayer | None:
    """A gather that needs nothing that a step computes, and a matmul that needs only that."""
    if not context.updates_directly:
        return None
    written = [value for op in context.graph.ops for value in op.writes]
    changing = {value.parameter if isinstance(value, Gradient) else value for value in written}
    layered = [
        op for op in context.graph.ops if isinstance(op, ops.Fused) and op not in context.fused_ops
    ]
    gathers = {
        op.writes[0]: op
        for op in layered
        if isinstance(op.producer, ops.Gather)
        and not (op.producer.augment or is_by_rows(op.epilogue))
        and len(op.writes) == 1
        and changing.isdisjoint(op.reads)
        and context.capacity * op.producer.output.width <= _MOST_VALUES
    }
    for op in layered:
        is_alone = len({value for value in op.reads if isinstance(value, Tensor)}) == 1
        if isinstance(op.producer, ops.Dense) and op.producer.input in gathers and is_alone:
            return FirstLayer(gathers[op.producer.input], op)
    return None


def gather_ahead(context: Context) -> tuple[Context, ops.Fused | None]:
    """The context that results, and its gather that goes ahead."""
    if not (found := find_first_layer(context)):
        return context, None
    dense = found.matmul.producer
    assert isinstance(dense, ops.Dense)
    batch, early = dense.input, dense.input.like()
    ahead = replace(found.gather, epilogue=replace(found.gather.epilogue, outputs=(early,)))
    operands = tuple(early if v is batch else v for v in found.matmul.epilogue.inputs)
    matmul = ops.Fused(replace(dense, input=early), replace(found.matmul.epilogue, inputs=operands))
    is_read_elsewhere = set(context.users[batch]) != set(found) or batch in context.graph.lasting
    copies = [ops.Map(IDENTITY, (early,), (batch,))] * is_read_elsewhere
    replacements: dict[ops.Op, list[ops.Op]] = {
        found.gather: [ahead, matmul, *copies],
        found.matmul: [],
    }
    graph = context.graph.rewritten(
        lambda stage: [new for op in stage for new in replacements.get(op, [op])]
    )
    rounded = context.rounded_tensors | ({early} if batch in context.rounded_tensors else set())
    return replace(context, graph=graph, rounded_tensors=rounded), ahead


def gather_next_batch(context: Context, op: ops.Fused) -> Job:
    """It follows all that read the current one."""
    job, (early,) = gather(context, op), op.writes
    assert isinstance(early, Tensor)
    parameters = "const RunState* run, const Counters* counters, int rows"
    work = emitter.function(parameters, [f"{job.call};"])
    job.call, job.header = emitter.call("for_next_batch", [], "run", "counters", work), "step.cuh"
    job.title += " for the next step"
    job.reads += [value for user in context.users[early] if user is not op for value in user.writes]
    job.writes = [("next", early)]
    return job
