"""Detects a thread that would continue a step of separate calls which another has replaced."""

import threading

from hotloop._errors import InputError


class StepOwner:
    """The thread whose step the model holds. One thread may still finish another's step."""

    def __init__(self) -> None:
        self._current: int | None = None
        self.is_finished = False
        self._overtaken: dict[int, bool] = {}  # and whether that thread's step was finished

    def take(self, is_finished: bool = False) -> None:
        """For a call that replaces the activations or the gradients."""
        if self._current is not None:
            self._overtaken[self._current] = self.is_finished
        self._current, self.is_finished = threading.get_ident(), is_finished
        self._overtaken.pop(self._current, None)

    def finish(self) -> None:
        self.is_finished = True

    def join(self) -> None:
        """For a `backward`. A thread whose own step is over can only mean the present one."""
        if self._overtaken.get(threading.get_ident()):
            del self._overtaken[threading.get_ident()]

    def require(self, call: str) -> None:
        if threading.get_ident() in self._overtaken:
            raise InputError(
                f"{call} would use another thread's step, which began after this thread's; "
                "give each thread a model of its own, or hold a lock over the whole step"
            )
