"""Runs of maps: following them back from a tensor, and composing them into one."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from hotloop._graph import ops
from hotloop._graph.formula import Expr, trace
from hotloop._graph.values import Operand, PartialSums, Tensor, Value, Vector

# Bounds a kernel's size, its arguments and the depth of a trace.
MOST_MAPS = 8


class Recipes:
    """How tensors follow from one other tensor by maps alone, whose other inputs are vectors."""

    def __init__(self, some_ops: Iterable[ops.Op], kept: Collection[Value] = ()) -> None:
        self._readers = Counter(kept)
        self._makers: dict[Value, ops.Map] = {}
        for op in some_ops:
            self._readers.update(set(op.reads))
            if isinstance(op, ops.Map) and len(op.outputs) == 1:
                source, *others = op.inputs
                if isinstance(source, Tensor) and all(isinstance(v, Vector) for v in others):
                    self._makers[op.outputs[0]] = op

    def of(self, tensor: Value) -> list[ops.Map]:
        """The maps that lead to it, in order."""
        maps: list[ops.Map] = []
        while tensor in self._makers and len(maps) < MOST_MAPS:
            maps.insert(0, self._makers[tensor])
            tensor = maps[0].inputs[0]
        return maps

    def only_for(self, tensor: Tensor) -> list[ops.Map]:
        """The last of those, as far back as each result has a single reader."""
        maps = self.of(tensor)
        shared = [i for i, op in enumerate(maps) if self._readers[op.outputs[0]] > 1]
        return maps[max(shared, default=-1) + 1 :]


def compose(
    maps: Sequence[ops.Map], needed: Collection[Value], produced: Sequence[Tensor] = ()
) -> ops.Map:
    """One map, which writes what is `needed`. What is `produced` comes first among its inputs."""
    written: list[Tensor | PartialSums] = [
        *produced,
        *(value for op in maps for value in op.outputs),
    ]
    outside = dict.fromkeys(value for op in maps for value in op.inputs if value not in written)
    inputs: tuple[Operand, ...] = (*produced, *outside)
    outputs = tuple(value for value in written if value in needed)

    def composed(*arguments: Expr) -> list[Expr]:
        values: dict[Value, Expr] = dict(zip(inputs, arguments, strict=True))
        for op in maps:
            results = op.formula(*(values[operand] for operand in op.inputs))
            values.update(zip(op.outputs, results, strict=True))
        return [values[value] for value in outputs]

    return ops.Map(trace(composed, len(inputs)), inputs, outputs)
