"""Forward mode: from ops that compute some tensors, ops that compute their tangents too."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from hotloop._graph import ops
from hotloop._graph.derivatives import push_forward
from hotloop._graph.emission import Emitter, Reduction, is_max
from hotloop._graph.pointwise import Composition
from hotloop._graph.takes import input_starts, table
from hotloop._graph.values import Sample, Tensor


def jvp(
    forward: Sequence[ops.Op], seeds: Mapping[Tensor, Tensor]
) -> tuple[list[ops.Op], dict[Tensor, Tensor]]:
    """The ops that follow `forward`, and each tensor's tangent, given those in `seeds`.

    They are ops like any other, so `jvp` and `vjp` take them in turn.
    """
    walk = _Walk(seeds)
    for op in forward:
        has_tensor_result = any(isinstance(value, Tensor) for value in op.writes)
        if has_tensor_result and any(value in walk.tangents for value in op.reads):
            walk.go_through(op)
    return walk.ops, walk.tangents


class _Walk(Emitter):
    def __init__(self, seeds: Mapping[Tensor, Tensor]) -> None:
        super().__init__()
        self.tangents = dict(seeds)

    def go_through(self, op: ops.Op) -> None:
        x, y = op.tensors[0], op.writes[0]
        assert isinstance(y, Tensor)
        if isinstance(op, ops.Map):
            self._through_map(op)
        elif isinstance(op, ops.Take) and not op.is_max:
            self.tangents[y] = self._through_take(op, y)
        elif x not in self.tangents or isinstance(op, ops.Lookup):
            pass  # ids and a pool's choices are whole numbers
        elif isinstance(op, ops.Moments):
            self._through_moments(op, self.tangents[x])
        elif is_max(op):
            assert isinstance(op, Reduction)
            is_largest, count = self.winners(op)
            picked = self.map(lambda a, b: a * b, x.extent, is_largest, self.tangents[x])
            self.tangents[y] = self.map(
                lambda a, n: a / n, y.extent, self.sums_like(op, picked), count
            )
        else:
            self.tangents[y] = self._through_linear(op, self.tangents[x], y.like())

    def _through_linear(self, op: ops.Op, dx: Tensor, dy: Tensor) -> Tensor:
        match op:
            case ops.Dense():
                return self.emit(ops.Dense(dx, op.weight, dy))
            case ops.MaxPool(output_choices=Tensor() as choices):
                return self.chosen(dx, choices, op.window)
            case ops.GridLookup():
                total = self.map(lambda: 0.0, dy.extent)
                for axis, slope in self.slopes(op).items():
                    step = dx.extent._replace(width=1).new_tensor()
                    self.emit(ops.Take((dx,), table(np.array([axis])), "pixel", step))
                    total = self.map(lambda a, b, c: a + b * c, dy.extent, total, slope, step)
                return total
            case ops.ColumnSum():
                return self.column_sums(dx)
            case ops.Convolve() | ops.AveragePool() | ops.Reorder() | ops.RowReduce():
                return self.emit(replace(op, input=dx, output=dy))
            case (
                ops.DenseInputGradient()
                | ops.ConvolveInputGradient()
                | ops.MaxPoolGradient()
                | ops.AveragePoolGradient()
            ):
                return self.emit(replace(op, grad=dx, output=dy))
        raise NotImplementedError(f"no tangent rule for {type(op).__name__}")

    def _through_take(self, op: ops.Take, y: Tensor) -> Tensor:
        """Inputs without a tangent are left out."""
        starts, inputs = input_starts(op), []
        numbers, count = np.full(starts[-1] + 1, -1), 0
        for value, start, stop in zip(op.inputs, starts, starts[1:], strict=False):
            if isinstance(value, Tensor) and value in self.tangents:
                inputs.append(self.tangents[value])
                numbers[start:stop] = np.arange(count, count := count + stop - start)
        return self.emit(
            ops.Take(tuple(inputs), table(numbers[op.indices.array]), op.unit, y.like())
        )

    def _through_moments(self, op: ops.Moments, dx: Tensor) -> None:
        x, mean = op.input, op.output_mean
        spread = self.map(lambda x, mean, dx: 2 * (x - mean) * dx, x.extent, x, mean, dx)
        for statistic, terms in ((mean, dx), (op.output_variance, spread)):
            operands = self.column_sums(terms), op.output_count
            self.tangents[statistic] = self.map(lambda a, n: a / n, mean.extent, *operands)

    def _through_map(self, op: ops.Map) -> None:
        composition = Composition()
        outputs = [output for output in op.outputs if isinstance(output, Tensor)]
        known = {n: composition[y] for n, y in zip(op.formula.results, outputs, strict=True)}
        inputs = [
            known.get(index, composition[v]) if isinstance(v, Sample) else composition[v]
            for index, v in enumerate(op.inputs)
        ]
        of_inputs = {
            index: composition[self.tangents[value]]
            for index, value in enumerate(op.inputs)
            if isinstance(value, Tensor) and value in self.tangents
        }
        if results := push_forward(op.formula, op.formula.values(inputs, known), of_inputs):
            tangents = {outputs[position]: outputs[position].like() for position in results}
            formula, operands = composition.formula(list(results.values()))
            self.ops.append(ops.Map(formula, operands, tuple(tangents.values())))
            self.tangents |= tangents
