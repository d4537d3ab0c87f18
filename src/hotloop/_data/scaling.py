"""Standardises the values of rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from hotloop._data.outliers import UNIT_RATIO, Bounds
from hotloop._data.wording import abridged
from hotloop._errors import InputError
from hotloop._model.arrays import Array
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
