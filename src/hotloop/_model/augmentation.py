"""What `augment` names, which arrays it moves, and when it would part images from their targets."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from hotloop import _checks as checks
from hotloop._errors import InputError
from hotloop._graph import random
from hotloop._graph.lowering.reductions import is_spatial_mean
from hotloop._graph.traced import operations as op
from hotloop._graph.traced.nodes import Node, reachable
from hotloop._model.comparison import squeezed
from hotloop._model.examples import scalings_of
from hotloop._model.network import Network
from hotloop._model.objective import Objective

_MOST_PIXELS = 1024
_RIVALS = (
    ("flip", "alternating_flip"),
    ("crop", "shift", "resized_crop"),
    ("brightness",),
    ("contrast",),
)


def augmented_sources(objective: Objective) -> list[str]:
    """The inputs that are images of the first one's size. A row of each moves alike."""
    images = {
        name: shape
        for name, shape in objective.shapes.items()
        if name[0] == "x" and len(shape) == 3
    }
    size = next(iter(images.values()), (0, 0, 0))[1:]
    return [name for name, shape in images.items() if shape[1:] == size]


def checked_name(what: str, given: Any) -> str:
    """One spelling for each meaning, since checkpoints compare them."""
    name, colon, text = given.partition(":") if isinstance(given, str) else (given, "", "")
    name = checks.choice(what, name, random.AUGMENTATIONS)
    if not colon:
        return name
    if (usual := random.USUAL_AMOUNTS.get(name)) is None:
        raise InputError(f"{name} takes no amount, so write {name!r} for {given!r}")
    try:
        amount = type(usual)(text)
    except ValueError:
        amount = math.nan
    if not 0 < amount <= (_MOST_PIXELS if isinstance(usual, int) else 1):
        wanted = "above 0, up to 1"
        if isinstance(usual, int):
            wanted = f"of whole pixels, from 1 to {_MOST_PIXELS:,}"
        raise InputError(f"{name} takes an amount {wanted}, as in {name}:{usual}, not {given!r}")
    return name if amount == usual else f"{name}:{amount}"


def checked_augmentations(augment: Any, objective: Objective) -> tuple[str, ...]:
    names = map(str.strip, augment.split(",")) if isinstance(augment, str) else augment
    if not isinstance(names, Iterable) or isinstance(names, Mapping):
        raise InputError(f'augment must be a list such as ["flip", "crop:2"], not {augment!r}')
    wanted = sorted({checked_name("an augmentation", name) for name in names})
    for rivals in _RIVALS:
        if len(found := [name for name in wanted if name.partition(":")[0] in rivals]) > 1:
            raise InputError(f"augment takes either {found[0]} or {found[1]}")
    if wanted:
        how = random.Augmentation.of(wanted)
        require_images("augment", objective.shapes, augmented_sources(objective), how.shift)
        if how.moves:
            _require_movable(objective)
    return tuple(wanted)


def require_images(
    what: str, shapes: Mapping[str, tuple[int, ...]], images: list[str], shift: int
) -> None:
    if not images:
        raise InputError(
            f"{what} is for images of shape (channels, height, width), "
            f"and the model's input has shape {shapes.get('x0')}"
        )
    if shift >= min(sides := shapes[images[0]][1:]):
        raise InputError(
            f"a shift of {shift} pixels needs larger images than {sides[0]}x{sides[1]}, "
            "since it reflects their border"
        )


def input_levels(network: Network, objective: Objective) -> dict[str, random.Levels]:
    """For each input that a `Normalize` takes, that layer's mean and deviation by channel."""
    scalings, levels = scalings_of(network, objective.functions[True]), {}
    for (name, shape), scaling in zip(objective.shapes.items(), scalings, strict=False):
        if scaling and len(shape) == 3:
            levels[name] = tuple(_by_channel(v, shape[0]) for v in (scaling.mean, scaling.std))
    return levels


def _by_channel(values: Any, channels: int) -> tuple[float, ...]:
    means = np.reshape(values, (min(channels, np.size(values)), -1)).mean(axis=1)
    return tuple(np.broadcast_to(means, channels).tolist())


def _require_movable(objective: Objective) -> None:
    if spatial := _left_behind(objective, augmented_sources(objective)):
        raise InputError(
            "augment moves the images but not their targets, and the model's output of shape "
            f"{spatial[-1]} has values for each position in an image; leave augment "
            "out, and add flipped or cropped copies to both x and y"
        )


def _left_behind(objective: Objective, moved: list[str]) -> list[tuple[int, ...]]:
    """The shapes of the other arrays and of the outputs that have values by position."""
    image = objective.shapes[moved[0]]
    others = {name: shape for name, shape in objective.shapes.items() if name not in moved}
    spatial = [
        shape
        for name, shape in others.items()
        if (len(squeezed(shape)) > 1 and squeezed(shape)[-2:] == squeezed(image[1:]))
        or (name[0] == "x" and len(shape) == 3)
    ]
    outputs = () if objective.takes_class_labels else objective.outputs(False).of_network
    return spatial + [node.sizes for node in outputs if has_positions(node, image)]


def has_positions(output: Node, image: tuple[int, ...]) -> bool:
    """An image, flattened or not; or a Dense layer's value for each of the input's pixels."""
    if _is_image(output):
        return True
    nodes = reachable([output])
    if any(map(is_spatial_mean, nodes)):
        return False
    if math.prod(image[1:]) > 1 and output.sizes in ((math.prod(image[1:]),), (math.prod(image),)):
        return True
    positional: set[Node] = set()
    for node in (node for node in nodes if node.has_batch):
        passes_on = len(node.shape) != 4 and not isinstance(node.operation, op.Dense | op.Reduce)
        if _is_image(node) or (passes_on and positional.intersection(node.operands)):
            positional.add(node)
    return output in positional


def _is_image(node: Node) -> bool:
    """Of more than one pixel."""
    return len(node.shape) == 4 and math.prod(node.sizes[1:]) > 1
