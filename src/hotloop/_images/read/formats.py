"""Which files are images, by their names or by their first bytes."""

import contextlib
import re

from hotloop._images.read.listing import File

FORMATS = "JPEG, PNG, BMP, GIF, TIFF, WebP, AVIF, PBM, PGM or PPM"
_ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".pbm", ".pgm", ".ppm", ".pnm"),
)
# Most are TIFFs, whose first page is a thumbnail.
CAMERA_RAW_ENDINGS = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".rw2", ".raf", ".pef")
_UNSUPPORTED_ENDINGS = (
    *(".heic", ".heif", ".hif", ".jxl", ".jp2", ".j2k", ".dcm", ".tga", ".exr", ".psd", ".svg"),
    *(".qoi", ".pcx", ".pfm", ".fits", *CAMERA_RAW_ENDINGS),
)
_COPY_ENDINGS = ("~", ".bak", ".orig", ".tmp", ".part", ".crdownload", ".thm")
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG\r\n|BM.{4}\0{4}|GIF8[79]a|II[*+]\0|MM\0[*+]|RIFF.{4}WEBP|.{4}ftypavi[fs]"
    rb"|P[1-6]\s+(#[^\n]*\n\s*)*\d+\s+\d+\s",
    re.DOTALL,
)
# HEIF, JPEG XL, JPEG 2000 and DICOM.
_UNSUPPORTED_SIGNATURE = re.compile(
    rb".{4}ftyp(hei[cxms]|mif1)|\0\0\0\x0c(JXL |jP  )|.{128}DICM", re.DOTALL
)
_SIGNATURE_BYTES = 256


def is_supported_name(name: str) -> bool:
    return name.lower().endswith(_ENDINGS)


def is_image(file: File) -> bool:
    """Also in a format that is not supported, so that it is refused instead of left out."""
    name = file.place[-1].lower()
    if name.endswith(_ENDINGS + _UNSUPPORTED_ENDINGS):
        return True
    if not name.endswith(_COPY_ENDINGS):
        with contextlib.suppress(OSError):  # the caller reports it as a file that is not used
            start = file.read(_SIGNATURE_BYTES)
            return bool(_SIGNATURE.match(start) or _UNSUPPORTED_SIGNATURE.match(start))
    return False


def is_unsupported(name: str, contents: bytes) -> bool:
    return name.lower().endswith(_UNSUPPORTED_ENDINGS) or bool(
        _UNSUPPORTED_SIGNATURE.match(contents)
    )
