"""Picks the reader for a path."""

from collections.abc import Sequence
from pathlib import Path

from hotloop._data import cifar, idx, image_folders, listing, npz
from hotloop._data.dataset import Dataset, Part
from hotloop._data.images import FORMATS, Images, is_image_name
from hotloop._errors import FileError
from hotloop._files import PathLike, accessing

# 1,797 handwritten digits of 8x8 pixels, by E. Alpaydin and C. Kaynak: see digits.md beside it.
DIGITS = Path(__file__).with_name("digits.npz")


def read_dataset(path: PathLike) -> Dataset[Part | Images]:
    with accessing(path, "read") as location:
        if not location.exists():
            raise FileError(f"{path} does not exist")
        if location.is_dir() and idx.is_idx_folder(location):
            return idx.read_folder(location)
        if location.is_dir() or listing.is_archive_name(location):
            return _read_files(location, listing.list_files(location))
        if location.suffix.lower() == ".npz":
            return npz.read_archive(location)
        if location.suffix.lower() == ".npy":
            return npz.read_single(location)
        if is_image_name(location.name):
            image = Images(str(location), [listing.single_file(location)], None)
            return Dataset(image, holds_pixels=True)
        if cifar.is_batch_name(location.name):
            return cifar.read_file(location)
        if idx.is_idx_name(location):
            return idx.read_file(location)
    raise FileError(
        f"{path} is not of a kind that hotloop reads: give an .npz file or a folder of IDX files, "
        f"or images ({FORMATS}) in a folder or a zip"
    )


def read_several(paths: Sequence[PathLike]) -> Images:
    """The images to predict from each of these files, folders or archives, in turn."""
    parts = []
    for path in paths:
        part = read_dataset(path).to_predict
        if not isinstance(part, Images):
            raise FileError(f"{path} holds arrays, not image files; give it on its own")
        parts.append(part)
    return Images("the list of files", [file for part in parts for file in part.sources], None)


def _read_files(path: Path, files: Sequence[listing.File]) -> Dataset[Part | Images]:
    if any(cifar.is_batch_name(file.place[-1]) for file in files):
        return cifar.read_batches(path, files)
    if any(map(image_folders.is_image, files)):
        return image_folders.read_images(path, files)
    found = listing.abridged(["/".join(file.place) for file in files]) or "no files"
    raise FileError(
        f"{path} has no data that hotloop reads: it looked for images ({FORMATS}), for CIFAR-10's "
        "binary batches and, directly in a folder, for IDX files with names such as "
        f"train-images-idx3-ubyte. It found {found}"
    )
