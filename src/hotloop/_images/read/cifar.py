"""CIFAR-10's binary batches: records of a label byte, then 32x32 bytes of red, green and blue."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hotloop._backends.memory import require_host_memory
from hotloop._data.dataset import Dataset, Part
from hotloop._errors import FileError
from hotloop._images.read.listing import File, first_in_tar, single_file

SHAPE = (3, 32, 32)
_RECORD = np.dtype([("label", np.uint8), ("pixels", np.uint8, SHAPE)])
CLASSES, TRAINING_ROWS, TEST_ROWS = 10, 50_000, 10_000
_FOLDER = "cifar-10-batches-bin"
_CLASS_NAMES = "batches.meta.txt"
_BATCH = re.compile(r"(data_batch_[0-9]+|test_batch)(\.bin)?", re.IGNORECASE)


def is_batch_name(name: str) -> bool:
    return _BATCH.fullmatch(name) is not None


def begins_archive(path: Path) -> bool:
    """Whether it begins as the published one does."""
    return _FOLDER in first_in_tar(path).split("/")


def read_file(path: Path) -> Dataset[Part]:
    """One batch, with the class names that lie beside it."""
    beside = [other for other in path.parent.iterdir() if other.name.lower() == _CLASS_NAMES]
    return read_batches(path, [single_file(file) for file in (path, *beside)])


def read_batches(path: Path, files: Sequence[File]) -> Dataset[Part]:
    batches = [
        file
        for file in files
        if is_batch_name(file.place[-1]) and file.place[-1].lower().endswith(".bin")
    ]
    if not batches:
        raise FileError(
            f"{path} is CIFAR-10's Python version, whose pickles are not safe to load; "
            "use the binary version, cifar-10-binary.tar.gz"
        )
    folder = batches[0].place[:-1]
    if other := next((file for file in batches if file.place[:-1] != folder), None):
        raise FileError(f"{path} has both {batches[0].name} and {other.name}; give one's folder")
    names = _class_names(
        [f for f in files if (f.place[:-1], f.place[-1].lower()) == (folder, _CLASS_NAMES)]
    )
    test = [file for file in batches if file.place[-1].lower().startswith("test")]
    training = [file for file in batches if file not in test]
    parts = [
        _part(group[0].name if len(group) == 1 else str(path), group, names)
        for group in (training, test)
        if group
    ]
    return Dataset(parts[0], test=parts[1] if len(parts) == 2 else None, holds_pixels=True)


def _class_names(files: Sequence[File]) -> list[str] | None:
    if not files:
        return None
    try:
        lines = _contents(files[0]).decode("utf-8-sig").strip().splitlines()
    except UnicodeDecodeError as error:
        raise FileError(f"{files[0].name} is not UTF-8 text") from error
    names = [line.strip() for line in lines if line.strip()]
    if not names or len(set(names)) != len(names):
        raise FileError(f"{files[0].name} must name each class once, one on a line")
    return names


def _part(name: str, files: Sequence[File], names: list[str] | None) -> Part:
    batches, classes = [], len(names) if names else CLASSES
    for file in files:
        contents = _contents(file)
        if not contents or len(contents) % _RECORD.itemsize:
            raise FileError(
                f"{file.name} is truncated, or is not a batch of CIFAR-10: its {len(contents):,} "
                f"bytes are not records of {_RECORD.itemsize:,}"
            )
        batches.append(records := np.frombuffer(contents, _RECORD))
        if records["label"].max() >= classes:
            raise FileError(
                f"{file.name} has the label {records['label'].max()}, "
                f"but {_CLASS_NAMES if names else 'CIFAR-10'} has {classes} classes"
            )
        require_host_memory(sum(batch.nbytes for batch in batches), f"the images in {name}")
    labels = np.concatenate([batch["label"] for batch in batches])
    pixels = np.concatenate([batch["pixels"] for batch in batches])
    return Part(name, pixels, np.array(names)[labels] if names else labels)


def _contents(file: File) -> bytes:
    try:
        return file.read()
    except OSError as error:
        raise FileError(f"cannot read {file.name}: {error.strerror or error}") from error
