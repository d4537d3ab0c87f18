"""All 16 bits of an image's samples. Of colour, Pillow itself keeps only the upper 8."""

import io
import re
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

from hotloop._images.read.pixel_format import WHITE, WHITE_16

Samples = NDArray[np.uint16]
_TAGS = ExifTags.Base
_WHITE_IS_ZERO, _SEPARATE_PLANES, _PREMULTIPLIED = 0, 2, (1,)
_FEWEST_UPPER_LEVELS = 32


def tiff_tag(image: Image.Image, tag: int) -> Any:
    return getattr(image, "tag_v2", {}).get(tag)


def read(image: Image.Image) -> tuple[Samples, Image.Image] | None:
    """(height, width, channels) of grey or RGB, then alpha if it has any; None for 8 bits.

    With them comes the loaded image, for its metadata.
    """
    if isinstance(image, ImageFile.ImageFile) and image.tile and _has_deep_colour(image):
        # From copies, since a caller's image would have only 8 bits once it is loaded.
        assert image.fp is not None
        image.fp.seek(0)
        contents = image.fp.read()
        if image.format == "PPM":
            return _netpbm(image, contents), image
        samples, image = _colour(image, contents)
    elif image.mode.startswith("I"):
        samples = np.asarray(image).astype(np.uint16)[..., None]  # in native byte order
        if tiff_tag(image, _TAGS.PhotometricInterpretation) == _WHITE_IS_ZERO:
            samples = WHITE_16 - samples
    else:
        return None
    if (key := image.info.get("transparency")) is not None:
        is_opaque = (samples != np.array(key)).any(axis=2)
        samples = np.dstack([samples, is_opaque * np.uint16(WHITE_16)])
    return samples, image


def _arguments(tile: Any) -> tuple[Any, ...]:
    """A tile's first is its raw mode."""
    return tile.args if isinstance(tile.args, tuple) else (tile.args,)


def _has_deep_colour(image: ImageFile.ImageFile) -> bool:
    if image.mode not in ("RGB", "RGBA", "CMYK") or image.tell():
        return False
    arguments = _arguments(image.tile[0])
    if image.format == "PPM":
        return len(arguments) == 2 and arguments[1] > WHITE
    if image.format == "TIFF":
        return bool(tiff_tag(image, _TAGS.BitsPerSample)[0] == 16)
    return image.format == "PNG" and arguments[0].endswith(";16B")


def _netpbm(image: ImageFile.ImageFile, contents: bytes) -> Samples:
    tile, count = image.tile[0], image.height * image.width * 3
    body, white = contents[tile.offset :], _arguments(tile)[1]
    if tile.codec_name == "ppm_plain":
        values = np.array(re.sub(rb"#.*", b"", body).split()[:count], np.uint16)
    else:
        values = np.frombuffer(body, ">u2", min(count, len(body) // 2))
    if len(values) < count:
        raise ValueError("it is truncated")
    scaled = np.rint(np.minimum(values, white) * (WHITE_16 / white))
    return np.asarray(scaled, np.uint16).reshape(image.height, image.width, 3)


def _colour(image: ImageFile.ImageFile, contents: bytes) -> tuple[Samples, Image.Image]:
    """Decoded once in each byte order, which gives the upper bytes and the lower ones."""

    def decoded(suffix: str, raw_mode: str | None = None) -> Image.Image:
        copy = Image.open(io.BytesIO(contents), formats=[str(image.format)])
        for index, tile in enumerate(copy.tile):
            own, *rest = _arguments(tile)
            mode = (raw_mode or own.partition(";")[0].replace("a", "A")) + suffix
            copy.tile[index] = tile._replace(args=(mode, *rest) if rest else mode)
        copy.load()
        return copy

    if _arguments(image.tile[0])[0] == "LA;16B":  # four bytes a pixel, taken as they are
        loaded = decoded("", "RGBA")
        return np.asarray(loaded).view(">u2").astype(np.uint16), loaded
    is_libtiff = image.tile[0].codec_name == "libtiff"  # which gives native byte order
    is_little = sys.byteorder == "little" if is_libtiff else contents.startswith(b"II")
    loaded, lower = map(decoded, (";16L", ";16B") if is_little else (";16B", ";16L"))
    samples = np.asarray(loaded).astype(np.uint16) << 8 | np.asarray(lower)
    is_planar = tiff_tag(image, _TAGS.PlanarConfiguration) == _SEPARATE_PLANES
    # For these Pillow ignores the raw mode, and gives the upper bytes both times.
    if is_libtiff and is_planar and _levels(samples) < _FEWEST_UPPER_LEVELS:
        raise ValueError(
            "its colours are compressed in separate planes, of which only the upper 8 bits can be "
            "read, and it is too faint for that; save it as PNG, or without compression"
        )
    if image.mode == "CMYK":
        light = 1 - samples / np.float32(WHITE_16)
        return np.rint(light[..., :3] * light[..., 3:] * WHITE_16).astype(np.uint16), loaded
    if tiff_tag(image, _TAGS.ExtraSamples) == _PREMULTIPLIED and not (is_libtiff and is_planar):
        straight = samples[..., :3] * (np.float32(WHITE_16) / np.maximum(samples[..., 3:], 1))
        samples[..., :3] = np.rint(straight).clip(max=WHITE_16)
    return samples, loaded


def _levels(samples: Samples) -> int:
    """The widest range of a colour's upper bytes."""
    return int(np.ptp(samples[..., :3] >> 8, axis=(0, 1)).max())
