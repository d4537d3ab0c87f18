import functools
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hotloop import _checks as checks
from hotloop._backends.interface import Backend
from hotloop._backends.memory import frees_on_failure, require_host_memory
from hotloop._errors import InputError
from hotloop._files import PathLike
from hotloop._model import arrays
from hotloop._model.arrays import Array, Examples
from hotloop._model.checkpoint import checked_resume
from hotloop._model.model import Model
from hotloop._model.progress import ProgressBar, is_wanted
from hotloop._model.training import FitConfig
from hotloop._sweep.checkpoint import SweepCheckpoint, member_headers
from hotloop._sweep.dispatch import checked_executor, train_remotely
from hotloop._sweep.members import Member, Split, checked_grid, make_members
from hotloop._sweep.result import SweepResult
from hotloop._sweep.running import Trainer
from hotloop._sweep.splits import copy_groups, fold_rows
from hotloop._sweep.worker import SweepSpec
from hotloop.losses._loss import ClassifierLoss


class Setup(NamedTuple):
    """Where members train, and where finished ones are kept."""

    executor: Any
    checkpoint: PathLike | None
    resume: bool
    overwrite: bool = False


LOCAL = Setup(None, None, False)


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
    metric: str = "loss",
    pretrained: bool = False,
    shuffle: bool = True,
    augment: Iterable[str] = (),
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool | None = None,
) -> SweepResult:
    """Train a copy of `model` for each combination of `lr`, `weight_decay` and `seed` in `grid`.

    Members are scored on `validation`, or by cross-validation in `folds`, and ranked by `metric`:
    "loss", or else "accuracy" for a classifier and "r2" for any other model.

    With seeds they start from new weights, and otherwise from the model's. Folds start from trained
    weights only if `pretrained` says that those have seen none of `x`. `model` is left as it is.

    They train on the workers of `executor`, which may also be a Dask client. Finished ones are kept
    in the folder `checkpoint`, and `resume` trains only the others. `overwrite` removes the members
    of an unfinished or another sweep from it, which are otherwise an error.
    """
    if not isinstance(model, Model):
        raise InputError(f"sweep takes a Model, not {type(model).__name__}")
    if (validation is None) == (folds is None):
        raise InputError(
            "sweep needs either validation=(x, y) or folds=5 to score its members, and not both"
        )
    grid = checked_grid(grid)
    if checks.flag("pretrained", pretrained) and "seed" in grid:
        raise InputError("a seed in grid would replace the pretrained weights; leave one out")
    if folds is not None and not pretrained and "seed" not in grid and _has_learned(model):
        raise InputError(
            "the model's weights were trained or set, so they may have seen the rows that score "
            'each fold; add "seed": [0] to grid to start from new weights, '
            "or pass pretrained=True if they have seen none of x"
        )
    network, real = model._engine.network, model._real
    examples = arrays.examples(x, y, network, real)
    if folds is None:
        pair = arrays.validation_pair(validation)
        splits = [Split(examples, arrays.examples(*pair, network, real, prefix="validation "))]
    else:
        targets = examples.arrays["y0"]
        has_labels = isinstance(model.loss, ClassifierLoss) and targets.shape[1] == 1
        labels = targets[:, 0] if has_labels else None
        # A sweep that began in format version 1 goes on in its folds, which ignored copies.
        kept = (
            member_headers(checkpoint) if checked_resume(resume, checkpoint) and checkpoint else []
        )
        as_format_1 = any(header.format_version == 1 for header in kept)
        groups = None if as_format_1 else copy_groups(examples.arrays["x0"], targets)
        pairs = fold_rows(examples.rows, folds, split_seed, labels, examples.nbytes, groups)
        splits = [
            Split(_take(examples, trained_on), _take(examples, scored_on), fold)
            for fold, (trained_on, scored_on) in enumerate(pairs)
        ]
    setup = Setup(executor, checkpoint, resume, checks.flag("overwrite", overwrite))
    return sweep_splits(
        model, splits, grid, epochs, batch_size, shuffle, progress, augment, setup, metric
    )


def _has_learned(model: Model) -> bool:
    """By its weights, which may come from another model. A bias that was set holds no rows."""
    initial = model._engine.network.initial_weights(model.seed)
    return any(
        values.ndim > 1 and not np.array_equal(values, initial[name].astype(values.dtype))
        for name, values in model.weights().items()
    )


def sweep_splits(
    model: Model,
    splits: list[Split],
    grid: Mapping[str, Any],
    epochs: int,
    batch_size: int,
    shuffle: bool,
    progress: bool | None,
    augment: Iterable[str],
    setup: Setup,
    metric: str = "loss",
) -> SweepResult:
    score = "accuracy" if isinstance(model.loss, ClassifierLoss) else "r2"
    metric = checks.choice("metric", metric, ("loss", score))
    epochs, batch_size = checks.integer("epochs", epochs), checks.integer("batch_size", batch_size)
    shuffle = checks.flag("shuffle", shuffle)
    augment = model._engine.network.checked_augmentations(augment)
    configs = {
        split: FitConfig(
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
        where = model._wanted_device, model._threads, model._plan
        spec = SweepSpec(model._snapshot(), checked_grid(grid), configs, *where)
        members = make_members(spec.start, spec.grid, splits)
        state = model._engine.storage
        require_host_memory(
            len(members) * (state.parameters.nbytes + state.optimizer_state.nbytes),
            f"{len(members):,} trained models",
        )
        _train(model._engine.backend, spec, members, epochs, is_wanted(progress), setup)
        restore = functools.partial(
            Model._restore, device=model.device, threads=model._threads, plan=model._plan
        )
    return SweepResult._of(members, score, metric, restore)


@frees_on_failure
def _train(
    backend: Backend,
    spec: SweepSpec,
    members: list[Member],
    epochs: int,
    show_progress: bool,
    setup: Setup,
) -> None:
    executor = checked_executor(setup.executor)
    resume, stored = checked_resume(setup.resume, setup.checkpoint), None
    if setup.checkpoint is not None:
        stored = SweepCheckpoint(setup.checkpoint, spec, backend)
        stored.begin(members, resume, setup.overwrite)
    if not (left := [member for member in members if member.trained is None]):
        return
    train = (
        Trainer(backend, members, spec.configs).train
        if executor is None
        else functools.partial(train_remotely, executor, spec)
    )
    rows = sum(member.split.training.rows for member in left)
    with ProgressBar(epochs, rows, show_progress) as bar:
        train(
            left,
            lambda done: bar.show(round(done / len(left) * epochs * rows), {}),
            stored.keep if stored else lambda group: None,
        )


def _take(examples: Examples, rows: Array) -> Examples:
    return Examples({source: array[rows] for source, array in examples.arrays.items()})
