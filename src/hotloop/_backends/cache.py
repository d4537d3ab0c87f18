"""Compiled kernels on disk, shared by all processes of a user."""

import functools
import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hotloop._errors import FileError
from hotloop._files import write_atomically
from hotloop._terminal import warn

_CHECKSUM_BYTES = 32
# Python's own "once" is forgotten whenever a library changes the filters.
_first_faults: dict[Path | None, object] = {}


def cache_folder() -> Path | None:
    """None for a user without a home folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "hotloop"
    try:
        return Path(os.environ.get("HOTLOOP_CACHE_DIR") or default).expanduser()
    except RuntimeError:
        return None


@functools.cache
def sources_digest(*folders: Path) -> str:
    """Changes with any source file in `folders`, so that an edit never meets a stale kernel."""
    digest = hashlib.sha256()
    for path in sorted(path for folder in folders for path in folder.iterdir() if path.is_file()):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def cached(kind: str, key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns. An entry starts with a checksum, and a damaged one is built again."""
    if (folder := cache_folder()) is None:
        _warn_once(folder, "there is no home folder for the kernel cache")
        return build()
    path = folder / kind / hashlib.blake2s(key.encode()).hexdigest()
    if (code := _read(path)) is not None:
        return code
    code = build()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _checksum(path, code) + code, durable=False)
    except (OSError, FileError) as error:
        _warn_once(folder, f"the kernel cache cannot be written ({error})")
    return code


def _checksum(path: Path, code: bytes) -> bytes:
    """Of the name too, so that one kernel cannot pass for another."""
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    """A damaged entry goes, since a new one would take on its permissions."""
    if not os.path.lexists(path):
        return None
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:_CHECKSUM_BYTES] == _checksum(path, code := entry[_CHECKSUM_BYTES:]):
            return code
    with suppress(OSError):
        path.unlink()
    return None


def _warn_once(folder: Path | None, fault: str) -> None:
    if _first_faults.setdefault(folder, this := object()) is this:  # one step, for threads' sake
        warn(
            f"{fault}, so every process compiles again; "
            "set HOTLOOP_CACHE_DIR to a folder that can be written"
        )
