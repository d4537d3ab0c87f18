"""Data so far from zero, or so near it, that the model's float type loses its differences."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop._errors import InputError

# Nearer to zero, float32 is off by less than 1e-5. Targets that differ by less, such as a value
# function that has converged, are as good as equal.
FAR_FROM_ZERO = 256.0
_LARGEST_ERROR = 0.01  # of a standard deviation
_FEWEST_ROWS = 8  # fewer can be close together by chance
_SAMPLED_VALUES = 1 << 16
_SMALLEST_HALF = float(np.finfo(np.float16).smallest_normal)


def may_round(dtype: np.dtype[Any], real: np.dtype[Any]) -> bool:
    return dtype.itemsize > real.itemsize or (
        dtype.kind in "iu" and dtype.itemsize == real.itemsize
    )


def exact(values: NDArray[Any]) -> NDArray[Any]:
    """As float64, or as long doubles where that would round."""
    is_wide = values.dtype.itemsize > 8 or (
        values.dtype.kind in "iu" and max(int(values.max()), -int(values.min())) > 2**53
    )
    return values.astype(np.longdouble if is_wide else np.float64)


def surely_keeps_targets(given: NDArray[Any], real: np.dtype[Any]) -> bool:
    """A quick answer for the usual targets: near zero, or with a wide first column."""
    if len(given) < _FEWEST_ROWS or not may_round(given.dtype, real):
        return True
    ends = float(np.minimum.reduce(given, None)), float(np.maximum.reduce(given, None))
    if (largest := max(-ends[0], ends[1])) < FAR_FROM_ZERO:
        return True
    if given.size > _SAMPLED_VALUES:
        return False
    # Two rows that are d apart make the variance at least d^2 / (2 rows).
    spread = ends[1] - ends[0] if given.size == len(given) else _first_column_spread(given)
    return _LARGEST_ERROR * spread > largest * float(np.finfo(real).eps) * math.sqrt(given.size)


def _first_column_spread(given: NDArray[Any]) -> float:
    column = given.reshape(len(given), -1)[:, 0]
    return float(column.max()) - float(column.min())


def check_targets(name: str, given: NDArray[Any], real: np.dtype[Any]) -> None:
    """`given` is (rows, outputs), and finite as `real`. A loss sums over outputs, as this does."""
    if surely_keeps_targets(given, real):
        return
    values = _sample(given)
    errors = np.where(abs(values) < FAR_FROM_ZERO, 0, values.astype(real) - values)
    # A constant output has no differences to lose, and float64's own noise is no difference.
    varies = np.ptp(values, axis=0) > 16 * np.finfo(values.dtype).eps * abs(values).max(axis=0)
    with np.errstate(over="ignore"):
        squared = np.square(errors).mean(axis=0) * varies
        if squared.sum() > _LARGEST_ERROR**2 * values[:, varies].var(axis=0).sum():
            column = values[:, squared.argmax()]
            raise _refusal(name, column.mean(), column.std(), real)


def may_lose_inputs(dtype: np.dtype[Any], mean: Any, std: Any, real: np.dtype[Any]) -> bool:
    """For a first layer that computes (x - mean) / std: it gets x and the mean rounded."""
    return may_round(dtype, real) and bool(
        max(map(abs, mean)) * np.finfo(real).eps > _LARGEST_ERROR * min(std)
    )


def check_inputs(name: str, given: NDArray[Any], mean: Any, std: Any, real: np.dtype[Any]) -> None:
    if not (given.size and may_lose_inputs(given.dtype, mean, std, real)):
        return
    values = _sample(given)
    mean, std = (np.repeat(each, values.shape[1] // len(each)) for each in (mean, std))
    with np.errstate(all="ignore"):  # values that are not finite have their own check
        rounded = values.astype(real) - mean.astype(real)
        errors = np.sqrt(np.square((rounded - (values - mean)) / std).mean(axis=0))
    is_lost = np.isfinite(errors) & (errors > _LARGEST_ERROR)
    if is_lost.any():
        raise _refusal(name, mean[is_lost.argmax()], std[is_lost.argmax()], real)


def check_smallest(name: str, given: NDArray[Any]) -> None:
    """For a matmul in float16. A few tiny rows may be those of a larger data set near its zero."""
    if len(given) < _FEWEST_ROWS or not given.size:
        return
    if abs(given[:: len(given) // _FEWEST_ROWS]).max() >= _SMALLEST_HALF:  # spares the whole pass
        return
    if 0 < (largest := max(-float(given.min()), float(given.max()))) < _SMALLEST_HALF:
        raise InputError(
            f"{name} has no value above {largest:.3g}, and float16 loses digits below "
            f'{_SMALLEST_HALF:.1e}; scale it to about 1, or use precision="float32"'
        )


def _sample(rows: NDArray[Any]) -> NDArray[Any]:
    """Drawn at random, since a fixed stride could match a period in the data."""
    count = max(8 * _FEWEST_ROWS, _SAMPLED_VALUES // rows[0].size)
    if len(rows) > count:
        rows = rows[np.random.default_rng(0).integers(len(rows), size=count)]
    return exact(rows.reshape(len(rows), -1))


def _refusal(name: str, mean: float, std: float, real: np.dtype[Any]) -> InputError:
    precision = ', or use precision="float64"' if real != np.float64 else ""
    return InputError(
        f"{name} has values near {mean:.6g} that vary by only {std:.3g}, and {real} would round "
        f"those differences away; subtract their mean first{precision}"
    )
