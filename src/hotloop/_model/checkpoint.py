"""A run that is under way, in a model file. docs/file-format.md has the format."""

import functools
import json
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hotloop import _checks as checks
from hotloop._backends.interface import Backend
from hotloop._backends.memory import Buffer
from hotloop._errors import FileError, InputError
from hotloop._files import OVERWRITE, PathLike, accessing, is_vacant, writable_target
from hotloop._graph.ops import MOST_TOTALS
from hotloop._graph.traced.stored import digest as graph_digest
from hotloop._model import format_1, model_file
from hotloop._model.arrays import Array, Examples, require_valid_weight
from hotloop._model.learner import Learner
from hotloop._model.model_file import Contents
from hotloop._model.network import Network
from hotloop._model.objective import Objective
from hotloop._model.overwriting import FileStatus, identify, refusal, unfinished_beside
from hotloop._model.scores import History
from hotloop._model.snapshot import Snapshot, describe_optimizer
from hotloop._model.state import Arrays
from hotloop._model.stored_network import describe_outline
from hotloop._model.training import ENDLESS_PATIENCE, FitConfig, TrainState
from hotloop._terminal import warn
from hotloop.nn._description import describe_tree
from hotloop.optim._update import structure_of

_LEAST_SECONDS_BETWEEN = 1.0
_MOST_FRACTION_OF_TIME = 0.05
_MOST_STEPS = 2**62
_PART_BYTES = 64 << 20


# What a recipe that does not name these means.
_USUAL = {"objective": None, "frozen": [], "monitor": ["loss", False], "average": None}


class Stored(NamedTuple):
    snapshot: Snapshot  # with the weights that training goes on from
    train_state: TrainState
    averages: Arrays


class RunFiles:
    """A finished run at `path` stays until this one, which is kept beside it, has finished."""

    def __init__(self, path: PathLike, existing: FileStatus, resume: bool, pause: float) -> None:
        """Writing is due after at least `pause` seconds, and takes a small part of the time."""
        require_usable(path, existing, resume)
        beside = unfinished_beside(path)
        has_begun_beside = identify(beside) is not FileStatus.NOTHING
        self._working = beside if existing is FileStatus.FINISHED or has_begun_beside else path
        self.path, self.latest = path, beside if has_begun_beside else path
        self._pause, self._due = pause, time.monotonic() + pause

    def read(self) -> Contents | None:
        """None if a run was killed before it could write one."""
        if is_vacant(self.latest):
            warn(f"there is no {self.latest}, so the run starts anew")
            return None
        return model_file.read(self.latest)

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def write(self, contents: Callable[[], Contents], status: FileStatus) -> None:
        began, is_finished = time.monotonic(), status is FileStatus.FINISHED
        try:
            model_file.write(self.path if is_finished else self._working, contents())
            if is_finished and self._working != self.path:
                with accessing(self._working, "remove") as superseded:
                    superseded.unlink(missing_ok=True)
        finally:
            pause = (time.monotonic() - began) / _MOST_FRACTION_OF_TIME
            self._due = time.monotonic() + max(self._pause, pause)


class Checkpoint:
    """Of one network's run."""

    def __init__(
        self,
        path: PathLike,
        config: FitConfig,
        learner: Learner,
        encoder: dict[str, Any] | None,
        resume: bool,
    ) -> None:
        writable_target(path)
        self._learner, self._encoder = learner, encoder
        self._averages = config.average is not None
        existing = identify(path)
        if (
            existing is FileStatus.RUNNING
            and (header := model_file.read_header(path))
            and header.run
        ):
            is_over = header.format_version == 1 and format_1.has_finished(
                header.run, config.steps, config.patience
            )
            existing = FileStatus.FINISHED if is_over else existing
        self._files = RunFiles(path, existing, resume, _LEAST_SECONDS_BETWEEN)
        self._holds_finished, backend = existing is FileStatus.FINISHED, learner.engine.backend
        self._finished_steps: int | None = None  # of the finished run that is resumed
        self._start = learner.snapshot()
        # What must be the same for the rest of the run to be that run's.
        self._recipe: dict[str, Any] = {
            "network": network_digest(learner.network),
            "objective": objective_digest(learner.network, config.objective),
            "float type": backend.real.name,
            "data": data_digest(config.examples, backend),
            "validation data": config.validation
            and data_digest(config.validation.examples, backend),
            "batch_size": config.batch_size,
            "shuffle": config.shuffle,
            "augment": list(config.augment),
            "patience": config.patience,
            "optimizer": describe_optimizer(learner.optimizer),
            "frozen": sorted(learner.frozen),
            "monitor": [config.monitor, config.maximize],
            "average": config.average,
        }

    @property
    def patience(self) -> int | None:
        """After `read`, that of the run that is resumed."""
        patience: int | None = self._recipe["patience"]
        return patience

    def read(self) -> Stored | None:
        path, contents = self._files.latest, self._files.read()
        if contents is None:
            return None
        if "search" in (contents.run or {}):
            raise mismatch(path, "that run was a table's search, and this one trains one network")
        with model_file.damage_reported(path):
            assert contents.run is not None and contents.snapshot.learned is not None
            train_state, best, last, averages = _train_state(contents)
            stored = {name: (_USUAL | contents.run["recipe"])[name] for name in self._recipe}
        if stored["patience"] is None and self.patience == ENDLESS_PATIENCE:
            self._recipe["patience"] = None  # that run has not kept its best epoch so far
        ours, theirs = self._start, contents.snapshot
        assert ours.learned is not None
        is_trained = ours.learned.counters["step"] > train_state.first_step
        if is_trained and structure_of(ours.optimizer) == structure_of(theirs.optimizer):
            # A callback may have set the rate, or frozen weights.
            self._recipe |= {name: stored[name] for name in ("optimizer", "frozen")}
        for name, value in self._recipe.items():
            if stored[name] != value:
                is_opaque = name in ("network", "objective") or name.endswith("data")
                then, now = (None if v == ENDLESS_PATIENCE else v for v in (stored[name], value))
                change = "" if is_opaque or then == now else f" ({then}, and now {now})"
                raise mismatch(path, f"that run's {name} was different{change}")
        if self._holds_finished and path == self._files.path:
            self._finished_steps = train_state.steps
        train_state.best_parameters = (
            self._learner.engine.state.packed_weights(best) if best else None
        )
        learned = replace(contents.snapshot.learned, weights=last)
        if theirs.optimizer == ours.optimizer:  # ours still has any function of the user's
            theirs = replace(theirs, optimizer=ours.optimizer)
        if theirs.network.weights.keys() != ours.network.weights.keys():
            raise mismatch(path, "that run's network had other weights")
        return Stored(replace(theirs, network=ours.network, learned=learned), train_state, averages)

    @property
    def is_due(self) -> bool:
        return self._files.is_due

    def write(self, train_state: TrainState, status: FileStatus = FileStatus.RUNNING) -> None:
        self._files.write(lambda: self._contents(train_state, status), status)

    def try_to_write(
        self, train_state: TrainState, status: FileStatus = FileStatus.RUNNING
    ) -> None:
        """A disk that is full for a while should not end the run."""
        try:
            self.write(train_state, status)
        except FileError as error:
            outlook = ", and training goes on" * (status is FileStatus.RUNNING)
            warn(f"{error}; the last checkpoint stays{outlook}")

    def finish(self, train_state: TrainState) -> None:
        if train_state.steps != self._finished_steps:
            # An error would lose a pipeline, which its caller does not hold yet.
            (self.try_to_write if self._encoder else self.write)(train_state, FileStatus.FINISHED)

    def _contents(self, train_state: TrainState, status: FileStatus) -> Contents:
        """The file's model has the weights that the run would end with, and `last.*` any others."""
        run = {
            "recipe": self._recipe,
            "status": status.value,
            "first_step": train_state.first_step,
            "steps": train_state.steps,
            "stale_epochs": train_state.stale_epochs,
            "has_best": train_state.best_parameters is not None,
        }
        arrays = _history_arrays(train_state.history) | {
            "totals": np.array(train_state.totals, float)
        }
        model, state = self._learner.snapshot(), self._learner.engine.state
        assert model.learned is not None
        weights = model.learned.weights
        if self._averages:
            averages = state.averages(model.network.trained)
            arrays |= {f"average.{name}": array for name, array in averages.items()}
            weights = weights | {n: array for n, array in averages.items() if n not in model.frozen}
        if train_state.best_parameters is not None:
            weights = state.storage.layout.unpack(
                train_state.best_parameters, model.network.parameters.values()
            )
        if weights is not model.learned.weights:
            arrays |= {f"last.{name}": array for name, array in model.learned.weights.items()}
        return Contents(
            replace(model, learned=replace(model.learned, weights=weights)),
            self._encoder,
            run,
            arrays,
        )


def network_digest(network: Network) -> int:
    return json_digest(list(describe_outline(network).values()))


def objective_digest(network: Network, objective: Objective) -> int | None:
    """None where `network_digest` says it all, so that a later release may trace it otherwise."""
    is_described = '"Traced"' not in json.dumps(describe_tree(network.tree))
    if is_described and objective.built_in_loss and not network.metrics:
        return None
    graphs = [graph_digest(objective.functions[mode]) for mode in (True, False)]
    return json_digest([graphs, objective.term_names, objective.metric_names])


def require_usable(path: PathLike, existing: FileStatus, resume: bool) -> None:
    """Refuse a checkpoint that would replace anything but a finished run. It holds `existing`."""
    for each, held in _obstacles(path, existing, resume):
        raise refusal(each, held)


def make_usable(path: PathLike, resume: bool) -> None:
    """Remove what `require_usable` refuses."""
    for each, _ in _obstacles(path, identify(path), resume):
        with accessing(each, "remove"):
            writable_target(each).unlink()


def _obstacles(
    path: PathLike, existing: FileStatus, resume: bool
) -> Iterator[tuple[PathLike, FileStatus]]:
    usable = (FileStatus.NOTHING, FileStatus.RUNNING) if resume else (FileStatus.NOTHING,)
    if existing not in (*usable, FileStatus.FINISHED):
        yield path, existing
    if (held := identify(beside := unfinished_beside(path))) not in usable:
        yield beside, held


def checked_resume(resume: object, checkpoint: PathLike | None) -> bool:
    if checks.flag("resume", resume) and checkpoint is None:
        raise InputError("resume needs the checkpoint= to resume from")
    return bool(resume)


def mismatch(path: PathLike, difference: str) -> InputError:
    return InputError(
        f"cannot resume {path}: {difference}. Repeat its arguments, "
        f"or start anew with {OVERWRITE} instead"
    )


def json_digest(value: object) -> int:
    return zlib.crc32(json.dumps(value).encode())


def data_digest(examples: Examples, backend: Backend) -> list[int]:
    digests = [examples.rows]
    for array in examples.sources.values():
        parts = _downloaded(array, backend) if isinstance(array, Buffer) else [array]
        digests.append(functools.reduce(lambda crc, part: zlib.crc32(part.data, crc), parts, 0))
    return digests


def _downloaded(buffer: Buffer, backend: Backend) -> Iterator[Array]:
    whole = buffer.view((buffer.nbytes,), np.uint8)
    for start in range(0, buffer.nbytes, _PART_BYTES):
        yield backend.download(whole.rows(start, min(start + _PART_BYTES, buffer.nbytes)))


def _history_arrays(history: History) -> Arrays:
    lists: dict[str, list[float]] = {}
    for name, values in vars(history).items():
        lists |= (
            {f"{name}.{key}": each for key, each in values.items()}
            if isinstance(values, dict)
            else {name: values}
        )
    return {name: np.array(values, float) for name, values in lists.items()}


def _history(arrays: Arrays) -> History:
    def listed(array: Array) -> list[float]:
        return list(array.astype(float).ravel().tolist())

    stored: dict[str, Any] = {}
    for name, empty in vars(History()).items():
        if isinstance(empty, dict):
            stored[name] = {key: listed(array) for key, array in _under(f"{name}.", arrays).items()}
        else:
            stored[name] = listed(arrays[name])
    return History(**stored)


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {
        name.removeprefix(prefix): array
        for name, array in arrays.items()
        if name.startswith(prefix)
    }


def _weights_under(prefix: str, contents: Contents, names: list[str]) -> Arrays:
    """All of them, or none."""
    stored, weights = _under(prefix, contents.run_arrays), {}
    for name in names if stored else ():
        weights[name] = stored[name].reshape(contents.snapshot.network.weights[name].shape)
        require_valid_weight(name, weights[name])
    return weights


def _train_state(contents: Contents) -> tuple[TrainState, Arrays, Arrays, Arrays]:
    """With the best epoch's weights and the averages, if there are any, and the last weights."""
    run, network, history = (
        contents.run or {},
        contents.snapshot.network,
        _history(contents.run_arrays),
    )
    totals = tuple(contents.run_arrays["totals"].astype(float).ravel().tolist())
    assert contents.snapshot.learned is not None
    weights = contents.snapshot.learned.weights
    last = _weights_under("last.", contents, list(weights))
    best = weights if last and run.get("has_best", True) else {}
    averages = _weights_under("average.", contents, [each.name for each in network.trained])
    first_step, steps, stale_epochs = (
        checks.integer(name, run[name], 0, _MOST_STEPS)
        for name in ("first_step", "steps", "stale_epochs")
    )
    recipe = run["recipe"]
    rows, batch_size = (
        checks.integer("a size", n) for n in (recipe["data"][0], recipe["batch_size"])
    )
    epochs = steps // -(-rows // batch_size)
    validated = epochs * bool(recipe["validation data"])
    named = (history.terms | history.metrics).items()
    is_whole = (len(history.loss), len(history.val_loss)) == (epochs, validated) and all(
        len(values) == (validated if name.startswith("val_") else epochs) for name, values in named
    )
    if not is_whole or stale_epochs > epochs - bool(best) or len(totals) > MOST_TOTALS:
        raise InputError("its history does not fit its steps")
    if (recipe.get("average") is not None and network.trained) and not averages:
        raise InputError("its averages are missing")
    return (
        TrainState(first_step, steps, totals, history, stale_epochs),
        best,
        last or weights,
        averages,
    )
