"""Chooses a member's epoch: for each row's prediction, by the other rows."""

import math
from typing import NamedTuple

import numpy as np

from hotloop._model.arrays import Array
from hotloop._model.scores import Scores
from hotloop._model.state import Arrays, State
from hotloop._tables.split import PARTS
from hotloop._tables.train.members import Member, SearchSpec

_SCORED_EPOCHS = 12


class Outcome(NamedTuple):
    """A member that diverged before its first score has no weights."""

    weights: Arrays
    best_epoch: int
    deviations: Array  # from the baseline, of its validation rows
    history: Array  # for each epoch: the loss, the accuracy, and both on the validation rows


def scored_epochs(epochs: int, all_of_them: bool) -> list[int]:
    """Closer together at first, where a noisy table has its best."""
    if all_of_them:
        return list(range(1, epochs + 1))
    fractions = (np.arange(1, _SCORED_EPOCHS + 1) / _SCORED_EPOCHS) ** 2
    return sorted({math.ceil(epochs * fraction) for fraction in fractions})


class BestEpochs:
    """The weights are those of the best epoch on all of the fold's validation rows.

    The predictions for each part of those rows are from the best epoch on the other parts.
    """

    def __init__(self, spec: SearchSpec, member: Member) -> None:
        rows, first = member.rows.validation, spec.folds.scored.start
        own = slice(rows.start, rows.stop)
        self.has_diverged = False
        self._member, self._outputs, self._y = member, spec.outputs, spec.y[own]
        self._weights = np.ones(len(rows)) if spec.weights is None else spec.weights[own, 0]
        self._parts = spec.folds.parts[rows.start - first : rows.stop - first]
        if len(np.unique(self._parts)) == 1:  # a fold of one group has no other rows to choose by
            self._parts = np.arange(len(rows)) % PARTS
        self._least = np.full(PARTS + 1, math.inf)  # without each part, and with all
        self._deviations = np.zeros((len(rows), len(spec.outputs.baseline)), np.float32)
        self._parameters: Array | None = None
        self._best_epoch = 0
        self._training: list[tuple[float, float]] = []
        self._validation: list[tuple[int, float, float]] = []

    @property
    def stale(self) -> int:
        return len(self._training) - self._best_epoch

    def trained(self, scores: Scores) -> None:
        self._training.append((scores.loss, scores.accuracy or 0))

    def keep_if_last(self, parameters: Array) -> bool:
        if is_last := len(self._training) == self._member.last_epoch:
            self._parameters, self._best_epoch = parameters, len(self._training)
        return is_last

    def validated(self, parameters: Array, results: Array) -> float:
        """Returns the loss."""
        outputs, weights, epoch = self._outputs, self._weights, len(self._training)
        with np.errstate(all="ignore"):  # what is not finite is never the best
            if self._member.setting.architecture.is_exponential:
                deviations = outputs.deviations(results, True)
            else:
                deviations = results - outputs.baseline
            values = outputs.final(deviations)
            sums = np.bincount(self._parts, outputs.row_losses(values, self._y) * weights, PARTS)
            # Summed anew, so that the part's own loss does not even change a rounding.
            losses = (1 - np.eye(PARTS + 1, PARTS)) @ sums
        is_best = (losses <= self._least) & np.isfinite(deviations).all()
        self._least[is_best] = losses[is_best]
        np.copyto(self._deviations, deviations, where=is_best[self._parts, None])
        if is_best[-1]:
            self._parameters, self._best_epoch = parameters, epoch
        hits = values.argmax(axis=1) == self._y[:, 0]
        loss, accuracy = np.array([losses[-1], weights @ hits]) / (weights.sum() or 1)
        self._validation.append((epoch, loss, accuracy))
        return float(loss)

    def outcome(self, state: State) -> Outcome:
        """The validation's history is interpolated between the epochs that were scored."""
        if self._parameters is None:
            return Outcome({}, 0, self._deviations, np.zeros((0, 4)))
        weights = state.storage.layout.unpack(self._parameters, state.network.parameters.values())
        scored, *series = np.transpose(self._validation or [(self._best_epoch, 0, 0)])
        epochs = np.arange(1, scored[-1] + 1)
        validation = (np.interp(epochs, scored, each) for each in series)
        history = np.column_stack([self._training[: len(epochs)], *validation])
        return Outcome(weights, self._best_epoch, self._deviations, history)
