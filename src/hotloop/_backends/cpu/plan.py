"""Decides how a graph's work is shared among threads, and where its tensors lie.

There are two arrangements for training, and the one that moves less between cores is taken.

- By chunks: each share takes chunks of rows forward and backward while they are in its cache,
  into gradients of its own. The update sums those. This suits large batches.
- Whole batch: each share takes its rows forward and back through tensors that hold the whole
  batch. Then each finds a block of the weight gradients from all rows. This suits large weights,
  and it is the only way to keep tensors or gradients, or to wait for the batch's statistics.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from hotloop._backends.cpu.geometry import geometry_of, scratch_size
from hotloop._backends.cpu.machine import CACHE_LINE, Target, usable_cores
from hotloop._backends.cpu.reduction import TALLY_ARRAYS
from hotloop._backends.cpu.sums import is_long
from hotloop._backends.cpu.team import PhaseKind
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
# Less than this is not worth the meeting of two threads. An update costs about 40 a weight.
_FLOPS_PER_SHARE = 400_000
_UPDATE_FLOPS = 40
_FEWEST_ROWS_PER_SHARE = 4
# A large batch has several shares for each thread, so that a fast core can relieve a slow one.
_BALANCING_SHARES = 4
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
    shares: int
    chunk_rows: int
    holds_whole_batch: bool
    stages: Mapping[str, Stage]
    buffers: BufferPlan  # for all shares if they hold the whole batch, else for each
    # What all shares can read: where each statistic and each share's tally lies in `board_bytes`.
    board: Mapping[Statistic | PartialSums, int]
    # And the float64 totals of each gradient that is a long sum, for each share that finds it.
    totals: Mapping[Gradient, range]
    board_bytes: int
    scratch_bytes: int  # for each share
    private_gradient_bytes: int  # for each share
    flops_per_row: int
    update_flops: int

    @property
    def nbytes(self) -> int:
        tensors = self.buffers.nbytes * (1 if self.holds_whole_batch else self.shares)
        own = self.scratch_bytes + self.private_gradient_bytes
        return tensors + self.board_bytes + self.shares * own


def tally_bytes(width: int, target: Target) -> int:
    """Of one share."""
    return round_up(8 * TALLY_ARRAYS * target.padded(width), 2 * CACHE_LINE)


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
    worthwhile = (capacity * flops_per_row + update_flops) // _FLOPS_PER_SHARE
    if flops_per_row:
        worthwhile = min(worthwhile, capacity // _FEWEST_ROWS_PER_SHARE)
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
    shares = threads
    has_small_gradients = (
        _BALANCING_SHARES * threads * layout.trained_size <= saved_size or not saved
    )
    if threads > 1 and not whole and has_small_gradients:
        shares *= max(1, min(_BALANCING_SHARES, capacity // (threads * _BALANCING_ROWS)))
    chunk_rows = min(
        most_chunk_rows or _CHUNK_ROWS, capacity if whole else math.ceil(capacity / shares)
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
    # Shares run at their own pace, so a slot may only be reused with the same rows in each place.
    buffers = plan_buffers(timeline, sizes, graph.lasting, equal_sizes_only=whole)
    scratch = max((scratch_size(ops.unfused(op), target, chunk_rows) for op in ordered), default=0)
    board, board_bytes = {}, 0
    for value in (v for op in ordered for v in op.writes if isinstance(v, Statistic | PartialSums)):
        board[value] = board_bytes
        board_bytes += tally_bytes(value.width, target) * (
            shares if isinstance(value, PartialSums) else 1
        )
    totals = {}
    chunks = math.ceil(capacity / (chunk_rows * (1 if whole else shares)))
    for op in gradient_ops:
        geometry = geometry_of(op, target)
        if is_long(chunks * (geometry.blocks(chunk_rows) if geometry else 1), target):
            nbytes = round_up(8 * layout.placements[op.output.parameter].size, CACHE_LINE)
            end = board_bytes + nbytes * (1 if whole else shares)
            totals[op.output], board_bytes = range(board_bytes, end, nbytes), end
    private_gradients = layout.trained_size * target.itemsize if gradient_ops and not whole else 0
    return Plan(
        target,
        capacity,
        threads,
        shares,
        chunk_rows,
        whole,
        stages,
        buffers,
        board,
        totals,
        board_bytes,
        round_up(scratch * target.itemsize, CACHE_LINE),
        private_gradients,
        flops_per_row,
        update_flops,
    )


def _finds_statistics(op: ops.Op) -> bool:
    return any(isinstance(value, Statistic) for value in op.writes)


def _interrupts(op: ops.Op) -> bool:
    """Whether the ops after it must wait for all rows."""
    return isinstance(op, ops.Reduce) and bool(op.inputs) and _finds_statistics(op)


def _split(stage: tuple[ops.Op, ...], gradient_phase: PhaseKind) -> Stage:
    work = [op for op in stage if not isinstance(op, ops.Advance)]
    advance = stage[-1] if isinstance(stage[-1], ops.Advance) else ops.Advance()
    groups: list[list[ops.Op]] = [[] for _ in range(5)]
    masses, first, gradients, last, update = groups
    path: list[tuple[PhaseKind, list[ops.Op]]] = [(PhaseKind.OWN_ROWS, [])]
    for op in work:
        if _interrupts(op):
            path += [(PhaseKind.ONCE, [op]), (PhaseKind.OWN_ROWS, [])]
        elif isinstance(op, ops.Reduce):
            (first if _finds_statistics(op) else last).append(op)
        elif isinstance(op, ops.SumWeights):
            masses.append(op)
        elif isinstance(op, ops.Update):
            update.append(op)
        elif isinstance(op, ops.GradientOp) and gradient_phase != PhaseKind.OWN_ROWS:
            (update if gradient_phase == PhaseKind.ONCE else gradients).append(op)
        else:
            path[-1][1].append(op)
    # Running statistics change in `last`, once it is sure that the update follows.
    phases = [
        (PhaseKind.MEAN_WEIGHTS, masses),
        (PhaseKind.ONCE, first),
        *path,
        (PhaseKind.ALL_ROWS, gradients),
        (PhaseKind.ONCE, last),
        (PhaseKind.ONCE, update),
    ]
    return Stage(tuple(Phase(kind, tuple(some)) for kind, some in phases if some), advance)
