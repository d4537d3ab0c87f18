"""Every error that hotloop raises on purpose."""


class HotloopError(Exception):
    """The base of hotloop's errors."""


class InputError(HotloopError, ValueError):
    """An argument or a data set has a wrong shape, type or value."""


class FileError(InputError):
    """A file is missing, damaged, of another kind or too new, or cannot be written."""


class DeviceError(HotloopError, RuntimeError):
    """A device is missing or has failed."""


class OutOfMemoryError(HotloopError, MemoryError):
    """A model, a batch or a data set does not fit in memory."""


class MissingExtraError(HotloopError, ImportError):
    """A library that only some features need is not installed."""


class DivergenceError(HotloopError, ArithmeticError):
    """The loss or an update was not finite. The weights still are."""
