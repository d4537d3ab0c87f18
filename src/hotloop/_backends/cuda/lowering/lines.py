"""The jobs of lines.cuh and pooling.cuh, and what all jobs share that tally or work on images."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.job import SMALL_JOBS, Job, Scratch
from hotloop._backends.cuda.limits import THREADS, enough_parts
from hotloop._backends.cuda.lowering.context import Context, job_for, stride
from hotloop._backends.cuda.lowering.pointwise import gathered, quad_statements
from hotloop._graph import ops, random
from hotloop._graph.formula import Formula
from hotloop._graph.pointwise import compose
from hotloop._graph.values import Operand, PartialSums, Vector
from hotloop._graph.window import Window

_MOST_QUADS_ACROSS = 64
_LOADS_IN_FLIGHT = 8  # of a thread
# If a thread's first value is an outlier, its variance cancels by as much as it has terms. So for
# moments it takes this many times fewer: 64.
_CANCELLATION = 64


@dataclass(frozen=True)
class Place:
    """tally.cuh's `TallyPlace`. A block takes `across` of the `quads` in one of the `parts`."""

    across: int
    quads: int
    parts: int

    @property
    def blocks(self) -> int:
        return self.parts * math.ceil(self.quads / self.across)

    @property
    def declaration(self) -> str:
        return f"const TallyPlace<{self.across}, {self.quads}> place(block);"


def part_type(tally: PartialSums) -> str:
    return "Moments" if tally.has_moments else "Sums"


def part_bytes(context: Context, tally: PartialSums) -> int:
    quad = 4 * context.unit.sum_itemsize
    return 2 * quad + 16 if tally.has_moments else quad


def walk_type(window: Window, is_gradient: bool) -> str:
    axes = [
        f"Axis<{a.size}, {a.outputs}, {a.kernel}, {a.stride}, {a.padding}, {a.dilation}>"
        for a in (window.y, window.x)
    ]
    return f"Walk<{', '.join(axes)}, {str(is_gradient).lower()}>"


def load_inputs(context: Context, job: Job, inputs: Iterable[tuple[int, Operand]]) -> list[str]:
    return [
        f"const Quad<Real> x{index} = "
        f"{context.operand(job, value)}.load({0 if isinstance(value, Vector) else 'line'}, column);"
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
    """Has the job call `function`, with the epilogue last, and then publish the tallies."""
    before, stores, after = [place.declaration], [], []
    results = zip(epilogue.formula.results, epilogue.outputs, strict=True)
    rounded = {result for result, value in results if value in context.rounded_tensors}
    for index, value in enumerate(epilogue.outputs):
        if not isinstance(value, PartialSums):
            stores.append(f"{context.operand(job, value)}.store(line, column, y{index});")
            continue
        size = part_bytes(context, value)
        parts = context.tallies[value] = Scratch(place.parts * place.quads * size)
        job.shared_bytes = max(job.shared_bytes, THREADS * size)
        before.append(f"{'OpenMoments' if value.has_moments else 'Sums'} tally{index};")
        # Values are normalised as they are stored, so their moments must be of those.
        is_rounded = value.has_moments and epilogue.formula.results[index] in rounded
        stores.append(f"tally{index}.add({f'rounded(y{index})' if is_rounded else f'y{index}'});")
        after.append(f"place.publish(tally{index}, {job.argument(f'{part_type(value)}*', parts)});")
    inputs = list(enumerate(epilogue.inputs))[1:]
    vectors = [(index, value) for index, value in inputs if isinstance(value, Vector)]
    others = [each for each in inputs if each not in vectors]
    finish = [*quad_statements(epilogue.formula), *stores]
    # Each stage copies all that it has, since the one before is gone by the time it runs.
    finish = [
        _returning(
            "const Quad<Real>& x0", ["column", "line", *(f"x{i}" for i, _ in inputs)], finish
        )
    ]
    begin = _returning(
        "int line",
        ["column", *(f"x{i}" for i, _ in vectors)],
        load_inputs(context, job, others) + finish,
    )
    staged = emitter.function("int column", [*load_inputs(context, job, vectors), begin])
    job.blocks = place.blocks
    job.calling(function, template, *arguments, staged)
    job.call = "\n".join([*before, f"{job.call};", *after]).removesuffix(";")
    return job


def by_lines(context: Context, op: ops.Fused | ops.Map) -> list[Job]:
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
    quads = stride(like.width) // 4
    blocks_across = math.ceil(quads / _MOST_QUADS_ACROSS)
    across = math.ceil(quads / blocks_across)
    turns = context.tiled_lines(like.pixels) * quads // (at_once * THREADS)
    together = max(1, min(4, _LOADS_IN_FLIGHT // loads, turns + 1))
    parts = math.ceil(context.capacity * like.pixels / (THREADS // across * together))
    parts = max(1, min(parts, at_once // blocks_across))
    if tallies := [value for value in epilogue.outputs if isinstance(value, PartialSums)]:
        terms = math.ceil(context.capacity * like.pixels / (THREADS // across))
        cancels = any(tally.has_moments for tally in tallies)
        parts = enough_parts(parts, terms * (_CANCELLATION if cancels else 1), "float32")
    place = Place(across, quads, parts)
    arguments = "block", "place", f"rows * {like.pixels}", producer
    call_with_epilogue(context, job, place, epilogue, "for_each_line", [together], *arguments)
    job.function = producer.partition("<")[0] if isinstance(op, ops.Fused) else "map"
    return [job]


def _producer(context: Context, job: Job, op: ops.Producer) -> tuple[str, int]:
    """The expression, and its loads for each quad."""
    if isinstance(op, ops.Gather):
        across = op.output.shape[-1] if op.output.pixels > 1 else 1
        margin = random.CROP_MARGIN * ("crop" in op.augment)
        view = [op.output.pixels // across, across, "flip" in op.augment, margin]
        return emitter.call("gather_images", view, "run", "counters", gathered(op, "run")), 8
    source = context.operand(job, op.tensors[0])
    if isinstance(op, ops.Reorder):
        name = "image_to_line" if op.output.pixels == 1 else "line_to_image"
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
    apply = _returning("const Quad<Real>& x0", copied, [*quad_statements(formula), "return y0;"])
    return emitter.function(
        "int column", [*load_inputs(context, job, enumerate(vectors, 1)), apply]
    )
