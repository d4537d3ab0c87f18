import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

from hotloop import _checks as checks
from hotloop import _hints as hints
from hotloop._backends.memory import require_host_memory
from hotloop._errors import InputError
from hotloop._files import PathLike
from hotloop._mistakes import explained
from hotloop._model.access import borrowed, is_trained_from_scratch, where_of
from hotloop._model.checkpoint import checked_resume
from hotloop._model.learner import Learner
from hotloop._model.model import Model
from hotloop._model.network import Network
from hotloop._model.options import Options
from hotloop._model.progress import is_wanted
from hotloop._model.running import Prepared
from hotloop._sweep.builder import Builder
from hotloop._sweep.built import built_subsweeps
from hotloop._sweep.checkpoint import Recipe, joined_recipe, member_headers, recipe_of
from hotloop._sweep.folds import Fold, cross_validations, prepared_data
from hotloop._sweep.members import checked_grid, make_members, member_count
from hotloop._sweep.ranking import Ranking, require_free_keys
from hotloop._sweep.result import SweepResult
from hotloop._sweep.spec import spec_of
from hotloop._sweep.start import check_start, start_of
from hotloop._sweep.subsweep import Setup, Subsweep, train
from hotloop._terminal import warn

__all__ = ["LOCAL", "Setup", "sweep", "sweep_folds", "training_options"]

LOCAL = Setup(None, None, False)


@explained("hl.sweep")
def sweep(
    model: Model | Callable[..., Model],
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
    """Train a copy of `model` for each combination in `grid` and each fold, and rank the settings.

    The copies are the sweep's members, and share one compiled network. On a GPU they run as one
    grid of blocks if they fit the resident plan, and otherwise up to eight at a time. On the CPU
    they run across the model's `threads`. A member that diverges, computes an id out of range or
    has a score that is not finite is marked, and harms no other. `model` is left as it is.

    `model` may be a function that builds a `Model`, and `grid` may then have any keys but those of
    the result's dicts: call a loss "loss_function", say.

    - The function gets the grid's values as keywords, or as a dict if its one positional parameter
      is no key.
    - It gets `lr`, `weight_decay` and `seed` only if it names them, and each of their values then
      compiles its own model. The optimizer must have the value that was passed, so for `Adam(lr /
      width)` call the key `base_lr`.
    - Its models must be on one device, and share one copy of the folds. They train one after
      another, but an `executor` gets up to 64 at once, or 1 GiB of their data.
    - Losses that differ never rank the models, though the table shows each one's own. The sweep
      goes by accuracy or r2 if all have it, and otherwise needs a `metric`. A metric or a loss term
      must compute the same in all.
    - An objective's loss differs if it computes something else around its calls of modules and
      their derivatives, as with `net.beta * kl`. A factor inside a module's `forward` is not seen,
      and a term that `metric` names is taken to mean the same in all.

    Args:
        model: A `Model`, or a function that builds one.
        x: The inputs. With `objective`, its first array, or a tuple of them.
        y: The targets. With `objective`, one more array.
        grid: A list, tuple or range of values for each key, so one tuple of widths is `[(64, 64)]`.
            "lr" sets a schedule's peak, or that of the first of `Groups`. "weight_decay" spares a
            group without any beside one with some. "seed" sets the batch order and draws new
            weights, but keeps frozen ones that were trained or set. Without it, members go on from
            the model's present state.
        epochs: Each member's passes over its rows. There is no early stopping.
        batch_size: Rows in a step.
        objective: Train as by `Model.minimize`, instead of `fit`.
        steps: The length of a run without arrays, whose scores are those of its last epoch.
        validation: The rows that score each member, as for `fit` or `minimize`.
        folds: Instead of `validation`, cross-validate in so many folds. They are stratified for a
            classifier with one label a row, and copies of a row stay on one side. Each holds a copy
            of the data.
        split_seed: Shuffles the rows into the folds.
        metric: What ranks the settings and the members: the validation "loss", "accuracy", "r2", a
            loss term, or one of the model's metrics.
        maximize: Whether a higher `metric` is better. By default, only for "accuracy" and "r2".
        pretrained: Says that the model's weights have seen none of `x`. Otherwise folds refuse to
            start from weights that were trained or set. With seeds, such weights must be frozen.
        shuffle: As for `Model.fit`.
        augment: As for `Model.fit`.
        average: As for `Model.fit`.
        executor: A `concurrent.futures` executor or a Dask client, whose workers train the members.
        checkpoint: A folder that keeps each member as its group finishes. Other files in it stay.
            If it holds this sweep, finished, the sweep runs again, and each member stays until its
            equal replaces it.
        resume: Train only the members that `checkpoint` lacks. Another model, grid, data set or
            length is an error.
        overwrite: Remove an unfinished sweep, or another sweep's members, from `checkpoint`.
            Without this or `resume`, they are an error.
        progress: Whether to show the progress. By default, in a terminal or a notebook.

    Returns:
        The ranked settings, and every member's model.

    Warns:
        UserWarning: If members would go on from weights that `model` has trained from scratch,
            unless `pretrained` says that this is meant.
    """
    pretrained = checks.flag("pretrained", pretrained)
    options = training_options(epochs, batch_size, steps, shuffle, augment, average)
    setup = Setup(executor, checkpoint, resume, checks.flag("overwrite", overwrite))

    def prepare(learner: Learner) -> Prepared:
        check_start(learner, "seed" in grid, folds is not None, pretrained)
        prepared = prepared_data(learner, x, y, validation, objective)
        _check_length(bool(prepared.data.objective.shapes), options, validation is not None, folds)
        return prepared

    if not isinstance(model, Model):
        builder = Builder(model, grid)
        subsweeps = built_subsweeps(builder, prepare, folds, split_seed, options)
        return _sweep_built(builder, subsweeps, progress, setup, metric, maximize)
    grid = checked_grid(grid)
    with borrowed(model) as learner:
        network, data, held_out, _ = prepare(learner)
    if "seed" not in grid and not pretrained and is_trained_from_scratch(model):
        warn(
            "the model is already trained, and every member goes on from its weights. "
            f"{hints.SWEEP_AFRESH}",
            stacklevel=3,
        )
    parts = [Fold(data, held_out)]
    if folds is not None:
        # A sweep that began in format version 1 goes on in its folds, which ignored copies.
        kept = (
            member_headers(checkpoint) if checked_resume(resume, checkpoint) and checkpoint else []
        )
        as_format_1 = any(header.as_format_1 for header in kept)
        (parts,) = cross_validations([data], folds, split_seed, groups_copies=not as_format_1)
    return sweep_folds(model, parts, grid, options, progress, setup, metric, maximize, network)


def _check_length(
    has_arrays: bool, options: Options, has_validation: bool, folds: int | None
) -> None:
    epochs, batch_size, steps = options.epochs, options.batch_size, options.steps
    if not has_arrays:
        if steps is None or (epochs, batch_size, folds) != (None, None, None):
            raise InputError(
                "without arrays, sweep takes steps=, and no epochs, batch_size or folds"
            )
    elif steps is not None or epochs is None or batch_size is None:
        raise InputError("with arrays, sweep takes epochs= and batch_size=, and not steps")
    elif has_validation == (folds is not None):
        raise InputError(
            "sweep needs either validation=(x, y) or folds=5 to score its members, and not both"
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
    grid = checked_grid(grid)
    count = member_count(grid, folds)
    with borrowed(model) as learner:  # the members use its backend, which serves one thread
        start = start_of(learner, network or learner.network, folds[0].training)
        require_host_memory(count * start.nbytes, f"{count:,} trained models")
        spec, backend = spec_of(start, folds, grid, options), learner.engine.backend
        ranking = Ranking.of([spec], metric, maximize)
        members = make_members(spec.start, spec.grid, spec.splits)
        whole = [Subsweep(spec, members, where_of(model), lambda: backend)]
        train(whole, functools.partial(recipe_of, spec, backend), is_wanted(progress), setup)
        return SweepResult._of(whole, ranking)


def _sweep_built(
    builder: Builder,
    subsweeps: Sequence[Subsweep],
    progress: bool | None,
    setup: Setup,
    metric: str,
    maximize: bool | None,
) -> SweepResult:
    ranking = Ranking.of([each.spec for each in subsweeps], metric, maximize)
    require_free_keys(builder.grid, ranking.others)

    def recipe() -> Recipe:
        backend = subsweeps[0].backend()
        recipes = [recipe_of(each.spec, backend) for each in subsweeps]
        return joined_recipe(builder.described_grid(), recipes)

    train(subsweeps, recipe, is_wanted(progress), setup)
    return SweepResult._of(subsweeps, ranking)
