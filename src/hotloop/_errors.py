"""Every error that hotloop raises on purpose."""

from typing import Any

from hotloop._terminal import printable, printable_lines


class HotloopError(Exception):
    """The base of hotloop's errors. Each names its cause. Bad input leaves a model as it was."""

    def __str__(self) -> str:
        """A message has users' names in it, and Python prints it as it is."""
        return printable(super().__str__())


class InputError(HotloopError, ValueError):
    """An argument or a data set has a wrong shape, type or value."""


class FileError(InputError):
    """A file is missing, damaged, of another kind or too new, or cannot be written."""


class DeviceError(HotloopError, RuntimeError):
    """A GPU is missing or has failed, or a sweep's executor has."""

    def __str__(self) -> str:
        """It may hold a compiler's log."""
        return printable_lines(RuntimeError.__str__(self))


class OutOfMemoryError(HotloopError, MemoryError):
    """A model, a batch, a data set or a result does not fit in memory."""


class MissingExtraError(HotloopError, ImportError):
    """A library that only some features need is not installed.

    They are those of the extras `sklearn`, `torch`, `onnx` and `dask`, and pandas for `to_frame`.
    The message says what to install.
    """


class DivergenceError(HotloopError, ArithmeticError):
    """The loss or an update was not finite. The weights still are.

    After a loss that is not finite, the model is as it was before that step. After an update that
    overflows, the weights concerned keep their old values.

    Attributes:
        history: The epochs that `fit` had finished. Like the others, None where there is none.
        step: The step that failed, counting the model's steps from 1.
        layer: The index of the first layer whose output, or else whose gradient or update, was not
            finite.
        pipeline: What `hotloop.train` was training.
    """

    history: Any = None
    step: int | None = None
    layer: int | None = None
    pipeline: Any = None
