"""A sweep on raw data, as `hotloop sweep` runs it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hotloop._data.dataset import Part
from hotloop._errors import InputError
from hotloop._model import arrays
from hotloop._pipeline.pipeline import Pipeline
from hotloop._pipeline.recipe import fit_encoder
from hotloop._pipeline.tables.encoder import TableEncoder
from hotloop._pipeline.training import Training
from hotloop._sweep.members import Split
from hotloop._sweep.result import SweepResult
from hotloop._sweep.splits import fold_rows
from hotloop._sweep.sweep import LOCAL, Setup, sweep_splits


def search(
    training: Training,
    grid: Mapping[str, Any],
    folds: int | None,
    progress: bool,
    setup: Setup = LOCAL,
) -> tuple[SweepResult, Pipeline]:
    """The result, and its best model with the encoder that was fitted on that model's rows."""
    model, pipelines, splits = training.pipeline.model, {}, []
    for fold, pipeline, parts in _parts(training, folds):
        pipelines[fold], model = pipeline, pipeline.model
        trained_on, scored_on = (
            arrays.examples(x, y, model._engine.network, model._real)
            for x, y in map(pipeline._encode, parts)
        )
        splits.append(Split(trained_on, scored_on, fold))
    result = sweep_splits(
        model,
        splits,
        grid,
        training.epochs,
        training.batch_size,
        True,
        progress,
        training.augment,
        setup,
    )
    best = pipelines[result.members[result._best_index()]["fold"]]
    return result, Pipeline._of(best._encoder, result.best, best._table)


def _parts(
    training: Training, folds: int | None
) -> Iterator[tuple[int | None, Pipeline, Sequence[Part]]]:
    """Each fold's number and encoders, with the rows that train and those that score."""
    rows, model, encoder = training.rows, training.pipeline.model, training.pipeline._encoder
    if folds is None:
        if not training.held_out:
            raise InputError("a sweep needs validation rows, or folds, to score its members")
        yield None, training.pipeline, (rows, training.held_out)
        return
    labels = encoder.targets(rows.targets, model._real) if encoder.classes else None
    encoded_bytes = rows.x.size * (1 if rows.x.dtype == np.uint8 else model._real.itemsize)
    pairs = list(fold_rows(len(rows.x), folds, model.seed, labels, encoded_bytes))
    tables: Sequence[TableEncoder | None] = [None] * len(pairs)
    if whole := training.source and training.source.whole:
        fitted = [whole.fit(whole.rows[trained_on]) for trained_on, _ in pairs]
        width = max(each.width for each in fitted)
        tables, model = (
            [replace(each, width=width) for each in fitted],
            training.new_model((width,)),
        )
    for fold, (pair, table) in enumerate(zip(pairs, tables, strict=True)):
        if whole and table:
            first, second = whole.parts(
                table, [whole.rows[some] for some in pair], model._real, True
            )
        else:
            first, second = map(rows.take, pair)
        assert second is not None
        own = fit_encoder(first, encoder.classes, encoder.input_scaling is not None)
        yield fold, Pipeline._of(own, model, table), (first, second)


def table_cells(result: SweepResult) -> list[list[str]]:
    """The titles, and then each setting, as the command and its report show them."""
    keys = ("lr", "weight_decay", "score", "spread", "members", "diverged")
    rows = (
        ["-" if row[key] is None else f"{row[key]:.5g}" for key in keys] for row in result.table
    )
    return [[result.metric if key == "score" else key for key in keys], *rows]
