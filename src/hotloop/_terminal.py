"""Users' text on its way to a terminal, which must show it and not obey it."""

import re
import warnings

# C0 and C1 controls, line and paragraph separators, bidi controls, and the surrogates that stand
# for the bytes of a file name that is not UTF-8. Joiners stay, since some scripts need them.
_UNSAFE = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: str) -> str:
    """One line, with Python's escapes in place of control characters."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def warn(message: str, category: type[Warning] = UserWarning, stacklevel: int = 1) -> None:
    """`warnings.warn`, whose message Python would print as it is."""
    warnings.warn(printable(message), category, stacklevel + 1)
