"""A sweep's finished members, in a folder with a model file for each."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hotloop import _checks as checks
from hotloop._backends.interface import Backend
from hotloop._errors import FileError
from hotloop._files import OVERWRITE, PathLike, accessing, remove_partial_files
from hotloop._model import model_file, snapshot
from hotloop._model.checkpoint import data_digest, json_digest, mismatch
from hotloop._model.overwriting import RESUME
from hotloop._sweep.members import Member
from hotloop._sweep.worker import SweepSpec
from hotloop._terminal import warn

_MEMBER = re.compile(r"member-[0-9]+\.safetensors")


class SweepCheckpoint:
    def __init__(self, path: PathLike, spec: SweepSpec, backend: Backend) -> None:
        start, configs = spec.start, list(spec.configs.values())
        assert start.learned is not None
        weights = [zlib.crc32(each.data) for each in start.learned.weights.values()]
        parts = {
            "model": [snapshot.describe(start), weights],
            "grid": spec.grid,
            "data": [
                data_digest(examples, backend)
                for split in spec.configs
                for examples in (split.training, split.validation)
            ],
            **{
                name: [getattr(config, name) for config in configs]
                for name in ("epochs", "batch_size", "shuffle", "augment")
            },
        }
        self._recipe = {name: json_digest(part) for name, part in parts.items()}
        with accessing(path, "write") as self._folder:
            if self._folder.is_file():
                raise FileError(f"cannot write {path}: it is a file, and a sweep needs a folder")
            self._folder.mkdir(exist_ok=True)
        remove_partial_files(self._folder / "member")

    def _file(self, member: Member) -> Path:
        return self._folder / f"member-{member.number}.safetensors"

    def begin(self, members: Sequence[Member], resume: bool, overwrite: bool) -> None:
        """This same sweep's members stay until their equals replace them, if it had finished."""
        if overwrite and not resume:
            remove_members(self._folder)
        for file in (files := member_files(self._folder)):
            if (header := model_file.read_header(file)) is None:  # damaged, so trained again
                continue
            with model_file.damage_reported(file):
                stored = (header.run or {}).get("sweep", {})
                changed = [name for name, part in self._recipe.items() if stored.get(name) != part]
            if changed and resume:
                raise mismatch(self._folder, f"that sweep's {changed[0]} was different")
            if changed:
                raise FileError(
                    f"{self._folder} holds members of a sweep whose {changed[0]} was different. "
                    f"Choose another folder, or add {OVERWRITE} to remove them"
                )
        if resume:
            self._restore_all(members)
        elif 0 < len(files) < len(members):
            raise unfinished_sweep(self._folder)

    def _restore_all(self, members: Sequence[Member]) -> None:
        """Fill in those that were finished."""
        stored = [member for member in members if self._file(member).exists()]
        if not stored:
            warn(f"{self._folder} has no finished member, so all start anew")
        for member in stored:
            try:
                self._restore(member)
            except FileError as error:  # a power cut can do that, since no write waits for the disk
                warn(f"{error}; that member is trained again")

    def _restore(self, member: Member) -> None:
        contents = model_file.read(path := self._file(member))
        with model_file.damage_reported(path):
            run = contents.run or {}
            metrics = run["metrics"] and {k: checks.number(k, v) for k, v in run["metrics"].items()}
        member.state = replace(member.state, schedule_state=contents.snapshot.schedule_state)
        member.trained, member.metrics = contents.snapshot.learned, metrics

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
