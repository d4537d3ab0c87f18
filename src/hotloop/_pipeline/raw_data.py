"""What callers pass as data: paths, lists of images, or arrays."""

import os
import sys
from pathlib import Path
from typing import Any

from hotloop._data.dataset import Dataset, Part
from hotloop._errors import InputError
from hotloop._files import accessing
from hotloop._foreign_arrays import as_numpy
from hotloop._images.read.images import Images
from hotloop._model import arrays
from hotloop._model.arrays import Array
from hotloop._reading import holds_other_data, read_dataset, read_several


def as_dataset(data: Any, name: str = "the data") -> Dataset[Part | Images]:
    if _is_path(data):
        return read_dataset(data)
    if isinstance(data, tuple) and len(data) == 2:
        y = as_numpy("y", data[1])
        if images := _listed_images(data[0]):
            return Dataset(Images(name, images.sources, y), holds_pixels=True)
        return Dataset(Part(name, arrays.numeric("x", data[0]), y))
    raise InputError(
        f"{name} must be a path, a DataFrame or a pair (x, y), not {type(data).__name__}"
    )


def may_be_table(data: Any) -> bool:
    """Unless it is plainly images, or a file or folder of another kind."""
    if _is_path(data):
        with accessing(data, "read") as path:
            return not (path.exists() and holds_other_data(path))
    x = data[0] if isinstance(data, tuple) and len(data) == 2 else None
    if isinstance(x, list | tuple) and x:
        is_file = _is_path(x[0]) and Path(x[0]).suffix[1:].isalpha()
        return not (is_file or _is_image(x[0]) or getattr(x[0], "ndim", 0) >= 2)
    return getattr(x, "ndim", 0) <= 2


def as_inputs(data: Any) -> Part | Images | Array:
    if _is_path(data):
        return read_dataset(data).to_predict
    return _listed_images([data] if _is_image(data) else data) or arrays.numeric("x", data)


def _listed_images(data: Any) -> Images | None:
    if not isinstance(data, list | tuple) or not data:
        return None
    if all(map(_is_path, data)):
        return read_several(data)
    return Images("the list of images", data, None) if all(map(_is_image, data)) else None


def _is_path(item: object) -> bool:
    return isinstance(item, str | os.PathLike)


def _is_image(item: object) -> bool:
    """Whoever has one of Pillow's images has imported Pillow."""
    return "PIL.Image" in sys.modules and isinstance(item, sys.modules["PIL.Image"].Image)
