"""Chooses the format in which a data set's files are decoded, and holds new files to it."""

from dataclasses import replace

import numpy as np

from hotloop._data.dataset import Part
from hotloop._data.wording import abridged
from hotloop._errors import InputError
from hotloop._images.encode.pixels import Pixels, is_narrow
from hotloop._images.read.images import Images, Survey
from hotloop._images.read.pixel_format import (
    BACKGROUNDS,
    USUAL,
    VERSION_1,
    WHITE,
    WHITE_16,
    PixelFormat,
)
from hotloop._model.arrays import Array
from hotloop._model.comparison import RowShape

_LARGEST_OF_14_BITS = (1 << 14) - 1
_MOST_HIDDEN_ON_AVERAGE, _MOST_HIDDEN_OF_AN_IMAGE = 0.2, 0.9


def decode_for_training(
    images: Images, shape: RowShape, as_format_1: bool, crop: float | None = None
) -> tuple[Part, PixelFormat]:
    """Most data sets are decoded once. Others again, in a format that keeps their pictures."""
    if as_format_1:
        return images.decode(shape, VERSION_1), VERSION_1
    part, survey = images.decode_and_survey(shape, usual := PixelFormat(crop=crop))
    format = replace(usual, background=_background(survey))
    if survey.peaks_16:
        _require_comparable(images, survey, _peak_of_8_bits(part.x, survey) / WHITE)
        format = replace(format, white=WHITE_16, is_float=True)
    else:
        if format != usual:
            part = images.decode(shape, format)
        format = replace(format, is_float=is_narrow(part.x))
    return images.decode(shape, format) if format.is_float else part, format


def decode_as_trained(images: Images, shape: RowShape, pixels: Pixels) -> Part:
    assert pixels.format
    part, survey = images.decode_and_survey(shape, pixels.format)
    if survey.invisible:
        raise InputError(
            "this model lays transparent images on the colour "
            f"{pixels.format.background}, as suited its training images, and all that is drawn "
            f"in {_names(images, survey.invisible)} has that colour, or nearly; save them on a "
            "background like that of the training images, or train on such images too"
        )
    if pixels.format.white == WHITE:
        _require_comparable(images, survey, pixels.high / WHITE)
    elif pixels.high <= _LARGEST_OF_14_BITS and _peak_of_8_bits(part.x, survey) > 2 * pixels.high:
        shallow = [index for index in range(len(part.x)) if index not in survey.peaks_16]
        raise InputError(
            f"this model was trained on 16-bit images with values up to {pixels.high:.0f}, and "
            f"there is no telling what 8 bits stand for on that scale, in "
            f"{_names(images, shallow)}; give it 16-bit files like the training images"
        )
    if not _have_training_depth(survey, pixels):
        pixels.check(part.name, part.x, are_files=True)
    return part


def _have_training_depth(survey: Survey, pixels: Pixels) -> bool:
    """Then the scale is known. A 16-bit file may use only some of its bits."""
    assert pixels.format
    if pixels.format.white == WHITE:
        return not survey.peaks_16
    return min(pixels.high, max(survey.peaks_16.values(), default=0)) > _LARGEST_OF_14_BITS


def describe(pixels: Pixels, shape: RowShape) -> list[str]:
    """For the summary: the way that the files are read."""
    assert pixels.format
    channels, height, width = shape
    how = "greyscale" if channels == 1 else "colour"
    how += f", from the central {pixels.format.crop:.1%}," if pixels.format.crop else ""
    notes = [f"Images are read in {how} at {height}x{width}; --image-size sets the size."]
    if pixels.span:
        notes.append(f"They are scaled to their range of {pixels.low:.0f} to {pixels.high:.0f}.")
    if pixels.format.background != USUAL.background:
        notes.append(f"Transparent pixels get the colour {pixels.format.background}.")
    return notes


def _background(survey: Survey) -> tuple[int, ...]:
    """The first on which the drawings show, or else the one that hides least."""
    if not survey.hidden:
        return USUAL.background
    hidden = np.array([survey.hidden[index] for index in sorted(survey.hidden)])
    average = hidden.mean(axis=0)
    shows = (average <= _MOST_HIDDEN_ON_AVERAGE) & (hidden.max(axis=0) <= _MOST_HIDDEN_OF_AN_IMAGE)
    return BACKGROUNDS[shows.argmax() if shows.any() else average.argmin()]


def _peak_of_8_bits(x: Array, survey: Survey) -> float:
    return float(np.delete(x.max(axis=(1, 2, 3)), list(survey.peaks_16)).max(initial=0))


def _require_comparable(images: Images, survey: Survey, peak_of_8_bits: float) -> None:
    """A 16-bit file does not say whether it is dark, or uses fewer bits. The peak is of 1."""
    peak = max(survey.peaks_16.values(), default=0)
    if 0 < peak <= _LARGEST_OF_14_BITS and peak_of_8_bits > 2 * peak / WHITE_16:
        raise InputError(
            f"the 16-bit values in {_names(images, list(survey.peaks_16))} only reach {peak:,}, so "
            "beside 8-bit training images they would be nearly black, though they may just use "
            "fewer bits; save all images with the same number of bits"
        )


def _names(images: Images, places: list[int]) -> str:
    names = images.names
    return abridged([names[index] for index in sorted(places)])
