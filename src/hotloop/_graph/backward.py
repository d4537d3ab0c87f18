"""The backward pass: from the ops that computed a tensor, those that compute its gradients."""

from collections.abc import Iterator, Sequence

from hotloop._graph import ops
from hotloop._graph.formula import Expr, Formula, trace
from hotloop._graph.pointwise import Recipes, compose
from hotloop._graph.values import Gradient, Operand, Parameter, Statistic, Tensor, Value

_ADD = trace(lambda a, b: a + b, 2)
_SUM = trace(lambda count, total: total, 2)
_THROUGH_MOMENTS = trace(lambda dy, x, mean, offset, slope: dy + offset + slope * (x - mean), 5)


def backward(
    forward: Sequence[ops.Op], output: Tensor, dy: Tensor
) -> tuple[list[ops.Op], dict[Tensor, Tensor]]:
    """Return the ops and each tensor's gradient, given `dy`, the loss's gradient by `output`."""
    walk = _Walk(forward, output, dy)
    for op in reversed(forward):
        walk.go_through(op)
    return walk.emitted, walk.grads


class _Walk:
    """The order of the ops matters, since a map fuses only into the op just before it."""

    def __init__(self, forward: Sequence[ops.Op], output: Tensor, dy: Tensor) -> None:
        self.emitted: list[ops.Op] = []
        self.grads = {output: dy}
        self._recipes = Recipes(forward)
        self._reductions = {
            v: op for op in forward if isinstance(op, ops.Reduce) for v in op.writes
        }
        self._moment_gradients: dict[ops.Op, tuple[Statistic, ...]] = {}

    def go_through(self, op: ops.Op) -> None:
        if op in self._moment_gradients:
            x, mean = op.tensors[0], op.writes[0]
            assert isinstance(mean, Statistic)
            inputs: tuple[Operand, ...] = (self.grads[x], x, mean, *self._moment_gradients[op])
            self.grads[x] = x.like()
            self.emitted.append(ops.Map(_THROUGH_MOMENTS, inputs, (self.grads[x],)))
        result = op.writes[0] if op.writes else None
        if not isinstance(result, Tensor) or result not in self.grads:
            return
        for tensor, part in list(self._differentiate(op, self.grads[result])):
            if tensor in self.grads:
                total = tensor.like()
                self.emitted.append(ops.Map(_ADD, (part, self.grads[tensor]), (total,)))
                part = total
            self.grads[tensor] = part

    def _differentiate(self, op: ops.Op, dy: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Emit the gradient ops of `op`, and yield (input, its gradient) for each input tensor."""
        if isinstance(op, ops.Map):
            yield from self._differentiate_map(op, dy)
        elif not isinstance(op, ops.Gather):
            result = op.tensors[0].like()
            self.emitted += _gradient_ops(op, dy, result)
            yield op.tensors[0], result

    def _differentiate_map(self, op: ops.Map, dy: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        summed: dict[Statistic, Tensor] = {}
        for operand, derivative in zip(op.inputs, op.derivatives, strict=False):
            result = self._apply(derivative, (*op.inputs, *op.tensors[-len(op.outputs) :], dy))
            if isinstance(operand, Tensor):
                yield operand, result
            elif isinstance(operand, Statistic):
                summed[operand] = result
            elif isinstance(operand, Parameter) and result.pixels == 1:
                self.emitted.append(ops.BiasGradient(result, Gradient(operand)))
            elif isinstance(operand, Parameter):
                self.emitted.append(ops.Reduce(_SUM, (result,), (), (Gradient(operand),)))
        if summed:
            self._differentiate_reduction(self._reductions[next(iter(summed))], summed)

    def _differentiate_reduction(self, op: ops.Reduce, summed: dict[Statistic, Tensor]) -> None:
        assert op.derivative
        statistics = tuple(value for value in op.outputs if isinstance(value, Statistic))
        gradients = [Gradient(v) for v in op.vectors if isinstance(v, Parameter) and v.is_trained]
        by_moments = (Statistic(statistics[0].width), Statistic(statistics[0].width))
        if op.has_moments:
            self._moment_gradients[op] = by_moments
        outputs: tuple[Statistic | Gradient, ...] = (*gradients, *by_moments)
        self.emitted.append(ops.Reduce(op.derivative, tuple(summed.values()), statistics, outputs))

    def _apply(self, derivative: Formula, operands: Sequence[Operand]) -> Tensor:
        """Emit a map that reads only the operands it needs, so the others need not be saved."""
        dy = operands[-1]
        assert isinstance(dy, Tensor)
        if derivative.results == (len(operands) - 1,):
            return dy
        used = [index for index in range(len(operands)) if derivative.uses(index)]

        def narrowed(*arguments: Expr) -> list[Expr]:
            given = dict(zip(used, arguments, strict=True))
            return derivative(*(given.get(index, arguments[0]) for index in range(len(operands))))

        result = dy.like()
        inputs = tuple(operands[index] for index in used)
        op = ops.Map(trace(narrowed, len(used)), inputs, (result,))
        if again := [each for operand in inputs for each in self._since_normalising(operand)]:
            op = compose([*dict.fromkeys(again), op], op.outputs)
        self.emitted.append(op)
        return result

    def _since_normalising(self, value: Value) -> list[ops.Map]:
        """A normalisation's gradient reads its input anyway, so what follows is recomputed."""
        maps = self._recipes.of(value)
        starts = [i for i, op in enumerate(maps) if any(v in self._reductions for v in op.inputs)]
        return maps[starts[-1] :] if starts else []


def _gradient_ops(op: ops.Op, dy: Tensor, result: Tensor) -> list[ops.Op]:
    """The input gradient, `result`, goes last."""
    match op:
        case ops.Dense():
            return [
                ops.DenseWeightGradient(op.input, dy, Gradient(op.weight)),
                ops.DenseInputGradient(dy, op.weight, result),
            ]
        case ops.Convolve():
            return [
                ops.ConvolveWeightGradient(op.input, dy, op.window, Gradient(op.weight)),
                ops.ConvolveInputGradient(dy, op.weight, op.window, result),
            ]
        case ops.MaxPool(output_choices=Tensor() as choices):
            return [ops.MaxPoolGradient(dy, choices, op.window, result)]
        case ops.AveragePool():
            return [ops.AveragePoolGradient(dy, op.window, op.counts_padding, result)]
        case ops.Reorder():
            return [ops.Reorder(dy, result)]
        case ops.Vec4Map(derivative=Formula() as derivative, inputs=(tensor,)):
            return [ops.Vec4Map(derivative, (tensor, dy), result)]
        case ops.Softmax():
            return [ops.SoftmaxGradient(op.output, dy, result)]
    raise NotImplementedError(f"no gradient rule for {type(op).__name__}")


def prune(graph: ops.Graph) -> ops.Graph:
    """Drop the ops whose only effect is a tensor that nothing needs."""
    needed: set[object] = set(graph.kept)
    stages = {}
    for name, stage in reversed(list(graph.stages.items())):
        live = []
        for op in reversed(stage):
            has_effect = not op.writes or isinstance(op, ops.CrossEntropy | ops.PointwiseLoss)
            if has_effect or any(
                isinstance(value, Gradient | Parameter) or value in needed for value in op.writes
            ):
                needed.update(op.reads)
                live.append(op)
        stages[name] = tuple(reversed(live))
    return ops.Graph(
        {name: stages[name] for name in graph.stages}, graph.kept, graph.keeps_gradients
    )
