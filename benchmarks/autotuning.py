"""cuDNN and XLA choose a convolution's kernel by timing trials, which a busy GPU would spoil."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """A file's lock, since that is released even if its holder is killed."""
    path = Path(tempfile.gettempdir(), f"hotloop-benchmark-{os.getuid()}.lock")
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
