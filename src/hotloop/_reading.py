"""Picks the reader for a path."""

from collections.abc import Callable, Sequence
from pathlib import Path

from hotloop._data import idx, npz
from hotloop._data.dataset import Dataset, Part
from hotloop._data.table_names import is_table_name
from hotloop._data.wording import abridged
from hotloop._errors import FileError
from hotloop._files import PathLike, accessing
from hotloop._images.read import cifar, folders, formats, listing
from hotloop._images.read.formats import FORMATS
from hotloop._images.read.images import Images

# 1,797 handwritten digits of 8x8 pixels, by E. Alpaydin and C. Kaynak: see digits.md beside it.
DIGITS = Path(__file__).parent / "_data" / "digits.npz"


def read_dataset(path: PathLike) -> Dataset[Part | Images]:
    """Arrays or images."""
    with accessing(path, "read") as location:
        if not location.exists():
            raise FileError(f"{path} does not exist")
        if reader := _reader_for(location):
            return reader(location)
    if is_table_name(location):
        raise FileError(
            f"{path} is a table, but this model takes arrays or images, as it was trained"
        )
    raise FileError(
        f"{path} is not of a kind that hotloop reads: give a table (.csv, .tsv, .txt, .xlsx or "
        f".parquet; any other text file with --target), an .npz file, a folder of IDX files, or "
        f"images ({FORMATS}) in a folder or a zip"
    )


def holds_other_data(path: Path) -> bool:
    """Than a table."""
    return _reader_for(path) is not None


def _reader_for(path: Path) -> Callable[[Path], Dataset[Part | Images]] | None:
    if path.is_dir() and idx.is_idx_folder(path):
        return idx.read_folder
    if path.is_dir() or listing.is_archive_name(path):
        return lambda folder: _read_files(folder, listing.list_files(folder))
    if path.suffix.lower() in (".npz", ".npy"):
        return npz.read_archive if path.suffix.lower() == ".npz" else npz.read_single
    if not is_table_name(path) and formats.is_image(listing.single_file(path)):
        return _read_image
    if cifar.is_batch_name(path.name):
        return cifar.read_file
    return idx.read_file if idx.is_idx_name(path) and not is_table_name(path) else None


def _read_image(path: Path) -> Dataset[Part | Images]:
    return Dataset(Images(str(path), [listing.single_file(path)], None), holds_pixels=True)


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
    if images := folders.images_among(files):
        return folders.read_images(path, images)
    found = abridged(["/".join(file.place) for file in files]) or "no files"
    raise FileError(
        f"{path} has no data that hotloop reads: it looked for images ({FORMATS}), for CIFAR-10's "
        "binary batches and, directly in a folder, for IDX files with names such as "
        f"train-images-idx3-ubyte. It found {found}"
    )
