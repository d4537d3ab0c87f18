"""Joins the many small ops of a trace, so that differentiation sees whole formulas.

A formula's derivative is computed from its inputs or its result, so nothing inside it is stored.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from hotloop._graph import ops
from hotloop._graph.formula import Formula
from hotloop._graph.pointwise import MOST_OPERANDS, Composition
from hotloop._graph.takes import chained
from hotloop._graph.values import Operand, Sample, Tensor, Value

_MOST_STEPS = 96


def merge(forward: Sequence[ops.Op], kept: Collection[Tensor]) -> list[ops.Op]:
    return _merge_maps(_merge_takes(forward, kept), kept)


def _readers(forward: Sequence[ops.Op]) -> dict[Value, list[ops.Op]]:
    readers = defaultdict(list)
    for op in forward:
        for value in dict.fromkeys(op.reads):
            readers[value].append(op)
    return readers


def _merge_takes(forward: Sequence[ops.Op], kept: Collection[Tensor]) -> list[ops.Op]:
    """A take of what another has only moved reads that one's inputs instead."""
    readers = _readers(forward)
    merged: dict[ops.Op, ops.Op] = {}
    movers: dict[Value, tuple[ops.Op, ops.Take]] = {}
    for original in forward:
        op = original
        if isinstance(op, ops.Take):
            for value in [value for value in op.inputs if value in movers]:
                earlier, mover = movers[value]
                if mover.unit == op.unit and len(op.inputs + mover.inputs) <= MOST_OPERANDS:
                    op = chained(mover, op)
                    del merged[earlier]
            is_private = op.output not in kept and len(readers[op.output]) == 1
            if is_private and len(op.indices.array) == 1 and not op.is_max:
                movers[op.output] = original, op
        merged[original] = op
    return list(merged.values())


@dataclass
class _Group:
    """A map, a loss or a sum over pixels, and the maps whose results nothing else reads."""

    root: ops.Map | ops.PointwiseLoss | ops.PixelSum
    operands: set[Operand]
    steps: int
    maps: list[ops.Map] = field(default_factory=list)  # the last first

    def absorb(self, op: ops.Map) -> bool:
        operands = self.operands - {*op.outputs} | {*op.inputs}
        steps = self.steps + len(op.formula.steps)
        if not self._suits(op) or len(operands) > MOST_OPERANDS or steps > _MOST_STEPS:
            return False
        self.operands, self.steps = operands, steps
        self.maps.append(op)
        return True

    def _suits(self, op: ops.Map) -> bool:
        extent = self.root.extent
        if not isinstance(self.root, ops.PixelSum):
            return op.extent == extent
        is_random = any(isinstance(value, Sample) for value in op.inputs)
        return op.extent in (extent, extent._replace(pixels=1)) and not is_random


def _merge_maps(forward: Sequence[ops.Op], kept: Collection[Tensor]) -> list[ops.Op]:
    readers = _readers(forward)
    groups: dict[ops.Op, _Group] = {}
    for op in reversed(forward):
        if isinstance(op, ops.Map) and op.outputs[0] not in kept:
            group, *others = [groups.get(each) for each in readers[op.outputs[0]]] or [None]
            is_inside = group and all(other is group for other in others)
            is_weights = group and getattr(group.root, "row_weights", None) is op.outputs[0]
            if group and is_inside and not is_weights and group.absorb(op):
                groups[op] = group
                continue
        if isinstance(op, ops.Map | ops.PointwiseLoss | ops.PixelSum):
            groups[op] = _Group(op, set(op.inputs), len(op.formula.steps))
    roots = (op for op in forward if op not in groups or groups[op].root is op)
    return [_composed(groups[op]) if op in groups else op for op in roots]


def _composed(group: _Group) -> ops.Op:
    root, composition = group.root, Composition()
    for op in reversed(group.maps):
        composition.apply(op)
    formula, inputs = composition.formula(root.formula(*(composition[v] for v in root.inputs)))
    if not isinstance(root, ops.Map):
        return replace(root, formula=formula, inputs=inputs)
    # What is random is an output too, so that a backward pass that runs later finds the same.
    saved = _random_values(formula, inputs)
    formula = replace(formula, results=formula.results + saved)
    return ops.Map(formula, inputs, (*root.outputs, *(root.extent.new_tensor() for _ in saved)))


def _random_values(formula: Formula, inputs: Sequence[Operand]) -> tuple[int, ...]:
    """The values made of samples alone that meet any other."""
    random = formula.made_only_of([i for i, each in enumerate(inputs) if isinstance(each, Sample)])
    steps = enumerate(formula.steps, formula.arity)
    read = (index for number, step in steps if number not in random for index in step.operands)
    return tuple(sorted(random.intersection(read)))
