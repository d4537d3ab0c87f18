"""The kernel calls of each phase that orthogonalizes an update's directions."""

from collections.abc import Iterator

from hotloop._backends.cpu import gradient_lowering, newton_schulz, update
from hotloop._backends.cpu.addresses import Addresses
from hotloop._backends.cpu.kernel import Arguments, Call, float_argument
from hotloop._backends.cpu.schedule import Orthogonalizing
from hotloop._backends.cpu.sums import is_long
from hotloop._graph import ops
from hotloop._graph.orthogonal import NewtonSchulz, matrix_shape
from hotloop._graph.values import Form, Parameter

_TILE_ROWS = 6


def calls(at: Addresses, op: Orthogonalizing) -> Iterator[Call]:
    """A weight's phases: its direction, that normalized, three matmuls a step, and the way back."""
    if op.phase == 0:
        yield gradient_lowering.coefficients(at, op.update)
    for parameter, iteration in op.update.orthogonalized.items():
        weight = _Weight(at, parameter, iteration)
        step, matmul = divmod(op.phase - 2, 3)
        if op.phase == 0:
            yield weight.direction(op.update.rule_of[parameter])
        elif op.phase == 1:
            yield newton_schulz.Normalize(weight.is_tall), weight.copying(0)
        elif step < iteration.steps:
            yield weight.matmul(step, matmul)
        elif (step, matmul) == (iteration.steps, 0):
            yield newton_schulz.Restore(weight.is_tall), weight.copying(step)


class _Weight:
    def __init__(self, at: Addresses, parameter: Parameter, iteration: NewtonSchulz) -> None:
        self._at, self._parameter, self._iteration = at, parameter, iteration
        self._buffers = at.plan.orthogonal[parameter]
        self._start = at.workspace.reduction_buffer.address
        rows, columns = matrix_shape(parameter)
        self.is_tall, (self._short, self._long) = rows > columns, sorted((rows, columns))
        self._stride = at.plan.target.stride(self._short)

    def direction(self, rule: ops.Rule) -> Call:
        at = self._at
        arguments = gradient_lowering.matrix_operands(at, rule, self._parameter)
        arguments["directions"] = arguments[f"state{rule.state_size}"]
        arguments["sums"] = self._start + self._buffers.sums[at.partition]
        return newton_schulz.Direction(update.compacted(rule.formula)[0]), arguments

    def copying(self, steps_done: int) -> Arguments:
        at, parameter, sums = self._at, self._parameter, self._buffers.sums
        own, placement = at.own(range(self._long), _TILE_ROWS), at.plan.layout.placements[parameter]
        is_flat = parameter.form is Form.VECTOR
        return {
            "first": own.start,
            "last": own.stop,
            "width": self._short,
            "stride": self._stride,
            "outputs": parameter.shape[0],
            "inputs": matrix_shape(parameter)[1] if is_flat else placement.inputs,
            "panel": 1 if is_flat else placement.panel,
            "directions": self._start + self._buffers.directions,
            "held": self._start + self._buffers.held[steps_done % 2],
            "sums": self._start + sums.start,
            "partitions": len(sums),
            "partition_stride": sums.step // 8,
            "rescaling": at.rescaling(parameter),
            "eps": float_argument(self._iteration.eps),
            "gain": float_argument(self._iteration.gain_for(parameter)),
        }

    def matmul(self, step: int, index: int) -> Call:
        buffers, target, stride = self._buffers, self._at.plan.target, self._stride
        (a, b, c), gram, polynomial = self._iteration.coefficients, buffers.gram, buffers.polynomial
        x, next_x = buffers.held[step % 2], buffers.held[1 - step % 2]
        left, right, out, alpha, beta = (
            (x, x, gram, 1.0, 0.0),
            (gram, gram, polynomial, c, b),
            (x, polynomial, next_x, 1.0, a),
        )[index]
        is_gram = out == gram
        own = self._at.own(range(self._long if out == next_x else self._short), _TILE_ROWS)
        row_step, depth_step = (1, stride) if is_gram else (stride, 1)
        first = self._start + own.start * row_step * target.itemsize + left
        depth = self._long if is_gram else self._short
        return newton_schulz.MultiplyAdd(target.panel(self._short), is_long(depth, target)), {
            "left": first,
            "row_step": row_step,
            "depth_step": depth_step,
            "right": self._start + right,
            "addend": 0 if is_gram else first,
            "out": self._start + out + own.start * stride * target.itemsize,
            "count": len(own),
            "depth": depth,
            "padded": target.padded(self._short),
            "stride": stride,
            "alpha": float_argument(alpha),
            "beta": float_argument(beta),
        }
