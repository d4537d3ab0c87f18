"""The size, the layout and the scale in which a model gets its images."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from hotloop import _checks as checks
from hotloop import nn
from hotloop._data.dataset import Part, as_rows
from hotloop._data.large_arrays import large_array
from hotloop._errors import InputError
from hotloop._images.encode.files import decode_as_trained, decode_for_training
from hotloop._images.encode.pixels import Pixels
from hotloop._images.read.images import Images
from hotloop._images.read.pixel_format import WHITE, PixelFormat
from hotloop._model.arrays import Array
from hotloop._model.comparison import RowShape

LONGEST_SMALL_SIDE = 64
_LONGEST_SIDE = 2048  # in colour, the most that a row can hold
FILE_CHANNELS = (1, 3)
_MOST_TRAILING_CHANNELS = 4
_MOST_ASPECT = 4
_SAMPLED_VALUES = 1 << 20
_LEAST_CORRELATION = 0.3  # of neighbouring pixels


def checked_size(size: Any) -> tuple[int, int] | None:
    """(height, width), from one number or from both."""
    if size is None:
        return None
    sides = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
    height, width = (checks.integer("the image size", side, high=_LONGEST_SIDE) for side in sides)
    return height, width


def decoded_small(
    images: Images, size: tuple[int, int] | None, as_format_1: bool
) -> tuple[Part, PixelFormat]:
    """For training from scratch: in grey if they all are."""
    shape = (3, *(size or images.usual_size(LONGEST_SMALL_SIDE)))
    part, format = decode_for_training(images, shape, as_format_1)
    if not all((image == image[0]).all() for image in part.x):
        return part, format
    grey = large_array(part.x[:, :1].shape, part.x.dtype, f"the images of {part.name}")
    grey[...] = part.x[:, :1]
    return replace(part, x=grey), format


def rough_size(images: Images) -> tuple[int, int]:
    """Their usual aspect, and their size as far as it tells small images from photographs."""
    return images.usual_size(2 * LONGEST_SMALL_SIDE)


def are_pictures(x: Array, y: Array) -> bool:
    """By their shape and their values, if their targets are no images too."""
    row = x.shape[1:]
    if sum(size > 1 for size in y.shape[1:]) > 1 or math.prod(y.shape[1:]) >= math.prod(row[-2:]):
        return False
    if len(row) == 2 and x.dtype != np.uint8 and row[0] != row[1]:  # more often a series
        return False
    if len(row) != 2 and (len(row) != 3 or min(row[0], row[2]) > _MOST_TRAILING_CHANNELS):
        return False
    rows = np.linspace(0, len(x) - 1, min(len(x), 2 + _SAMPLED_VALUES // x[0].size)).astype(np.intp)
    sample = arranged(x[rows], shape_of_arrays(Part("x", x, None), "")).astype(np.float64)
    if min(sample.shape[2:]) < 2 or max(sample.shape[2:]) > _MOST_ASPECT * min(sample.shape[2:]):
        return False
    are_bytes = sample.min() >= 0 and sample.max() <= WHITE and not (sample % 1).any()
    return bool(are_bytes or 0 <= sample.min() <= sample.max() <= 1 or _are_smooth(sample))


def _are_smooth(images: Array) -> bool:
    """Both down and across, where a series of several quantities is so only in time."""
    deviations = images - images.mean(axis=0)
    deviations /= np.maximum(deviations.std(axis=0), 1e-30)
    down = np.mean(deviations[:, :, 1:] * deviations[:, :, :-1])
    across = np.mean(deviations[..., 1:] * deviations[..., :-1])
    return bool(min(down, across) > _LEAST_CORRELATION)


def shape_of_arrays(part: Part, wanted_by: str) -> RowShape:
    """(channels, height, width) for rows of that shape, or with the channels last or left out."""
    row = part.x.shape[1:]
    if len(row) == 2:
        return (1, *row)
    if len(row) != 3:
        raise InputError(
            f"{wanted_by} is for images, but the rows of {part.name} have shape {row or (1,)}; "
            "if they are images, give them the shape (height, width) or (channels, height, width)"
        )
    first, middle, last = row
    is_last = last <= _MOST_TRAILING_CHANNELS or first == middle > last
    return (last, first, middle) if is_last and first > _MOST_TRAILING_CHANNELS else row


def arranged(x: Array, shape: RowShape) -> Array:
    """Rows of `shape` from flattened ones, or from images with their channels elsewhere."""
    if x.shape[1:] == (math.prod(shape),) or (1, *x.shape[1:]) == shape:
        return x.reshape(len(x), *shape)
    if len(shape) == 3 and x.shape[1:] == (*shape[1:], shape[0]) != shape:
        return np.moveaxis(x, -1, 1)
    return x


def is_lone_picture(x: Any, shape: RowShape) -> bool:
    """An array of (height, width, RGB or RGBA), which cannot be read as rows of `shape`."""
    if not (isinstance(x, np.ndarray) and x.ndim == 3 and x.size):
        return False
    return x.shape[2] in (3, 4) and arranged(x, shape).shape[1:] != shape


def as_pillow_image(x: Array) -> Any:
    from PIL import Image

    if x.dtype != np.uint8:
        raise InputError(
            f"x seems to be one picture, but in {x.dtype} its scale is unknown. Pass it as uint8 "
            "from 0 to 255, or as Pillow's image: the pipeline resizes and scales it itself"
        )
    return Image.fromarray(x)


def as_model_rows(
    part: Part, name: str, stated: RowShape | None, size: tuple[int, int] | None, wanted_by: str
) -> Part:
    """Arrays in the shape that the model `name` will take. They are never resized.

    Unless its shape is `stated`, they are images if that is `wanted_by` anything.
    """
    rows = as_rows(part.x)
    shape = stated or (shape_of_arrays(part, wanted_by) if wanted_by else rows.shape[1:])
    x = arranged(rows, shape)
    if x.shape[1:] != shape:
        raise InputError(
            f"{name} has the input_shape {list(shape)}, "
            f"but the rows of {part.name} have shape {x.shape[1:]}"
        )
    if size and size != shape[1:]:
        raise InputError(
            f"only image files are resized, and {part.name} holds arrays of shape {shape}; "
            "leave the image size out"
        )
    return Part(part.name, x, part.y)


def to_unit_range(x: Array) -> nn.Normalize:
    """Each channel from 0 to 1. Unlike a scale for each pixel, it survives flips and crops."""
    low, high = (extreme(x, axis=(0, 2, 3)).astype(np.float64) for extreme in (np.min, np.max))
    return nn.Normalize(low, np.where(high > low, high - low, 1))


def decoded_for_model(images: Images, shape: RowShape, pixels: Pixels | None) -> Part:
    """The images as the model was trained on them, from files or from arrays of pixels."""
    if not (pixels and pixels.format):
        raise InputError(
            f"this model was not trained on pixels from 0 to {WHITE}, so it cannot take image "
            f"files such as {images.names[0]}; give it arrays that are scaled like its training "
            "data, or train on image files"
        )
    if len(shape) == 2:
        return decode_as_trained(images, (1, *shape), pixels)
    if len(shape) == 3 and shape[0] in FILE_CHANNELS:
        return decode_as_trained(images, shape, pixels)
    if len(shape) == 3 and shape[2] in FILE_CHANNELS:
        part = decode_as_trained(images, (shape[2], *shape[:2]), pixels)
        return replace(part, x=np.moveaxis(part.x, 1, -1))
    raise InputError(
        f"this model takes rows of shape {shape}, which are not greyscale or colour images, "
        f"so it cannot take image files such as {images.names[0]}"
    )
