"""Which of a sweep's scores it shows, and which makes a member the best."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from hotloop import _checks as checks
from hotloop._errors import InputError
from hotloop._sweep.members import GRID_KEYS
from hotloop._sweep.spec import SweepSpec

_HIGHER_IS_BETTER = "accuracy", "r2"
_OWN_KEYS = (*GRID_KEYS, "fold", "score", "spread", "members", "diverged")


class Ranking(NamedTuple):
    score: str
    others: tuple[str, ...]  # that the result shows by name, besides the loss
    ranked_by: str  # "loss" or the score
    maximize: bool

    @classmethod
    def of(cls, spec: SweepSpec, metric: Any, maximize: Any) -> Self:
        objective = spec.splits[0].config.objective
        named = (*objective.term_names, *objective.metric_names)
        if taken := [name for name in named if name in _OWN_KEYS]:
            raise InputError(
                f"{taken[0]!r} is a key of a sweep's table; give that metric or term another name"
            )
        names = [name for name in spec.score_names if name != "rmse" or name in named]
        metric = checks.choice("metric", metric, names)
        usual = next((name for name in _HIGHER_IS_BETTER if name in names), "loss")
        score = usual if metric == "loss" else metric
        others = (name for name in names if name != "loss" and (name != score or name in named))
        maximize = metric in _HIGHER_IS_BETTER if maximize is None else maximize
        return cls(score, tuple(others), metric, checks.flag("maximize", maximize))

    def key(self, row: Mapping[str, Any]) -> tuple[float, ...]:
        """The least is best. A setting that sometimes diverges comes after all that never do."""
        if row["score"] is None:
            return (2,)
        sign = -1 if self.maximize else 1
        if self.ranked_by == "loss":
            return bool(row["diverged"]), sign * row["loss"], -row["score"]
        return bool(row["diverged"]), sign * row["score"], row["loss"]
