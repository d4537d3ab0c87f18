"""Folds each run of pointwise maps, and the sums over its results, into the op that feeds it."""

from collections.abc import Sequence
from dataclasses import replace

from hotloop._graph import ops
from hotloop._graph.formula import IDENTITY
from hotloop._graph.pointwise import MOST_MAPS, compose
from hotloop._graph.pooling import average_through_maps
from hotloop._graph.values import Tally, Tensor, Value


def fuse(graph: ops.Graph) -> ops.Graph:
    """Every producer becomes a `Fused`, and stores only what is read outside it.

    Every `Reduce` then reads tallies instead of tensors.
    """
    graph = average_through_maps(graph)
    runs = {name: _runs(stage) for name, stage in graph.stages.items()}
    needed: set[Value] = set(graph.kept)
    for run in (run for stage in runs.values() for run in stage):
        written = {value for op in run for value in op.writes}
        needed.update(value for op in run for value in op.reads if value not in written)
    stages = {name: tuple(_merge(run, needed) for run in stage) for name, stage in runs.items()}
    return replace(graph, stages=stages)


def _runs(stage: Sequence[ops.Op]) -> list[list[ops.Op]]:
    runs: list[list[ops.Op]] = []
    for op in stage:
        if isinstance(op, ops.Reduce):
            op = replace(op, inputs=tuple(_tally(runs, each, op.has_moments) for each in op.inputs))
        if runs and _continues(runs[-1], op):
            runs[-1].append(op)
        else:
            runs.append([op])
    return runs


def _takes_maps(run: Sequence[ops.Op]) -> bool:
    return isinstance(run[0], ops.Producer | ops.Map)


def _continues(run: Sequence[ops.Op], op: ops.Op) -> bool:
    return (
        isinstance(op, ops.Map)
        and _takes_maps(run)
        and len(run) <= MOST_MAPS
        and any(value in op.inputs for earlier in run for value in earlier.writes)
    )


def _tally(runs: list[list[ops.Op]], tensor: Tensor | Tally, has_moments: bool) -> Tally:
    """Has the run that writes the tensor tally it, or else a new one."""
    tally = Tally(tensor.width, tensor.pixels, has_moments)
    assert isinstance(tensor, Tensor)
    writers = (run for run in reversed(runs) if any(tensor in op.writes for op in run))
    run = next(filter(_takes_maps, writers), None)
    if run is None:
        runs.append(run := [])
    run.append(ops.Map(IDENTITY, (tensor,), (tally,)))
    return tally


def _merge(run: Sequence[ops.Op], needed: set[Value]) -> ops.Op:
    head = run[0]
    maps = [op for op in run if isinstance(op, ops.Map)]
    if isinstance(head, ops.MaxPool) and head.output_choices not in needed:
        head = replace(head, output_choices=None)
    if isinstance(head, ops.Producer):
        return ops.Fused(head, compose(maps, needed, [head.output]))
    return compose(maps, needed) if maps else head
