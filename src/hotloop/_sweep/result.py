"""What a sweep returns."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, final, overload

import numpy as np
from numpy.typing import ArrayLike

from hotloop._errors import DivergenceError, InputError
from hotloop._model.arrays import Array
from hotloop._model.classification import Classifier
from hotloop._model.model import Model
from hotloop._model.snapshot import Snapshot
from hotloop._sweep.members import Member


@final
class Ensemble:
    """Several models of one shape, averaged."""

    def __init__(self, models: Iterable[Model]) -> None:
        self.models = list(models) if isinstance(models, Iterable) else []
        if not self.models or not all(isinstance(model, Model) for model in self.models):
            raise InputError("an Ensemble takes a list of one or more Models")
        first = self.models[0]
        for model in self.models:
            if (model.input_shape, model.output_shape) != (first.input_shape, first.output_shape):
                raise InputError(
                    f"an Ensemble's models must have the same shapes, unlike {first} and {model}"
                )

    def __repr__(self) -> str:
        return f"<Ensemble of {len(self.models):,} like {self.models[0]!r}>"

    def predict(self, x: ArrayLike) -> Array:
        return self._mean(lambda model: model.predict(x))

    def predict_proba(self, x: ArrayLike) -> Array:
        return self._mean(lambda model: model.predict_proba(x))

    def predict_classes(self, x: ArrayLike) -> Array:
        """By the mean of the probabilities."""
        classifier = Classifier(self.models[0]._engine.network, "predict_classes")
        return classifier.classes(self.predict_proba(x), are_probabilities=True)

    def _mean(self, answer: Callable[[Model], Array]) -> Array:
        first = answer(self.models[0])
        total = sum(map(answer, self.models[1:]), first.astype(np.float64))
        return np.asarray(total / len(self.models), first.dtype)


class _Models(Sequence[Model]):
    """Each is unpacked and put on the device when it is first asked for."""

    def __init__(self, members: Sequence[Member], restore: Callable[[Snapshot], Model]) -> None:
        self._states = [(member.state, member.trained) for member in members]  # not their data
        self._restore = restore
        self._restored: dict[int, Model] = {}

    def __repr__(self) -> str:
        return f"<{len(self):,} models>"

    def __len__(self) -> int:
        return len(self._states)

    @overload
    def __getitem__(self, index: int) -> Model: ...
    @overload
    def __getitem__(self, index: slice) -> list[Model]: ...
    def __getitem__(self, index: int | slice) -> Model | list[Model]:
        chosen = range(len(self))[index]
        return list(map(self._model, chosen)) if isinstance(chosen, range) else self._model(chosen)

    def _model(self, index: int) -> Model:
        if index not in self._restored:
            state, trained = self._states[index]
            assert trained is not None
            model = self._restore(dataclasses.replace(state, learned=trained.unpack()))
            self._restored.setdefault(index, model)
        return self._restored[index]


@final
class SweepResult:
    """`table` has a dict for each setting, best first; `members` one for each of `models`.

    A score is the validation `metric`: accuracy for a classifier, and otherwise r2. What is best
    goes by `ranked_by`, which is "loss" or that metric.
    """

    metric: str
    ranked_by: str
    table: list[dict[str, Any]]
    members: list[dict[str, Any]]
    models: Sequence[Model]
    _finalists: list[int]  # the best setting's members that did not diverge

    def __init__(self) -> None:
        raise TypeError("a SweepResult comes from hotloop.sweep")

    @classmethod
    def _of(
        cls,
        members: Sequence[Member],
        metric: str,
        ranked_by: str,
        restore: Callable[[Snapshot], Model],
    ) -> Self:
        result = cls.__new__(cls)
        result.metric, result.ranked_by = metric, ranked_by
        result.models = _Models(members, restore)
        result.members = [result._describe(member) for member in members]
        by_setting: dict[tuple[tuple[str, float], ...], list[int]] = {}
        for index, member in enumerate(members):
            by_setting.setdefault(tuple(member.setting.items()), []).append(index)
        rows = [
            (result._summarise(dict(key), indices), indices) for key, indices in by_setting.items()
        ]
        rows.sort(key=lambda row: result._rank(row[0]))
        result.table = [summary for summary, _ in rows]
        result._finalists = [index for index in rows[0][1] if not result.members[index]["diverged"]]
        return result

    def __repr__(self) -> str:
        return (
            f"<SweepResult of {len(self.members):,} members by {self.ranked_by}: {self.table[0]}>"
        )

    @property
    def best(self) -> Model:
        """The best member of the best setting."""
        return self.models[self._best_index()]

    def _best_index(self) -> int:
        return min(self._survivors(), key=lambda index: self._rank(self.members[index]))

    @functools.cached_property
    def ensemble(self) -> Ensemble:
        """The best setting's members, but for any that diverged."""
        return Ensemble([self.models[index] for index in self._survivors()])

    def _survivors(self) -> list[int]:
        if not self._finalists:
            raise DivergenceError("every member of the sweep diverged; try lower learning rates")
        return self._finalists

    def _describe(self, member: Member) -> dict[str, Any]:
        metrics = member.metrics
        return {
            **member.setting,
            "seed": member.state.seed,
            "fold": member.split.fold,
            "score": metrics and metrics[self.metric],
            "loss": metrics and metrics["loss"],
            "diverged": metrics is None,
        }

    def _summarise(self, setting: dict[str, float], indices: list[int]) -> dict[str, Any]:
        alive = [self.members[index] for index in indices if not self.members[index]["diverged"]]
        scores, losses = ([member[name] for member in alive] for name in ("score", "loss"))
        return {
            **setting,
            "score": statistics.fmean(scores) if alive else None,
            "spread": statistics.pstdev(scores) if alive else None,
            "loss": statistics.fmean(losses) if alive else None,
            "members": len(indices),
            "diverged": len(indices) - len(alive),
        }

    def _rank(self, row: dict[str, Any]) -> tuple[float, ...]:
        """A setting that sometimes diverges comes after all that never do."""
        if row["score"] is None:
            return (2,)
        if self.ranked_by == "loss":
            return bool(row["diverged"]), row["loss"], -row["score"]
        return bool(row["diverged"]), -row["score"], row["loss"]
