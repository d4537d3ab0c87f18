"""Refuses users' subclasses of the classes that are compiled, not called."""

from typing import Any, Self

from hotloop._errors import InputError


class Final:
    """`typing.final` at run time. Only hotloop's own subclasses can be instantiated."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if not _is_own(cls):
            base = next(filter(_is_own, cls.__mro__))
            raise InputError(
                f"{cls.__name__} is a subclass of hotloop's {base.__name__}, which cannot be "
                "subclassed: hotloop compiles its own classes, and would never call your methods. "
                "For a preset, write a function that returns one of hotloop's. A network is an "
                "nn.Module, and a loss or a schedule may be a function"
            )
        return super().__new__(cls)


def _is_own(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "hotloop"
