"""One short function an op. A tensor is an array of (rows * pixels, width)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import singledispatchmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop._backends.host import as_array
from hotloop._backends.interface import Feed, Storage
from hotloop._backends.memory import Buffer
from hotloop._backends.records import HISTORY_LENGTH
from hotloop._backends.reference import windows
from hotloop._graph import ops, random
from hotloop._graph.numpy_emitter import evaluate
from hotloop._graph.values import Gradient, Mask, Parameter, Source, Statistic, Tensor, Value

Array = NDArray[Any]


@dataclass
class Batch:
    feed: Feed
    indices: NDArray[np.int64]
    weight_sum: float
    loss: float = 0.0
    hits: float = 0.0

    def rows_of(self, source: Source) -> Array:
        data = as_array(self.feed.sources[source])
        return data[self.indices].reshape(len(self.indices), -1).astype(np.float64)


class Interpreter:
    def __init__(self, storage: Storage, record: Buffer, history: Buffer) -> None:
        self.values: dict[Value, Array] = {}
        self._layout = storage.layout
        self._parameters = as_array(storage.parameters)
        self._gradients = as_array(storage.gradients)
        self._optimizer_state = as_array(storage.optimizer_state)
        self._counters = as_array(storage.counters)[0]
        self._run = as_array(record)[0]
        self._history = as_array(history)

    def run_batch(self, stage: Sequence[ops.Op], feed: Feed) -> None:
        if self._run["diverged"] or self._run["overflowed"]:
            return
        indices = self._run["position"] + np.arange(self._run["rows"])
        if feed.shuffle:
            indices = random.shuffled(indices, feed.rows, feed.seed, int(self._counters["epoch"]))
        batch = Batch(feed, indices, weight_sum=len(indices))
        for op in stage:
            results = self._apply(op, batch) or ()
            for value, result in zip(op.writes, results, strict=False):
                if isinstance(value, Tensor | Statistic):
                    self.values[value] = result
                else:
                    self._get(value, batch)[...] = result

    def _get(self, value: Value, batch: Batch) -> Array:
        if isinstance(value, Tensor | Statistic):
            return self.values[value]
        if isinstance(value, Mask):
            draws = int(self._counters["draws"])
            return random.mask_values(value, batch.feed.seed, draws, len(batch.indices))
        if isinstance(value, Gradient):
            return self._view(self._gradients, value.parameter)
        assert isinstance(value, Parameter)
        return self._view(self._parameters, value)

    def _view(self, flat: Array, parameter: Parameter) -> Array:
        offset = self._layout.placements[parameter].offset
        stored = flat[offset : offset + parameter.size]
        return stored.reshape(parameter.shape[0], -1) if len(parameter.shape) > 1 else stored

    @singledispatchmethod
    def _apply(self, op: ops.Op, batch: Batch) -> list[Array] | None:
        """Return the values of the op's outputs."""
        raise NotImplementedError(type(op).__name__)

    @_apply.register
    def _gather(self, op: ops.Gather, batch: Batch) -> list[Array]:
        rows = batch.rows_of(op.source).reshape(-1, *op.output.shape)
        if op.augment:
            rows = random.augmented(rows, op.augment, batch.feed.seed, int(self._counters["draws"]))
        return [_as_matrix(rows, op.output)]

    @_apply.register
    def _reorder(self, op: ops.Reorder, batch: Batch) -> list[Array]:
        matrix = self.values[op.input].reshape(-1, op.input.pixels, op.input.width)
        return [_as_matrix(op.input.from_matrix(matrix), op.output)]

    @_apply.register
    def _reduce(self, op: ops.Reduce, batch: Batch) -> list[Array]:
        if isinstance(op.outputs[0], Parameter) and not np.isfinite(batch.loss):
            return []
        inputs = [self.values[tensor] for tensor in op.inputs]
        reduced = [matrix.sum(axis=0) for matrix in inputs]
        if op.has_moments:
            reduced = [inputs[0].mean(axis=0), inputs[0].var(axis=0)]
        vectors = [self._get(vector, batch).copy() for vector in op.vectors]
        return evaluate(op.formula, np.float64(len(inputs[0]) if inputs else 0), *reduced, *vectors)

    @_apply.register
    def _scatter(self, op: ops.Scatter, batch: Batch) -> None:
        results = as_array(batch.feed.sources[Source.RESULTS])
        results.reshape(len(results), -1)[batch.indices] = self.values[op.input]

    @_apply.register
    def _map(self, op: ops.Map, batch: Batch) -> list[Array]:
        return evaluate(op.formula, *(self._get(operand, batch) for operand in op.inputs))

    @_apply.register
    def _vec4_map(self, op: ops.Vec4Map, batch: Batch) -> list[Array]:
        components = [self.values[tensor][:, i::4] for tensor in op.inputs for i in range(4)]
        vec4s = np.stack(evaluate(op.formula, *components), axis=-1)
        return [vec4s.reshape(len(vec4s), -1)]

    @_apply.register
    def _dense(self, op: ops.Dense, batch: Batch) -> list[Array]:
        return [
            self.values[op.input].reshape(len(batch.indices), -1) @ self._get(op.weight, batch).T
        ]

    @_apply.register
    def _dense_input_gradient(self, op: ops.DenseInputGradient, batch: Batch) -> list[Array]:
        return [(self.values[op.grad] @ self._get(op.weight, batch)).reshape(-1, op.output.width)]

    @_apply.register
    def _dense_weight_gradient(self, op: ops.DenseWeightGradient, batch: Batch) -> list[Array]:
        return [self.values[op.grad].T @ self.values[op.input].reshape(len(batch.indices), -1)]

    @_apply.register
    def _convolve(self, op: ops.Convolve, batch: Batch) -> list[Array]:
        taps = windows.cut(self.values[op.input], op.window)
        return [taps.reshape(len(taps), -1) @ self._get(op.weight, batch).T]

    @_apply.register
    def _convolve_input_gradient(self, op: ops.ConvolveInputGradient, batch: Batch) -> list[Array]:
        taps = self.values[op.grad] @ self._get(op.weight, batch)
        return [windows.add_back(taps.reshape(len(taps), op.window.taps, -1), op.window)]

    @_apply.register
    def _convolve_weight_gradient(self, op: ops.ConvolveWeightGradient, _: Batch) -> list[Array]:
        taps = windows.cut(self.values[op.input], op.window)
        return [self.values[op.grad].T @ taps.reshape(len(taps), -1)]

    def _seen_by(self, op: ops.MaxPool | ops.AveragePool, batch: Batch) -> Array:
        operands = (self._get(value, batch) for value in (op.input, *op.vectors))
        return np.asarray(evaluate(op.formula, *operands)[0])

    @_apply.register
    def _max_pool(self, op: ops.MaxPool, batch: Batch) -> list[Array]:
        choices = windows.largest(self._seen_by(op, batch), op.window)
        taps = windows.cut(self.values[op.input], op.window)
        return [np.take_along_axis(taps, choices[:, None], axis=1)[:, 0], choices]

    @_apply.register
    def _max_pool_gradient(self, op: ops.MaxPoolGradient, batch: Batch) -> list[Array]:
        is_chosen = self.values[op.choices][:, None] == np.arange(op.window.taps)[:, None]
        return [windows.add_back(np.where(is_chosen, self.values[op.grad][:, None], 0), op.window)]

    @_apply.register
    def _average_pool(self, op: ops.AveragePool, batch: Batch) -> list[Array]:
        sums = windows.cut(self._seen_by(op, batch), op.window).sum(axis=1)
        return [windows.divided(sums, op.window, op.counts_padding)]

    @_apply.register
    def _average_pool_gradient(self, op: ops.AveragePoolGradient, batch: Batch) -> list[Array]:
        fractions = windows.divided(self.values[op.grad], op.window, op.counts_padding)
        return [windows.add_back(fractions[:, None].repeat(op.window.taps, axis=1), op.window)]

    @_apply.register
    def _bias_gradient(self, op: ops.BiasGradient, batch: Batch) -> list[Array]:
        return [self.values[op.grad].sum(axis=0)]

    @_apply.register
    def _softmax(self, op: ops.Softmax, batch: Batch) -> list[Array]:
        return [np.exp(_log_softmax(self.values[op.input]))]

    @_apply.register
    def _softmax_gradient(self, op: ops.SoftmaxGradient, batch: Batch) -> list[Array]:
        probabilities, grad = self.values[op.probabilities], self.values[op.grad]
        return [probabilities * (grad - (probabilities * grad).sum(axis=1, keepdims=True))]

    @_apply.register
    def _sum_weights(self, op: ops.SumWeights, batch: Batch) -> None:
        batch.weight_sum = batch.rows_of(Source.MEAN_WEIGHTS).sum()

    @_apply.register
    def _cross_entropy(self, op: ops.CrossEntropy, batch: Batch) -> list[Array]:
        logits, labels = self.values[op.prediction], self.values[op.target]
        classes = op.prediction.width
        wanted = (1 - op.smoothing) * (np.arange(classes) == labels) + op.smoothing / classes
        if op.class_weights:
            wanted *= self._get(op.class_weights, batch)
        if op.row_weights:
            wanted *= self.values[op.row_weights]
        logs = _log_softmax(logits)
        batch.loss = -(wanted * logs).sum()
        batch.hits = (logits.argmax(axis=1) == labels[:, 0]).sum()
        gradient = np.exp(logs) * wanted.sum(axis=1, keepdims=True) - wanted
        return [gradient * _inverse(batch.weight_sum)]

    @_apply.register
    def _pointwise_loss(self, op: ops.PointwiseLoss, batch: Batch) -> list[Array]:
        prediction, target = self.values[op.prediction], self.values[op.target]
        loss, gradient, hits = evaluate(op.formula, prediction, target)
        weights = self.values[op.row_weights] if op.row_weights else 1.0
        batch.loss, batch.hits = (loss * weights).sum(), hits.sum()
        return [
            gradient * weights * (_inverse(batch.weight_sum * op.target.width) if op.mean else 1)
        ]

    @_apply.register
    def _update(self, op: ops.Update, batch: Batch) -> None:
        if not np.isfinite(batch.loss):
            return
        settings = np.array([self._counters["step"], *batch.feed.settings], np.float64)
        weights = self._parameters[: self._layout.trained_size]
        is_bias = np.arange(len(weights)) >= self._layout.first_bias
        arguments = (weights, self._gradients, is_bias, *self._optimizer_state)
        overflowed, *new = evaluate(op.rule, *arguments, *evaluate(op.coefficients, *settings))
        self._run["overflowed"] = overflowed.any()
        for array, values in zip((weights, *self._optimizer_state), new, strict=True):
            array[:] = values

    @_apply.register
    def _advance(self, op: ops.Advance, batch: Batch) -> None:
        run, counters = self._run, self._counters
        if op.steps and not np.isfinite(batch.loss):
            run["diverged"] = 1
            return
        counters["step"] += op.steps
        counters["draws"] += op.draws
        run["steps"] += 1
        run["loss"] += batch.loss
        run["weight_sum"] += batch.weight_sum
        run["hits"] += batch.hits
        run["position"] += run["rows"]
        if run["position"] == run["dataset_rows"]:
            self._history[run["passes"] % HISTORY_LENGTH] = (
                run["loss"],
                run["weight_sum"],
                run["hits"],
            )
            run["position"] = run["loss"] = run["weight_sum"] = run["hits"] = 0
            run["passes"] += 1
            counters["epoch"] += run["shuffle"]
        run["rows"] = min(run["batch_size"], run["dataset_rows"] - run["position"])


def _as_matrix(rows: Array, tensor: Tensor) -> Array:
    return (
        rows.reshape(-1, tensor.width, tensor.pixels).transpose(0, 2, 1).reshape(-1, tensor.width)
    )


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def _inverse(weight_sum: float) -> float:
    """A batch without weight has no gradient."""
    return 1 / weight_sum if weight_sum > 0 else 0.0
