"""The jobs of take.cuh."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.job import SMALL_JOBS, Job, job_for
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.gradients import gradient_sink
from hotloop._backends.cuda.lowering.operands import InMemory
from hotloop._backends.cuda.lowering.row_loop import loop_over_rows
from hotloop._backends.cuda.rows import stride
from hotloop._errors import InputError
from hotloop._graph import ops
from hotloop._graph.takes import unit_size
from hotloop._graph.values import FrozenArray, Gradient, Parameter, Tensor

_HEADER = "take.cuh"
_MOST_ELEMENTS = 2**31 - 1
_NOTHING = -1
_ANYTHING = -2  # in a tensor's padding, which its store clears


def take(context: Context, op: ops.Fused) -> Job:
    producer, job = op.producer, job_for(op, _HEADER)
    assert isinstance(producer, ops.Take) and isinstance(producer.output, Tensor)
    taken, loads = _taken(context, job, producer)
    unit_rows = unit_size(producer.output, producer.unit) // producer.output.width
    taking = emitter.call("taking", [unit_rows, stride(producer.output.width)], taken)
    return loop_over_rows(context, job, op.epilogue, "take", taking, loads)


def take_gradient(context: Context, op: ops.Take) -> Job:
    assert isinstance(op.output, Gradient)
    size = context.layout.placements[op.output.parameter].size
    job = job_for(op, _HEADER, context.blocks_for(size // 4))
    job.blocks_a_multiprocessor = SMALL_JOBS * 4 // context.unit.sum_itemsize
    arguments = _taken(context, job, op)[0], gradient_sink(context, job, op, op.output)
    return job.calling("take_gradient", [], "block", *arguments)


def _taken(context: Context, job: Job, op: ops.Take) -> tuple[str, int]:
    """An expression for its `Taken`, and about its loads for each vec4."""
    name, inputs, offsets, start = InMemory(context, job), [], [], 0
    for value in op.inputs:
        own, size = _stored(context, value, op.unit)
        offsets.append(start + own)
        inputs.append(f"TakeInput<{name.kind(value)}, {start}, {size}>{{{name.pointer(value)}}}")
        start += size
    places, size = _stored(context, op.output, op.unit)
    if max(start, size) > _MOST_ELEMENTS:
        raise InputError("on a GPU, an array that is sliced, joined or transposed is too large")
    indices = op.indices.array
    padding = _ANYTHING if isinstance(op.output, Tensor) else _NOTHING
    table = np.full((len(indices), size), padding, np.int32)
    table[:, places] = np.concatenate([*offsets, [_NOTHING]])[indices]
    firsts = _whole_vec4s(table)
    stored = FrozenArray(np.maximum(table if firsts is None else firsts, _NOTHING), np.int32)
    template = [len(indices), size, op.is_max, firsts is not None]
    expression = emitter.call("taken", template, job.argument("const int*", stored), *inputs)
    return expression, len(indices) * (4 if firsts is None else 1) * (1 + len(inputs) // 4)


def _stored(
    context: Context, value: Tensor | Parameter | Gradient, unit: ops.Unit
) -> tuple[NDArray[Any], int]:
    """The offset in memory of each of a unit's values, and the unit's size there."""
    if not isinstance(value, Tensor):
        parameter = value.parameter if isinstance(value, Gradient) else value
        placement = context.layout.placements[parameter]
        return placement.offsets(parameter), placement.size
    rows, row_stride = unit_size(value, unit) // value.width, stride(value.width)
    offsets = np.arange(rows)[:, None] * row_stride + np.arange(value.width)
    return offsets.ravel(), rows * row_stride


def _whole_vec4s(table: NDArray[Any]) -> NDArray[Any] | None:
    """The first entry of each vec4, if each is a whole vec4 of an input or else nothing."""
    vec4s = table.reshape(len(table), -1, 4)
    firsts = vec4s[:, :, :1]
    expected = np.where(firsts < 0, _NOTHING, firsts // 4 * 4 + np.arange(4, dtype=np.int32))
    return firsts[:, :, 0] if ((vec4s == expected) | (vec4s == _ANYTHING)).all() else None
