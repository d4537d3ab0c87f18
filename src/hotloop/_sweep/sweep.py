import functools
from collections.abc import Iterable, Mapping
from typing import Any

from numpy.typing import ArrayLike

from hotloop import _checks as checks
from hotloop._errors import InputError
from hotloop._graph.values import Source
from hotloop._model import arrays
from hotloop._model.arrays import Array, Examples
from hotloop._model.model import Model
from hotloop._model.progress import ProgressBar, is_wanted
from hotloop._model.training import Course
from hotloop._sweep.folds import fold_rows
from hotloop._sweep.members import Split, make_members
from hotloop._sweep.result import SweepResult
from hotloop._sweep.running import train_members
from hotloop.losses._loss import ClassifierLoss


def sweep(
    model: Model,
    x: ArrayLike,
    y: ArrayLike,
    *,
    grid: Mapping[str, Any],
    epochs: int,
    batch_size: int,
    validation: tuple[ArrayLike, ArrayLike] | None = None,
    folds: int | None = None,
    split_seed: int = 0,
    shuffle: bool = True,
    augment: Iterable[str] = (),
    progress: bool | None = None,
) -> SweepResult:
    """Train a copy of `model` for each combination of `lr`, `weight_decay` and `seed` in `grid`.

    Members are scored on `validation`, or by cross-validation in `folds`. With seeds they start
    from new weights, and otherwise from the model's. `model` itself is left as it is.
    """
    if not isinstance(model, Model):
        raise InputError(f"sweep takes a Model, not {type(model).__name__}")
    if (validation is None) == (folds is None):
        raise InputError(
            "sweep needs either validation=(x, y) or folds=5 to score its members, and not both"
        )
    network, real = model._engine.network, model._real
    examples = arrays.examples(x, y, network, real)
    if folds is None:
        pair = arrays.validation_pair(validation)
        splits = [Split(examples, arrays.examples(*pair, network, real, prefix="validation "))]
    else:
        targets = examples.arrays[Source.TARGETS]
        has_labels = isinstance(model.loss, ClassifierLoss) and targets.shape[1] == 1
        pairs = fold_rows(
            examples.rows, folds, split_seed, targets[:, 0] if has_labels else None, examples.nbytes
        )
        splits = [
            Split(_take(examples, trained_on), _take(examples, scored_on), fold)
            for fold, (trained_on, scored_on) in enumerate(pairs)
        ]
    return sweep_splits(model, splits, grid, epochs, batch_size, shuffle, progress, augment)


def sweep_splits(
    model: Model,
    splits: list[Split],
    grid: Mapping[str, Any],
    epochs: int,
    batch_size: int,
    shuffle: bool,
    progress: bool | None,
    augment: Iterable[str] = (),
) -> SweepResult:
    epochs, batch_size = checks.integer("epochs", epochs), checks.integer("batch_size", batch_size)
    shuffle = checks.flag("shuffle", shuffle)
    augment = model._engine.network.checked_augmentations(augment)
    courses = {
        split: Course(
            split.training,
            split.validation,
            epochs,
            min(batch_size, split.training.rows),
            shuffle,
            augment,
        )
        for split in splits
    }
    with model._lock:  # the members borrow its backend, which serves one thread at a time
        members = make_members(model._snapshot(), grid, splits)
        rows = sum(member.split.training.rows for member in members)
        with ProgressBar(epochs, rows, is_wanted(progress)) as bar:
            train_members(
                model._engine.backend,
                members,
                courses,
                lambda share: bar.show(round(share * epochs * rows), {}),
            )
        restore = functools.partial(
            Model._restore, device=model.device, threads=model._threads, plan=model._plan
        )
    metric = "accuracy" if isinstance(model.loss, ClassifierLoss) else "r2"
    return SweepResult(members, metric, restore)


def _take(examples: Examples, rows: Array) -> Examples:
    return Examples({source: array[rows] for source, array in examples.arrays.items()})
