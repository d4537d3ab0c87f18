"""NumPy's NPZ archives, under the array names that people use, and single NPY arrays."""

import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile

from hotloop._backends.memory import require_host_memory
from hotloop._data.dataset import MOST_UNPACKED_BYTES, Dataset, Part
from hotloop._errors import FileError, HotloopError
from hotloop._terminal import warn

_ROLES = {
    "x": ("x", "images", "inputs", "features", "data", "arr0"),
    "y": ("y", "labels", "label", "targets", "target", "arr1"),
}
_SPLITS = {
    "train": ("", "train", "training"),
    "validation": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}
# Names without their case and punctuation: X_train, train-x and trainX are one.
_MEANINGS = {
    name: (split, role)
    for role, nouns in _ROLES.items()
    for split, marks in _SPLITS.items()
    for noun in nouns
    for mark in marks
    for name in (noun + mark, mark + noun)
}


def read_archive(path: Path) -> Dataset[Part]:
    with _damage_reported(path):
        with zipfile.ZipFile(path) as archive:
            _require_room(path, sum(entry.file_size for entry in archive.infolist()))
        with np.load(path, allow_pickle=False) as arrays:
            names = _names(path, arrays.files)
            parts = {
                split: _part(path, arrays, names, split)
                for split in _SPLITS
                if (split, "x") in names
            }
            main = parts.pop(next(iter(parts)))  # never also the part that it is scored on
            unused = [name for name in arrays.files if name not in names.values()]
            if not parts or ("train", "x") not in names:
                _refuse_unnamed_part(path, arrays, unused, main)
    if unused:
        warn(f"these arrays in {path} are not used: {unused[:20]}")
    return Dataset(main, parts.get("validation"), parts.get("test"))


def _refuse_unnamed_part(path: Path, arrays: NpzFile, unused: list[str], main: Part) -> None:
    """Without it, training would take the test rows, or scoring the training rows."""
    for name in unused:
        try:
            shape = np.shape(arrays[name])
        except ValueError:  # Python objects, which are not inputs
            continue
        # A single row is a statistic, such as a mean.
        if shape[1:] == main.x.shape[1:] != () and shape[0] not in (1, len(main.x)):
            raise FileError(
                f"{name} in {path} has rows like the inputs, but its name does not say which part "
                "they are; name the arrays x_train, y_train, x_val, y_val, x_test and y_test, or "
                "leave it out"
            )


def _require_room(path: Path, nbytes: int) -> None:
    if nbytes > MOST_UNPACKED_BYTES:
        raise FileError(f"{path} unpacks to over 64 GiB")
    require_host_memory(nbytes, str(path))


def read_single(path: Path) -> Dataset[Part]:
    _require_room(path, path.stat().st_size)
    with _damage_reported(path):
        return Dataset(Part(str(path), np.asarray(np.load(path, allow_pickle=False)), None))


def _names(path: Path, files: list[str]) -> dict[tuple[str, str], str]:
    names: dict[tuple[str, str], str] = {}
    for name in files:
        meaning = _MEANINGS.get(re.sub(r"[-_. ]", "", name.lower()))
        if meaning and names.setdefault(meaning, name) != name:
            raise FileError(f"{path} has both {names[meaning]} and {name}; keep one of them")
    if not names and len(files) == 1:
        return {("train", "x"): files[0]}
    # More than two unnamed arrays could be in any order.
    if "arr_2" in files or not any(role == "x" for _, role in names):
        raise FileError(
            f"{path} has the arrays {files[:20]}; name the inputs x and the targets y, "
            "or x_train, y_train, x_test and y_test"
        )
    return {key: name for key, name in names.items() if (key[0], "x") in names}


def _part(path: Path, arrays: Any, names: dict[tuple[str, str], str], split: str) -> Part:
    x, y = names[split, "x"], names.get((split, "y"))
    return Part(f"{path} ({x})", np.asarray(arrays[x]), np.asarray(arrays[y]) if y else None)


@contextmanager
def _damage_reported(path: Path) -> Iterator[None]:
    try:
        yield
    except HotloopError:
        raise
    except (
        zipfile.BadZipFile,
        zlib.error,
        tokenize.TokenError,
        EOFError,
        MemoryError,
        RuntimeError,
        SyntaxError,
        ValueError,
    ) as error:
        if "Object arrays" in str(error):
            raise FileError(
                f"{path} holds Python objects, which are not safe to load; save numbers, "
                "and labels as array.astype(str)"
            ) from error
        raise FileError(f"{path} is truncated, or is not a NumPy file: {error}") from error
