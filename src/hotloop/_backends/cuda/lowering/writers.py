"""Which ops may finish a gradient themselves, by storing it or by updating its parameter."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from hotloop._graph import ops
from hotloop._graph.values import Gradient, Parameter, Value


def finished(stage: Sequence[ops.Op], updates: bool) -> Iterator[tuple[ops.Op, Gradient]]:
    """An op must be the gradient's only writer.

    An update also waits for every reader of its parameter, and for every loss that trains. An op
    that writes a tensor or reads a parameter may be waited for itself. So it updates only if it
    follows all of those anyway.
    """
    writers = Counter(value for op in stage for value in op.writes if isinstance(value, Gradient))
    # Sets of ops, as bits.
    ancestors: dict[Value, int] = {}
    readers: dict[Parameter, int] = defaultdict(int)
    losses = 0
    for index, op in enumerate(stage):
        losses |= stops_update(op) << index
        for value in op.reads:
            if isinstance(value, Parameter):
                readers[value] |= 1 << index
    for index, op in enumerate(stage):
        before = 1 << index
        for value in op.reads:
            before |= ancestors.get(value, 0)
        ancestors.update(dict.fromkeys(op.writes, before))
        gradients = [v for v in op.writes if isinstance(v, Gradient)]
        can_wait = len(gradients) == len(op.writes)
        can_wait = can_wait and not any(isinstance(value, Parameter) for value in op.reads)
        for gradient in gradients:
            follows_all = not (readers[gradient.parameter] | losses) & ~before
            if writers[gradient] == 1 and (not updates or can_wait or follows_all):
                yield op, gradient


def stops_update(op: ops.Op) -> bool:
    """Whether it is a loss that must be finite for the step to count."""
    return isinstance(op, ops.CrossEntropy) or (isinstance(op, ops.PointwiseLoss) and op.trains)
