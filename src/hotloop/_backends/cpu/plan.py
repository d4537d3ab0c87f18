"""Decides how a graph's work is shared among threads, and where its tensors lie.

There are two arrangements for training, and the one that moves less between cores is taken.

- By chunks: each share takes chunks of rows forward and backward while they are in its cache,
  into gradients of its own. The update sums those. This suits large batches.
- Whole batch: each share takes its rows forward and back through tensors that hold the whole
  batch. Then each finds a block of the weight gradients from all rows. This suits large weights,
  and it is the only way to keep tensors or gradients.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from hotloop._backends.cpu.machine import CACHE_LINE, Target, usable_cores
from hotloop._backends.cpu.team import PhaseKind
from hotloop._backends.layout import Layout
from hotloop._backends.memory import round_up
from hotloop._graph import ops
from hotloop._graph.buffers import BufferPlan, plan_buffers
from hotloop._graph.fusion import fuse
from hotloop._graph.values import Mask, Tensor

_CHUNK_ROWS = 128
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
    threads: int
    shares: int
    chunk_rows: int
    holds_whole_batch: bool
    stages: Mapping[str, Stage]
    buffers: BufferPlan  # for all shares if they hold the whole batch, else for each
    transpose_bytes: int  # for each share
    private_gradient_bytes: int  # for each share
    flops_per_row: int
    update_flops: int

    @property
    def nbytes(self) -> int:
        tensors = self.buffers.nbytes * (1 if self.holds_whole_batch else self.shares)
        return tensors + self.shares * (self.transpose_bytes + self.private_gradient_bytes)


def make_plan(
    graph: ops.Graph, capacity: int, layout: Layout, target: Target, threads: int | None
) -> Plan:
    graph = fuse(graph)
    updates = any(isinstance(op, ops.Update) for op in graph.ops)
    update_flops = _UPDATE_FLOPS * layout.trained_size * updates
    moved = sum(v.width for op in graph.ops for v in op.writes if isinstance(v, Tensor))
    flops_per_row = graph.flops_per_row + 8 * moved
    worthwhile = (capacity * flops_per_row + update_flops) // _FLOPS_PER_SHARE
    if flops_per_row:
        worthwhile = min(worthwhile, capacity // _FEWEST_ROWS_PER_SHARE)
    threads = threads or max(1, min(usable_cores(), worthwhile))

    gradient_ops = [op for op in graph.ops if isinstance(op, ops.GradientOp)]
    saved = {value for op in gradient_ops for value in op.reads if isinstance(value, Tensor)}
    saved_size = capacity * sum(tensor.width for tensor in saved)
    weights_outweigh_batch = threads * layout.trained_size > saved_size
    whole = bool(graph.lasting) or (
        bool(gradient_ops) and (graph.keeps_gradients or weights_outweigh_batch)
    )
    shares = threads
    has_small_gradients = (
        _BALANCING_SHARES * threads * layout.trained_size <= saved_size or not saved
    )
    if threads > 1 and not whole and has_small_gradients:
        shares *= max(1, min(_BALANCING_SHARES, capacity // (threads * _BALANCING_ROWS)))
    chunk_rows = min(_CHUNK_ROWS, capacity if whole else math.ceil(capacity / shares))
    gradient_phase = PhaseKind.OWN_ROWS
    if whole:
        is_direct = capacity <= _SINGLE_PASS_ROWS and not graph.keeps_gradients
        gradient_phase = PhaseKind.ONCE if is_direct else PhaseKind.ALL_ROWS
    stages = {name: _split(stage, gradient_phase) for name, stage in graph.stages.items()}

    ordered = [op for stage in stages.values() for phase in stage.phases for op in phase.ops]
    moments = [(*op.reads, *op.writes) for op in ordered]
    row_count = capacity if whole else chunk_rows
    sizes: dict[Hashable, int] = {
        value: row_count * target.stride(value.width) * target.itemsize
        for moment in moments
        for value in moment
        if isinstance(value, Tensor | Mask)
    }
    # Shares run at their own pace, so a slot may only be reused with the same rows in each place.
    buffers = plan_buffers(moments, sizes, graph.lasting, equal_sizes_only=whole)
    producers = [op.producer for op in ordered if isinstance(op, ops.Fused)]
    transposes = [
        target.padded(op.error.width) * target.panel(op.output.width) * target.itemsize
        for op in producers
        if isinstance(op, ops.DenseInputGradient)
    ]
    private_gradients = layout.trained_size * target.itemsize if gradient_ops and not whole else 0
    return Plan(
        target,
        threads,
        shares,
        chunk_rows,
        whole,
        stages,
        buffers,
        round_up(max(transposes, default=0), CACHE_LINE),
        private_gradients,
        flops_per_row,
        update_flops,
    )


def _split(stage: tuple[ops.Op, ...], gradient_phase: PhaseKind) -> Stage:
    *work, advance = stage
    assert isinstance(advance, ops.Advance)
    by_kind: dict[PhaseKind, list[ops.Op]] = {kind: [] for kind in PhaseKind}
    for op in work:
        match op:
            case ops.SumMasses():
                by_kind[PhaseKind.MASSES].append(op)
            case ops.Update():
                by_kind[PhaseKind.ONCE].append(op)
            case _:
                by_kind[
                    gradient_phase if isinstance(op, ops.GradientOp) else PhaseKind.OWN_ROWS
                ].append(op)
    return Stage(tuple(Phase(kind, tuple(some)) for kind, some in by_kind.items() if some), advance)
