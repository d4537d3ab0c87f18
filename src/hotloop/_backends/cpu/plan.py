"""Decides how a graph's work is split among threads, and where its tensors lie.

There are two arrangements for training, and the one that moves less between cores is taken.

- By chunks: each partition takes chunks of rows forward and backward while they are in its cache,
  into gradients of its own. The update sums those. This suits large batches.
- Whole batch: each partition takes its rows forward and back through tensors that hold the whole
  batch. Then each computes a block of the weight gradients from all rows. This suits large weights,
  and it is the only way to keep tensors or gradients, or to wait for the batch's statistics.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from hotloop._backends.cpu.geometry import geometry_of, scratch_size
from hotloop._backends.cpu.machine import CACHE_LINE, Target, usable_cores
from hotloop._backends.cpu.reduction import PARTIAL_SUM_ARRAYS
from hotloop._backends.cpu.sums import is_long
from hotloop._backends.cpu.thread_pool import PhaseKind
from hotloop._backends.layout import Layout
from hotloop._backends.memory import round_up
from hotloop._graph import ops
from hotloop._graph.buffers import BufferPlan, plan_buffers
from hotloop._graph.fusion import fuse
from hotloop._graph.values import Gradient, Mask, PartialSums, Statistic, Tensor

_CHUNK_ROWS = 128
# Fewer images make a chunk, to stay in the cache: as many whole tiles as fit these bytes.
_IMAGE_CHUNKS = (96, 48, 24, 12, 6)
_CHUNK_BYTES = 2 << 20
# Up to this many rows, a weight gradient's sum is one pass, and can go straight into the update.
_SINGLE_PASS_ROWS = 256
# Less than this is not worth synchronising two threads. An update costs about 40 a weight.
_FLOPS_PER_PARTITION = 400_000
_UPDATE_FLOPS = 40
_FEWEST_ROWS_PER_PARTITION = 4
# A large batch has several partitions per thread, so that a fast core can steal from a slow one.
_BALANCING_PARTITIONS = 4
_BALANCING_ROWS = 1024


@dataclass(frozen=True)
class Phase:
    kind: PhaseKind
    ops: tuple[ops.Op, ...]


@dataclass(frozen=True)
class Stage:
    phases: tuple[Phase, ...]
    advance: ops.Advance


@dataclass(frozen=True)
class Plan:
    target: Target
    capacity: int
    threads: int
    partitions: int
    chunk_rows: int
    holds_whole_batch: bool
    stages: Mapping[str, Stage]
    buffers: BufferPlan  # for all partitions if they hold the whole batch, else for each
    # Offsets of statistics and partial sums in the reduction buffer, which all partitions read.
    reduction_offsets: Mapping[Statistic | PartialSums, int]
    # And the float64 totals of each gradient that is a long sum, per partition that computes it.
    totals: Mapping[Gradient, range]
    reduction_bytes: int
    scratch_bytes: int  # for each partition
    private_gradient_bytes: int  # for each partition
    flops_per_row: int
    update_flops: int

    @property
    def nbytes(self) -> int:
        tensors = self.buffers.nbytes * (1 if self.holds_whole_batch else self.partitions)
        own = self.scratch_bytes + self.private_gradient_bytes
        return tensors + self.reduction_bytes + self.partitions * own


def partial_sum_bytes(width: int, target: Target) -> int:
    """Of one partition."""
    return round_up(8 * PARTIAL_SUM_ARRAYS * target.padded(width), 2 * CACHE_LINE)


def make_plan(
    graph: ops.Graph,
    capacity: int,
    layout: Layout,
    target: Target,
    threads: int | None,
    most_chunk_rows: int | None = None,
) -> Plan:
    graph = fuse(graph)
    updates = any(isinstance(op, ops.Update) for op in graph.ops)
    update_flops = _UPDATE_FLOPS * layout.trained_size * updates
    moved = sum(v.size for op in graph.ops for v in op.writes if isinstance(v, Tensor))
    flops_per_row = graph.flops_per_row + 8 * moved
    worthwhile = (capacity * flops_per_row + update_flops) // _FLOPS_PER_PARTITION
    if flops_per_row:
        worthwhile = min(worthwhile, capacity // _FEWEST_ROWS_PER_PARTITION)
    threads = threads or max(1, min(usable_cores(), worthwhile))

    gradient_ops = [op for op in graph.ops if isinstance(op, ops.GradientOp)]
    saved = {value for op in gradient_ops for value in op.reads if isinstance(value, Tensor)}
    saved_size = capacity * sum(tensor.size for tensor in saved)
    weights_outweigh_batch = threads * layout.trained_size > saved_size
    whole = (
        bool(graph.lasting)
        or any(map(_interrupts, graph.ops))
        or (bool(gradient_ops) and (graph.keeps_gradients or weights_outweigh_batch))
    )
    partitions = threads
    has_small_gradients = (
        _BALANCING_PARTITIONS * threads * layout.trained_size <= saved_size or not saved
    )
    if threads > 1 and not whole and has_small_gradients:
        partitions *= max(1, min(_BALANCING_PARTITIONS, capacity // (threads * _BALANCING_ROWS)))
    chunk_rows = min(
        most_chunk_rows or _CHUNK_ROWS, capacity if whole else math.ceil(capacity / partitions)
    )
    is_plain = all(op.is_plain for op in graph.ops)
    if not whole and not is_plain:
        fitting = _CHUNK_BYTES // (moved * target.itemsize)
        chunk_rows = min(
            chunk_rows, next((n for n in _IMAGE_CHUNKS if n <= fitting), _IMAGE_CHUNKS[-1])
        )
    gradient_phase = PhaseKind.OWN_ROWS
    if whole:
        is_direct = is_plain and capacity <= _SINGLE_PASS_ROWS and not graph.keeps_gradients
        gradient_phase = PhaseKind.ONCE if is_direct else PhaseKind.ALL_ROWS
    stages = {name: _split(stage, gradient_phase) for name, stage in graph.stages.items()}

    ordered = [op for stage in stages.values() for phase in stage.phases for op in phase.ops]
    timeline = [(*op.reads, *op.writes) for op in ordered]
    row_count = capacity if whole else chunk_rows
    sizes: dict[Hashable, int] = {
        value: row_count * target.row_stride(value) * target.itemsize
        for in_use in timeline
        for value in in_use
        if isinstance(value, Tensor | Mask)
    }
    # Partitions run at their own pace, so a slot is only reused with the same rows in each place.
    buffers = plan_buffers(timeline, sizes, graph.lasting, equal_sizes_only=whole)
    scratch = max((scratch_size(ops.unfused(op), target, chunk_rows) for op in ordered), default=0)
    reduction_offsets, reduction_bytes = {}, 0
    for value in (v for op in ordered for v in op.writes if isinstance(v, Statistic | PartialSums)):
        reduction_offsets[value] = reduction_bytes
        reduction_bytes += partial_sum_bytes(value.width, target) * (
            partitions if isinstance(value, PartialSums) else 1
        )
    totals = {}
    chunks = math.ceil(capacity / (chunk_rows * (1 if whole else partitions)))
    for op in gradient_ops:
        geometry = geometry_of(op, target)
        if is_long(chunks * (geometry.blocks(chunk_rows) if geometry else 1), target):
            nbytes = round_up(8 * layout.placements[op.output.parameter].size, CACHE_LINE)
            end = reduction_bytes + nbytes * (1 if whole else partitions)
            totals[op.output], reduction_bytes = range(reduction_bytes, end, nbytes), end
    private_gradients = layout.trained_size * target.itemsize if gradient_ops and not whole else 0
    return Plan(
        target,
        capacity,
        threads,
        partitions,
        chunk_rows,
        whole,
        stages,
        buffers,
        reduction_offsets,
        totals,
        reduction_bytes,
        round_up(scratch * target.itemsize, CACHE_LINE),
        private_gradients,
        flops_per_row,
        update_flops,
    )


def _computes_statistics(op: ops.Op) -> bool:
    return any(isinstance(value, Statistic) for value in op.writes)


def _interrupts(op: ops.Op) -> bool:
    """Whether the ops after it must wait for all rows."""
    return isinstance(op, ops.Reduce) and bool(op.inputs) and _computes_statistics(op)


def _split(stage: tuple[ops.Op, ...], gradient_phase: PhaseKind) -> Stage:
    work = [op for op in stage if not isinstance(op, ops.Advance)]
    advance = stage[-1] if isinstance(stage[-1], ops.Advance) else ops.Advance()
    groups: list[list[ops.Op]] = [[] for _ in range(5)]
    weight_sums, first, gradients, last, update = groups
    path: list[tuple[PhaseKind, list[ops.Op]]] = [(PhaseKind.OWN_ROWS, [])]
    for op in work:
        if _interrupts(op):
            path += [(PhaseKind.ONCE, [op]), (PhaseKind.OWN_ROWS, [])]
        elif isinstance(op, ops.Reduce):
            (first if _computes_statistics(op) else last).append(op)
        elif isinstance(op, ops.SumWeights):
            weight_sums.append(op)
        elif isinstance(op, ops.Update):
            update.append(op)
        elif isinstance(op, ops.GradientOp) and gradient_phase != PhaseKind.OWN_ROWS:
            (update if gradient_phase == PhaseKind.ONCE else gradients).append(op)
        else:
            path[-1][1].append(op)
    # Running statistics change in `last`, once it is sure that the update follows.
    phases = [
        (PhaseKind.MEAN_WEIGHTS, weight_sums),
        (PhaseKind.ONCE, first),
        *path,
        (PhaseKind.ALL_ROWS, gradients),
        (PhaseKind.ONCE, last),
        (PhaseKind.ONCE, update),
    ]
    return Stage(tuple(Phase(kind, tuple(some)) for kind, some in phases if some), advance)
