"""Turns what callers pass into checked, C-ordered arrays that the kernels can read."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hotloop import _checks as checks
from hotloop import _hints as hints
from hotloop._backends.interface import Backend
from hotloop._backends.memory import Buffer, require_host_memory
from hotloop._errors import InputError
from hotloop._foreign_arrays import as_numpy
from hotloop._graph.lowering.lowering import Source
from hotloop._graph.ops import ALIGNMENT
from hotloop._mistakes import with_hint
from hotloop._model import rounding
from hotloop._model.comparison import RowShape, squeezed
from hotloop._model.ids import IdChecks, check_ids
from hotloop._model.network import MOST_ARRAYS, Network
from hotloop._model.objective import Objective
from hotloop._model.steps import MEAN_WEIGHTS, ROW_WEIGHTS, Variant
from hotloop.losses import Loss
from hotloop.nn import Normalize

Array = NDArray[Any]
Real = np.dtype[Any]
MOST_ROWS = 2**31 - 1
# A batch's total weight, and its inverse, must fit in float32.
_LARGEST_WEIGHT = 1e20
_BLOCK_VALUES = 1 << 17


@dataclass(frozen=True)
class Examples:
    """Checked arrays with the same number of rows: on the host, or `placed` by the caller.

    Inputs are named "x0", "x1" and so on, and targets "y0".
    """

    rows: int
    arrays: Mapping[str, Array]
    placed: Mapping[str, Buffer] = field(default_factory=dict)

    @property
    def sources(self) -> dict[str, Array | Buffer]:
        return {**self.placed, **self.arrays}

    @cached_property
    def variant(self) -> Variant:
        sources = self.sources
        names = sorted((n for n in sources if n[0] in "xy"), key=lambda n: (n[0], int(n[1:])))
        return Variant(
            tuple(_source(name, sources[name]) for name in names), ROW_WEIGHTS in sources
        )

    def picked(self, rows: Any) -> "Examples":
        """Of examples on the host."""
        assert not self.placed
        return Examples(len(rows), {source: array[rows] for source, array in self.arrays.items()})

    def between(self, start: int, stop: int) -> "Examples":
        """Without a copy."""
        on_host = {name: array[start:stop] for name, array in self.arrays.items()}
        placed = {name: buffer.rows(start, stop) for name, buffer in self.placed.items()}
        return Examples(stop - start, on_host, placed)

    @property
    def nbytes(self) -> int:
        """On the host."""
        return sum(array.nbytes for array in self.arrays.values())

    def copy(self) -> "Examples":
        require_host_memory(self.nbytes, "the data set")
        return replace(self, arrays={source: array.copy() for source, array in self.arrays.items()})


def _source(name: str, array: Array | Buffer) -> Source:
    is_aligned = not isinstance(array, Buffer) or array.address % ALIGNMENT == 0
    return Source(name, "uint8" if array.dtype == np.uint8 else "real", is_aligned)


def named_inputs(name: str, x: Any, network: Network) -> list[tuple[str, Any]]:
    """Each array, with what an error calls it."""
    return _named(name, x, len(network.input_shapes)) if network.has_several_inputs else [(name, x)]


def _named(name: str, values: Any, count: int) -> list[tuple[str, Any]]:
    if not isinstance(values, tuple | list) or len(values) != count:
        given = f"{len(values)}" if isinstance(values, tuple) else f"a {type(values).__name__}"
        raise InputError(f"{name} must be a tuple of {count} arrays for this model, not {given}")
    return [(f"{name}[{index}]", value) for index, value in enumerate(values)]


def named_like_outputs(name: str, values: Any, network: Network) -> list[tuple[str, Any]]:
    if isinstance(keys := network.packing, tuple) and isinstance(values, Mapping):
        if values.keys() != set(keys):
            raise InputError(f"{name} needs the keys of the network's output: {', '.join(keys)}")
        return [(f"{name}[{key!r}]", values[key]) for key in keys]
    return [(name, values)] if keys is None else _named(name, values, len(network.output_shapes))


def named_targets(
    name: str, y: Any, rows: int, network: Network
) -> tuple[list[tuple[str, Any]], bool]:
    """And whether they are a tuple. A function takes any number of them."""
    if network.loss.built_in or isinstance(y, Mapping):
        return named_like_outputs(name, y, network), network.packing is not None
    is_several = isinstance(y, tuple | list) and 0 < len(y) <= MOST_ARRAYS
    is_several = is_several and all(_shape_of(each)[:1] == (rows,) for each in y)
    # A list of a few rows may be square, so it takes several outputs to make it a list of arrays.
    if is_several and (isinstance(y, tuple) or network.packing is not None):
        return _named(name, y, len(y)), True
    return [(name, y)], False


def _shape_of(value: Any) -> tuple[int, ...]:
    return tuple(value.shape if hasattr(value, "shape") else numeric("y", value).shape)


def objective_for(
    targets: Sequence[tuple[str, Any]], is_several: bool, network: Network
) -> Objective:
    if network.loss.built_in:
        return network.objective()
    shapes = [_shape_of(numeric(n, v) if not hasattr(v, "shape") else v)[1:] for n, v in targets]
    if 0 in (size for shape in shapes for size in shape):
        raise InputError(f"{targets[0][0]} has rows without values")
    return network.objective([tuple(map(int, shape)) for shape in shapes], is_several)


def numeric(name: str, value: Any) -> Array:
    """`value` as an array of real numbers, without a copy where it is one already."""
    if value is None:
        raise InputError(f"{name} is None, not an array of numbers")
    array = as_numpy(name, value)
    if array.dtype.kind in "OV":  # mixed columns of a table, or a type such as bfloat16
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError, RuntimeError, OverflowError) as error:
            message = f"{name} is not an array of numbers: {error}"
            raise InputError(with_hint(message, _hint_for_objects(name, value))) from error
    require_real(name, array.dtype)
    return array


def require_real(name: str, dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "buif" and dtype.name != "bfloat16":
        message = f"{name} must hold real numbers, not {dtype}"
        raise InputError(with_hint(message, _hint_for_text(name) if dtype.kind == "U" else None))


def _hint_for_objects(name: str, value: Any) -> str | None:
    if isinstance(value, io.IOBase):
        return hints.OPEN_FILE
    return hints.ITERATOR if isinstance(value, Iterator) else _hint_for_text(name)


def _hint_for_text(name: str) -> str | None:
    return hints.TEXT_LABELS if name == "y" else None


def contiguous(array: Array, dtype: Any) -> Array:
    if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    require_host_memory(array.size * np.dtype(dtype).itemsize, f"the data as {np.dtype(dtype)}")
    with np.errstate(over="ignore"):
        return np.require(array, dtype, ["C_CONTIGUOUS", "ALIGNED"])


def require_finite(name: str, array: Array) -> None:
    if array.dtype.kind != "f" or not array.size:
        return
    if array.size <= _BLOCK_VALUES and np.isfinite(array).all():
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


def check_input_shape(name: str, shape: tuple[int, ...], wanted: RowShape) -> None:
    """Rows must have the model's input shape, but for axes of size 1."""
    if not shape or not has_rows_of(shape, shape[0], wanted):
        message = f"{name} has shape {shape}, but the model takes {_with_rows('rows', wanted)}"
        if shape == wanted:
            message += f"; for a single row, pass {name}[None]"
            raise InputError(with_hint(message, hints.BATCH_AXIS if shape[1:] else None))
        is_last = len(shape) == 4 and (shape[3], *shape[1:3]) == wanted
        raise InputError(with_hint(message, hints.CHANNELS_LAST if is_last else None))
    if shape[0] > MOST_ROWS:
        raise InputError(f"{name} has {shape[0]:,} rows; the limit is {MOST_ROWS:,}")


def inputs(
    name: str, array: Array, shape: RowShape, real: Real, scaling: Normalize | None = None
) -> Array:
    """(rows, features), as uint8 if it was that, else as `real`."""
    check_input_shape(name, array.shape, shape)
    if scaling:
        rounding.check_inputs(name, array, scaling.mean, scaling.std, real)
    array = contiguous(array, np.uint8 if array.dtype in (np.uint8, np.bool_) else real)
    return array.reshape(len(array), math.prod(shape))


def common_rows(named: Sequence[tuple[str, Array | Buffer]]) -> int:
    (first, rows), *others = ((name, array.shape[0]) for name, array in named)
    for name, count in others:
        if count != rows:
            raise InputError(f"{name} has {count:,} rows, but {first} has {rows:,}")
    return int(rows)


def check_ids_in(checks: IdChecks, named: Sequence[tuple[str, Any]], backend: Backend) -> None:
    """`named` has a checked array for each of the graph's inputs."""
    if checks.on_host:
        needed = ((index, *named[index]) for index in checks.needed_inputs)
        on_host = {
            i: (n, backend.download(a) if isinstance(a, Buffer) else a) for i, n, a in needed
        }
        check_ids(checks, on_host, backend.real)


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
    shape: RowShape,
    real: Real,
    rule: tuple[Loss, RowShape] | None,
    allow_rounding: bool,
    allow_bytes: bool,
) -> Array:
    """`rule` is a built-in loss and its output's shape."""
    array = numeric(name, y)
    if rule and array.shape == (rows,) and array.dtype.kind in "iu" and len(squeezed(shape)) == 1:
        wanted = _with_rows(rows, shape)
        raise InputError(
            f"{name} has shape {array.shape}, but needs shape {wanted}. {hints.CLASS_LABELS}"
        )
    if rule and array.shape[1:] == rule[1] != shape:
        unit = "pixel" if rule[1][1:] else "row"
        raise InputError(
            f"{name} has shape {array.shape}, but the loss takes one label a {unit}; "
            f"for one-hot rows pass {name}.argmax(axis=1)"
        )
    # Masks stay bytes, since as real numbers they would outweigh their images.
    is_mask = rule and rule[1] != shape and math.prod(shape) > 1
    is_bytes = allow_bytes and is_mask and array.dtype in (np.uint8, np.bool_)
    checked = like_rows(name, array, rows, shape, np.dtype(np.uint8) if is_bytes else real)
    if rule:
        rule[0]._check_targets(name, array.reshape(checked.shape), rule[0]._class_count(rule[1]))
    if not (allow_rounding and rule):
        rounding.check_targets(name, array.reshape(checked.shape), real)
    return checked


def weights_of_rows(
    objective: Objective, sample_weight: Any, rows: int, real: Real, targets: Sequence[Any] = ()
) -> dict[str, Array]:
    """The sources that weigh the rows, if there are any."""
    loss = objective.built_in_loss
    if sample_weight is not None:
        objective.require_weighable()
    if loss and loss._weighs_rows:
        return _row_weights(sample_weight, rows, real, loss._mean_weights(targets[0]))
    return {} if sample_weight is None else _row_weights(sample_weight, rows, real)


def checked_row_weights(sample_weight: Any, rows: int, real: Real) -> Array:
    if isinstance(sample_weight, Mapping):
        raise InputError(f"sample_weight is a dict, not a weight a row. {hints.CLASS_WEIGHTS}")
    weights = like_rows("sample_weight", sample_weight, rows, (1,), real)
    if weights.min() < 0:
        raise InputError(f"sample_weight is negative in row {weights.argmin()}")
    if not weights.any():
        raise InputError("sample_weight is zero in every row")
    return weights


def _row_weights(
    sample_weight: Any, rows: int, real: Real, by_class: Array | float = 1.0
) -> dict[str, Array]:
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
    return {ROW_WEIGHTS: weights, MEAN_WEIGHTS: mean_weights.astype(real)}


def validation_arrays(validation: Any) -> tuple[Any, Any, Any]:
    """x, y, and the rows' weights or None."""
    if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
        message = "validation must be a pair (x, y), or (x, y, sample_weight)"
        is_fraction = isinstance(validation, float)
        raise InputError(with_hint(message, hints.VALIDATION_SPLIT if is_fraction else None))
    return validation[0], validation[1], validation[2] if validation[2:] else None


def named_weights(weights: Any, network: Network, real: Real) -> dict[str, Array]:
    if not isinstance(weights, Mapping):
        raise InputError(
            f"weights must be a dict of arrays by name, or a Model, not {type(weights).__name__}"
        )
    shapes = {name: spec.shape for name, spec in network.weights.items()}
    checked = {}
    for name, value in weights.items():
        if str(name).replace("num_batches_tracked", "running_var") in shapes.keys() - {name}:
            continue  # PyTorch's BatchNorm has this counter, and with a momentum never reads it
        if name not in shapes and str(name).rpartition(".")[0] in network.uncalled_layers:
            raise InputError(
                f"there is no {name} yet, since forward does not call that layer; "
                "first call minimize with your objective, and epochs=0 or steps=0"
            )
        shape = shapes[checks.choice("a weight's name", name, shapes)]
        array = numeric(name, value)
        if array.shape != shape:
            message = f"{name} has shape {array.shape}, but needs shape {shape}"
            is_transposed = len(shape) == 2 and array.shape == shape[::-1]
            raise InputError(with_hint(message, hints.TRANSPOSED_WEIGHT if is_transposed else None))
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
    return shape[:1] == (rows,) and squeezed(shape[1:]) == squeezed(row_shape)


def _with_rows(rows: int | str, shape: tuple[int, ...]) -> str:
    return f"({', '.join(map(str, (rows, *shape)))}{'' if shape else ','})"
