"""Between raw arrays and a model: input scaling, class names and a target's units."""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from hotloop import _checks as checks
from hotloop._data.wording import abridged
from hotloop._errors import InputError
from hotloop._model.arrays import Array
from hotloop._pipeline.outliers import UNIT_RATIO, Bounds
from hotloop._pipeline.pixels import Pixels
from hotloop._pipeline.targets import FEW_CLASSES, labels, real_targets
from hotloop._terminal import warn

_BLOCK_VALUES = 1 << 22
_LARGEST_OFFSET = 1e3  # in deviations, of which float32 then keeps four digits


@dataclass(frozen=True)
class Scaling:
    """(value - mean) / std, for each value of a flattened row, after its bounds are applied."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    bounds: tuple[Bounds, ...] | None = None

    @classmethod
    def fit_bounded(cls, columns: Array) -> Self:
        step = max(1, _BLOCK_VALUES // len(columns))
        means, stds, all_bounds = list[float](), list[float](), list[Bounds]()
        for start in range(0, columns.shape[1], step):
            block = columns[:, start : start + step]
            bounds = [Bounds.fit(column) for column in np.ascontiguousarray(block.T)]
            if any(each.has_outliers for each in bounds):
                block = np.transpose(
                    [each.apply(c) for each, c in zip(bounds, block.T, strict=True)]
                )
            scaling = cls.fit(block)
            means, stds = [*means, *scaling.mean], [*stds, *scaling.std]
            all_bounds += bounds
        return cls(tuple(means), tuple(stds), tuple(all_bounds))

    @classmethod
    def fit(cls, values: Array) -> Self:
        columns = values.reshape(len(values), -1)
        mean = columns.mean(axis=0, dtype=np.float64)
        with np.errstate(over="ignore"):
            squares = sum(np.square(columns[rows] - mean).sum(axis=0) for rows in _blocks(columns))
        std = np.sqrt(squares / len(columns))
        if not np.isfinite(std).all():
            raise InputError("the data has values too large to standardise, beyond 1e150")
        spread = columns.max(axis=0).astype(np.float64) - columns.min(axis=0)
        rounding = np.finfo(values.dtype).eps if values.dtype.kind == "f" else 0
        varies = (spread > 2 * rounding * abs(mean)) & (std > 0)
        if values.ndim == 2:
            return cls(tuple(mean.tolist()), tuple(np.where(varies, std, 1.0).tolist()))
        # An image has pixels that are nearly always blank, which their deviation would blow up.
        std = np.maximum(std, spread / 4)
        return cls(tuple(mean.tolist()), tuple(np.where(varies, std, spread.max() or 1).tolist()))

    def apply(self, values: Array, dtype: Any) -> Array:
        """In float64, so that a large offset costs no precision; in blocks, to save memory."""
        rows, mean, std = (
            values.reshape(len(values), -1 if len(values) else 0),
            np.array(self.mean),
            np.array(self.std),
        )
        scaled = np.empty(rows.shape, dtype)
        with np.errstate(over="ignore"):
            for block in _blocks(rows):
                clipped = np.clip(rows[block], *self.limits) if self.bounds else rows[block]
                for place, bounds in self.with_outliers.items():
                    clipped[:, place] = bounds.apply(clipped[:, place])
                scaled[block] = (clipped - mean) / std
        return scaled.reshape(values.shape)

    @cached_property
    def limits(self) -> Array:
        """The lower bounds, and the upper ones."""
        return np.transpose([each.limits for each in self.bounds or ()]).copy()

    @cached_property
    def with_outliers(self) -> dict[int, Bounds]:
        return {place: each for place, each in enumerate(self.bounds or ()) if each.has_outliers}

    def check(self, name: str, values: Array) -> None:
        """For new rows: refuses a column in another unit, and tells of what is clipped."""
        if not self.bounds or not len(values):
            return
        rows, clipped = values.reshape(len(values), -1), []
        lows, highs = rows.min(axis=0), rows.max(axis=0)
        least, most = self._seen
        reach = (most - least) / 2
        is_outside = (lows < least - reach) | (highs > most + reach)
        is_outside |= UNIT_RATIO * np.maximum(lows, -highs) < np.maximum(least, -most)
        is_outside &= (lows < least) | (highs > most)
        for place in np.flatnonzero(is_outside).tolist():
            if problem := self.bounds[place].other_unit(rows[:, place]):
                raise InputError(f"in {name}, feature {place} has {rows[0, place]:.6g}, {problem}")
            if count := len(self.bounds[place].beyond(rows[:, place])):
                clipped.append(f"{count:,} in feature {place}")
        warn_of_clipping(clipped)

    @cached_property
    def _seen(self) -> Array:
        return np.transpose(self.bounds or ())[2:4].copy()

    def undo(self, values: Array) -> Array:
        return np.asarray(values * np.array(self.std) + np.array(self.mean))


def exported_type(scaling: Scaling | None) -> Any:
    """Of the values in an ONNX file: float32, unless that would lose their digits."""
    pairs = zip(scaling.mean, scaling.std, strict=True) if scaling else ()
    return (
        np.float64 if any(abs(mean) > _LARGEST_OFFSET * std for mean, std in pairs) else np.float32
    )


def warn_of_clipping(counts: list[str]) -> None:
    if counts:
        message = "numbers far outside the training rows are taken at the edge of those"
        warn(f"{message}: {abridged(counts)}")


def _blocks(matrix: Array) -> list[slice]:
    length = max(1, _BLOCK_VALUES // max(1, matrix.shape[1]))
    return [slice(start, start + length) for start in range(0, len(matrix), length)]


@dataclass(frozen=True)
class ArrayEncoder:
    """Fitted on the training rows. It has either `classes` or `target_scaling`.

    Bytes and images have no `input_scaling`: they stay as they are up to the
    model's first layer, which scales them.
    """

    input_scaling: Scaling | None
    classes: tuple[Any, ...] | None
    target_scaling: Scaling | None
    pixels: Pixels | None = None

    @property
    def exported_input_type(self) -> Any:
        if self.pixels and self.pixels.span and not self.pixels.format:
            return exported_type(Scaling(self.pixels.median, self.pixels.span))
        return exported_type(self.input_scaling)

    def inputs(self, x: Array, real: Any) -> Array:
        x = self.pixels.stretch(x, real) if self.pixels else x
        return self.input_scaling.apply(x, real) if self.input_scaling else x

    def targets(self, y: Array, real: Any) -> Array:
        if self.target_scaling:
            values = real_targets(y)
            if values.shape[1] != len(self.target_scaling.mean):
                raise InputError(
                    f"the targets have shape {y.shape}, but the model was trained on "
                    f"{len(self.target_scaling.mean)} for each row"
                )
            return self.target_scaling.apply(values, real)
        classes = self.classes or ()
        # By name too: a folder 7 is the class 7, and the reverse.
        numbers = {key: n for n, label in enumerate(classes) for key in (label, str(label))}
        distinct, places = np.unique(labels(y), return_inverse=True)
        known = [numbers.get(label, numbers.get(str(label))) for label in distinct.tolist()]
        if None in known:
            label, shown = distinct.tolist()[known.index(None)], map(repr, classes[:FEW_CLASSES])
            raise InputError(
                f"the label {label!r} is not one of the model's classes ({', '.join(shown)})"
            )
        return np.array(known, np.int64)[places]

    def describe(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def restore(cls, description: dict[str, Any], shape: tuple[int, ...], outputs: int) -> Self:
        """`shape` is the model's input shape."""

        def scaling(name: str, size: int) -> Scaling | None:
            if description[name] is None:
                return None
            mean = checks.vector(name, description[name]["mean"])
            std = checks.vector(
                name, description[name]["std"], low=np.finfo(float).smallest_subnormal
            )
            stored = description[name]["bounds"]
            bounds = None if stored is None else tuple(map(Bounds.restore, stored))
            if not len(mean) == len(std) == len(mean if bounds is None else bounds) == size:
                raise InputError(f"{name} does not fit the model")
            return Scaling(mean, std, bounds)

        target_scaling = scaling("target_scaling", outputs)
        classes = None if target_scaling else tuple(description["classes"])
        if classes is not None and not len(classes) == len(set(classes)) == outputs:
            raise InputError("the classes do not fit the model")
        pixels = (
            None if description["pixels"] is None else Pixels.restore(description["pixels"], shape)
        )
        return cls(scaling("input_scaling", math.prod(shape)), classes, target_scaling, pixels)


def largest_bytes(x: Array) -> Array:
    """What to divide by: one value for images, and one for each column of a table."""
    largest = np.maximum(x.max(), 1)
    return np.asarray(largest if x.ndim > 2 else np.where(x.any(axis=0), x.max(axis=0), largest))
