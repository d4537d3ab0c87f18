"""What is rounded for the tensor cores, and what must not be."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from hotloop._backends.cuda.job import Scratch
from hotloop._backends.layout import Layout
from hotloop._graph import ops
from hotloop._graph.formula import IDENTITY, Step
from hotloop._graph.graph import Graph
from hotloop._graph.loss_scale import starts_of_gradients
from hotloop._graph.values import Parameter, Role, Tensor, Value

_Multiplying = ops.Matmul | ops.Convolution | ops.WeightGradient
_Moving = (
    ops.Map | ops.Take | ops.Reorder | ops.RowReduce | ops.ColumnMax | ops.Resample | ops.PixelSum
)
_InputGradient = ops.DenseInputGradient | ops.ConvolveInputGradient
_COMPARISONS = ("less", "less_equal", "equal", "copysign")  # the last looks at a sign
_ZERO = Step("constant", (), 0.0)


@dataclass(frozen=True, eq=False)
class RoundedCopy(Scratch):
    """In half precision, of a span of the model's parameters or of the graph's constants."""

    buffer: Literal["parameters", "constants"]
    span: range


def exact_tensors(graph: Graph) -> frozenset[Tensor]:
    """Before fusion: ids, points, labels and what is tested for equality, with their sources.

    A matmul ends the trail, since its results are only as exact as its operands.
    """
    exact: set[Value] = set()
    for op in reversed(graph.ops):
        exact.update(_read_exactly(op))
        if isinstance(op, _Moving) and not exact.isdisjoint(op.writes):
            exact.update(op.reads)
    return frozenset(value for value in exact if isinstance(value, Tensor))


def _read_exactly(op: ops.Op) -> Iterator[Value]:
    if isinstance(op, ops.Lookup | ops.LookupGradient):
        yield op.ids
    elif isinstance(op, ops.GridLookup | ops.GridGradient):
        yield op.points
    elif isinstance(op, ops.CrossEntropy):
        yield op.target
    elif isinstance(op, ops.Map | ops.PointwiseLoss | ops.PixelSum):
        # As a one-hot row, an id's check and the gradient of a maximum do. Zero survives rounding.
        steps, arity = op.formula.steps, op.formula.arity
        for step in (step for step in steps if step.operation in ("equal", "floor")):
            if not any(index >= arity and steps[index - arity] == _ZERO for index in step.operands):
                yield from (op.inputs[index] for index in step.operands if index < arity)
        # What is left once the whole turns are taken away, as in an encoding, needs every digit.
        sources: set[int] = set()
        for number, step in reversed(list(enumerate(steps, arity))):
            if step.operation == "rint" or number in sources:
                sources.update(step.operands)
        yield from (op.inputs[index] for index in sources if index < arity)


def rough_values(graph: Graph) -> set[Value]:
    """Those that follow from a matmul, and so have its rounding errors."""
    rough: set[Value] = set()
    for op in graph.ops:
        if _is_matmul(op):
            rough.update(op.writes if isinstance(op, ops.Fused) else op.tensors[-1:])
        elif not rough.isdisjoint(op.reads):
            rough.update(op.writes)
    return rough


def may_hide_overflow(some_ops: Sequence[ops.Op]) -> bool:
    """Before fusion: whether a map compares a matmul's result, which makes a number of a NaN.

    In training only a comparison on the way to a loss counts, and only if no gradient would show
    the NaN: a weight's shows its layer's input, and an input's shows the weight.
    """
    losses = starts_of_gradients(some_ops)
    needed: set[Value] = {value for op in losses for value in op.reads}
    for op in reversed(some_ops):
        needed.update(() if needed.isdisjoint(op.writes) else op.reads)
    trained = {op.output.parameter for op in some_ops if isinstance(op, ops.WeightGradient)}
    passed_back = {op.weight for op in some_ops if isinstance(op, _InputGradient)}
    showing = trained & passed_back
    unseen: set[Value] = set()
    for op in (op for op in some_ops if not (losses and needed.isdisjoint(op.writes))):
        if isinstance(op, ops.Matmul | ops.Convolution):
            unseen.update(() if op.weight in showing else op.tensors[-1:])
        elif not unseen.isdisjoint(op.reads):
            steps = op.formula.steps if isinstance(op, ops.Map) else ()
            if any(step.operation in _COMPARISONS for step in steps):
                return True
            unseen.update(op.writes)
    return False


def shown_values(graph: Graph, exact: Collection[Tensor]) -> set[Value]:
    """Those that reach a loss or the caller without being rounded for a matmul."""
    shown: set[Value] = {*graph.kept, *exact}
    for op in reversed(graph.ops):
        if isinstance(op, ops.Loss | ops.Scatter) or not shown.isdisjoint(op.writes):
            multiplied = ops.unfused(op).reads if _is_matmul(op) else ()
            shown.update(value for value in op.reads if value not in multiplied)
    return shown


def _is_matmul(op: ops.Op) -> bool:
    return isinstance(ops.unfused(op), ops.Matmul | ops.Convolution)


def multiplying_copies(graph: Graph, exact: Collection[Tensor]) -> Graph:
    """Before fusion. A matmul reads a copy of an exact tensor, so that only that is rounded."""

    def rewrite(stage: Sequence[ops.Op]) -> Iterator[ops.Op]:
        copies: dict[Tensor, Tensor] = {}
        for op in stage:
            changes: dict[str, Any] = {}
            for field in fields(op) if isinstance(op, _Multiplying) else ():
                value = getattr(op, field.name)
                if field.name != "output" and value in exact:
                    if value not in copies:
                        copies[value] = value.like()
                        yield ops.Map(IDENTITY, (value,), (copies[value],))
                    changes[field.name] = copies[value]
            yield replace(op, **changes) if changes else op

    return graph.rewritten(lambda stage: list(rewrite(stage)))


def rounded_tensors(graph: Graph, exact: Collection[Tensor]) -> frozenset[Tensor]:
    """After fusion: what the matmuls read; and images, unless they are the caller's."""
    multiplied, spared = set(), {*graph.kept, *exact}
    for op in graph.ops:
        producer = ops.unfused(op)
        if isinstance(producer, _Multiplying):
            multiplied |= {value for value in producer.reads if isinstance(value, Tensor)}
        elif isinstance(producer, ops.Reorder):
            spared.add(producer.input)
        elif isinstance(producer, ops.CrossEntropy):  # so that it scores what `predict` gives
            spared.add(producer.prediction)
        elif isinstance(producer, ops.Gather):
            spared.update(op.tensors)
        elif isinstance(producer, ops.MaxPool) and producer.output_choices:
            spared.add(producer.output_choices)
    # A statistic of each pixel, such as a norm, is small, and much else is computed from it.
    images = {t for op in graph.ops for t in op.tensors if t.pixels > 1 and t.width > 1}
    return frozenset(multiplied | (images - spared))


def weight_copies(
    some_ops: Sequence[ops.Op], layout: Layout
) -> dict[Parameter, tuple[RoundedCopy, int]]:
    """For each weight that they multiply: its copy, and its offset there in bytes."""
    producers = map(ops.unfused, some_ops)
    weights = {op.weight for op in producers if isinstance(op, ops.Matmul | ops.Convolution)}
    copies: dict[Parameter, tuple[RoundedCopy, int]] = {}
    for is_constant in (False, True):
        some = [weight for weight in weights if (weight.role is Role.CONSTANT) == is_constant]
        if spans := layout.spans(some):
            span = range(spans[0].start, spans[-1].stop)
            copy = RoundedCopy(2 * len(span), "constants" if is_constant else "parameters", span)
            copies |= {w: (copy, 2 * (layout.placements[w].offset - span.start)) for w in some}
    return copies
