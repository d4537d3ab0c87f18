"""The table reader's errors name the command line's flags. An estimator has parameters."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from hotloop._errors import InputError

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_REWORDINGS = {
    rf"pass --missing (?:{_QUOTED})": "put NaN in its place",
    rf"--(numeric|ignore) ({_QUOTED})": r"\1=[\2]",
    r"--(decimal|dates) ([,.]|dmy|mdy)": r'\1="\2"',
    r"--folds (\d+)": r"folds=\1",
    r"--(categorical|numeric|ignore|group|time)\b": r"\1=",
}


@contextmanager
def flags_as_parameters() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        (message,) = error.args
        for flag, parameter in _REWORDINGS.items():
            message = _reworded(message, flag, parameter)
        error.args = (message,)
        raise


def _reworded(message: str, flag: str, parameter: str) -> str:
    """A quoted cell stays as it is, whatever it holds."""

    def reword(found: re.Match[str]) -> str:
        return found["quoted"] or found.expand(parameter)

    return re.sub(rf"{flag}|(?<!\w)(?P<quoted>{_QUOTED})", reword, message)
