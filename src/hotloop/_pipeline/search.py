"""A sweep on raw data, as `hotloop sweep` runs it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hotloop._data.dataset import Part
from hotloop._errors import InputError
from hotloop._model import arrays
from hotloop._pipeline.pipeline import Pipeline
from hotloop._pipeline.recipe import Training, fit_encoder
from hotloop._sweep.folds import fold_rows
from hotloop._sweep.members import Split
from hotloop._sweep.result import SweepResult
from hotloop._sweep.sweep import sweep_splits


def search(
    training: Training, grid: Mapping[str, Any], folds: int | None, progress: bool
) -> tuple[SweepResult, Pipeline]:
    """The result, and its best model with the encoder that was fitted on that model's rows."""
    model, whole = training.pipeline.model, training.pipeline._encoder
    encoders, splits = {}, []
    for fold, parts in _parts(training, folds):
        encoders[fold] = (
            whole
            if fold is None
            else fit_encoder(parts[0], whole.classes, whole.input_scaling is not None)
        )
        trained_on, scored_on = (
            arrays.examples(x, y, model._engine.network, model._real)
            for x, y in map(Pipeline._of(encoders[fold], model)._encode, parts)
        )
        splits.append(Split(trained_on, scored_on, fold))
    result = sweep_splits(
        model, splits, grid, training.epochs, training.batch_size, True, progress, training.augment
    )
    best = result.members[result._best_index()]
    return result, Pipeline._of(encoders[best["fold"]], result.best)


def _parts(training: Training, folds: int | None) -> Iterator[tuple[int | None, tuple[Part, Part]]]:
    """Each fold's number, with the rows that train and those that score."""
    rows, model, encoder = training.rows, training.pipeline.model, training.pipeline._encoder
    if folds is None:
        if not training.held_out:
            raise InputError("a sweep needs validation rows, or folds, to score its members")
        yield None, (rows, training.held_out)
        return
    labels = encoder.targets(rows.targets, model._real) if encoder.classes else None
    encoded_bytes = rows.x.size * (1 if rows.x.dtype == np.uint8 else model._real.itemsize)
    pairs = fold_rows(len(rows.x), folds, model.seed, labels, encoded_bytes)
    for fold, (trained_on, scored_on) in enumerate(pairs):
        yield fold, (rows.take(trained_on), rows.take(scored_on))
