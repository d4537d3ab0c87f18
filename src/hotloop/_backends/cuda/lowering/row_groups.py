"""The jobs of row_group.cuh: the maps around sums along a row, as one pass over memory.

Op by op, a LayerNorm and its gradient would pass over their tensors three times as often.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.job import Job
from hotloop._backends.cuda.limits import THREADS, most_terms
from hotloop._backends.cuda.lowering import pointwise, rounding
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.gradients import gradient_parts
from hotloop._backends.cuda.lowering.operands import InMemory, row_count
from hotloop._backends.cuda.rows import stride
from hotloop._graph import ops
from hotloop._graph.pointwise import apart_from_epilogue
from hotloop._graph.values import Extent, Operand, PartialSums, Tensor, is_per_image, is_vector

_WIDEST = 4096
_LEAST_ROUNDED_WIDTH = 128
_VEC4S_A_THREAD = 2
_MOST_OPS = 24  # which bounds a kernel's arguments and its registers
_SUMMING_BLOCKS_A_MULTIPROCESSOR = 4  # each leaves a part of every gradient

Group = list[ops.Op]


def _extent(op: ops.Op) -> Extent | None:
    """Of the rows that it goes along, if it can be in a group."""
    producer = ops.unfused(op)
    if not isinstance(producer, ops.Map | ops.RowReduce):
        return None
    extent = producer.extent if isinstance(producer, ops.Map) else producer.input.extent
    is_plain = all(isinstance(value, Tensor) for value in op.writes) and extent[:2] != (1, 1)
    is_plain = is_plain and not any(is_per_image(each, extent) for each in op.tensors)
    is_too_narrow = extent.width == 1 and isinstance(producer, ops.RowReduce)
    return extent if is_plain and extent.width <= _WIDEST and not is_too_narrow else None


def with_light_epilogues(context: Context) -> Context:
    """A matmul whose epilogue would store several tensors for a group leaves that to the group."""

    def split(op: ops.Op) -> list[ops.Op]:
        if op in context.fused_ops or not isinstance(op, ops.Fused) or len(op.writes) < 2:
            return [op]
        producer, epilogue = op.producer, op.epilogue
        readers = (each for y in epilogue.tensors if y in op.writes for each in context.users[y])
        is_reduced = any(
            isinstance(ops.unfused(each), ops.RowReduce) and each not in context.fused_ops
            for each in readers
        )
        if not (
            isinstance(producer, ops.Matmul | ops.Convolution) and is_reduced and _extent(epilogue)
        ):
            return [op]
        return apart_from_epilogue(op)

    graph = context.graph.rewritten(lambda stage: [part for op in stage for part in split(op)])
    return replace(context, graph=graph)


def find_groups(stage: Sequence[ops.Op], regions: Sequence[Collection[ops.Op]] = ()) -> list[Group]:
    """Among the ops that no fused region runs.

    An op's level counts how often a path to it has left a group, so no path between two ops of one
    level has. A region's ops run at once, and share a level.
    """
    made = Tensor | PartialSums
    writers = {value: op for op in stage for value in op.writes if isinstance(value, made)}
    units: dict[ops.Op, object] = {op: index for index, some in enumerate(regions) for op in some}
    if not any(isinstance(ops.unfused(op), ops.RowReduce) and op not in units for op in stage):
        return []
    producers = {op: [writers[v] for v in op.reads if v in writers] for op in stage}
    extents: dict[ops.Op, Extent] = {}
    for op in stage:
        if op in units or not (extent := _extent(op)):
            continue
        if extent.width > 1:
            extents[op] = extent
        elif wide := [
            extents[p] for p in producers[op] if p in extents and extents[p][:2] == extent[:2]
        ]:
            extents[op] = wide[-1]
    levels: dict[object, int] = defaultdict(int)
    is_settled = False
    while not is_settled:
        before = dict(levels)
        for op in stage:
            for each in producers[op]:
                leaves = each in extents and extents[each] != extents.get(op)
                level = levels[units.get(each, each)] + leaves
                levels[units.get(op, op)] = max(levels[units.get(op, op)], level)
        is_settled = levels == before
    groups: dict[tuple[int, Extent], Group] = defaultdict(list)
    for op in stage:
        if op in extents:
            groups[levels[op], extents[op]].append(op)
        elif isinstance(op, ops.BiasGradient) and op not in units:
            source = writers.get(op.grad)
            if source in extents and op.grad.width > 1:
                groups[levels[source], extents[source]].append(op)
    return [
        group
        for group in groups.values()
        if 1 < len(group) <= _MOST_OPS and any(isinstance(op, ops.Fused) for op in group)
    ]


def in_memory(context: Context, group: Group) -> list[Tensor]:
    """The rows that it reads from memory, or must leave there."""
    inside, written = set(group), {value for op in group for value in op.writes}
    written -= context.graph.kept
    tensors = dict.fromkeys(t for op in group for t in op.tensors if not is_vector(t))
    return [t for t in tensors if t not in written or not inside.issuperset(context.users[t])]


def with_rounded_rows(context: Context, groups: Sequence[Group]) -> Context:
    """In half precision, also the wide rows between groups and matmuls, but no residual sum."""
    if not context.is_half or not groups:
        return context
    graph = context.graph
    hidden = rounding.rough_values(graph) - rounding.shown_values(graph, context.exact_tensors)
    hidden -= {value for op in graph.ops if _adds_rows(op) for value in op.writes}
    more = {
        tensor
        for group in groups
        for tensor in in_memory(context, group)
        if tensor in hidden and tensor.width >= _LEAST_ROUNDED_WIDTH
        if context.fused_ops.isdisjoint(context.users[tensor])
    }
    return replace(context, rounded_tensors=context.rounded_tensors | more)


def _adds_rows(op: ops.Op) -> bool:
    mapped = ops.pointwise_part(op)
    if not isinstance(mapped, ops.Map):
        return False
    rows = [v for v in mapped.inputs if isinstance(v, Tensor) and v.extent == mapped.extent]
    has_sum = any(step.operation in ("add", "subtract") for step in mapped.formula.basic_steps)
    return has_sum and len(rows) > 1


def lower_group(context: Context, group: Group) -> Job:
    extent = next(each for op in group if (each := _extent(op)) and each.width > 1)
    wanted_lanes = math.ceil(stride(extent.width) / 4 / _VEC4S_A_THREAD)
    lanes = min(THREADS, 1 << (wanted_lanes - 1).bit_length())
    gradients = [op for op in group if isinstance(op, ops.BiasGradient)]
    job = _new_job(context, group, context.matrix_rows(*extent[:2]) * lanes, bool(gradients))
    memory, stored, names = InMemory(context, job), in_memory(context, group), dict[object, str]()

    def name(value: Operand | None) -> str:
        return names.get(value) or memory(value)

    body = []
    for tensor in (tensor for tensor in stored if tensor in job.reads):
        names[tensor] = f"row{len(names)}"
        body.append(f"const auto {names[tensor]} = read_row(lanes, {memory(tensor)});")
    for op in group:
        outputs = [value for value in op.writes if isinstance(value, Tensor)]
        for tensor in outputs:
            names[tensor] = f"row{len(names)}"
            body.append(f"HeldRow<{tensor.width}, {lanes}> {names[tensor]};")
        if isinstance(op, ops.BiasGradient):
            body.append(f"sums{gradients.index(op)}.add(lanes, {names[op.grad]});")
        elif isinstance(op, ops.Map):
            body.append(pointwise.map_call(name, op, "lanes", "0") + ";")
        else:
            assert isinstance(op, ops.Fused) and isinstance(op.producer, ops.RowReduce)
            reduction = op.producer
            operands = names[reduction.input], pointwise.epilogue_function(name, op.epilogue)
            body.append(emitter.call("reduce_row", [reduction.is_max], "lanes", *operands) + ";")
        body += [f"write_row(lanes, {memory(t)}, {names[t]});" for t in outputs if t in stored]

    arguments = "block", row_count(*extent[:2]), emitter.function(f"RowLanes<{lanes}> lanes", body)
    lines = [f"ColumnSums<{extent.width}, {lanes}> sums{n};" for n in range(len(gradients))]
    lines.append(emitter.call("for_each_held_row", [lanes], *arguments) + ";")
    for index, op in enumerate(gradients):
        parts = gradient_parts(context, job, op.output, job.blocks)
        lines.append(f"sums{index}.write(block, {parts});")
    job.call = "\n".join(lines)
    return job


def _new_job(context: Context, group: Group, threads: int, has_sums: bool) -> Job:
    blocks = context.blocks_for(threads)
    if has_sums:
        most = _SUMMING_BLOCKS_A_MULTIPROCESSOR * context.limits.multiprocessors
        blocks = max(min(blocks, most), math.ceil(threads / THREADS / most_terms("float32")))
    written = dict.fromkeys(value for op in group for value in op.writes)
    read = dict.fromkeys(value for op in group for value in op.reads if value not in written)
    title = f"a row group of {', '.join(map(ops.op_name, group))}"
    return Job(
        title,
        "row_group.cuh",
        blocks,
        function="row_group",
        reads=[*read],
        writes=[*written],
        covers=group,
    )
