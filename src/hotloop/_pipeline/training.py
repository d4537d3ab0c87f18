"""A pipeline that is about to be trained, and the account of what was decided for it."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from hotloop._data.dataset import Part
from hotloop._data.wording import abridged, quoted, quoted_list
from hotloop._files import PathLike
from hotloop._model.format_1 import BEGUN_IN_FORMAT_1
from hotloop._model.model import learner_of
from hotloop._model.training import ENDLESS_PATIENCE
from hotloop._pipeline.pipeline import Pipeline
from hotloop._tables.describe.training_table import TrainingTable
from hotloop._tables.encode.encoder import TableEncoder
from hotloop._tables.read.table import Indices, Table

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
    model_name: str
    fit_pipeline: Callable[[Part], Pipeline]  # an untrained one, scaled for those rows
    augment: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)
    source: TableSource | None = None
    test: Part | None = None  # scored at the end, and never chosen by
    as_format_1: bool = False
    seconds: float = 0.0  # that `run` took

    @property
    def scored(self) -> Part:
        return self.test or self.held_out or self.rows

    @property
    def scored_name(self) -> str:
        return "test" if self.test else "validation"

    def run(
        self,
        progress: bool | None,
        patience: int | None = None,
        checkpoint: PathLike | None = None,
        resume: bool = False,
    ) -> Pipeline:
        pipeline, model, began = self.pipeline, self.pipeline.model, time.perf_counter()
        if self.held_out and patience is None and not self.as_format_1:
            patience = ENDLESS_PATIENCE  # keeps the best epoch, and never stops for it
        marks = {BEGUN_IN_FORMAT_1: True} if self.as_format_1 else {}
        learner_of(model).encoder = pipeline._describe() | marks if checkpoint else None
        try:
            pipeline.history = model.fit(
                *pipeline._encode(self.rows),
                epochs=self.epochs,
                batch_size=self.batch_size,
                validation=pipeline._encode(self.held_out) if self.held_out else None,
                augment=self.augment,
                patience=patience,
                checkpoint=checkpoint,
                resume=resume,
                progress=progress,
            )
        finally:
            learner_of(model).encoder = None
        self.seconds = time.perf_counter() - began
        pipeline.validation = (
            pipeline._evaluate(self.scored) if self.test or self.held_out else None
        )
        return pipeline

    def account(self, folds: int | None = None) -> Iterator[str]:
        pipeline, model, table = self.pipeline, self.pipeline.model, self.pipeline._table
        held_out = len(self.held_out.x) if self.held_out else 0
        rows = f"rows in {folds:,} folds" if folds else f"training and {held_out:,} validation rows"
        if self.test:
            rows = f"training, {held_out:,} validation and {len(self.test.x):,} test rows"
        shape = f" of shape {model.input_shape}"
        if table:
            shape = f", {len(table.columns):,} columns, {table.width:,} inputs"
        yield f"Data:  {len(self.rows.x):,} {rows}{shape}"
        if table and table.encoding:
            yield f"       Read as {table.encoding}. If its letters look wrong, pass --encoding."
        for line in (*self.notes, *(_column_lines(table) if table else ())):
            yield f"       {line}"
        task, classes = pipeline.task, pipeline.classes
        task += f" of {quoted_list(table.target_names)}" if table else ""
        task += f", {len(classes):,} classes" if classes else ""
        yield f"Task:  {task}" + (f": {quoted_list(classes)}" if table and classes else "")
        yield (
            f"Model: {self.model_name}, {learner_of(model).network.parameter_count:,} parameters, "
            f"on {model.device} in {model.precision}; "
            f"epochs {self.epochs:,}, batch size {self.batch_size:,}"
            + (f", with {' and '.join(self.augment)}" if self.augment else "")
        )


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
