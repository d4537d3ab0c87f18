"""From the totals that a device sums, to the loss, its terms and the metrics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from hotloop import _hints as hints
from hotloop._display.history import epoch_count, history_frame, history_html
from hotloop._graph.lowering.terms import Summand
from hotloop._graph.ops import WEIGHT_SUM
from hotloop._graph.traced.nodes import Node
from hotloop._model.ids import bad_id

_MOST_PRINTED_EPOCHS = 10
_OWN_SCORES = "loss", "accuracy", "val_loss", "val_accuracy"


class Scores(NamedTuple):
    loss: float
    accuracy: float | None
    terms: dict[str, float]
    metrics: dict[str, float]


@dataclass(frozen=True)
class Readout:
    """Which of a graph's totals make each score."""

    loss: Sequence[Summand] = ()
    accuracy: Sequence[Summand] = ()
    terms: Mapping[str, Sequence[Summand]] = field(default_factory=dict)
    metrics: Mapping[str, Sequence[Summand]] = field(default_factory=dict)
    id_slots: Mapping[int, Node] = field(default_factory=dict)

    @property
    def is_mean(self) -> bool:
        return all(summand.divisor for summand in self.loss)

    def check_ids(self, totals: Any) -> None:
        for slot, node in self.id_slots.items():
            if math.isnan(totals[slot]):
                raise bad_id(node)

    def loss_of_step(self, totals: Any, rows: int) -> float:
        return _score(self.loss, totals, rows, 1)

    def scores(self, totals: Any, rows: int, batch_size: int) -> Scores:
        """Of a pass over so many rows."""
        self.check_ids(totals)
        of_pass = totals, rows, math.ceil(rows / batch_size)
        return Scores(
            _score(self.loss, *of_pass),
            _score(self.accuracy, *of_pass) if self.accuracy else None,
            {name: _score(summands, *of_pass) for name, summands in self.terms.items()},
            {name: _score(summands, *of_pass) for name, summands in self.metrics.items()},
        )


def _score(summands: Sequence[Summand], totals: Any, rows: int, steps: int) -> float:
    divisors = {"weight": float(totals[WEIGHT_SUM]), "rows": rows, "steps": steps, None: 1}
    score = 0.0
    for slot, factor, divisor in summands:
        by = float(totals[divisor]) if isinstance(divisor, int) else divisors[divisor]
        if factor and by:  # a pass without weight has a loss of zero
            score += float(totals[slot]) / (by / factor)
    return score


@dataclass(kw_only=True)
class History:
    """The scores of a run, with a value for each epoch. A notebook shows them as curves.

    Lists that do not apply, without validation or classes, stay empty. Training scores are
    gathered while the epoch trains, so with dropout on.

    Attributes:
        loss: The loss on the training rows.
        accuracy: A classifier's accuracy on the training rows.
        val_loss: The loss on the validation rows, after each epoch.
        val_accuracy: A classifier's accuracy on the validation rows.
        terms: A list for each named term of an objective. With validation, also one under "val_"
            and that name.
        metrics: Likewise, for each of the model's `metrics`.
    """

    loss: list[float] = field(default_factory=list)
    accuracy: list[float] = field(default_factory=list)
    val_loss: list[float] = field(default_factory=list)
    val_accuracy: list[float] = field(default_factory=list)
    terms: dict[str, list[float]] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=dict)

    if not TYPE_CHECKING:  # so that type checkers still report the mistake
        __iter__ = None  # or Python would iterate by __getitem__

        def __getitem__(self, key):
            raise TypeError(f"a History is no dict. {hints.HISTORY}")

    def to_frame(self) -> Any:
        """The scores as a pandas DataFrame.

        Returns:
            A row for each epoch, indexed from 1, and a column for each list that is not empty,
            those in `terms` and `metrics` too.

        Raises:
            MissingExtraError: If pandas is not installed.
        """
        return history_frame(series_of(self))

    def _repr_html_(self) -> str:
        return history_html(series_of(self))

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        """A notebook stores this text beside the HTML, so it must not grow with the epochs."""
        series = series_of(self)
        if (epochs := epoch_count(series)) <= _MOST_PRINTED_EPOCHS:
            printer.text(repr(self))
        else:
            last = {name: values[-1] for name, values in series.items() if values}
            printer.text(f"<History of {epochs:,} epochs, ending with {last}>")


def record(history: History, scores: Scores, is_validation: bool = False) -> None:
    prefix = "val_" * is_validation
    getattr(history, f"{prefix}loss").append(scores.loss)
    if scores.accuracy is not None:
        getattr(history, f"{prefix}accuracy").append(scores.accuracy)
    for lists, values in ((history.terms, scores.terms), (history.metrics, scores.metrics)):
        for name, value in values.items():
            lists.setdefault(prefix + name, []).append(value)


def series_of(history: History) -> dict[str, list[float]]:
    """Every list, by the name that `monitor` and the progress bar know it by."""
    own = {name: getattr(history, name) for name in _OWN_SCORES}
    return own | history.terms | history.metrics
