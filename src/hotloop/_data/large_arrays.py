"""Arrays that lie on disk if memory has no room for them."""

import math
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hotloop._backends import memory
from hotloop._backends.cache import cache_folder
from hotloop._files import accessing

_MOST_OF_FREE_MEMORY = 0.4
_MOST_OF_FREE_DISK = 0.9


def large_array(shape: tuple[int, ...], dtype: DTypeLike, what: str) -> NDArray[Any]:
    """Uninitialised. Its file has no name, so it goes with the array, or with a killed process."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if nbytes < memory.CHECKED_BYTES or nbytes <= _MOST_OF_FREE_MEMORY * memory.free_host_bytes():
        return np.empty(shape, dtype)
    # Not the folder for temporary files, which is often in memory itself.
    with accessing(cache_folder() or Path(tempfile.gettempdir()), f"keep {what} in") as folder:
        folder.mkdir(parents=True, exist_ok=True)
        if nbytes > _MOST_OF_FREE_DISK * (free := shutil.disk_usage(folder).free):
            place = f"the disk of {folder}, which HOTLOOP_CACHE_DIR moves,"
            raise memory.refuse_memory(what, nbytes, free, place)
        with tempfile.TemporaryFile(dir=folder) as file:
            return np.asarray(np.memmap(file, dtype, "w+", shape=shape))
