"""The files in a folder, a zip or a tar archive, in the same order whichever it is."""

import functools
import lzma
import os
import re
import tarfile
import threading
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Protocol

from hotloop._backends.memory import CHECKED_BYTES, require_host_memory
from hotloop._data.dataset import MOST_UNPACKED_BYTES
from hotloop._data.wording import abridged
from hotloop._errors import FileError
from hotloop._terminal import warn

MOST_FILES = 2_000_000
MOST_FILE_BYTES = 1 << 30
_TAR_ENDINGS = (".tar", ".tar.gz", ".tgz")
# What operating systems and tools leave in any folder.
_LITTER = re.compile(
    r"\._.*|\.DS_Store|__MACOSX|Thumbs\.db|desktop\.ini|\.git|\.ipynb_checkpoints", re.IGNORECASE
)
_ZIP_ENTRY = b"PK\x01\x02"


class _Read(Protocol):
    def __call__(self, limit: int | None = None) -> bytes:
        """The contents, or their first `limit` bytes."""


@dataclass(frozen=True, slots=True)
class File:
    """`name` is for people. `place` is the folders that lead to it in a listing, then itself."""

    name: str
    place: tuple[str, ...]
    read: _Read


def is_archive_name(path: Path) -> bool:
    return path.name.lower().endswith((".zip", *_TAR_ENDINGS))


def single_file(path: Path) -> File:
    return File(_text(str(path)), (_text(path.name),), functools.partial(_read_from_disk, path))


def list_files(path: Path) -> list[File]:
    if path.is_dir():
        found = _folder_files(path)
    else:
        found = _zip_files(path) if path.suffix.lower() == ".zip" else _tar_files(path)
    files = list(islice(found, MOST_FILES + 1))
    if len(files) > MOST_FILES:
        raise FileError(f"{path} has more than {MOST_FILES:,} files, which is the limit")
    kept = (file for file in files if not any(map(_LITTER.fullmatch, file.place)))
    return sorted(kept, key=lambda file: file.place)


def first_in_tar(path: Path) -> str:
    """The first member's name, or "" for all else: `list_files` reports any fault."""
    if not path.name.lower().endswith(_TAR_ENDINGS):
        return ""
    with suppress(OSError, *_DAMAGE):
        if path.is_file():
            with tarfile.open(path) as archive:
                return next((member.name for member in archive), "")
    return ""


def warn_of_unused(names: Sequence[str], reason: str) -> None:
    if names:
        warn(f"not used, as {reason}: {abridged(names)}")


def _text(name: str) -> str:
    """A name with the bytes that are not UTF-8 spelled out, so that it can be printed."""
    return name.encode(errors="backslashreplace").decode()


def _file(root: Path, inner: str, read: _Read) -> File:
    # Windows puts backslashes in zips, and macOS writes accents as characters of their own.
    steps = [step for step in re.split(r"[/\\]", inner) if step not in ("", ".")]
    place = tuple(unicodedata.normalize("NFC", _text(step)) for step in steps)
    return File(_text(str(root.joinpath(*steps))), place or ("",), read)


def _folder_files(root: Path) -> Iterator[File]:
    pending: list[tuple[Path, tuple[Path, ...]]] = [(root, ())]
    while pending:
        folder, above = pending.pop()
        if (real := folder.resolve()) in above:
            raise FileError(f"{folder} is a link to a folder that holds it; remove the link")
        try:
            with os.scandir(folder) as entries:
                inner = folder.relative_to(root)
                for entry in entries:
                    if not entry.is_dir():
                        read = functools.partial(_read_from_disk, folder / entry.name)
                        yield _file(root, f"{inner}/{entry.name}", read)
                    elif not _LITTER.fullmatch(entry.name):
                        pending.append((folder / entry.name, (*above, real)))
        except OSError as error:
            raise FileError(f"cannot read {error.filename}: {error.strerror}") from error


def _read_from_disk(path: Path, limit: int | None = None) -> bytes:
    _check_size(path.stat().st_size)
    if not path.is_file():  # reading a pipe would wait for ever
        raise OSError("it is not a regular file")
    with path.open("rb") as file:
        return file.read(limit)


def _zip_files(path: Path) -> Iterator[File]:
    with _damage_reported(path):
        # It stays open for as long as any of its files is referred to.
        archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
    if sum(member.file_size for member in archive.infolist()) > MOST_UNPACKED_BYTES:
        raise FileError(f"{path} unpacks to over 64 GiB")
    lock = threading.Lock()

    def read(member: zipfile.ZipInfo, limit: int | None = None) -> bytes:
        _check_size(member.file_size)
        try:
            with lock, archive.open(member.filename) as file:
                return file.read(limit or member.file_size + 1)
        except _DAMAGE as error:
            raise OSError(f"it cannot be unpacked: {error}") from error

    for member in archive.infolist():
        # zipfile trusts a comment's length, and a damaged one swallows the entries after it.
        if _ZIP_ENTRY in member.comment + member.extra:
            raise FileError(f"{path} is damaged: its list of files breaks at {member.filename}")
        if archive.getinfo(member.filename) is not member:
            raise FileError(f"{path} has {member.filename} twice; make the zip anew")
        if member.file_size or not member.filename.endswith(("/", "\\")):
            yield _file(path, member.filename, functools.partial(read, member))


def _tar_files(path: Path) -> Iterator[File]:
    """A packed tar can only be read from its start, so its files are kept in memory."""
    unpacked = granted = 0
    names = set()

    def read(contents: bytes, limit: int | None = None) -> bytes:
        return contents[:limit]

    with _damage_reported(path), tarfile.open(path) as archive:
        for member in archive:
            if member.isdir():
                continue
            if not member.isfile():
                raise FileError(f"{member.name} in {path} is a link or a device; unpack it first")
            if member.name in names:
                raise FileError(f"{path} has {member.name} twice; make the archive anew")
            names.add(member.name)
            unpacked += member.size
            if member.size > MOST_FILE_BYTES or unpacked > MOST_UNPACKED_BYTES:
                raise FileError(f"{path} unpacks to over 64 GiB, or has a file of over 1 GiB")
            if unpacked > granted:
                require_host_memory(member.size + CHECKED_BYTES, f"the rest of {path}, unpacked")
                granted = unpacked + CHECKED_BYTES
            file = archive.extractfile(member)
            assert file is not None
            yield _file(path, member.name, functools.partial(read, file.read()))
        # tarfile takes a damaged header for the end, and stops short of gzip's checksum.
        assert archive.fileobj is not None
        if set(archive.fileobj.read(CHECKED_BYTES)) != {0}:
            raise tarfile.ReadError("it does not end as a tar archive does")


def _check_size(nbytes: int) -> None:
    if nbytes > MOST_FILE_BYTES:
        raise OSError("it is larger than 1 GiB, which is the limit")


_DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,  # a password, or an unknown compression
    ValueError,
)


@contextmanager
def _damage_reported(path: Path) -> Iterator[None]:
    try:
        yield
    except FileError:
        raise
    except UnicodeDecodeError as error:
        raise FileError(
            f"{path} has names that are not UTF-8; unpack it, and give the folder"
        ) from error
    except _DAMAGE as error:
        reason = str(error).partition(":\n")[0]  # tarfile goes on to list every method it tried
        raise FileError(f"{path} is truncated, damaged or not an archive: {reason}") from error
