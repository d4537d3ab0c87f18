"""A table estimator's X: its checks, its columns, and the roles that parameters give them."""

import numbers
from collections.abc import Mapping, Sequence, Set
from typing import Any

import numpy as np
from sklearn.utils import check_array

from hotloop._data.wording import quoted, quoted_list
from hotloop._errors import InputError
from hotloop._tables.read.options import as_list
from hotloop._tables.read.typed import frame_columns, is_frame
from hotloop.sklearn._arrays import unmasked

_CONTAINERS = (Mapping, Set, list, tuple, np.ndarray)


def checked_features(estimator: Any, given: Any, fewest_rows: int) -> Any:
    """A DataFrame stays one, since its columns have types of their own."""
    if is_frame(given) and hasattr(given, "shape"):
        if given.shape[0] < fewest_rows or not given.shape[1]:
            raise InputError(
                f"X has {given.shape[0]} sample(s) and {given.shape[1]} feature(s), "
                f"and needs at least {fewest_rows} and 1"
            )
        return given
    x = check_array(
        unmasked("X", given),
        accept_sparse="csr",
        dtype=None,
        ensure_all_finite=False,
        ensure_min_samples=fewest_rows,
        estimator=estimator,
        input_name="X",
    )
    if x.dtype.kind == "U" and isinstance(given, list | tuple):
        x = np.array(given, object)  # beside text, NumPy has spelled NaN as a word
    for kind in set(map(type, x.flat)) if x.dtype == object else ():
        if issubclass(kind, _CONTAINERS):
            raise TypeError(
                f"each cell of the argument must be a string, a date or a number, "
                f"and X has a {kind.__name__}"
            )
    return x


def columns_of(x: Any) -> list[Any]:
    """Of a DataFrame or a dense array."""
    return [column for _, column in frame_columns(x)] if is_frame(x) else list(x.T)


def places_of(parameter: str, wanted: Any, names: Sequence[str] | None, count: int) -> list[int]:
    """Columns go by name, or by position from 0, as in a `ColumnTransformer`."""
    by_name, places = {name: place for place, name in enumerate(names or ())}, []
    for each in as_list(wanted):
        if isinstance(each, str):
            if each not in by_name:
                has = f"It has {quoted_list(names)}" if names else "It has no names; give positions"
                raise InputError(f"X has no column {quoted(each)} for {parameter}. {has}")
            places.append(by_name[each])
        elif isinstance(each, bool) or not isinstance(each, numbers.Integral):
            raise InputError(f"{parameter} takes names of columns or positions, not {each!r}")
        elif -count <= int(each) < count:
            places.append(int(each) % count)
        else:
            raise InputError(f"{parameter} has the position {each}, but X has {count:,} columns")
    return places
