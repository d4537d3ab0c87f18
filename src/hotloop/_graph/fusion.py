"""Folds each run of pointwise maps, and the sums over its results, into the op that feeds it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from hotloop._graph import ops
from hotloop._graph.formula import IDENTITY
from hotloop._graph.pointwise import MOST_MAPS, compose
from hotloop._graph.pooling import average_through_maps
from hotloop._graph.values import PartialSums, Value

Run = list[ops.Op]


def fuse(graph: ops.Graph) -> ops.Graph:
    """Every producer becomes a `Fused`, and stores only what is read outside it.

    Every `Reduce` then reads partial sums instead of tensors.
    """
    graph = average_through_maps(graph)
    runs = {name: _runs(stage) for name, stage in graph.stages.items()}
    needed: set[Value] = set(graph.kept)
    for run in (run for stage in runs.values() for run in stage):
        written = {value for op in run for value in op.writes}
        needed.update(value for op in run for value in op.reads if value not in written)
    stages = {name: tuple(_merge(run, needed) for run in stage) for name, stage in runs.items()}
    return replace(graph, stages=stages)


def _runs(stage: Sequence[ops.Op]) -> list[Run]:
    """A map joins the run that writes the last of its inputs, if that run can take it."""
    runs: list[Run] = []
    writers: dict[Value, int] = {}

    def place(op: ops.Op, has_room: Callable[[Run], bool] = lambda run: True) -> None:
        index = max((writers.get(value, -1) for value in op.reads), default=-1)
        takes_maps = index >= 0 and isinstance(runs[index][0], ops.Producer | ops.Map)
        if not (isinstance(op, ops.Map) and takes_maps and has_room(runs[index])):
            index = len(runs)
            runs.append([])
        runs[index].append(op)
        writers.update(dict.fromkeys(op.writes, index))

    # What follows from parameters alone goes first, so that it parts no map from its producer.
    for op in sorted(stage, key=lambda op: not ops.needs_only_parameters(op)):
        if isinstance(op, ops.Reduce):
            partials = tuple(
                PartialSums(each.width, each.pixels, op.has_moments) for each in op.tensors
            )
            for tensor, partial in zip(op.tensors, partials, strict=True):
                place(ops.Map(IDENTITY, (tensor,), (partial,)))
            op = replace(op, inputs=partials)
        place(op, lambda run: len(run) <= MOST_MAPS)
    return runs


def _merge(run: Sequence[ops.Op], needed: set[Value]) -> ops.Op:
    head = run[0]
    maps = [op for op in run if isinstance(op, ops.Map)]
    if isinstance(head, ops.MaxPool) and head.output_choices not in needed:
        head = replace(head, output_choices=None)
    if isinstance(head, ops.Producer):
        return ops.Fused(head, compose(maps, needed, [head.output]))
    return compose(maps, needed) if maps else head
