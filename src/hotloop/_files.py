"""Paths, and writing a file so that a reader finds the old contents or the new, never a part."""

import os
import re
import shutil
import socket
import sys
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from hotloop._errors import FileError
from hotloop._version import __version__

PathLike = str | os.PathLike[str]
OVERWRITE = "--overwrite (overwrite=True)"
# The target's name and the writer's machine, each as a CRC-32; and then a random part.
_PARTIAL = re.compile(r"\.hotloop-([0-9a-f]{8})-(?:([0-9a-f]{8})-)?[0-9a-f]{16}\.partial")
# Windows replaces no file that is open, as a virus scanner or another reader has it for a moment.
_REPLACING_PAUSES = (0.01, 0.03, 0.1, 0.3, 0.6, 1.0) if sys.platform == "win32" else ()
_DATA_NAME = re.compile(
    r"\.([cpt]sv|tab|txt|data?|test|xls[xmb]?|ods|numbers|parquet|pq|np[yz]|zip|tar|t?gz"
    r"|jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|avif|p[bgnp]m)$",
    re.IGNORECASE,
)
_SAFETENSORS_START = re.compile(rb'.{4}\0{4}\{"', re.DOTALL)  # the header's length, and its JSON
_LARGE_FOLDER = 1000  # entries, which take about as long to list as a small file to write
# By process and folder. The process is in the key, since a forked child is a new run.
_partials_in_large_folders: dict[tuple[int, Path], list[re.Match[str]]] = {}


@contextmanager
def accessing(path: PathLike, verb: str) -> Iterator[Path]:
    """`path` as a `Path`. What the system refuses becomes a `FileError`."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise FileError(f"cannot {verb} {path!r}: it is not a path")
    try:
        # Unlike Path's, this takes an unknown user's ~name as a plain name, as a shell does.
        yield Path(os.path.expanduser(path))  # noqa: PTH111
    except OSError as error:
        raise FileError(f"cannot {verb} {path}: {error.strerror or error}") from error


def read_within(path: PathLike, most_bytes: int, what: str) -> bytes:
    """`most_bytes`, the limit for `what`, is whole KiB or MiB."""
    with accessing(path, "read") as location, location.open("rb") as file:
        contents = file.read(most_bytes + 1)
    if len(contents) > most_bytes:
        limit = f"{most_bytes >> 20} MiB" if most_bytes >> 20 else f"{most_bytes >> 10} KiB"
        raise FileError(f"{path} is larger than {limit}, the limit for {what}")
    return contents


def require_known_version(name: PathLike, version: int, newest: int) -> None:
    if version > newest:
        raise FileError(
            f"{name} has format version {version}, which is newer than the {newest} that "
            f"hotloop {__version__} reads; upgrade hotloop"
        )


def write_atomically(
    path: PathLike, contents: bytes, *, durable: bool = True, removes_partials: bool = True
) -> None:
    """Replace `path`, or the file that it links to. `durable` waits for the disk."""
    target = writable_target(path)
    with accessing(path, "write"):
        if removes_partials:
            remove_partial_files(target)
        while True:
            with _partial_file(target) as (partial, file):
                with file:
                    if target.exists():
                        shutil.copymode(target, partial)
                    file.write(contents)
                    if durable:
                        file.flush()
                        os.fsync(file.fileno())
                try:
                    return _replace(partial, target)
                except FileNotFoundError:
                    # On Windows nothing guards it once it is closed, so another save may remove it.
                    if partial.exists():
                        raise


def _replace(partial: Path, target: Path) -> None:
    for seconds in _REPLACING_PAUSES:
        try:
            partial.replace(target)
            return
        except PermissionError:
            time.sleep(seconds)
    try:
        partial.replace(target)
    except PermissionError as error:
        if sys.platform == "win32":  # which says only "Access is denied"
            error.strerror = f"{error.strerror}; close it if another program has it open"
        raise


@contextmanager
def _partial_file(target: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """A new file beside `target`. A lock marks it as in use, until its writer ends or dies."""
    while True:
        name = f"{_crc(target.name)}-{_crc(socket.gethostname())}-{os.urandom(8).hex()}"
        partial = target.with_name(f".hotloop-{name}.partial")
        with ExitStack() as stack:
            stack.callback(partial.unlink, missing_ok=True)
            file = stack.enter_context(partial.open("xb"))
            if sys.platform != "win32":  # which removes no open file, and renames none
                import fcntl

                # A second descriptor keeps the lock from the file's closing until its renaming.
                stack.callback(os.close, held := os.dup(file.fileno()))
                with suppress(OSError):  # on a file system without locks, none is removed either
                    fcntl.flock(held, fcntl.LOCK_EX)
            if partial.exists():  # else another save removed it before it was locked
                yield partial, file
                return


def _crc(name: str) -> str:
    return f"{zlib.crc32(os.fsencode(name)):08x}"


def remove_partial_files(target: Path) -> None:
    """What killed processes left in `target`'s folder.

    Locks may not reach across machines, so of another machine's files only `target`'s are tried.
    """
    name, machine = _crc(target.name), _crc(socket.gethostname())
    for match in _partial_names(target.parent):
        partial = target.with_name(match[0])
        with suppress(OSError):  # it is in use, or another user's
            if (match[1] == name or match[2] == machine) and partial.is_file():
                _remove_unless_locked(partial)


def _partial_names(folder: Path) -> list[re.Match[str]]:
    """A process lists a large folder only once, which finds all that earlier runs left."""
    if (key := (os.getpid(), folder)) in _partials_in_large_folders:
        return _partials_in_large_folders[key]
    try:
        names = os.listdir(folder)  # noqa: PTH208 (a Path for each is much slower)
    except OSError:  # it may be only writable
        return []
    matches = list(filter(None, map(_PARTIAL.fullmatch, names)))
    if len(names) > _LARGE_FOLDER:
        _partials_in_large_folders[key] = matches
    return matches


def _remove_unless_locked(partial: Path) -> None:
    if sys.platform == "win32":
        partial.unlink()
        return
    import fcntl

    with partial.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        partial.unlink()


def is_vacant(path: PathLike) -> bool:
    """An empty file, as mktemp makes one, holds nothing to lose."""
    with accessing(path, "read") as location:
        return not location.exists() or (location.is_file() and not location.stat().st_size)


def require_kind(path: PathLike, start: re.Pattern[bytes], kind: str) -> None:
    """Refuse to replace a file unless its first bytes match `start`."""
    if _holds_another_kind(path, start):
        raise FileError(
            f"{path} is not {kind}. Choose another file, or add {OVERWRITE} to replace it"
        )


def refuse_to_replace_data(path: PathLike) -> None:
    """Before a model is saved: a table, an array, an archive or an image may be the only copy."""
    if _DATA_NAME.search(str(path)) and _holds_another_kind(path, _SAFETENSORS_START):
        raise FileError(
            f"{path} holds data, which saving a model there would destroy. "
            'Choose a name such as "model.safetensors"'
        )


def _holds_another_kind(path: PathLike, start: re.Pattern[bytes]) -> bool:
    if is_vacant(target := writable_target(path)):
        return False
    with accessing(path, "read"), target.open("rb") as file:
        return not start.match(file.read(1024))


def writable_target(path: PathLike) -> Path:
    """The file behind `path`. Call it early, to fail before the work whose result goes there."""
    with accessing(path, "write") as location:
        target = Path(os.path.realpath(location))
        if not target.parent.is_dir():
            raise FileError(f"cannot write {path}: the folder {target.parent} does not exist")
        if target.exists() and not target.is_file():
            raise FileError(f"cannot write {path}: it is a folder or a device; give a file name")
        if not os.access(target.parent, os.W_OK):
            raise FileError(f"cannot write {path}: the folder {target.parent} is read-only")
        if sys.platform == "win32" and target.exists() and not os.access(target, os.W_OK):
            raise FileError(f"cannot write {path}: it is read-only")  # so it cannot be replaced
        return target


def check_destinations(written: Mapping[str, PathLike | None], read: Iterable[PathLike]) -> None:
    """`written` has each file by the option that names it."""
    taken = {}
    for path in read:
        with accessing(path, "read") as location:
            taken[_identity(Path(os.path.realpath(location)))] = "this command reads"
    for option, destination in written.items():
        if destination is not None:
            identity = _identity(writable_target(destination))
            if identity in taken:
                raise FileError(
                    f"{option} is {destination}, which {taken[identity]}; choose another file"
                )
            taken[identity] = f"{option} names too"


def _identity(path: Path) -> object:
    """Some of Windows' network drives give every file the number 0."""
    return (
        (path.stat().st_dev, path.stat().st_ino) if path.exists() and path.stat().st_ino else path
    )
