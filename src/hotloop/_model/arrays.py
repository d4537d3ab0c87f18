"""Turns what callers pass into checked, C-ordered arrays that the kernels can read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hotloop import _checks as checks
from hotloop._backends.memory import Buffer, require_host_memory
from hotloop._errors import InputError
from hotloop._foreign_arrays import as_numpy
from hotloop._graph.ops import ALIGNMENT
from hotloop._graph.values import Source
from hotloop._model import rounding
from hotloop._model.network import Network, Variant
from hotloop.nn import Normalize

Array = NDArray[Any]
Real = np.dtype[Any]
MOST_ROWS = 2**31 - 1
# A batch's total weight, and its inverse, must fit in float32.
_LARGEST_WEIGHT = 1e20
_BLOCK_VALUES = 1 << 17


@dataclass(frozen=True)
class Examples:
    """Checked arrays with the same number of rows: on the host, or `placed` by the caller."""

    arrays: Mapping[Source, Array]
    placed: Mapping[Source, Buffer] = field(default_factory=dict)

    @property
    def sources(self) -> dict[Source, Array | Buffer]:
        return {**self.placed, **self.arrays}

    @property
    def rows(self) -> int:
        return int(next(iter(self.sources.values())).shape[0])

    @property
    def variant(self) -> Variant:
        return variant_for(self.sources[Source.INPUTS], Source.WEIGHTS in self.arrays)

    @property
    def nbytes(self) -> int:
        """On the host."""
        return sum(array.nbytes for array in self.arrays.values())

    def copy(self) -> "Examples":
        require_host_memory(self.nbytes, "the data set")
        return replace(self, arrays={source: array.copy() for source, array in self.arrays.items()})


def variant_for(inputs: Array | Buffer, weighted: bool = False) -> Variant:
    is_aligned = not isinstance(inputs, Buffer) or inputs.address % ALIGNMENT == 0
    return Variant("uint8" if inputs.dtype == np.uint8 else "real", weighted, is_aligned)


def numeric(name: str, value: Any) -> Array:
    """`value` as an array of real numbers, without a copy where it is one already."""
    if value is None:
        raise InputError(f"{name} is None, not an array of numbers")
    array = as_numpy(name, value)
    if array.dtype.kind in "OV":  # mixed columns of a table, or a type such as bfloat16
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            raise InputError(f"{name} is not an array of numbers: {error}") from error
    require_real(name, array.dtype)
    return array


def require_real(name: str, dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "buif" and dtype.name != "bfloat16":
        raise InputError(f"{name} must hold real numbers, not {dtype}")


def contiguous(array: Array, dtype: Any) -> Array:
    if array.dtype != dtype or not array.flags.c_contiguous:
        require_host_memory(array.size * np.dtype(dtype).itemsize, f"the data as {np.dtype(dtype)}")
    with np.errstate(over="ignore"):
        return np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED"])


def require_finite(name: str, array: Array) -> None:
    if array.dtype.kind != "f" or not array.size:
        return
    # Block by block, so that the temporary array stays in the cache.
    rows = np.atleast_1d(array)
    length = max(1, _BLOCK_VALUES * len(rows) // rows.size)
    if all(np.isfinite(rows[i : i + length]).all() for i in range(0, len(rows), length)):
        return
    index = np.unravel_index(np.isfinite(array).argmin(), array.shape)
    fault = "NaN" if np.isnan(array[index]) else f"infinity (or a value beyond {array.dtype})"
    raise InputError(
        f"{name} has {fault} at index {[int(i) for i in index]}; every value must be finite"
    )


def check_input_shape(name: str, shape: tuple[int, ...], network: Network) -> None:
    """Rows must have the model's input shape, but for axes of size 1."""
    wanted = network.input_shape
    if not shape or not has_rows_of(shape, shape[0], wanted):
        hint = f"; for a single row, pass {name}[None]" if shape == wanted else ""
        raise InputError(
            f"{name} has shape {shape}, but the model takes {_with_rows('rows', wanted)}{hint}"
        )
    if shape[0] > MOST_ROWS:
        raise InputError(f"{name} has {shape[0]:,} rows; the limit is {MOST_ROWS:,}")


def inputs(name: str, x: ArrayLike, network: Network, real: Real) -> Array:
    """(rows, features), as uint8 if it was that, else as `real`."""
    array = numeric(name, x)
    check_input_shape(name, array.shape, network)
    if isinstance(first := network.layers[0], Normalize):
        rounding.check_inputs(name, array, first.mean, first.std, real)
    array = contiguous(array, np.uint8 if array.dtype in (np.uint8, np.bool_) else real)
    return array.reshape(len(array), math.prod(network.input_shape))


def like_rows(name: str, value: Any, rows: int, shape: tuple[int, ...], real: Real) -> Array:
    """A finite (rows, width) array, from one of (rows, *shape) but for axes of size 1."""
    array = numeric(name, value)
    if not has_rows_of(array.shape, rows, shape):
        wanted = _with_rows(rows, () if shape == (1,) else shape)
        raise InputError(f"{name} has shape {array.shape}, but needs shape {wanted}")
    array = contiguous(array, real)
    require_finite(name, array)
    return array.reshape(rows, math.prod(shape))


def targets(
    name: str,
    y: ArrayLike,
    rows: int,
    network: Network,
    real: Real,
    sample_weight: Any = None,
    allow_rounding: bool = False,
) -> dict[Source, Array]:
    """The sources that the loss reads. `allow_rounding` is for a caller that scores `y` itself."""
    array = numeric(name, y)
    if network.target_shape != network.output_shape and array.shape[1:] == network.output_shape:
        raise InputError(
            f"{name} has shape {array.shape}, but the loss takes one label a row; "
            f"for one-hot rows pass {name}.argmax(axis=1)"
        )
    checked = like_rows(name, array, rows, network.target_shape, real)
    network.loss._check_targets(name, array.reshape(checked.shape), math.prod(network.output_shape))
    if not allow_rounding:
        rounding.check_targets(name, array.reshape(checked.shape), real)
    if network.loss._weighs_rows:
        mean_weights = network.loss._mean_weights(checked)
        return {Source.TARGETS: checked, **row_weights(sample_weight, rows, real, mean_weights)}
    if sample_weight is None:
        return {Source.TARGETS: checked}
    return {Source.TARGETS: checked, **row_weights(sample_weight, rows, real)}


def checked_row_weights(sample_weight: Any, rows: int, real: Real) -> Array:
    weights = like_rows("sample_weight", sample_weight, rows, (1,), real)
    if weights.min() < 0:
        raise InputError(f"sample_weight is negative in row {weights.argmin()}")
    if not weights.any():
        raise InputError("sample_weight is zero in every row")
    return weights


def row_weights(
    sample_weight: Any, rows: int, real: Real, by_class: Array | float = 1.0
) -> dict[Source, Array]:
    weights = np.ones((rows, 1), real)
    if sample_weight is not None:
        weights = checked_row_weights(sample_weight, rows, real)
    mean_weights = weights.astype(np.float64) * by_class
    largest = mean_weights.max()
    if largest and not 1 / _LARGEST_WEIGHT <= largest <= _LARGEST_WEIGHT:
        raise InputError(
            f"the largest weight of a row, from sample_weight and class_weights, is {largest:.3g}; "
            f"scale them so that it is from {1 / _LARGEST_WEIGHT:g} to {_LARGEST_WEIGHT:g}"
        )
    return {Source.WEIGHTS: weights, Source.MEAN_WEIGHTS: mean_weights.astype(real)}


def examples(
    x: ArrayLike,
    y: ArrayLike,
    network: Network,
    real: Real,
    sample_weight: ArrayLike | None = None,
    prefix: str = "",
    allow_rounding: bool = False,
) -> Examples:
    """A data set with at least one row, and finite."""
    array = numeric(f"{prefix}x", x)
    require_rows(f"{prefix}x", array)
    checked = inputs(f"{prefix}x", array, network, real)
    require_finite(f"{prefix}x", checked.reshape(array.shape))
    rest = targets(f"{prefix}y", y, len(checked), network, real, sample_weight, allow_rounding)
    return Examples({Source.INPUTS: checked, **rest})


def validation_pair(validation: Any) -> tuple[Any, Any]:
    if not isinstance(validation, tuple | list) or len(validation) != 2:
        raise InputError("validation must be a pair (x, y)")
    return validation[0], validation[1]


def named_weights(weights: Any, network: Network, real: Real) -> dict[str, Array]:
    if not isinstance(weights, Mapping):
        raise InputError(f"weights must be a dict of arrays by name, not {type(weights).__name__}")
    shapes = {parameter.name: parameter.shape for parameter in network.saved}
    checked = {}
    for name, value in weights.items():
        if str(name).replace("num_batches_tracked", "running_var") in shapes.keys() - {name}:
            continue  # PyTorch's BatchNorm has this counter, and with a momentum never reads it
        shape = shapes[checks.choice("a weight's name", name, shapes)]
        array = numeric(name, value)
        if array.shape != shape:
            raise InputError(f"{name} has shape {array.shape}, but needs shape {shape}")
        checked[name] = contiguous(array, real)
        require_valid_weight(name, checked[name])
    return checked


def require_valid_weight(name: str, array: Array) -> None:
    require_finite(name, array)
    if name.endswith("running_var") and array.min() < 0:
        raise InputError(f"{name} is negative at index {array.argmin()}")


def require_rows(name: str, array: Array | Buffer) -> None:
    if array.shape[:1] == (0,):
        raise InputError(f"{name} is empty: it has no rows")


def has_rows_of(shape: tuple[int, ...], rows: int, row_shape: tuple[int, ...]) -> bool:
    return shape[:1] == (rows,) and _squeezed(shape[1:]) == _squeezed(row_shape)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _with_rows(rows: int | str, shape: tuple[int, ...]) -> str:
    return f"({', '.join(map(str, (rows, *shape)))}{'' if shape else ','})"
