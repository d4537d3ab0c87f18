"""Every error that hotloop raises on purpose."""

from typing import Any

from hotloop._terminal import printable, printable_lines


class HotloopError(Exception):
    """The base of hotloop's errors."""

    def __str__(self) -> str:
        """A message has users' names in it, and Python prints it as it is."""
        return printable(super().__str__())


class InputError(HotloopError, ValueError):
    """An argument or a data set has a wrong shape, type or value."""


class FileError(InputError):
    """A file is missing, damaged, of another kind or too new, or cannot be written."""


class DeviceError(HotloopError, RuntimeError):
    """A device is missing or has failed."""

    def __str__(self) -> str:
        """It may hold a compiler's log."""
        return printable_lines(RuntimeError.__str__(self))


class OutOfMemoryError(HotloopError, MemoryError):
    """A model, a batch or a data set does not fit in memory."""


class MissingExtraError(HotloopError, ImportError):
    """A library that only some features need is not installed."""


class DivergenceError(HotloopError, ArithmeticError):
    """The loss or an update was not finite. The weights still are.

    `history` has the epochs that `fit` had finished. `step` counts the model's steps from 1, up to
    the one that failed. `layer` is the index of the first layer whose output, or else whose
    gradient or update, was not finite. `pipeline` is the one that `hotloop.train` was training.
    Each is None where there is none.
    """

    history: Any = None
    step: int | None = None
    layer: int | None = None
    pipeline: Any = None
