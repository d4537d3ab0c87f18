"""A pipeline that is about to be trained, and the account of what was decided for it."""

import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hotloop._data.dataset import Part
from hotloop._data.targets import real_targets
from hotloop._data.wording import abridged, metrics_text, quoted, quoted_list
from hotloop._files import PathLike
from hotloop._model import snapshot
from hotloop._model.access import learner_of, snapshot_of
from hotloop._model.arrays import Array
from hotloop._model.format_1 import BEGUN_IN_FORMAT_1
from hotloop._model.training import ENDLESS_PATIENCE
from hotloop._pipeline.intervals import errors_of
from hotloop._pipeline.overview import KeptEpochs
from hotloop._pipeline.pipeline import Pipeline
from hotloop._tables.describe.row_roles import class_weights, with_mean_of_1
from hotloop._tables.describe.training_table import TrainingTable
from hotloop._tables.encode.encoder import TableEncoder
from hotloop._tables.read.table import Indices, Table
from hotloop._tables.train.scores import scores_of

DEFAULTS_FOR = "defaults_for"  # in a checkpoint, the kind of device that began it
_MOST_LISTED_COLUMNS = 60
_LONGEST_LISTED_NAME = 32


@dataclass(frozen=True)
class TableSource:
    """Kept only on request, since a table takes twice the memory of its encoded rows."""

    whole: TrainingTable
    scored_table: Table
    scored_rows: Indices  # in that table, of `Training.scored`
    groups: Indices | None  # of copies, among the rows that have a target


@dataclass
class Training:
    pipeline: Pipeline
    rows: Part
    held_out: Part | None
    epochs: int
    batch_size: int
    model_name: str = ""
    # For a sweep's folds: an untrained pipeline, scaled for those rows.
    fit_pipeline: Callable[[Part], Pipeline] | None = None
    augment: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)
    source: TableSource | None = None
    test: Part | None = None  # scored at the end, and never chosen by
    as_format_1: bool = False
    weights: Array | None = None  # of `rows`
    held_out_weights: Array | None = None  # for choosing the epoch
    patience: int | None = None
    keeps_best_epoch: bool = True
    marks: dict[str, object] = field(default_factory=dict)  # that a checkpoint keeps
    seconds: float = 0.0  # that `run` took

    @property
    def scored(self) -> Part:
        return self.test or self.held_out or self.rows

    @property
    def scored_name(self) -> str:
        return "test" if self.test else "validation"

    @property
    def has_unseen_rows(self) -> bool:
        """Whether the `scored` rows were kept out of training."""
        return bool(self.test or self.held_out)

    @property
    def _chooses_epoch(self) -> bool:
        return bool(self.held_out) and self.keeps_best_epoch and not self.as_format_1

    @property
    def _fit_options(self) -> dict[str, Any]:
        """The options of `fit` that the recipe has chosen."""
        return {"epochs": self.epochs, "batch_size": self.batch_size, "augment": self.augment}

    def weigh_classes(self, class_weight: Any) -> None:
        """For rows without weights of their own."""
        pipeline, classes = self.pipeline, self.pipeline._encoder.classes
        assert classes
        y = pipeline._targets(self.rows)
        totals = np.bincount(y, minlength=len(classes)).astype(float)
        by_class = class_weights(class_weight, classes, totals)
        self.weights = with_mean_of_1(by_class[y])
        if self.held_out:
            self.held_out_weights = with_mean_of_1(by_class[pipeline._targets(self.held_out)])

    def outputs(self, pipeline: Pipeline, rows: slice) -> Array:
        """The model's outputs for some of the `scored` rows."""
        return pipeline._outputs(pipeline._inputs(self.scored.x[rows]))

    def scores(self) -> dict[str, float]:
        return self.pipeline._evaluate(self.scored)

    def baseline(self) -> dict[str, float]:
        """The scores of always answering with the training rows' mean, or their classes' shares."""
        pipeline, rows = self.pipeline, len(self.scored.x)
        if not pipeline.classes:
            mean = real_targets(self.rows.targets).mean(axis=0, dtype=np.float64)
            actual = real_targets(self.scored.targets)
            return scores_of(np.broadcast_to(mean, actual.shape), actual, None, False)
        counts = np.bincount(pipeline._targets(self.rows), minlength=len(pipeline.classes))
        actual, shares = pipeline._targets(self.scored), np.maximum(counts, 0.5) / counts.sum()
        hits = np.count_nonzero(actual == counts.argmax())
        return {"loss": float(-np.log(shares)[actual].mean()), "accuracy": hits / rows}

    def importance(self) -> dict[str, float]:
        return self.pipeline._importance(self.scored)

    def identity(self) -> list[object]:
        """The model before its first step, its data and its length."""
        pipeline = self.pipeline
        parts = [part for part in (self.rows, self.held_out) if part]
        arrays = [array for part in parts for array in (part.x, pipeline._targets(part))]
        arrays += [] if self.weights is None else [self.weights]
        return [
            snapshot.identity(snapshot_of(pipeline.model)),
            pipeline._describe(),
            [zlib.crc32(np.ascontiguousarray(array).data) for array in arrays],
            [self.epochs, self.batch_size, self.augment],
        ]

    def run(
        self, progress: bool | None, checkpoint: PathLike | None = None, resume: bool = False
    ) -> Pipeline:
        pipeline, model, began = self.pipeline, self.pipeline.model, time.perf_counter()
        if (patience := self.patience) is None and self._chooses_epoch:
            patience = ENDLESS_PATIENCE  # keeps the best epoch, and never stops for it
        marks = {BEGUN_IN_FORMAT_1: True} if self.as_format_1 else self.marks
        learner_of(model).encoder = pipeline._describe() | marks if checkpoint else None
        try:
            pipeline.history = model.fit(
                *pipeline._encode(self.rows),
                **self._fit_options,
                validation=(*pipeline._encode(self.held_out), self.held_out_weights)
                if self.held_out
                else None,
                sample_weight=self.weights,
                patience=patience,
                checkpoint=checkpoint,
                resume=resume,
                progress=progress,
            )
        finally:
            learner_of(model).encoder = None
        self.seconds = time.perf_counter() - began
        pipeline.validation = self.scores() if self.has_unseen_rows else None
        if self.has_unseen_rows and not pipeline.classes:
            pipeline._errors = errors_of(pipeline._predict(self.scored), self.scored.targets)
        return pipeline

    def _best_epoch(self) -> tuple[int, int] | None:
        """The epoch that `run` has kept and the number that it ran, if it chose one."""
        history = self.pipeline.history
        if not (history and history.loss and (self.patience or self._chooses_epoch)):
            return None
        watched = history.val_loss or history.loss
        return watched.index(min(watched)) + 1, len(watched)

    def outcome(self) -> str | None:
        """What `run` has kept."""
        best = self._best_epoch()
        return best and "Kept epoch {:,} of {:,}, the best.".format(*best)

    def kept_epochs(self) -> KeptEpochs | None:
        if not (best := self._best_epoch()):
            return None
        return KeptEpochs(best[:1], f"The model is that of epoch {best[0]:,}, the best (dashed).")

    def scores_text(self) -> str:
        return f"{self.scored_name.capitalize()}: {metrics_text(self.pipeline.validation or {})}."

    def baseline_text(self) -> str:
        scores = self.baseline()
        if self.pipeline.classes:
            return f"Always answering the classes' shares: {metrics_text(scores)}."
        del scores["loss"]  # the square of the RMSE, and not on the scale of the training loss
        return f"Always answering the mean: {metrics_text(scores)}."

    def _rows_text(self, folds: int | None) -> str:
        held_out = len(self.held_out.x) if self.held_out else 0
        if self.test:
            return f"training, {held_out:,} validation and {len(self.test.x):,} test rows"
        return f"rows in {folds:,} folds" if folds else f"training and {held_out:,} validation rows"

    def account(self, folds: int | None = None) -> Iterator[str]:
        pipeline, model, table = self.pipeline, self.pipeline.model, self.pipeline._table
        shape = f" of shape {model.input_shape}"
        if table:
            shape = f", {len(table.columns):,} columns, {table.width:,} inputs"
        yield f"Data:  {len(self.rows.x):,} {self._rows_text(folds)}{shape}"
        if table and table.encoding:
            yield f"       Read as {table.encoding}. If its letters look wrong, pass --encoding."
        for line in (*self.notes, *(_column_lines(table) if table else ())):
            yield f"       {line}"
        task, classes = pipeline.task, pipeline.classes
        task += f" of {quoted_list(table.target_names)}" if table else ""
        task += f", {len(classes):,} classes" if classes else ""
        yield f"Task:  {task}" + (f": {quoted_list(classes)}" if table and classes else "")
        yield from self._model_lines()

    def _model_lines(self) -> Iterator[str]:
        model = self.pipeline.model
        yield (
            f"Model: {self.model_name}, {learner_of(model).network.parameter_count:,} parameters, "
            f"on {model.device} in {model.precision}"
            + f"; epochs {self.epochs:,}, batch size {self.batch_size:,}" * bool(self.epochs)
            + (f", with {_listed(self.augment)}" if self.augment else "")
        )


def _listed(names: tuple[str, ...]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _column_lines(table: TableEncoder) -> list[str]:
    """Many columns are grouped by what became of them."""
    if len(table.columns) <= _MOST_LISTED_COLUMNS:
        names = [
            code.name if code.name.isprintable() else repr(code.name) for code in table.columns
        ]
        width = min(_LONGEST_LISTED_NAME, max(map(len, names)))
        return [f"{name:<{width}}  {code}" for name, code in zip(names, table.columns, strict=True)]
    groups: dict[str, list[str]] = {}
    for code in table.columns:
        label = str(code) if code.kind == "unused" else code.kind
        groups.setdefault(label + ", some missing" * code.has_flag, []).append(quoted(code.name))
    return [f"{label} ({len(names):,}): {abridged(names)}" for label, names in groups.items()]
