"""The invariants of a step's graph and of a plan for it. A breach is a fault in hotloop itself."""

from collections import Counter
from collections.abc import Iterable, Sequence

from hotloop._graph import ops
from hotloop._graph.graph import Graph, with_gradients
from hotloop._graph.takes import input_starts, unit_size
from hotloop._graph.values import (
    Extent,
    Form,
    Gradient,
    Operand,
    Parameter,
    PartialSums,
    Role,
    Tensor,
    is_vector,
)


class InvariantError(AssertionError):
    """Raised rather than asserted, so that `python -O` cannot let a wrong number through."""


def _require(condition: object, op: ops.Op | None, fault: str) -> None:
    if not condition:
        raise InvariantError(f"{ops.op_name(op)} {fault}" if op else fault)


def verified(graph: Graph) -> Graph:
    """A tensor is written once, before it is read; one that no op writes is the caller's input."""
    written = {value for op in graph.ops for value in op.writes}
    ready: set[object] = set()
    for op in graph.ops:
        for value in op.reads:
            is_early = isinstance(value, Tensor | PartialSums) and value in written
            _require(value in ready or not is_early, op, "reads a tensor before it is written")
        for value in op.writes:
            if isinstance(value, Tensor | PartialSums):
                _require(value not in ready, op, "writes a tensor again")
                ready.add(value)
            elif isinstance(value, Gradient):
                _require(value.parameter.is_trained, op, "writes a gradient that has no place")
            else:
                is_running = isinstance(value, Parameter) and value.role is Role.RUNNING
                _require(is_running, op, "writes a weight")
        for part in (op.producer, op.epilogue) if isinstance(op, ops.Fused) else (op,):
            _verify_op(part)
    for stage in graph.stages.values():
        _verify_update(stage)
    return graph


def _fits(operand: Operand, extent: Extent) -> bool:
    has_rows = operand.extent[:2] in (extent[:2], (extent.rows, 1)) or is_vector(operand)
    return has_rows and operand.width in (1, extent.width)


def _verify_op(op: ops.Op) -> None:
    match op:
        case ops.Map() | ops.PointwiseLoss():
            results = len(op.outputs) + isinstance(op, ops.PointwiseLoss)
            sizes = op.formula.arity, len(op.formula.results)
            _require(results and sizes == (len(op.inputs), results), op, "has another formula")
            _require(all(_fits(v, op.extent) for v in op.inputs), op, "has a wrong input")
            _require(all(v.extent == op.extent for v in op.outputs), op, "has a wrong output")
        case ops.PixelSum():
            sizes, flat = (len(op.inputs), len(op.outputs)), op.extent._replace(pixels=1)
            has_formula = (op.formula.arity, len(op.formula.results)) == sizes
            _require(has_formula, op, "has another formula")
            _require(all(_fits(v, op.extent) for v in op.inputs), op, "has a wrong input")
            _require(all(v.extent == flat for v in op.outputs), op, "has a wrong output")
        case ops.Resample():
            pixels = op.y.sources * op.x.sources, op.y.positions * op.x.positions
            _require((op.input.pixels, op.output.pixels) == pixels, op, "has a wrong stencil")
        case ops.CrossEntropy():
            labels = Extent(op.prediction.rows, 1, op.prediction.pixels)
            _require(op.target.extent == labels, op, "has wrong labels")
        case ops.Take():
            indices = op.indices.array
            _require(indices.shape[1] == unit_size(op.output, op.unit), op, "has a wrong table")
            _require(
                -1 <= indices.min() <= indices.max() < input_starts(op)[-1], op, "reads outside"
            )
            shared = {"pixel": 2, "row": 1, "all": 0}[op.unit]
            _require(len({t.extent[:shared] for t in op.tensors}) <= 1, op, "mixes its units")
            has_parameters = len(op.tensors) <= len(op.inputs)
            has_batch = any(tensor.rows is None for tensor in op.tensors)
            _require(
                not (has_batch if op.unit == "all" else has_parameters), op, "has a wrong unit"
            )
        case ops.Reduce():
            operands = *op.inputs, *op.vectors
            _require(all(v.width == op.width for v in operands), op, "mixes widths")
            _require(all(map(is_vector, op.vectors)), op, "reads rows as a vector")
        case ops.Dense() | ops.DenseInputGradient():
            x, y = op.tensors if isinstance(op, ops.Dense) else op.tensors[::-1]
            weight = op.weight
            fits = (x.pixels, x.width, y.pixels, y.width) == (
                weight.taps,
                weight.channels,
                1,
                weight.outputs,
            )
            _require(
                fits and x.rows == y.rows and weight.form is Form.MATRIX, op, "has a wrong weight"
            )
        case ops.BiasGradient():
            _require(op.grad.extent[1:] == op.output.parameter.extent[1:], op, "has a wrong input")
        case ops.GridLookup():
            extent = op.points.extent._replace(width=op.grid.width)
            fits = op.points.width == op.grid.dimensions and op.output.extent == extent
            size = op.grid.entries * op.grid.features
            _require(fits and op.table.width == size, op, "has a wrong operand")
        case ops.Lookup():
            extent = Extent(op.ids.rows, op.ids.size, op.table.channels)
            _require(op.ids.pixels == 1 and op.output.extent == extent, op, "has a wrong output")


def _verify_update(stage: Sequence[ops.Op]) -> None:
    for update in (op for op in stage if isinstance(op, ops.Update)):
        named = [parameter for rule in update.rules for parameter in rule.parameters]
        _require(len(named) == len(update.rule_of), update, "has two rules for a weight")
        if computed := set(with_gradients(stage)):
            _require(computed == set(named), update, "does not update what has a gradient")


def verify_plan(graph: Graph, planned: Iterable[ops.Op], updated: Iterable[Parameter]) -> None:
    """A plan runs every op exactly once, and updates each of the update's weights exactly once."""
    counts = Counter(planned)
    for op in graph.ops:
        _require(counts.pop(op, 0) == 1, op, "is not in the plan exactly once")
    _require(not counts, None, "the plan has an op that the graph lacks")
    wanted = Counter(p for op in graph.ops if isinstance(op, ops.Update) for p in op.rule_of)
    _require(Counter(updated) == wanted, None, "the plan does not update each weight once")
