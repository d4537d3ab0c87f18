import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from hotloop import _checks as checks
from hotloop import nn
from hotloop._backends.interface import Backend
from hotloop._backends.memory import frees_on_failure, require_host_memory
from hotloop._errors import InputError
from hotloop._files import PathLike
from hotloop._graph.values import Role
from hotloop._model.checkpoint import checked_resume
from hotloop._model.fitting import warn_of_short_average
from hotloop._model.inference import is_regression
from hotloop._model.learner import Learner
from hotloop._model.model import Model, borrowed, where_of
from hotloop._model.network import Network
from hotloop._model.options import Options
from hotloop._model.progress import ProgressBar, is_wanted
from hotloop._sweep.checkpoint import SweepCheckpoint, member_headers
from hotloop._sweep.dispatch import checked_executor, train_remotely
from hotloop._sweep.folds import Fold, cross_validation, prepared_data
from hotloop._sweep.members import Member, Split, checked_grid, make_members, member_count
from hotloop._sweep.ranking import Ranking
from hotloop._sweep.result import SweepResult
from hotloop._sweep.running import Trainer
from hotloop._sweep.spec import SweepSpec, drawn_weights, rate_tables


class Setup(NamedTuple):
    """Where members train, and where finished ones are kept."""

    executor: Any
    checkpoint: PathLike | None
    resume: bool
    overwrite: bool = False


LOCAL = Setup(None, None, False)


def sweep(
    model: Model,
    x: Any = None,
    y: Any = None,
    *,
    grid: Mapping[str, Any],
    epochs: int | None = None,
    batch_size: int | None = None,
    objective: Callable[..., Any] | None = None,
    steps: int | None = None,
    validation: Any = None,
    folds: int | None = None,
    split_seed: int = 0,
    metric: str = "loss",
    maximize: bool | None = None,
    pretrained: bool = False,
    shuffle: bool = True,
    augment: Iterable[str] = (),
    average: float | None = None,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool | None = None,
) -> SweepResult:
    """Train a copy of `model` for each combination of `lr`, `weight_decay` and `seed` in `grid`.

    Each trains as by `fit`, or with an `objective` as by `minimize`. Its arrays are then `x`, which
    may be a tuple, and any `y`. Without arrays it takes `steps`.

    Members are scored on `validation`, or by cross-validation in `folds`; without arrays, by their
    last epoch. They are ranked by `metric`: "loss", "accuracy" for a classifier, "r2" for a
    regression, a term, or one of the model's metrics. `maximize` says that higher is better, as it
    is for "accuracy" and "r2".

    With seeds they start from new weights, and otherwise from the model's. Folds start from trained
    weights only if `pretrained` says that those have seen none of `x`. `model` is left as it is.

    They train on the workers of `executor`, which may also be a Dask client. Finished ones are kept
    in the folder `checkpoint`, and `resume` trains only the others. `overwrite` removes the members
    of an unfinished or another sweep from it, which are otherwise an error.
    """
    if not isinstance(model, Model):
        raise InputError(f"sweep takes a Model, not {type(model).__name__}")
    grid, pretrained = checked_grid(grid), checks.flag("pretrained", pretrained)
    with borrowed(model) as learner:
        _check_start(learner, "seed" in grid, folds is not None, pretrained)
        network, data, held_out, _ = prepared_data(learner, x, y, validation, objective)
    if not data.objective.shapes:
        if steps is None or (epochs, batch_size, folds) != (None, None, None):
            raise InputError(
                "without arrays, sweep takes steps=, and no epochs, batch_size or folds"
            )
    elif steps is not None or epochs is None or batch_size is None:
        raise InputError("with arrays, sweep takes epochs= and batch_size=, and not steps")
    elif (validation is None) == (folds is None):
        raise InputError(
            "sweep needs either validation=(x, y) or folds=5 to score its members, and not both"
        )
    options = training_options(epochs, batch_size, steps, shuffle, augment, average)
    parts = [Fold(data, held_out)]
    if folds is not None:
        # A sweep that began in format version 1 goes on in its folds, which ignored copies.
        kept = (
            member_headers(checkpoint) if checked_resume(resume, checkpoint) and checkpoint else []
        )
        as_format_1 = any(header.as_format_1 for header in kept)
        parts = cross_validation(data, folds, split_seed, groups_copies=not as_format_1)
    setup = Setup(executor, checkpoint, resume, checks.flag("overwrite", overwrite))
    return sweep_folds(model, parts, grid, options, progress, setup, metric, maximize, network)


def _check_start(learner: Learner, has_seeds: bool, has_folds: bool, pretrained: bool) -> None:
    if has_seeds and pretrained:
        raise InputError("a seed in grid would replace the pretrained weights; leave one out")
    weights, members = learner.network.weights, learner.network.tree.members
    of_norms = {n for n in weights if isinstance(members.get(n.rpartition(".")[0]), nn.BatchNorm)}
    untrained = {name for name, spec in weights.items() if spec.role is Role.RUNNING} - of_norms
    if has_seeds and _have_changed(learner, learner.frozen | untrained):
        raise InputError(
            "a seed in grid would replace the frozen weights, which were trained or set; "
            "leave it out, or unfreeze them"
        )
    # A bias or a BatchNorm that was set holds no rows.
    may_hold_rows = {n for n, spec in weights.items() if spec.role is not Role.BIAS} - of_norms
    starts_as_it_is = has_folds and not pretrained and not has_seeds
    if starts_as_it_is and _have_changed(learner, may_hold_rows):
        raise InputError(
            "the model's weights were trained or set, so they may have seen the rows that score "
            'each fold; add "seed": [0] to grid to start from new weights, '
            "or pass pretrained=True if they have seen none of x"
        )


def _have_changed(learner: Learner, names: Collection[str]) -> bool:
    """By their values, which may come from another model."""
    if not names:
        return False
    network, weights = learner.network, learner.engine.state.weights()
    if any(network.weights[name].initial is None for name in names):  # a file lacks its init
        return True
    return any(
        not np.array_equal(weights[name], initial.astype(weights[name].dtype))
        for name, initial in network.initial_weights(learner.engine.seed, names).items()
    )


def training_options(
    epochs: int | None,
    batch_size: int | None,
    steps: int | None = None,
    shuffle: bool = True,
    augment: Iterable[str] = (),
    average: float | None = None,
) -> Options:
    """Unlike a run of `fit`, a member takes at least one step."""
    return Options(
        epochs=None if epochs is None else checks.integer("epochs", epochs),
        steps=None if steps is None else checks.integer("steps", steps, high=2**47),
        batch_size=batch_size,
        shuffle=shuffle,
        # Each fold reads it.
        augment=list(augment) if isinstance(augment, Iterator) else augment,
        average=average,
        patience=None,
        monitor="loss",
        maximize=None,
    )


def sweep_folds(
    model: Model,
    folds: Sequence[Fold],
    grid: Mapping[str, Any],
    options: Options,
    progress: bool | None,
    setup: Setup,
    metric: str = "loss",
    maximize: bool | None = None,
    network: Network | None = None,
) -> SweepResult:
    """`network` is the model's, with any weights that only the objective uses."""
    with borrowed(model) as learner:  # the members use its backend, which serves one thread
        spec = _spec(learner, network or learner.network, folds, checked_grid(grid), options)
        ranking = Ranking.of(spec, metric, maximize)
        shortest = min((split.config for split in spec.splits), key=lambda config: config.steps)
        warn_of_short_average(shortest.average, shortest.steps)
        members = make_members(spec.start, spec.grid, spec.splits)
        _train(learner.engine.backend, spec, members, is_wanted(progress), setup)
        return SweepResult._of(members, ranking, where_of(model))


@frees_on_failure
def _spec(
    learner: Learner,
    network: Network,
    folds: Sequence[Fold],
    grid: Mapping[str, list[Any]],
    options: Options,
) -> SweepSpec:
    splits = [
        Split(options.config(fold.training, fold.validation, learner.optimizer), fold.number)
        for fold in folds
    ]
    count, data = member_count(grid, splits), folds[0].training
    if network is not learner.network:  # the model itself must not get those weights
        learner = Learner(learner.snapshot(), learner.where)
        learner.rebuild(network)
    start, engine, objective = learner.snapshot(), learner.engine, data.objective
    require_host_memory(
        count * (engine.storage.parameters.nbytes + engine.storage.optimizer_state.nbytes),
        f"{count:,} trained models",
    )
    predicts = is_regression(engine, data)
    own = ["loss", *["accuracy"] * objective.has_accuracy, *["rmse", "r2"] * predicts]
    return SweepSpec(
        start,
        grid,
        splits,
        learner.where,
        tuple(dict.fromkeys([*own, *objective.term_names, *objective.metric_names])),
        predicts,
        rate_tables(start, splits),
        drawn_weights(network, grid.get("seed", ())),
    )


@frees_on_failure
def _train(
    backend: Backend, spec: SweepSpec, members: list[Member], show_progress: bool, setup: Setup
) -> None:
    executor = checked_executor(setup.executor)
    resume, stored = checked_resume(setup.resume, setup.checkpoint), None
    if setup.checkpoint is not None:
        stored = SweepCheckpoint(setup.checkpoint, spec, backend)
        stored.begin(members, resume, setup.overwrite)
    if not (left := [member for member in members if member.trained is None]):
        return
    train = (
        Trainer(backend, spec).train
        if executor is None
        else functools.partial(train_remotely, executor, spec)
    )
    epochs = spec.splits[0].config.epochs
    rows = sum(member.split.config.examples.rows for member in left)
    with ProgressBar(epochs, rows, show_progress) as bar:
        train(
            left,
            lambda done: bar.show(round(done / len(left) * epochs * rows), {}),
            stored.keep if stored else lambda group: None,
        )
