"""IDX files, the format of MNIST: two zero bytes, a type, a rank, the sizes, then the values."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop._data.dataset import MOST_UNPACKED_BYTES, Dataset, Part
from hotloop._errors import FileError

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_READ_BYTES = 64 << 20
# train-images-idx3-ubyte.gz, t10k-labels.idx1-ubyte, emnist-digits-test-images-idx3-ubyte, ...
_NAME = re.compile(
    r"(?:[^.].*[-_.])?(train|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.][a-z]+(?:\.gz)?",
    re.IGNORECASE,
)


def is_idx_name(path: Path) -> bool:
    return re.search(r"(^|[-_.])idx\d?([-_.]|$)", path.name, re.IGNORECASE) is not None


def is_idx_folder(folder: Path) -> bool:
    return bool(_find(folder))


def read_folder(folder: Path) -> Dataset[Part]:
    files = _find(folder)
    parts = {}
    for split in ("train", "test"):
        images, labels = files.get((split, "images")), files.get((split, "labels"))
        if images:
            parts[split] = Part(
                str(images), read_array(images), read_array(labels) if labels else None
            )
        elif labels:
            raise FileError(f"{folder} has {labels.name}, but not the images that go with it")
    return (
        Dataset(parts["train"], test=parts.get("test"))
        if "train" in parts
        else Dataset(parts["test"])
    )


def read_file(path: Path) -> Dataset[Part]:
    """A file of images, with the labels that lie beside it under the usual name."""
    key = _key(path)
    if key and key[1] == "labels":
        raise FileError(f"{path} holds labels; give the file of images, or their folder")
    prefix = path.name.lower().partition("images")[0]
    labels = _find(path.parent, prefix).get((key[0], "labels")) if key else None
    return Dataset(Part(str(path), read_array(path), read_array(labels) if labels else None))


def _key(path: Path) -> tuple[str, str] | None:
    match = _NAME.fullmatch(path.name)
    return match and ("train" if match[1].lower() == "train" else "test", match[2].lower())


def _find(folder: Path, prefix: str = "") -> dict[tuple[str, str], Path]:
    found: dict[tuple[str, str], Path] = {}
    for path in sorted(folder.iterdir(), key=lambda path: path.suffix.lower() == ".gz"):
        key = _key(path)
        if key and path.is_file() and path.name.lower().startswith(prefix):
            other = found.setdefault(key, path)
            # The same file packed and unpacked is no conflict; two data sets in one folder are.
            if _plain_name(other) != _plain_name(path):
                raise FileError(
                    f"{folder} has both {other.name} and {path.name}; keep one data set in a folder"
                )
    return found


def _plain_name(path: Path) -> str:
    return re.sub(r"[-_.]", "", path.name.lower().removesuffix(".gz"))


def read_array(path: Path) -> NDArray[Any]:
    try:
        with path.open("rb") as raw:
            # Browsers unpack a download and keep its name, so the name does not tell.
            is_packed = raw.peek(2)[:2] == _GZIP_MAGIC
            return _parse(gzip.GzipFile(fileobj=raw) if is_packed else raw, path)
    except (EOFError, zlib.error, gzip.BadGzipFile, struct.error) as error:
        raise FileError(f"{path} is truncated or damaged: {error}") from error


def _parse(file: Any, path: Path) -> NDArray[Any]:
    zeros, kind, rank = struct.unpack(">HBB", file.read(4))
    if zeros or kind not in _TYPES or not 1 <= rank <= 9:
        raise FileError(f"{path} is not an IDX file")
    shape, dtype = struct.unpack(f">{rank}I", file.read(4 * rank)), np.dtype(_TYPES[kind])
    nbytes = math.prod(shape) * dtype.itemsize
    if not 0 < nbytes <= MOST_UNPACKED_BYTES:
        raise FileError(
            f"{path} claims the shape {shape}, which is {'over 64 GiB' if nbytes else 'empty'}"
        )
    # Read in pieces, so that memory follows what is really there and not what the header claims.
    data = bytearray()
    while len(data) <= nbytes and (piece := file.read(min(_READ_BYTES, nbytes + 1 - len(data)))):
        data += piece
    if len(data) != nbytes:
        fault = f"is truncated: it has {len(data):,} of" if len(data) < nbytes else "has more than"
        raise FileError(f"{path} {fault} the {nbytes:,} bytes of values that its header promises")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
