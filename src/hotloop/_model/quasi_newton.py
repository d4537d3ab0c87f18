"""Training by `LBFGS`. The host searches, and the device computes each loss and gradient."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotloop._backends.interface import Feed, Program
from hotloop._backends.records import HISTORY_LENGTH
from hotloop._errors import InputError
from hotloop._graph.graph import with_gradients
from hotloop._graph.values import Parameter, Tensor
from hotloop._model.steps import Step
from hotloop.optim._lbfgs import Vector, direction, dot
from hotloop.optim._line_search import Trial, search


class _Point(NamedTuple):
    weights: Vector  # those that can be trained
    loss: float  # infinite if it or the gradient is not finite
    gradient: Vector
    totals: Vector


class QuasiNewtonProgram(Program):
    """Runs `inner`, whose step keeps its gradients and leaves the weights alone, for one member.

    The storage has all its state after each step, so a resumed run computes the same bits.
    """

    def __init__(self, inner: Program, step: Step) -> None:
        if any(isinstance(value, Parameter) for op in step.graph.ops for value in op.writes):
            raise InputError(
                "LBFGS moves the weights too fast for a BatchNorm's running statistics to follow; "
                "freeze that layer, or use LayerNorm"
            )
        super().__init__(inner.backend, step.graph, inner.capacity, inner.storage)
        self._inner, self._readout, layout = inner, step.readout, inner.storage.layout
        self._is_trained = np.zeros(layout.trained_size, bool)
        for span in layout.spans(with_gradients(step.graph.ops)):
            self._is_trained[span.start : span.stop] = True

    def bind(self, *feeds: Feed) -> None:
        super().bind(*feeds)
        backend, storage, size = self.backend, self.storage, len(self._is_trained)
        self._status = self.statuses()
        self._counters = backend.download(storage.counters)
        parameters = backend.download(storage.parameters)
        self._weights, self._untrained = parameters[:size], parameters[size:]
        self._pairs = backend.download(storage.optimizer_state).reshape(-1, 2, size)
        self._products = [dot(*pair) for pair in self._pairs]  # zero for a pair that is absent
        self._point: _Point | None = None
        self._has_converged = False

    def unbind(self) -> None:
        self._inner.unbind()
        super().unbind()

    def run(self, stage: str, steps: int) -> None:
        status = self._status[0]
        try:
            with np.errstate(all="ignore"):
                for _ in range(0 if status["diverged"] else steps):
                    self._point = start = self._point or self._evaluate(stage, self._weights)
                    if math.isinf(start.loss):
                        status["diverged"] = 1
                        break
                    if not self._has_converged:
                        self._move(stage, start)
                    self._count(start.totals)
        finally:  # after Ctrl-C too, the weights are no trial's
            self._upload(self._weights)
            self.backend.upload(self.record, self._status)

    def read(self, tensor: Tensor, rows: int) -> NDArray[Any]:
        return self._inner.read(tensor, rows)

    def _upload(self, weights: Vector) -> None:
        self.backend.upload(self.storage.parameters, np.concatenate([weights, self._untrained]))
        self.backend.upload(self.storage.counters, self._counters)

    def _evaluate(self, stage: str, weights: Vector) -> _Point:
        backend, inner, (feed,) = self.backend, self._inner, self.feeds
        self._upload(weights)  # with the counters, so that the same points are drawn
        inner.bind(replace(feed, rows=feed.batch_size, position=0, totals=()))
        inner.run(stage, 1)
        (totals,) = inner.totals(range(1))
        gradient = np.where(self._is_trained, backend.download(self.storage.gradients), 0)
        loss = self._readout.loss_of_step(totals, feed.batch_size)
        if inner.status()["diverged"] or not math.isfinite(loss + dot(gradient, gradient)):
            loss = math.inf
        return _Point(weights, loss, gradient, totals)

    def _move(self, stage: str, start: _Point) -> None:
        slot, count = int(self._counters["step"][0]) % len(self._pairs), len(self._pairs)
        ages = (index % count for index in range(slot, slot + count))
        present = (i for i in ages if self._products[i] > 0)
        pairs = [(self._pairs[i, 0], self._pairs[i, 1], self._products[i]) for i in present]
        line = np.where(self._is_trained, direction(start.gradient, pairs), 0)
        if (end := self._search(stage, start, line, is_scaled=bool(pairs))) is start:
            # Rounding hides any gain along that line. Without a history it would be the same again.
            self._has_converged = not pairs
            self._pairs[:], self._products = 0, [0.0] * count
            self.backend.fill(self.storage.optimizer_state, 0)
            return
        pair = np.stack([end.weights - start.weights, end.gradient - start.gradient])
        if not (0 < dot(*pair) < math.inf and 0 < dot(pair[1], pair[1]) < math.inf):
            pair[:] = 0
        self._pairs[slot], self._products[slot] = pair, dot(*pair)
        self.backend.upload(self.storage.optimizer_state.rows(2 * slot, 2 * slot + 2), pair)
        self._point, self._weights = end, end.weights

    def _search(self, stage: str, start: _Point, line: Vector, is_scaled: bool) -> _Point:
        if not -math.inf < (slope := dot(start.gradient, line)) < 0:
            return start
        points = {0.0: start}

        def evaluate(length: float) -> Trial:
            weights = start.weights + length * line
            known = (each for each in points.values() if np.array_equal(each.weights, weights))
            points[length] = point = next(known, None) or self._evaluate(stage, weights)
            return Trial(length, point.loss, dot(point.gradient, line))

        first = 1.0 if is_scaled else min(1.0, 1 / float(np.abs(line).sum()))
        return points[search(Trial(0.0, start.loss, slope), first, evaluate).length]

    def _count(self, totals: Vector) -> None:
        """As a step's `Advance` does, but the draws stay."""
        status, own = self._status[0], self._status["totals"][0, : self.total_count]
        self._counters["step"] += 1
        status["steps"] += 1
        status["position"] = (status["position"] + status["rows"]) % status["dataset_rows"]
        own += totals
        if not status["position"]:
            row = int(status["passes"]) % HISTORY_LENGTH
            self.backend.upload(self.history.rows(row, row + 1), own.copy())
            status["passes"] += 1
            own[:] = 0
