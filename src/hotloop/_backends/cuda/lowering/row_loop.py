"""The jobs of row_loop.cuh and pooling.cuh, and helpers for partial sums and images."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.job import SMALL_JOBS, Job, Scratch
from hotloop._backends.cuda.limits import THREADS, enough_parts
from hotloop._backends.cuda.lowering.context import Context, job_for, stride
from hotloop._backends.cuda.lowering.pointwise import gathered, vec4_statements
from hotloop._graph import ops, random
from hotloop._graph.formula import Formula
from hotloop._graph.pointwise import compose
from hotloop._graph.values import Operand, PartialSums, Vector
from hotloop._graph.window import Window

_MOST_VEC4S_ACROSS = 64
_LOADS_IN_FLIGHT = 8  # of a thread
# If a thread's first value is an outlier, its variance cancels by as much as it has terms. So for
# moments it takes this many times fewer: 64.
_CANCELLATION = 64


@dataclass(frozen=True)
class Place:
    """A `PartialSumsPlace`. A block takes `across` of the `vec4s` in one of the `parts`."""

    across: int
    vec4s: int
    parts: int

    @property
    def blocks(self) -> int:
        return self.parts * math.ceil(self.vec4s / self.across)

    @property
    def declaration(self) -> str:
        return f"const PartialSumsPlace<{self.across}, {self.vec4s}> place(block);"


def part_type(sums: PartialSums) -> str:
    return "Moments" if sums.has_moments else "Sums"


def part_bytes(context: Context, sums: PartialSums) -> int:
    vec4 = 4 * context.unit.sum_itemsize
    return 2 * vec4 + 16 if sums.has_moments else vec4


def walk_type(window: Window, is_gradient: bool) -> str:
    axes = [
        f"Axis<{a.size}, {a.outputs}, {a.kernel}, {a.stride}, {a.padding}, {a.dilation}>"
        for a in (window.y, window.x)
    ]
    return f"Walk<{', '.join(axes)}, {str(is_gradient).lower()}>"


def load_inputs(context: Context, job: Job, inputs: Iterable[tuple[int, Operand]]) -> list[str]:
    return [
        f"const Vec4<Real> x{index} = "
        f"{context.operand(job, value)}.load({0 if isinstance(value, Vector) else 'row'}, column);"
        for index, value in inputs
    ]


def _returning(parameter: str, copied: Iterable[str], lines: Sequence[str]) -> str:
    return emitter.braced(f"return [{', '.join(['&', *copied])}]({parameter})", lines) + ";"


def call_with_epilogue(
    context: Context,
    job: Job,
    place: Place,
    epilogue: ops.Map,
    function: str,
    template: Sequence[object],
    *arguments: str,
) -> Job:
    """Has the job call `function`, with the epilogue last, and then publish the partial sums."""
    before, stores, after = [place.declaration], [], []
    results = zip(epilogue.formula.results, epilogue.outputs, strict=True)
    rounded = {result for result, value in results if value in context.rounded_tensors}
    for index, value in enumerate(epilogue.outputs):
        if not isinstance(value, PartialSums):
            stores.append(f"{context.operand(job, value)}.store(row, column, y{index});")
            continue
        size = part_bytes(context, value)
        parts = context.partial_sums[value] = Scratch(place.parts * place.vec4s * size)
        job.shared_bytes = max(job.shared_bytes, THREADS * size)
        before.append(f"{'OpenMoments' if value.has_moments else 'Sums'} partial{index};")
        # Values are normalised as they are stored, so their moments must be of those.
        is_rounded = value.has_moments and epilogue.formula.results[index] in rounded
        stores.append(f"partial{index}.add({f'rounded(y{index})' if is_rounded else f'y{index}'});")
        after.append(
            f"place.publish(partial{index}, {job.argument(f'{part_type(value)}*', parts)});"
        )
    inputs = list(enumerate(epilogue.inputs))[1:]
    vectors = [(index, value) for index, value in inputs if isinstance(value, Vector)]
    others = [each for each in inputs if each not in vectors]
    finish = [*vec4_statements(epilogue.formula), *stores]
    # Each stage copies all that it has, since the one before is gone by the time it runs.
    finish = [
        _returning("const Vec4<Real>& x0", ["column", "row", *(f"x{i}" for i, _ in inputs)], finish)
    ]
    begin = _returning(
        "int row",
        ["column", *(f"x{i}" for i, _ in vectors)],
        load_inputs(context, job, others) + finish,
    )
    staged = emitter.function("int column", [*load_inputs(context, job, vectors), begin])
    job.blocks = place.blocks
    job.calling(function, template, *arguments, staged)
    job.call = "\n".join([*before, f"{job.call};", *after]).removesuffix(";")
    return job


def by_rows(context: Context, op: ops.Fused | ops.Map) -> list[Job]:
    epilogue = op.epilogue if isinstance(op, ops.Fused) else op
    job, like = job_for(op, "pooling.cuh"), epilogue.tensors[0]
    if isinstance(op, ops.Fused):
        producer, loads = _producer(context, job, op.producer)
    else:
        epilogue = compose([op], op.outputs, produced=[like])
        producer, loads = f"loading({context.operand(job, like)})", 1
    loads += sum(not isinstance(value, Vector) for value in epilogue.inputs[1:])
    job.blocks_a_multiprocessor = SMALL_JOBS * 4 // context.unit.sum_itemsize
    at_once = job.blocks_a_multiprocessor * context.limits.multiprocessors
    vec4s = stride(like.width) // 4
    blocks_across = math.ceil(vec4s / _MOST_VEC4S_ACROSS)
    across = math.ceil(vec4s / blocks_across)
    iterations = context.tiled_matrix_rows(like.pixels) * vec4s // (at_once * THREADS)
    together = max(1, min(4, _LOADS_IN_FLIGHT // loads, iterations + 1))
    parts = math.ceil(context.capacity * like.pixels / (THREADS // across * together))
    parts = max(1, min(parts, at_once // blocks_across))
    if all_sums := [value for value in epilogue.outputs if isinstance(value, PartialSums)]:
        terms = math.ceil(context.capacity * like.pixels / (THREADS // across))
        cancels = any(sums.has_moments for sums in all_sums)
        parts = enough_parts(parts, terms * (_CANCELLATION if cancels else 1), "float32")
    place = Place(across, vec4s, parts)
    arguments = "block", "place", f"rows * {like.pixels}", producer
    call_with_epilogue(context, job, place, epilogue, "loop_over_rows", [together], *arguments)
    job.function = producer.partition("<")[0] if isinstance(op, ops.Fused) else "map"
    return [job]


def _producer(context: Context, job: Job, op: ops.Producer) -> tuple[str, int]:
    """The expression, and its loads for each vec4."""
    if isinstance(op, ops.Gather):
        across = op.output.shape[-1] if op.output.pixels > 1 else 1
        margin = random.CROP_MARGIN * ("crop" in op.augment)
        view = [op.output.pixels // across, across, "flip" in op.augment, margin]
        return emitter.call("gather_images", view, "run", "counters", gathered(op, "run")), 8
    source = context.operand(job, op.tensors[0])
    if isinstance(op, ops.Reorder):
        name = "image_to_flat" if op.output.pixels == 1 else "flat_to_image"
        return emitter.call(name, [op.input.pixels * op.output.pixels], source), 4
    assert isinstance(op, ops.Pooling)
    is_gradient = isinstance(op, ops.MaxPoolGradient | ops.AveragePoolGradient)
    walk, taps = walk_type(op.window, is_gradient), op.window.taps
    covers = math.prod(math.ceil(a.kernel / a.stride) for a in (op.window.y, op.window.x))
    if isinstance(op, ops.MaxPoolGradient):
        choices = context.operand(job, op.choices)
        return emitter.call("max_pool_gradient", [walk], source, choices), covers
    if isinstance(op, ops.AveragePoolGradient):
        return emitter.call("average_pool_gradient", [walk, op.counts_padding], source), covers
    formula = _column_function(context, job, op.formula, op.vectors)
    if isinstance(op, ops.AveragePool):
        return emitter.call("average_pool", [walk, op.counts_padding], source, formula), taps
    choices = context.operand(job, op.output_choices) if op.output_choices else "nullptr"
    return emitter.call("max_pool", [walk], source, choices, formula), taps


def _column_function(
    context: Context, job: Job, formula: Formula, vectors: Sequence[Vector]
) -> str:
    copied = [f"x{index}" for index in range(1, formula.arity)]
    apply = _returning("const Vec4<Real>& x0", copied, [*vec4_statements(formula), "return y0;"])
    return emitter.function(
        "int column", [*load_inputs(context, job, enumerate(vectors, 1)), apply]
    )
