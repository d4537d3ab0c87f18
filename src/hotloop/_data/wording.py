"""A user's names and values in a message."""

from collections.abc import Iterable, Mapping, Sequence

from hotloop._terminal import printable

_NAMES_SHOWN = 5
_LONGEST_QUOTED = 60


def abridged(items: Sequence[str], separator: str = ", ") -> str:
    more = [f"and {len(items) - _NAMES_SHOWN:,} more"] if len(items) > _NAMES_SHOWN else []
    return separator.join([*map(printable, items[:_NAMES_SHOWN]), *more])


def quoted(text: object) -> str:
    """For a message: short, and without control characters."""
    is_long = isinstance(text, str) and len(text) > _LONGEST_QUOTED
    return repr(f"{str(text)[:_LONGEST_QUOTED]}..." if is_long else text)


def quoted_list(items: Iterable[object]) -> str:
    return abridged(list(map(quoted, items)))


def metrics_text(metrics: Mapping[str, float]) -> str:
    return ", ".join(
        f"{name} {value:{'.2%' if name.endswith('accuracy') else '.5g'}}"
        for name, value in metrics.items()
    )
