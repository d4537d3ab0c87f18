"""A sweep's finished members, in a folder with a model file for each."""

import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hotloop import _checks as checks
from hotloop._backends.interface import Backend
from hotloop._errors import FileError
from hotloop._files import OVERWRITE, PathLike, accessing, remove_partial_files
from hotloop._model import model_file
from hotloop._model.checkpoint import data_digest, json_digest, mismatch, objective_digest
from hotloop._model.overwriting import RESUME
from hotloop._model.snapshot import identity
from hotloop._sweep.members import Member, Outcome
from hotloop._sweep.spec import SweepSpec
from hotloop._terminal import warn

_MEMBER = re.compile(r"member-[0-9]+\.safetensors")

# What a resumed sweep must share. Files keep these digests, so their parts never change.
Recipe = dict[str, int]
# A member, and the names of its model's scores.
Scored = tuple[Member, Sequence[str]]


def recipe_of(spec: SweepSpec, backend: Backend) -> Recipe:
    start, network, configs = spec.start, spec.start.network, [s.config for s in spec.splits]
    assert start.learned is not None
    first, weights = configs[0], start.learned.weights.values()
    parts: dict[str, Any] = {
        "model": [identity(start), [zlib.crc32(each.data) for each in weights]],
        "grid": spec.grid,
        "data": [
            data_digest(examples, backend)
            for config in configs
            for examples in (config.examples, config.validation and config.validation.examples)
            if examples
        ],
        **{
            name: [getattr(config, name) for config in configs]
            for name in ("epochs", "batch_size", "shuffle", "augment")
        },
    }
    where_they_apply = {
        "objective": objective_digest(network, first.objective),
        "steps": None if first.objective.shapes else first.steps,
        "average": first.average,
    }
    parts |= {name: part for name, part in where_they_apply.items() if part is not None}
    return {name: json_digest(part) for name, part in parts.items()}


def joined_recipe(grid: Mapping[str, Any], recipes: Sequence[Recipe]) -> Recipe:
    """Of a function's models, from each one's. `grid` has JSON's values."""
    names = dict.fromkeys(name for each in recipes for name in each if name != "grid")
    joined = {name: json_digest([each.get(name) for each in recipes]) for name in names}
    return {"grid": json_digest(grid), **joined}


class SweepCheckpoint:
    def __init__(self, path: PathLike, recipe: Recipe) -> None:
        self._recipe = recipe
        with accessing(path, "write") as self._folder:
            if self._folder.is_file():
                raise FileError(f"cannot write {path}: it is a file, and a sweep needs a folder")
            self._folder.mkdir(exist_ok=True)
        remove_partial_files(self._folder / "member")

    def _file(self, member: Member) -> Path:
        return self._folder / f"member-{member.position}.safetensors"

    def begin(self, members: Sequence[Scored], resume: bool, overwrite: bool) -> None:
        """This same sweep's members stay until their equals replace them, if it had finished."""
        if overwrite and not resume:
            remove_members(self._folder)
        for file in (files := member_files(self._folder)):
            if (header := model_file.read_header(file)) is None:  # damaged, so trained again
                continue
            with model_file.damage_reported(file):
                stored = (header.run or {}).get("sweep", {})
                names = self._recipe | stored
                changed = [name for name in names if stored.get(name) != self._recipe.get(name)]
            difference = changed and f"{changed[0]:.40} was different"
            if changed and resume:
                raise mismatch(self._folder, f"that sweep's {difference}")
            if changed:
                raise FileError(
                    f"{self._folder} holds members of a sweep whose {difference}. "
                    f"Choose another folder, or add {OVERWRITE} to remove them"
                )
        if resume:
            self._restore_all(members)
        elif 0 < len(files) < len(members):
            raise unfinished_sweep(self._folder)

    def _restore_all(self, members: Sequence[Scored]) -> None:
        """Fill in those that were finished."""
        stored = [(member, names) for member, names in members if self._file(member).exists()]
        if not stored:
            warn(f"{self._folder} has no finished member, so all start anew")
        for member, names in stored:
            try:
                self._restore(member, names)
            except FileError as error:  # a power cut can do that, since no write waits for the disk
                warn(f"{error}; that member is trained again")

    def _restore(self, member: Member, score_names: Sequence[str]) -> None:
        contents = model_file.read(path := self._file(member))
        with model_file.damage_reported(path):
            stored, metrics = (contents.run or {})["metrics"], None
            if stored is not None:
                metrics = {
                    name: None if stored[name] is None else checks.number(name, stored[name])
                    for name in score_names
                }
        state = contents.snapshot
        assert state.learned is not None
        member.take(Outcome(state.learned, state.schedule_states, state.missed_steps, metrics))

    def keep(self, group: Sequence[Member]) -> None:
        """A disk that is full should not end the sweep."""
        try:
            for member in group:
                run = {"sweep": self._recipe, "metrics": member.metrics}
                state = replace(member.state, learned=member.learned())
                model_file.write(
                    self._file(member), model_file.Contents(state, run=run), durable=False
                )
        except FileError as error:
            message = f"a member was not kept in {self._folder}: {error.__cause__ or error}"
            warn(message)


def unfinished_sweep(folder: PathLike) -> FileError:
    return FileError(
        f"{folder} holds an unfinished sweep. Add {RESUME} to finish it, "
        f"or add {OVERWRITE} to replace it"
    )


def member_files(path: PathLike) -> list[Path]:
    with accessing(path, "read") as folder:
        files = folder.iterdir() if folder.is_dir() else ()
        return [file for file in files if _MEMBER.fullmatch(file.name)]


def member_headers(path: PathLike) -> list[model_file.Header]:
    """Of the members that are not damaged."""
    return [header for header in map(model_file.read_header, member_files(path)) if header]


def remove_members(path: PathLike) -> None:
    """Any other file in the folder stays."""
    with accessing(path, "empty") as folder:
        remove_partial_files(folder / "member")
        for file in member_files(folder):
            file.unlink()
