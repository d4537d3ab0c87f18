"""A run that is under way, in a model file. docs/file-format.md has the format."""

import functools
import json
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from hotloop import _checks as checks
from hotloop._backends.interface import Backend
from hotloop._backends.memory import Buffer
from hotloop._errors import FileError, InputError
from hotloop._files import OVERWRITE, PathLike, accessing, is_vacant, writable_target
from hotloop._model import format_1, snapshot
from hotloop._model.arrays import Array, Examples, require_valid_weight
from hotloop._model.overwriting import FileStatus, identify, refusal, unfinished_beside
from hotloop._model.snapshot import Contents, Snapshot
from hotloop._model.state import Arrays, State
from hotloop._model.training import ENDLESS_PATIENCE, FitConfig, History, TrainState
from hotloop._terminal import warn

_LEAST_SECONDS_BETWEEN = 1.0
_MOST_FRACTION_OF_TIME = 0.05
_MOST_STEPS = 2**62
_PART_BYTES = 64 << 20


class Checkpoint:
    """`take` gives the model as it is now.

    A finished run at `path` stays until this one has finished too, which is kept beside it so long.
    """

    def __init__(
        self,
        path: PathLike,
        config: FitConfig,
        state: State,
        take: Callable[[], Snapshot],
        encoder: dict[str, Any] | None,
        resume: bool,
    ) -> None:
        writable_target(path)
        self._path, self._state, self._take, self._encoder = path, state, take, encoder
        existing, beside = identify(path), unfinished_beside(path)
        if existing is FileStatus.RUNNING and (header := snapshot.read_header(path)) and header.run:
            is_over = header.format_version == 1 and format_1.has_finished(header.run, config)
            existing = FileStatus.FINISHED if is_over else existing
        require_usable(path, existing, resume)
        has_begun_beside = identify(beside) is not FileStatus.NOTHING
        self._working = beside if existing is FileStatus.FINISHED or has_begun_beside else path
        self._holds_finished, backend = existing is FileStatus.FINISHED, state.backend
        self._finished_steps: int | None = None  # of the finished run that is resumed
        self._start = start = take()
        described = json.loads(json.dumps(snapshot.describe(start)))
        # What must be the same for the rest of the run to be that run's.
        self._recipe: dict[str, Any] = {
            "network": json_digest([described[k] for k in ("layers", "input_shape", "loss")]),
            "float type": backend.real.name,
            "data": data_digest(config.examples, backend),
            "validation data": config.validation and data_digest(config.validation, backend),
            "batch_size": config.batch_size,
            "shuffle": config.shuffle,
            "augment": list(config.augment),
            "patience": config.patience,
            "optimizer": described["optimizer"],
        }
        self._due = time.monotonic() + _LEAST_SECONDS_BETWEEN

    @property
    def patience(self) -> int | None:
        """After `read`, that of the run that is resumed."""
        patience: int | None = self._recipe["patience"]
        return patience

    def read(self) -> tuple[Snapshot, TrainState] | None:
        """None if a run was killed before it could write one."""
        path = self._path if identify(self._working) is FileStatus.NOTHING else self._working
        if is_vacant(path):
            warn(f"there is no {path}, so the run starts anew")
            return None
        contents = snapshot.read(path)
        with snapshot.damage_reported(path):
            assert contents.run is not None and contents.snapshot.learned is not None
            train_state, best, last = _train_state(contents)
            stored = {name: contents.run["recipe"][name] for name in self._recipe}
        if stored["patience"] is None and self.patience == ENDLESS_PATIENCE:
            self._recipe["patience"] = None  # that run has not kept its best epoch so far
        ours, theirs = self._start, contents.snapshot
        assert ours.learned is not None
        is_trained = ours.learned.counters["step"] > train_state.first_step
        if is_trained and ours.optimizer._emit() == theirs.optimizer._emit():
            self._recipe["optimizer"] = stored["optimizer"]  # a callback may have set the rate
        for name, value in self._recipe.items():
            if stored[name] != value:
                is_opaque = name == "network" or name.endswith("data")
                then, now = (None if v == ENDLESS_PATIENCE else v for v in (stored[name], value))
                change = "" if is_opaque or then == now else f" ({then}, and now {now})"
                raise mismatch(path, f"that run's {name} was different{change}")
        if self._holds_finished and path == self._path:
            self._finished_steps = train_state.steps
        train_state.best_parameters = self._state.packed_weights(best) if best else None
        learned = replace(contents.snapshot.learned, weights=last)
        return replace(theirs, network=ours.network, learned=learned), train_state

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def write(self, train_state: TrainState, status: FileStatus = FileStatus.RUNNING) -> None:
        began = time.monotonic()
        try:
            contents = self._contents(train_state, status)
            snapshot.write(self._path if status is FileStatus.FINISHED else self._working, contents)
            if status is FileStatus.FINISHED and self._working != self._path:
                with accessing(self._working, "remove") as superseded:
                    superseded.unlink(missing_ok=True)
        finally:
            pause = (time.monotonic() - began) / _MOST_FRACTION_OF_TIME
            self._due = time.monotonic() + max(_LEAST_SECONDS_BETWEEN, pause)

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
        """With patience, the file's model has the best weights, and `last.*` the present ones."""
        run = {
            "recipe": self._recipe,
            "status": status.value,
            "first_step": train_state.first_step,
            "steps": train_state.steps,
            "stale_epochs": train_state.stale_epochs,
        }
        arrays = {
            name: np.array(values, float) for name, values in vars(train_state.history).items()
        }
        arrays["totals"] = np.array(train_state.totals, float)
        model = self._take()
        assert model.learned is not None
        if train_state.best_parameters is not None:
            arrays |= {f"last.{name}": array for name, array in model.learned.weights.items()}
            best = self._state.storage.layout.unpack(
                train_state.best_parameters, model.network.saved
            )
            model = replace(model, learned=replace(model.learned, weights=best))
        return Contents(model, self._encoder, run, arrays)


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


def _train_state(contents: Contents) -> tuple[TrainState, Arrays, Arrays]:
    """With the best epoch's weights, if they are kept, and those that training goes on from."""
    run, arrays = contents.run or {}, dict(contents.run_arrays)
    lists = {name: arrays.pop(name).astype(float).ravel().tolist() for name in vars(History())}
    loss, weight_sum, hits = arrays.pop("totals").astype(float).tolist()
    assert contents.snapshot.learned is not None
    weights = contents.snapshot.learned.weights
    other: Arrays = {}
    prefix = format_1.BEST if contents.format_version == 1 else "last."
    for parameter in contents.snapshot.network.saved if arrays else ():
        other[parameter.name] = array = arrays[prefix + parameter.name].reshape(parameter.shape)
        require_valid_weight(parameter.name, array)
    best, last = (weights, other) if other and prefix == "last." else (other, weights)
    first_step, steps, stale_epochs = (
        checks.integer(name, run[name], 0, _MOST_STEPS)
        for name in ("first_step", "steps", "stale_epochs")
    )
    recipe = run["recipe"]
    rows, batch_size = (
        checks.integer("a size", n) for n in (recipe["data"][0], recipe["batch_size"])
    )
    epochs = steps // -(-rows // batch_size)
    expected = {"loss": epochs, "val_loss": epochs * bool(recipe["validation data"])}
    if any(
        len(lists[name]) != count for name, count in expected.items()
    ) or stale_epochs > epochs - bool(best):
        raise InputError("its history does not fit its steps")
    train_state = TrainState(
        first_step, steps, (loss, weight_sum, hits), History(**lists), stale_epochs
    )
    return train_state, best, last
