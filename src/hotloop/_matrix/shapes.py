"""Checks of the shapes and the indices that callers give."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from hotloop import _checks as checks
from hotloop._backends.view import Shape
from hotloop._errors import InputError
from hotloop._matrix.transfer import require_few_dimensions

_LARGEST_SIZE = 2**48


class OutOfRangeError(InputError, IndexError):
    """An index is outside its axis."""


def checked_shape(shape: Any, low: int = 0) -> Shape:
    shape = shape.tolist() if isinstance(shape, np.ndarray) else shape
    sizes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    checked = tuple(checks.integer("each size of a shape", n, low, _LARGEST_SIZE) for n in sizes)
    require_few_dimensions("the result", checked)
    return checked


def new_shape(old: Shape, wanted: Any) -> Shape:
    """One size may be -1, for what is left."""
    sizes, size = checked_shape(wanted, low=-1), math.prod(old)
    known = math.prod(each for each in sizes if each >= 0)
    shape = sizes
    if sizes.count(-1) == 1 and known:
        shape = tuple(size // known if each < 0 else each for each in sizes)
    if -1 in shape or math.prod(shape) != size:
        raise InputError(f"cannot reshape {old}, with {size:,} elements, to {sizes}")
    return shape


def picks(shape: Shape, index: Any) -> list[int | range]:
    """For `View.picked`."""
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [place for place, item in enumerate(items) if item is Ellipsis]
    if ellipses:
        items[ellipses[0] : ellipses[0] + 1] = [slice(None)] * (len(shape) - len(items) + 1)
    if len(items) > len(shape):
        raise OutOfRangeError(f"a matrix of shape {shape} does not take {len(items)} indices")
    return [_pick(item, size) for item, size in zip(items, shape, strict=False)]


def _pick(item: Any, size: int) -> int | range:
    if isinstance(item, bool) or not isinstance(item, numbers.Integral | slice):
        raise InputError(f"an index must be a whole number or a slice, not {type(item).__name__}")
    try:
        return range(size)[item if isinstance(item, slice) else int(item)]
    except IndexError:
        raise OutOfRangeError(f"the index {item} is outside an axis of size {size:,}") from None
    except (TypeError, ValueError) as error:
        raise InputError(f"cannot take {item}: {error}") from None
