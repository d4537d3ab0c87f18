"""An image's EXIF orientation, even where the tags around it are damaged."""

import contextlib
import struct

from PIL import ExifTags, Image

_TAG = ExifTags.Base.Orientation
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_ENTRY_BYTES = 12
_FORMAT_OF_TYPE = {1: "B", 2: "c", 3: "H", 4: "I", 6: "b", 7: "B", 8: "h", 9: "i"}


def transpose_for(image: Image.Image, repairs: bool) -> Image.Transpose | None:
    """What turns a loaded image upright.

    `ImageOps.exif_transpose` writes all tags anew, and so fails on any of an unusual type.
    """
    orientation = None
    with contextlib.suppress(Exception):  # Pillow raises nearly any kind for damaged tags
        orientation = image.getexif().get(_TAG)
    if repairs and orientation not in range(1, 9):
        orientation = _scanned(image.info.get("exif", b""))
    return _TRANSPOSES.get(orientation or 1)


def _scanned(exif: bytes) -> int | None:
    """Pillow gives up at the first tag whose value lies outside the data. This reads no other."""
    tiff = exif.removeprefix(b"Exif\0\0")
    order = "<" if tiff.startswith(b"II") else ">"
    with contextlib.suppress(struct.error, ValueError):
        (start,) = struct.unpack_from(f"{order}I", tiff, 4)
        (count,) = struct.unpack_from(f"{order}H", tiff, start)
        for entry in range(start + 2, start + 2 + count * _ENTRY_BYTES, _ENTRY_BYTES):
            tag, kind = struct.unpack_from(f"{order}HH", tiff, entry)
            if tag == _TAG and kind in _FORMAT_OF_TYPE:
                return int(struct.unpack_from(order + _FORMAT_OF_TYPE[kind], tiff, entry + 8)[0])
    return None
