"""The jobs of narrow_groups.cuh."""

import math

from hotloop._backends.cuda.job import Job, job_for
from hotloop._backends.cuda.limits import THREADS, enough_parts
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.gradients import gradient_parts
from hotloop._backends.cuda.lowering.operands import InMemory, row_count
from hotloop._backends.cuda.lowering.row_loop import (
    CANCELLATION,
    Place,
    call_with_epilogue,
    walk_type,
)
from hotloop._backends.cuda.rows import stride
from hotloop._graph import ops
from hotloop._graph.values import PartialSums, Tensor

_HEADER = "narrow_groups.cuh"
_WIDEST = 16  # of a block, in vec4s
_STRIP = 4
_MOST_STAGED_BYTES = 32 << 10
_MOST_SUM_BYTES = 192  # of a thread, in a weight gradient


def convolve(context: Context, op: ops.Fused) -> Job:
    producer, job = op.producer, job_for(op, _HEADER)
    assert isinstance(producer, ops.Convolution)
    (source, result), window, weight = producer.tensors, producer.window, producer.weight
    is_forward, depth = isinstance(producer, ops.Convolve), source.width // producer.groups
    positions = window.x.outputs if is_forward else window.x.size
    strip = min(positions, 3 if window.x.stride == 3 else _STRIP)
    vec4_bytes = window.taps * depth * 4 * context.unit.sum_itemsize
    widest = min(_WIDEST, _MOST_STAGED_BYTES // vec4_bytes)
    stages = widest >= 2
    has_moments = any(isinstance(v, PartialSums) and v.has_moments for v in op.writes)
    term_count = CANCELLATION if has_moments else 1
    place = _place(context, result, positions, strip, widest if stages else _WIDEST, 1, term_count)
    job.shared_bytes = max(job.shared_bytes, stages * vec4_bytes * place.across)
    grouping = f"Grouping<{producer.groups}, {result.width // producer.groups}, {depth}>"
    tap_stride = context.layout.placements[weight].channels
    template = [walk_type(window, not is_forward), grouping, is_forward, tap_stride, strip, stages]
    name = InMemory(context, job)
    arguments = "block", "place", row_count(result.rows), name(source), name.weight(weight)
    function = "convolve_narrow_groups"
    return call_with_epilogue(context, job, place, op.epilogue, function, template, *arguments)


def weight_gradient(context: Context, op: ops.ConvolveWeightGradient) -> Job:
    weight, window, job = op.output.parameter, op.window, job_for(op, _HEADER)
    depth, placement = weight.channels, context.layout.placements[weight]
    run = 4 if depth % 4 == 0 else 2 if depth == 2 else 1  # `Grouping::kRun`
    most_taps = max(1, _MOST_SUM_BYTES // (4 * context.unit.sum_itemsize * run))
    across = _largest_divisor(window.x.kernel, most_taps)
    down = _largest_divisor(window.y.kernel, most_taps // across)
    slices, strip = window.taps * depth // (down * across * run), min(window.x.outputs, _STRIP)
    place = _place(context, op.grad, window.x.outputs, strip, _WIDEST, slices, 1)
    job.blocks, name = slices * place.blocks, InMemory(context, job)
    grouping = f"Grouping<{op.groups}, {weight.outputs // op.groups}, {depth}>"
    sizes = placement.channels, placement.inputs, strip, down, across
    template = [walk_type(window, is_gradient=False), grouping, *sizes, place.type]
    parts = gradient_parts(context, job, op.output, place.parts)
    arguments = "block", row_count(op.grad.rows), name(op.input), name(op.grad), parts
    return job.calling("narrow_groups_weight_gradient", template, *arguments)


def _largest_divisor(number: int, most: int) -> int:
    return max(each for each in range(1, most + 1) if number % each == 0)


def _place(
    context: Context,
    image: Tensor,
    across: int,
    strip: int,
    widest: int,
    slices: int,
    term_count: int,
) -> Place:
    """With as many blocks as run at once, unless a thread's sums would then be too long.

    The image is `across` pixels wide, and a term counts as `term_count`.
    """
    vec4s = stride(image.width) // 4
    blocks_across = math.ceil(vec4s / widest)
    own = math.ceil(vec4s / blocks_across)
    strips = context.matrix_rows(image.rows, image.pixels // across) * math.ceil(across / strip)
    iterations = math.ceil(strips / (THREADS // own))
    at_once = 2 * context.limits.multiprocessors // (blocks_across * slices)
    parts = max(1, min(iterations, at_once))
    return Place(own, vec4s, enough_parts(parts, iterations * strip * term_count, "float32"))
