"""What the folders around images mean: a wrapping, the parts of a data set, or classes."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from hotloop._data.dataset import Dataset
from hotloop._data.wording import abridged
from hotloop._errors import FileError
from hotloop._images.read import formats
from hotloop._images.read.images import Images
from hotloop._images.read.listing import File, warn_of_unused

# train, Validation, test_set, seg_train, val2017, ...
_PART = re.compile(
    r"(?P<prefix>.+[-_ ])?"
    r"(?:(?P<train>train(?:ing)?)|(?P<validation>val(?:id(?:ation)?)?|dev)"
    r"|(?P<test>test(?:ing)?))"
    r"(?:[-_ ]?(?:set|data|images))?[-_ ]?[0-9]*",
    re.IGNORECASE,
)
# Such a part gives way to a plainer name: test2 to test, and dev to val.
_SECOND_CHOICE = re.compile(r".*[-_ 0-9]|(.+[-_ ])?dev[-_ ]?(set|data|images)?", re.IGNORECASE)
# Beside one of these, valid or test is a class.
_OPPOSITE = re.compile(r"(in|un|non|not)[-_ ]?(valid|test)|controls?", re.IGNORECASE)


def images_among(files: Sequence[File]) -> list[File]:
    """With a warning of the other files, if there are any images."""
    converted = {_stem(file) for file in files if formats.is_supported_name(file.place[-1])}

    def is_used(file: File) -> bool:
        if any(step.startswith(".") for step in file.place):
            return False
        is_original = formats.is_unsupported(file.place[-1], b"") and _stem(file) in converted
        return not is_original and formats.is_image(file)

    uses = list(map(is_used, files))
    if any(uses):
        warn_of_unused(
            [file.name for file, used in zip(files, uses, strict=True) if not used],
            "they are hidden, are not images, or are copies in another format",
        )
    return list(compress(files, uses))


def _stem(file: File) -> tuple[str, ...]:
    return *file.place[:-1], file.place[-1].rpartition(".")[0]


def read_images(path: Path, images: Sequence[File]) -> Dataset[Images]:
    depth = 0
    while not (folders := _part_folders(path, images, depth)):
        if _is_wrapped(images, depth):
            depth += 1
        elif _has_parts_in_classes(images, depth):
            images = [_with_part_first(file, depth) for file in images]
        else:
            return Dataset(_by_class(str(path), images, depth), holds_pixels=True)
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


def _roles(names: Iterable[str]) -> dict[str, str]:
    """The part that each would be, of those that are named like one."""
    return {name: str(match.lastgroup) for name in names if (match := _PART.fullmatch(name))}


def _prefix(name: str) -> str:
    match = _PART.fullmatch(name)
    return ((match and match["prefix"]) or "").lower()


def _part_folders(path: Path, files: Sequence[File], depth: int) -> dict[str, str]:
    """The folder of each part, if those at this depth are parts."""
    subfolders = _subfolders(files, depth)
    if not (roles := _roles(subfolders)) or _is_wrapped(files, depth):
        return {}
    inside = {
        name: set(_subfolders(found, _class_depth(found, depth + 1)))
        for name, found in subfolders.items()
    }
    if not _are_parts(path, roles, inside):
        return {}
    folders: dict[str, str] = {}
    for name, role in roles.items():
        rivals = [other for other in roles if roles[other] == role and other != name]
        is_spare = role != "train" and "train" in roles.values()
        gives_way = (is_spare and rivals) or not all(map(_SECOND_CHOICE.fullmatch, rivals))
        if gives_way and _SECOND_CHOICE.fullmatch(name):
            continue
        if (other := folders.setdefault(role, name)) != name:
            raise FileError(
                f"{path} has both {other} and {name} as its {role} part; keep one or, if they "
                "are classes, rename them"
            )
    return folders


def _are_parts(path: Path, roles: dict[str, str], inside: dict[str, set[str]]) -> bool:
    """Or else they are classes. `inside` has the subfolders of each folder."""
    others = [name for name in inside if name not in roles]
    nested = [name for name in roles if len(inside[name]) > 1]
    has_pair = "train" in roles.values() and len(set(roles.values())) > 1
    if not nested:  # a bullet_train and a blood_test are classes, and so are test1 and test2
        if has_pair:
            return len(set(map(_prefix, roles))) == 1
        is_each_once = len(set(roles.values())) == len(roles)
        return not others and is_each_once and not any(map(_prefix, roles))
    if has_pair and set.intersection(*(inside[name] for name in nested)):
        return True
    if any(map(_OPPOSITE.fullmatch, inside)):
        return False
    if not others:
        return True
    raise FileError(
        f"in {path}, {nested[0]} may be a class beside {abridged(others)}, or a part of the data "
        f"set with the classes {abridged(sorted(inside[nested[0]]))}. If it is a class, rename it "
        f"to {nested[0]}_class. If it is a part, give that part's own folder, and any "
        "validation images with --validation"
    )


def _has_parts_in_classes(files: Sequence[File], depth: int) -> bool:
    """As in cat/train, cat/test, dog/train and dog/test."""
    names = {_folder_at(file, depth + 1) or "" for file in files if _folder_at(file, depth)}
    roles = _roles(names)
    kinds = set(roles.values())
    is_each_once = len(kinds) == len(roles) == len(names) > 1
    return is_each_once and "train" in kinds and len(set(map(_prefix, roles))) == 1


def _with_part_first(file: File, depth: int) -> File:
    if not _folder_at(file, depth):
        return file
    label, part = file.place[depth : depth + 2]
    return replace(file, place=(*file.place[:depth], part, label, file.place[-1]))


def _by_class(name: str, files: Sequence[File], depth: int) -> Images:
    classes = [_folder_at(file, depth) for file in files]
    if not any(classes):
        return Images(name, files, None)
    strays = frozenset(index for index, found in enumerate(classes) if found is None)
    return Images(name, files, np.array([found for found in classes if found]), strays)
