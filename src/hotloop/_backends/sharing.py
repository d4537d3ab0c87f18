"""Spreads the worker processes of one machine over its GPUs."""

import functools
import itertools
import os
import tempfile
import zlib
from pathlib import Path
from typing import IO

from hotloop._backends.selection import devices
from hotloop._files import accessing

_held: list[IO[str]] = []


def own_device(wanted: str) -> str:
    """The number in "cuda:N" is that of a GPU of the caller's, so it means nothing here."""
    if wanted in ("cpu", "reference"):
        return wanted
    gpus = [each.name for each in devices() if each.available and each.name.startswith("cuda")]
    if len(gpus) > 1:
        return gpus[_rank(os.getpid()) % len(gpus)]
    return gpus[0] if gpus else wanted.partition(":")[0]


@functools.cache
def _rank(process: int) -> int:
    """The lowest that no living process of this user has, among those that see the same GPUs."""
    import fcntl

    seen = zlib.crc32(os.environ.get("CUDA_VISIBLE_DEVICES", "").encode())
    for rank in itertools.count():
        name = f"hotloop-{os.getuid()}-{seen:08x}-{rank}.lock"
        with accessing(Path(tempfile.gettempdir(), name), "write") as path:
            file = path.open("a")
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.close()
                continue
        _held.append(file)  # the system lets go of it when the process ends
        break
    return rank
