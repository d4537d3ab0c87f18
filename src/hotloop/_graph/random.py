"""Counter-based randomness: the definitions that every backend reproduces bit for bit."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hotloop._graph.values import Sample

# 32-bit words, held as uint64 so that their products fit.
Words = NDArray[Any]

# Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
WORD = 0xFFFFFFFF

# The last word of a counter holds a `Sample`'s stream in its upper half. None has these.
SHUFFLE_STREAM = 0xFFFF
AUGMENT_STREAM = 0xFFFE
MATRIX_STREAM = 0xFFFD
MIRROR_STREAM = 0xFFFC
# Samples count up from 0 in training, and from here in evaluation.
EVALUATION_STREAM = 0x8000

AUGMENTATIONS = (
    *("flip", "crop", "resized_crop"),
    *("alternating_flip", "shift", "brightness", "contrast"),
)
# Of those that take one, as in "shift:3".
USUAL_AMOUNTS = {"crop": 4, "shift": 2, "brightness": 0.1, "contrast": 0.1}
# In the place of an augmentation, and the name of the array that `viewed` takes.
VIEWS = "views"
# A resized crop's places are whole numbers of these parts, and its blends' weights of 256ths.
WHOLE_PIXEL = 1 << 16
LEAST_SIDE = WHOLE_PIXEL * 5 // 8

# The mean and the deviation of each channel, which colours are changed by. Empty for 0 and 1.
Levels = tuple[tuple[float, ...], ...]


class Augmentation(NamedTuple):
    """What a list of checked names asks for."""

    flip: bool = False
    alternating_flip: bool = False
    crop: int = 0
    shift: int = 0
    resized_crop: bool = False
    brightness: float = 0
    contrast: float = 0
    views: bool = False

    @classmethod
    def of(cls, names: Iterable[str]) -> Self:
        fields: dict[str, Any] = {}
        for name, _, amount in (each.partition(":") for each in names):
            usual = USUAL_AMOUNTS.get(name, True)
            fields[name] = type(usual)(amount) if amount else usual
        return cls(**fields)

    @property
    def jitters(self) -> bool:
        return bool(self.brightness or self.contrast)

    @property
    def moves(self) -> bool:
        return any(self._replace(brightness=0, contrast=0))

    def colours(self, levels: Levels, channels: int, padded: int) -> NDArray[np.float64]:
        """For each channel: the centre, the largest offset, and the largest change of gain."""
        table, (mean, std) = np.zeros((3, padded)), levels or (0, 1)
        table[0, :channels], table[1, :channels] = mean, np.multiply(std, self.brightness)
        table[2, :channels] = self.contrast
        return table


def philox(seed: int, *counter: ArrayLike) -> list[Words]:
    """Four random 32-bit words for each counter of four words."""
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    low_key, high_key = seed & WORD, seed >> 32
    for _ in range(PHILOX_ROUNDS):
        first, second = a * PHILOX_MULTIPLIERS[0], c * PHILOX_MULTIPLIERS[1]
        a, b, c, d = (
            (second >> 32) ^ b ^ low_key,
            second & WORD,
            (first >> 32) ^ d ^ high_key,
            first & WORD,
        )
        low_key = (low_key + PHILOX_KEY_STEPS[0]) & WORD
        high_key = (high_key + PHILOX_KEY_STEPS[1]) & WORD
    return [a, b, c, d]


def _draw(seed: int, stream: int, time: int, row: ArrayLike, vec4: ArrayLike) -> Words:
    return np.stack(philox(seed, vec4, row, time & WORD, stream << 16 | time >> 32), axis=-1)


def sample_values(sample: Sample, seed: int, draws: int, rows: int) -> NDArray[np.float64]:
    """One counter serves four neighbouring columns of one row, or of one pixel of an image."""
    pixels = rows * sample.pixels
    vec4s = np.arange(math.ceil(sample.width / 4))
    words = _draw(seed, sample.stream, draws, np.arange(pixels)[:, None], vec4s)
    words = words.reshape(pixels, -1)[:, : sample.width]
    if sample.threshold is None:
        return ((words >> 9) + 0.5) * 2.0**-23  # exact in float32, and neither 0 nor 1
    return np.where(words >= sample.threshold, sample.scale, 0.0)


def matrix_words(size: int, seed: int, time: int) -> Words:
    """One for each element of a random matrix. One counter serves four neighbours."""
    vec4s = np.arange(math.ceil(size / 4))
    return _draw(seed, MATRIX_STREAM, time, vec4s >> 32, vec4s & WORD).ravel()[:size]


def augmented(
    images: NDArray[Any],
    names: tuple[str, ...],
    seed: int,
    draws: int,
    indices: ArrayLike = (),
    epoch: int = 0,
    levels: Levels = (),
) -> NDArray[Any]:
    """A batch of (rows, C, H, W). Alternating flips go by its `indices` in the data set.

    Those come first. Then come a crop or a shift, a random flip, the brightness and the contrast.
    """
    how, rows = Augmentation.of(names), np.arange(len(images))
    if how.alternating_flip:
        is_mirrored = first_mirrors(indices, seed) ^ bool(epoch % 2)
        images = np.where(is_mirrored[:, None, None, None], images[..., ::-1], images)
    margin, (channels, height, width) = how.crop or how.shift, images.shape[1:]
    margins = [(0, 0), (0, 0), (margin, margin), (margin, margin)]
    padded = np.pad(images, margins, "reflect") if how.shift else np.pad(images, margins)
    result, words = np.empty(images.shape), _draw(seed, AUGMENT_STREAM, draws, rows, 0)
    for row, (flip, *corner, size) in enumerate(words.tolist()):
        top, left = (word * (2 * margin + 1) >> 32 for word in corner)
        view = padded[row, :, top : top + height, left : left + width]
        view = _resized_crop(view, corner, size) if how.resized_crop else view
        result[row] = view[..., :: -1 if how.flip and flip >> 31 else 1]
    if not how.jitters:
        return result
    centred = ((_draw(seed, AUGMENT_STREAM, draws, rows, 1) >> 9) + 0.5) * 2.0**-22 - 1
    brightness, contrast = centred.T[:2, :, None, None, None]
    centres, offsets, gains = how.colours(levels, channels, channels)[..., None, None]
    return np.asarray((result - centres + brightness * offsets) * (1 + contrast * gains) + centres)


def first_mirrors(indices: ArrayLike, seed: int) -> NDArray[np.bool_]:
    """Which of a data set's images alternating flips mirror in even epochs."""
    return np.asarray(_draw(seed, MIRROR_STREAM, 0, indices, 0)[..., 0] >> 31, bool)


def viewed(images: NDArray[Any], views: NDArray[np.int32]) -> NDArray[Any]:
    """A view is an index among `images`, a shift down, one across, and whether a flip follows."""
    result = np.empty((len(views), *images.shape[1:]))
    for row, (index, down, across, flip) in enumerate(views.tolist()):
        rows, columns = map(shifted_places, images.shape[2:], (down, across))
        result[row] = images[index][:, rows[:, None], columns[:: -1 if flip else 1]]
    return result


def shifted_places(size: int, shift: int) -> NDArray[np.int64]:
    """What each place along an axis reads, with a reflected border."""
    places = np.abs(np.arange(size) + shift)
    return np.asarray(np.minimum(places, 2 * (size - 1) - places))


def _resized_crop(image: NDArray[Any], corner: list[int], size: int) -> NDArray[Any]:
    """Bilinearly. Both sides are 5/8 or more, before one gives up to an eighth to the other."""
    side = LEAST_SIDE + ((size >> 16) * (WHOLE_PIXEL - LEAST_SIDE) >> 16)
    skew = ((size & 0xFFFF) * side >> 18) - (side >> 3)
    for axis, word, wanted in ((2, corner[1], side - skew), (1, corner[0], side + skew)):
        count, step = image.shape[axis], min(wanted, WHOLE_PIXEL)
        places = ((word >> 16) * (count - 1) * (WHOLE_PIXEL - step) >> 16) + np.arange(count) * step
        low, fraction = places >> 16, np.expand_dims((places >> 8 & 255) / 256, 2 - axis)
        first, second = (image.take(each, axis, mode="clip") for each in (low, low + 1))
        image = first * (1 - fraction) + second * fraction
    return image


def _scramble(value: Words, key: int) -> Words:
    mixed = ((value + key) & WORD) * PHILOX_MULTIPLIERS[0] & WORD
    return np.asarray((mixed ^ (mixed >> 15)) * PHILOX_MULTIPLIERS[1] & WORD)


def shuffled(positions: ArrayLike, rows: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """The rows of the data set that an epoch visits at `positions`: a keyed bijection.

    A Feistel network permutes a nearly square grid of at least `rows` cells. The few positions
    that land past the last row go through it again until they are inside.
    """
    keys = [int(key) for key in _draw(seed, SHUFFLE_STREAM, epoch, 0, 0)]
    low_bits = max(1, (rows - 1).bit_length() // 2)
    lows, highs = 1 << low_bits, ((rows - 1) >> low_bits) + 1
    result: Words = np.array(positions, np.uint64)
    pending = np.ones(result.shape, bool)
    while pending.any():
        high: Words = result[pending] >> low_bits
        low: Words = result[pending] & (lows - 1)
        for key in keys:
            low = (low + (_scramble(high, key) * lows >> 32)) % lows
            high = (high + (_scramble(low, key ^ WORD) * highs >> 32)) % highs
        result[pending] = high << low_bits | low
        pending = result >= rows
    return result.astype(np.int64)


def split_order(rows: int, seed: int, labels: NDArray[Any] | None = None) -> NDArray[np.int64]:
    """For setting rows aside: the order of an epoch that no training reaches.

    With a label for each row it goes class by class, so every nth row is a stratified sample.
    """
    order = shuffled(np.arange(rows), rows, seed, epoch=2**47)
    return order if labels is None else order[np.argsort(labels[order], kind="stable")]


def initial_generator(seed: int, stream: int) -> np.random.Generator:
    """For the initial values of a model's weight number `stream`, which the host draws."""
    return np.random.Generator(np.random.Philox(key=seed | stream << 64))
