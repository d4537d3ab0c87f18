from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotloop._errors import InputError
from hotloop._final import Final
from hotloop._graph.builder import Builder
from hotloop._graph.formula import Formula
from hotloop._graph.numpy_emitter import evaluate
from hotloop._graph.values import Tensor


class TargetRule(NamedTuple):
    """Which finite targets mean something to a loss."""

    is_broken: Formula  # from (target, the number of outputs) to 1 or 0
    text: str  # may have the field {last}: the last output's number


@dataclass(frozen=True)
class Loss(Final, ABC):
    """The base of the losses, for annotations and `isinstance`; not for subclassing."""

    _name: ClassVar[str]
    _is_mean: ClassVar[bool] = True
    _target_rule: ClassVar[TargetRule | None] = None

    def _target_shape(self, output_shape: tuple[int, ...]) -> tuple[int, ...]:
        return output_shape

    def _check_targets(self, name: str, targets: NDArray[Any], outputs: int) -> None:
        if self._target_rule is None:
            return
        (wrong,) = evaluate(self._target_rule.is_broken, targets, np.float64(outputs))
        if wrong.any():
            row, column = divmod(int(wrong.argmax()), targets.shape[1])
            rule = self._target_rule.text.format(last=outputs - 1)
            raise InputError(f"{name} has {targets[row, column]:.10g} in row {row}, but {rule}")

    @property
    def _weighs_rows(self) -> bool:
        """Whether `_mean_weights` can be other than 1."""
        return False

    def _mean_weights(self, targets: NDArray[Any]) -> NDArray[Any] | float:
        """What each row adds to the mean's divisor."""
        return 1.0

    @abstractmethod
    def _emit(
        self,
        builder: Builder,
        prediction: Tensor,
        target: Tensor,
        row_weights: Tensor | None,
        gradient: Tensor | None,
    ) -> None:
        """Emit the op that computes the loss and, if asked for, its gradient by `prediction`."""


@dataclass(frozen=True)
class ClassifierLoss(Loss):
    """A loss on logits. A last layer that turns them into probabilities is folded into it."""

    _folded_layer: ClassVar[str]

    @abstractmethod
    def _probabilities(self, logits: NDArray[Any]) -> NDArray[Any]: ...

    @abstractmethod
    def _classes(self, outputs: NDArray[Any], are_probabilities: bool) -> NDArray[Any]: ...

    @abstractmethod
    def _probability_gradient(
        self, probabilities: NDArray[Any], targets: NDArray[Any]
    ) -> NDArray[Any]:
        """The gradient by the folded layer's output, which only `inspect` ever needs."""
