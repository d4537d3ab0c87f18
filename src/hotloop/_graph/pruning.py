"""Drops what nothing needs."""

from collections.abc import Container
from dataclasses import replace

from hotloop._graph import ops
from hotloop._graph.formula import record_used
from hotloop._graph.graph import Graph
from hotloop._graph.pointwise import Composition
from hotloop._graph.values import Tensor


def prune(graph: Graph) -> Graph:
    """Without the ops, and the results of maps, that are only tensors which nothing reads."""
    needed: set[object] = set(graph.kept)
    stages = {}
    for name, stage in reversed(list(graph.stages.items())):
        live = []
        for op in reversed(stage):
            has_effect = not op.writes or isinstance(op, ops.Loss)
            if has_effect or any(v in needed or not isinstance(v, Tensor) for v in op.writes):
                live.append(_narrowed(op, needed))
                needed.update(live[-1].reads)
        stages[name] = tuple(reversed(live))
    return replace(graph, stages={name: stages[name] for name in graph.stages})


def _narrowed(op: ops.Op, needed: Container[object]) -> ops.Op:
    if not isinstance(op, ops.Map | ops.PointwiseLoss | ops.PixelSum):
        return op
    if all(v in needed for v in op.outputs):
        return op
    composition = Composition()
    results = op.formula(*(composition[operand] for operand in op.inputs))
    loss = [results.pop(0)] if isinstance(op, ops.PointwiseLoss) else []
    outputs = {v: result for v, result in zip(op.outputs, results, strict=True) if v in needed}
    formula, inputs = record_used(composition.arguments, [*loss, *outputs.values()])
    return replace(op, formula=formula, inputs=tuple(inputs), outputs=tuple(outputs))  # type: ignore[arg-type]
