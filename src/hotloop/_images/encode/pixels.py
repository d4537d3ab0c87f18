"""The values that a model's images had in training: to read, scale and check new ones alike."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from hotloop import _checks as checks
from hotloop._data.large_arrays import large_array
from hotloop._errors import InputError
from hotloop._images.read.pixel_format import WHITE, WHITE_16, PixelFormat
from hotloop._model.arrays import Array

_FEWEST_FLAT_VALUES = 64  # an 8x8 image
_SAMPLED_VALUES = 1 << 22
_FEWEST_SAMPLED_ROWS = 32
_NARROW = 64  # levels of 255
_OUTLYING_PIXELS, _OUTLYING_IMAGES = 0.005, 0.05
_LARGEST_STANDARDISED = 16


@dataclass(frozen=True)
class Pixels:
    """Fitted on the training rows: image files, or arrays that might be images."""

    format: PixelFormat | None  # None if the arrays were not pixels as a file has them
    low: float = 0
    high: float = WHITE
    peak: float = WHITE  # the largest value of the faintest image that is not blank
    # If present, the model gets 255 * asinh((x - median) / span), with one for all or one for each
    # channel. That is nearly linear in the usual range, and tames a hot pixel without clipping a
    # star. A first layer cannot do it, since a crop pads the image with zeros before any layer.
    median: tuple[float, ...] = ()
    span: tuple[float, ...] = ()

    @classmethod
    def of(
        cls, x: Array, format: PixelFormat | None, are_images: bool, may_stretch: bool
    ) -> Self | None:
        """`format` is that of files, or None for arrays. Those may be too small for images."""
        if format:
            return cls(format, span=(1,) * x.shape[1] * format.is_float)._fitted(x)
        if x.ndim == 2 and not _are_flat_pixels(x):
            return None
        is_channels_first = are_images and x.ndim == 4
        if x.dtype != np.uint8 and not is_channels_first:  # the encoder standardises these
            return cls(None)._fitted(x)
        low, high = float(x.min()), float(x.max())
        is_stretched = may_stretch and x.ndim > 2 and max(low, -high) > 3 * (high - low) > 0
        if low >= 0 and WHITE / 2 < high <= WHITE:
            format = PixelFormat(is_float=is_stretched)
        channels = x.shape[1] if is_channels_first else 1
        return cls(format, span=(1,) * channels * is_stretched)._fitted(x)

    def _fitted(self, x: Array) -> Self:
        low, high = float(x.min()), float(x.max())
        peaks = x.max(axis=tuple(range(1, x.ndim)))
        peak = peaks[peaks > 0].min() if high > 0 else high
        median, span = _usual_range(x, len(self.span)) if self.span else ((), ())
        return replace(self, low=low, high=high, peak=float(peak), median=median, span=span)

    def stretch(self, x: Array, real: Any) -> Array:
        if not self.span:
            return x
        by_channel = x.reshape(len(x), len(self.span), math.prod(x.shape[1:]) // len(self.span))
        scaled = large_array(by_channel.shape, real, "the scaled images")
        with np.errstate(over="ignore"):  # the model refuses what is not finite
            np.subtract(by_channel, np.array(self.median)[:, None], out=scaled, casting="same_kind")
            scaled /= np.array(self.span)[:, None]
        np.arcsinh(scaled, out=scaled)
        scaled *= WHITE
        return scaled.reshape(x.shape)

    def check(self, name: str, x: Array, are_files: bool = False) -> None:
        """Refuse images on another scale. An array does not say what its white is."""
        if not len(x) or (are_files and not self.span):
            return
        sample = _sample(x)
        if self._is_beyond(sample) or (
            not are_files and self._is_faint(sample) and self._is_faint(x)
        ):
            raise InputError(
                f"the values in {name} are from {float(x.min()):.6g} to {float(x.max()):.6g}, but "
                f"the model was trained on values from {self.low:.6g} to {self.high:.6g}; "
                f"{self._advice(x)}"
            )

    def _is_beyond(self, x: Array) -> bool:
        """Much of the picture is outside the range, and not just a few pixels."""
        reach = self.high - self.low
        floor, ceiling = self.low - 4 * reach, self.high + 4 * reach
        if self.format and not self.span and self.high > _NARROW:
            floor, ceiling = -WHITE / 8, 1.25 * WHITE
        elif self.low >= 0:
            floor = max(floor, -reach / 8)
            ceiling = min(ceiling, 1.5) if self.high <= 1 else ceiling
        if not reach or floor <= float(x.min()) <= float(x.max()) <= ceiling:
            return False
        values = x[x != 0].astype(np.float64)
        return bool(np.mean(values.clip(floor, ceiling) != values) > 1 / 4) if len(values) else True

    def _is_faint(self, x: Array) -> bool:
        """All of it is within a smaller scale: 0..1, standardised, or 8 bits instead of 16."""
        largest = max(float(x.max()), -float(x.min()))
        if self.low < 0 or not 0 < largest < self.high / 3:
            return False
        if x.dtype.kind in "iu" and x.dtype != np.uint8:
            return False
        if self.peak > 3 * WHITE:
            return largest <= WHITE
        if x.dtype == np.uint8:
            return False
        if self.format and (x % 1).any():  # unlike a dark image's levels
            return bool(
                largest < _LARGEST_STANDARDISED if x.min() < 0 else largest <= 1 <= self.peak
            )
        return largest <= (1 if self.high > 1 else 1.001 / WHITE) and largest < self.peak / 3

    def _advice(self, x: Array) -> str:
        if self.format and not self.span and x.min() >= 0 and x.max() <= 1:
            return f"multiply them by {WHITE} or, if they really are that dark, give them as uint8"
        if self.low >= 0 and self.high <= 1 and x.min() >= 0 and _NARROW < x.max() <= WHITE:
            return f"if the training images were divided by {WHITE}, divide these too"
        return "scale them as the training images were"

    @classmethod
    def restore(cls, description: dict[str, Any], shape: tuple[int, ...]) -> Self:
        """`shape` is the model's input shape."""
        format = None
        if (stored := description["format"]) is not None:
            white = checks.integer("white", stored["white"])
            background = [checks.integer("background", n, 0, WHITE) for n in stored["background"]]
            flags = [checks.flag(key, stored[key]) for key in ("is_float", "is_version_1")]
            if white not in (WHITE, WHITE_16 if flags[0] else WHITE) or len(background) != 3:
                raise InputError("the format of its pixels is not one that hotloop writes")
            crop = stored["crop"]
            crop = None if crop is None else checks.number("crop", crop, 0.1, 1)
            format = PixelFormat(white, tuple(background), flags[0], flags[1], crop)
        low, high, peak = (checks.number(key, description[key]) for key in ("low", "high", "peak"))
        median = tuple(checks.number("median", value) for value in description["median"])
        span = tuple(checks.number("span", value, math.ulp(0)) for value in description["span"])
        if len(median) != len(span) or len(span) not in (0, 1, shape[0]):
            raise InputError("the range of its pixels does not fit the model")
        return cls(format, low, high, peak, median, span)


def _are_flat_pixels(x: Array) -> bool:
    """Other flat rows are features, which the encoder checks one by one."""
    return x.dtype == np.uint8 and x.shape[1] >= _FEWEST_FLAT_VALUES and bool(x.max() > WHITE / 2)


def is_narrow(x: Array) -> bool:
    """Whether no channel of nearly any of these 8-bit images leaves a small range."""
    images = _sample(x).reshape(-1, x.shape[1], x[0, 0].size)
    low, high = _across_images(images.min(axis=2), images.max(axis=2))
    spans = images.max(axis=(0, 2)) - images.min(axis=(0, 2))
    # Resizing may have rounded a faint picture away, so that all of it is black.
    return bool((high - low).max() < _NARROW and (spans.any() or not images.any()))


def _sample(x: Array) -> Array:
    """Flattened rows from all over `x`. A stride could fall in step with the classes."""
    count = max(_FEWEST_SAMPLED_ROWS, _SAMPLED_VALUES // x[0].size)
    if len(x) > count:
        x = x[(np.arange(count) * (math.sqrt(5) - 1) / 2 % 1 * len(x)).astype(np.intp)]
    return x.reshape(len(x), -1)


def _usual_range(x: Array, channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's median and span, which a hot pixel or a saturated image hardly moves."""
    images = _sample(x).reshape(-1, channels, x[0].size // channels).astype(np.float64)
    low, high = _across_images(
        *np.quantile(images, (_OUTLYING_PIXELS, 1 - _OUTLYING_PIXELS), axis=2)
    )
    span = np.where(high > low, high - low, np.ptp(images, axis=(0, 2)))
    span = np.where(span > 0, span, span.max() or 1)
    return tuple(np.median(images, axis=(0, 2)).tolist()), tuple(span.tolist())


def _across_images(lows: Array, highs: Array) -> tuple[Array, Array]:
    return (
        np.quantile(lows, _OUTLYING_IMAGES, axis=0, method="lower"),
        np.quantile(highs, 1 - _OUTLYING_IMAGES, axis=0, method="higher"),
    )
