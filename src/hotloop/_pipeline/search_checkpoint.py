"""A table's search that is under way, in a pipeline's file. docs/file-format.md has the format."""

import time
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from hotloop import _checks as checks
from hotloop._errors import FileError, InputError
from hotloop._files import PathLike, accessing, is_vacant, writable_target
from hotloop._model import model_file
from hotloop._model.arrays import Array
from hotloop._model.checkpoint import json_digest, mismatch, require_usable
from hotloop._model.model_file import Contents
from hotloop._model.overwriting import FileStatus, identify, unfinished_beside
from hotloop._model.state import Arrays
from hotloop._tables.train.epochs import Outcome
from hotloop._tables.train.search import Search
from hotloop._tables.train.settings import MOST_EFFORT, Overrides, Setting, restored_setting
from hotloop._terminal import warn

_LEAST_SECONDS_BETWEEN = 5.0
_MOST_FRACTION_OF_TIME = 0.05
_WEIGHTS = "weights."


def recipe_of(search: Search, effort: int | None, fixed: Overrides) -> dict[str, Any]:
    """What a resumed search must share. It takes the file's settings, whatever its own would be."""
    spec = search.spec
    arrays = (each[: spec.folds.count] for each in spec.arrays.values())
    return {
        "folds": len(spec.folds.folds),
        "seed": search.seed,
        "effort": effort,
        **fixed._asdict(),
        "metric": search.metric,
        "schedule": spec.schedule,
        "patience": spec.patience,
        "data": json_digest([zlib.crc32(np.ascontiguousarray(each).data) for each in arrays]),
        "split": json_digest([each.validation.stop for each in spec.folds.folds]),
    }


class SearchCheckpoint:
    """A finished run at `path` stays until this one, which is kept beside it, has finished.

    `describe` gives the pipeline's encoder.
    """

    def __init__(
        self,
        path: PathLike,
        search: Search,
        recipe: dict[str, Any],
        describe: Callable[[], dict[str, Any]],
        resume: bool,
    ) -> None:
        writable_target(path)
        existing, beside = identify(path), unfinished_beside(path)
        require_usable(path, existing, resume)
        has_begun_beside = identify(beside) is not FileStatus.NOTHING
        self._working = beside if existing is FileStatus.FINISHED or has_begun_beside else path
        self._path, self._search, self._describe = path, search, describe
        self._recipe = recipe
        if resume:
            self._read(beside if has_begun_beside else path)
        self._kept = len(search.outcomes)
        self._due = time.monotonic() + _LEAST_SECONDS_BETWEEN

    def _read(self, path: PathLike) -> None:
        if is_vacant(path):
            warn(f"there is no {path}, so the run starts anew")
            return
        contents = model_file.read(path)
        if not isinstance(stored := (contents.run or {}).get("search"), dict):
            raise mismatch(path, "that run trained one network, and this one is a search")
        for name, value in self._recipe.items():
            if stored.get(name) != value:
                raise mismatch(path, f"that run's {name} was different")
        by_member: dict[str, Arrays] = {}
        with model_file.damage_reported(path):
            self._search.begin(self._settings((contents.run or {})["settings"]))
            for name, array in contents.run_arrays.items():
                number, _, own = name.partition(".")
                by_member.setdefault(number, {})[own] = array
            for number, arrays in by_member.items():
                self._search.outcomes[int(number)] = self._outcome(int(number), arrays)

    def _settings(self, stored: Any) -> list[Setting]:
        checks.integer("the number of settings", len(stored), high=MOST_EFFORT)
        settings, spec = list(map(restored_setting, stored)), self._search.spec
        for setting in settings:
            own = setting.architecture
            lacks_ramps = own.bins and not spec.inputs.ramp_count(own.bins)
            lacks_floor = own.is_exponential and spec.outputs.floor is None
            if lacks_ramps or lacks_floor or setting.batch_size != spec.batch_size:
                raise InputError("its settings do not fit the table")
        return settings

    def _outcome(self, number: int, arrays: Arrays) -> Outcome:
        members, outputs = self._search.members, self._search.spec.outputs
        checks.integer("a member's number", number, 0, 2 * len(members) - 1)
        rows = len(members[number].rows.validation) if number < len(members) else 0
        deviations, history = arrays["deviations"], arrays["history"]
        if deviations.shape != (rows, len(outputs.baseline)) or history.shape[1:] != (4,):
            raise InputError(f"member {number} does not fit its fold")
        weights = {n.removeprefix(_WEIGHTS): a for n, a in arrays.items() if n.startswith(_WEIGHTS)}
        epoch = checks.integer("best_epoch", arrays["best_epoch"].item(), 0, len(history))
        return Outcome(weights, epoch, deviations, history)

    def write_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.write_unfinished()

    def write_unfinished(self) -> None:
        if len(self._search.outcomes) > self._kept and self._search.shares():
            self._write(self._working, FileStatus.RUNNING, set(self._search.outcomes))

    def finish(self) -> None:
        """Only the chosen members' weights are still needed."""
        search = self._search
        in_folds = (search.in_fold(index) for index in range(len(search.spec.folds.folds)))
        chosen = {member.number for shares in (search.shares(), *in_folds) for member, _ in shares}
        if self._write(self._path, FileStatus.FINISHED, chosen) and self._working != self._path:
            with accessing(self._working, "remove") as superseded:
                superseded.unlink(missing_ok=True)

    def _write(self, path: PathLike, status: FileStatus, with_weights: set[int]) -> bool:
        """A disk that is full should neither end the run nor lose its result."""
        began, search, arrays = time.monotonic(), self._search, dict[str, Array]()
        for number, (weights, best_epoch, deviations, history) in search.outcomes.items():
            own = {"best_epoch": np.array([best_epoch]), "deviations": deviations}
            own |= {_WEIGHTS + n: array for n, array in weights.items() if number in with_weights}
            arrays |= {f"{number}.{n}": a for n, a in (own | {"history": history}).items()}
        run = {"search": self._recipe, "settings": search.settings, "status": status.value}
        contents = Contents(search.snapshot(search.shares()), self._describe())
        try:
            model_file.write(path, replace(contents, run=run, run_arrays=arrays))
        except FileError as error:
            warn(f"{error}; the last checkpoint stays")
            return False
        finally:
            pause = (time.monotonic() - began) / _MOST_FRACTION_OF_TIME
            self._due = time.monotonic() + max(_LEAST_SECONDS_BETWEEN, pause)
        self._kept = len(search.outcomes)
        return True
