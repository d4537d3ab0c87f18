"""One image as a viewer shows it: upright, on white, with 8 bits a channel.

This is the only module that imports Pillow, and it is itself imported when first needed.
"""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from hotloop._backends.memory import require_host_memory
from hotloop._data.listing import File

MOST_PIXELS = 80_000_000
# The contents decide among these. Pillow knows more, but some of those run other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_WORKING_BYTES_A_PIXEL = 16


def pixels(source: File | Image.Image, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """The image as (channels, height, width), stretched to fit. It has 1 or 3 channels."""
    channels, height, width = shape
    image = _flat_colours(_upright(source, max(height, width)), "L" if channels == 1 else "RGB")
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(resized).reshape(height, width, channels).transpose(2, 0, 1)


def size_within(source: File | Image.Image, longest: int) -> tuple[int, int]:
    """(height, width), scaled down so that neither is above `longest`."""
    width, height = _upright(source, longest).size
    scale = min(1, longest / max(height, width))
    return max(1, round(height * scale)), max(1, round(width * scale))


@contextmanager
def own_pixel_limit() -> Iterator[None]:
    """What Pillow would warn of is above MOST_PIXELS, and so is about to be refused."""
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        yield


def _upright(source: File | Image.Image, side_needed: int) -> Image.Image:
    if isinstance(source, File):
        source = _opened(source)
        # JPEG can decode straight to a half, a quarter or an eighth of its size.
        source.draft(None, (2 * side_needed, 2 * side_needed))
    require_host_memory(source.width * source.height * _WORKING_BYTES_A_PIXEL, "decoding it")
    # A PGM of 16 bits opens as 32.
    if source.mode == "F" or (source.mode == "I" and source.format != "PPM"):
        raise ValueError(
            "its values are signed or of 32 bits, and so have no fixed white; "
            "save it with 8 or 16 bits, or put the values in an .npz file"
        )
    return ImageOps.exif_transpose(source)


def _opened(file: File) -> Image.Image:
    contents, too_large = file.read(), f"it has more than the limit of {MOST_PIXELS:,} pixels"
    try:
        image = Image.open(io.BytesIO(contents), formats=_FORMATS)
    except UnidentifiedImageError:
        fault = "it is damaged, or is not an image" if contents else "it is empty"
        raise ValueError(fault) from None
    except Image.DecompressionBombError:
        raise ValueError(too_large) from None
    if image.width * image.height > MOST_PIXELS:
        raise ValueError(too_large)
    return image


def _flat_colours(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16 bits, instead of scaling
        values = np.asarray(image)
        scaled = np.where(values == image.info.get("transparency", -1), 255, values >> 8)
        image = Image.fromarray(scaled.astype(np.uint8))
    elif image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    elif image.mode == "LAB":  # which converts to RGB only
        image = image.convert("RGB")
    return image if image.mode == mode else image.convert(mode)
