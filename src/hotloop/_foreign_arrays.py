"""Other libraries' arrays whose memory alone does not give their values.

`np.asarray` drops a mask, and DLPack drops PyTorch's lazy negation and conjugation.
"""

import itertools
import sys
from collections import deque
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop._errors import InputError

_NUMPY_MAX_DIMENSIONS = 64


def is_tensor(value: object) -> bool:
    """Without importing PyTorch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def resolved(value: Any) -> Any:
    """To read from: a tensor with its negative or conjugate bit is copied, and nothing else."""
    return value.resolve_conj().resolve_neg() if is_tensor(value) else value


def require_shareable(value: Any) -> None:
    require_unmasked("the array", value)
    if is_tensor(value) and (value.is_neg() or value.is_conj()):
        raise InputError(
            "the tensor has PyTorch's negative or conjugate bit, so its memory holds other values "
            "and cannot be shared; pass its clone()"
        )


def as_numpy(name: str, value: Any) -> NDArray[Any]:
    """`np.asarray`, but masked values are refused."""
    require_unmasked(name, value)
    try:
        array = np.asanyarray(resolved(value))
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise InputError(f"{name} is not an array of numbers in host memory: {error}") from error
    if array is not value:  # the `__array__` of a netCDF variable, for one, gives a masked array
        require_unmasked(name, array)
    return np.asarray(array)


def copied_to_host(name: str, value: Any) -> NDArray[Any]:
    """As `as_numpy`, but it also takes an array on a GPU."""
    if is_tensor(value):
        value = value.detach().cpu()
    elif hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):  # CuPy's
        value = value.get()
    return as_numpy(name, value)


def require_unmasked(name: str, value: Any) -> None:
    """Of an array, or of lists of arrays at any depth."""
    masked_array = getattr(sys.modules.get("numpy.ma"), "MaskedArray", None)
    if masked_array is None:  # NumPy imports it on first use, so there are none
        return
    items = [value]
    for _ in range(_NUMPY_MAX_DIMENSIONS + 1):
        inner: dict[int, Collection[Any]] = {}  # by identity, since a list can contain itself
        for item in items:
            if isinstance(item, np.ndarray):
                if isinstance(item, masked_array) and _has_masked_values(item):
                    raise InputError(f"{name} has masked values; fill them or drop their rows")
                if item.dtype.kind == "O":
                    inner[id(item)] = np.asarray(item).ravel()
            elif isinstance(item, list | tuple | deque):
                inner[id(item)] = item
        kinds = set(map(type, itertools.chain.from_iterable(inner.values()))) if inner else ()
        if not any(issubclass(kind, np.ndarray | list | tuple | deque) for kind in kinds):
            return
        items = list(itertools.chain.from_iterable(inner.values()))


def _has_masked_values(array: Any) -> bool:
    """`np.ma.is_masked` fails on records."""
    return bool(np.count_nonzero(np.ma.getmask(array)))
