"""`capture`: operations that are recorded once and replayed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import final

from hotloop import _checks as checks
from hotloop._backends.locks import Lock
from hotloop._errors import InputError
from hotloop._matrix.queue import Tape, queue_for, refuse_while_recording


@final
class Recording:
    """What `capture` gives. It keeps the memory of every matrix that its operations use."""

    _lock: Lock
    _tape: Tape
    _run: Callable[[], None] | None  # once the capture has ended well

    def __init__(self) -> None:
        raise TypeError("a Recording comes from hotloop.capture")

    def replay(self, times: int = 1) -> None:
        """Run the operations, on what their matrices hold now."""
        refuse_while_recording("a replay")
        if self._run is None:
            raise InputError("this capture did not end without an error, so it cannot be replayed")
        if any(pool.awaits_replay for pool in self._tape.other_pools):
            raise InputError("this capture uses a matrix from another; replay that one first")
        for _ in range(checks.integer("times", times, low=0)):
            with self._lock:  # replays share their temporaries
                self._run()
            self._tape.pool.awaits_replay = False


@contextmanager
def capture(device: str = "auto") -> Iterator[Recording]:
    """Record this thread's operations on `device`, without running them.

    A replay is one CUDA graph on a GPU. Numbers are fixed when they are recorded; one that is to
    change can be a matrix of no dimensions.
    """
    queue = queue_for(device)
    with queue.recording() as tape:
        recording = object.__new__(Recording)
        recording._lock = Lock()
        recording._tape, recording._run = tape, None
        yield recording
    recording._run = queue.operations.combine(tape.steps)
