"""What the folders around images mean: a wrapping, the parts of a data set, or classes."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hotloop._data.dataset import Dataset
from hotloop._data.images import Images, is_image_name
from hotloop._data.listing import File, warn_of_unused
from hotloop._errors import FileError

# train, Validation, test_set, seg_train, ...
_PART = re.compile(
    r"(?P<prefix>.+[-_ ])?"
    r"(?:(?P<train>train(?:ing)?)|(?P<validation>val(?:id(?:ation)?)?)|(?P<test>test(?:ing)?))"
    r"(?:[-_ ]?(?:set|data|images))?",
    re.IGNORECASE,
)


def is_image(file: File) -> bool:
    return is_image_name(file.place[-1]) and not any(step.startswith(".") for step in file.place)


def read_images(path: Path, files: Sequence[File]) -> Dataset[Images]:
    images = [file for file in files if is_image(file)]
    warn_of_unused(
        [file.name for file in files if not is_image(file)],
        "they are hidden, or are not named like images that hotloop reads",
    )
    depth = 0
    while not (folders := _part_folders(path, images, depth)):
        if not _is_wrapped(images, depth):
            return Dataset(_by_class(str(path), images, depth), holds_pixels=True)
        depth += 1
    subfolders = _subfolders(images, depth)
    warn_of_unused(
        [file.name for file in images if _folder_at(file, depth) not in folders.values()],
        f"they are outside {' and '.join(folders.values())}",
    )
    parts = {
        role: _by_class(
            str(path.joinpath(*subfolders[name][0].place[: depth + 1])),
            subfolders[name],
            _class_depth(subfolders[name], depth + 1),
        )
        for role, name in folders.items()
    }
    main = parts.get("train") or parts.get("validation") or parts["test"]
    validation, test = (parts.get(role) for role in ("validation", "test"))
    return Dataset(
        main,
        None if validation is main else validation,
        None if test is main else test,
        holds_pixels=True,
    )


def _folder_at(file: File, depth: int) -> str | None:
    return file.place[depth] if depth < len(file.place) - 1 else None


def _subfolders(files: Sequence[File], depth: int) -> dict[str, list[File]]:
    found: dict[str, list[File]] = {}
    for file in files:
        if name := _folder_at(file, depth):
            found.setdefault(name, []).append(file)
    return found


def _is_wrapped(files: Sequence[File], depth: int) -> bool:
    """A lone folder is a wrapping if there are folders in it, and otherwise a lone class."""
    return len(_subfolders(files, depth)) == 1 and bool(_subfolders(files, depth + 1))


def _class_depth(files: Sequence[File], depth: int) -> int:
    """Where the classes are in a part. Unpacking often doubles a folder, as in test/test."""
    while _is_wrapped(files, depth) or all(
        _folder_at(file, depth) == file.place[depth - 1] for file in files
    ):
        depth += 1
    return depth


def _part_folders(path: Path, files: Sequence[File], depth: int) -> dict[str, str]:
    """The folder of each part, if those at this depth are parts."""
    subfolders = _subfolders(files, depth)
    matches = {name: match for name in subfolders if (match := _PART.fullmatch(name))}
    # A train may be a class too, beside a car: but then it has no classes in it.
    hold_classes = any(
        len(_subfolders(subfolders[name], _class_depth(subfolders[name], depth + 1))) > 1
        for name in matches
    )
    are_all_parts = all(name in matches and not matches[name]["prefix"] for name in subfolders)
    if not (hold_classes or are_all_parts) or (len(subfolders) == 1 and _is_wrapped(files, depth)):
        return {}
    folders: dict[str, str] = {}
    for name, match in matches.items():
        if (other := folders.setdefault(str(match.lastgroup), name)) != name:
            raise FileError(
                f"{path} has both {other} and {name} as its {match.lastgroup} part; keep one"
            )
    return folders


def _by_class(name: str, files: Sequence[File], depth: int) -> Images:
    classes = [_folder_at(file, depth) for file in files]
    if not any(classes):
        return Images(name, files, None)
    strays = frozenset(index for index, found in enumerate(classes) if found is None)
    return Images(name, files, np.array([found for found in classes if found]), strays)
