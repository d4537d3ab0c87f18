"""Which arrays `augment` moves, and when it would part images from their targets."""

import math
from collections.abc import Iterable
from typing import Any

from hotloop import _checks as checks
from hotloop._errors import InputError
from hotloop._graph import random
from hotloop._graph.lowering.reductions import is_spatial_mean
from hotloop._graph.traced import operations as op
from hotloop._graph.traced.nodes import Node, reachable
from hotloop._model.comparison import squeezed
from hotloop._model.objective import Objective


def augmented_sources(objective: Objective) -> list[str]:
    """The inputs that are images of the first one's size. A row of each moves alike."""
    images = {
        name: shape
        for name, shape in objective.shapes.items()
        if name[0] == "x" and len(shape) == 3
    }
    size = next(iter(images.values()), (0, 0, 0))[1:]
    return [name for name, shape in images.items() if shape[1:] == size]


def checked_augmentations(augment: Any, objective: Objective) -> tuple[str, ...]:
    names = [augment] if isinstance(augment, str) else augment
    if not isinstance(names, Iterable):
        raise InputError(f'augment must be a list such as ["flip", "crop"], not {augment!r}')
    wanted = {checks.choice("an augmentation", name, random.AUGMENTATIONS) for name in names}
    if {"crop", "resized_crop"} <= wanted:
        raise InputError("augment takes either crop or resized_crop")
    if wanted:
        _require_movable(objective)
    return tuple(sorted(wanted))


def _require_movable(objective: Objective) -> None:
    shapes = objective.shapes
    if not (moved := augmented_sources(objective)):
        raise InputError(
            "augment is for images of shape (channels, height, width), "
            f"and the model's input has shape {shapes.get('x0')}"
        )
    if spatial := _left_behind(objective, moved):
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
    return spatial + [node.sizes for node in outputs if _has_positions(node, image)]


def _has_positions(output: Node, image: tuple[int, ...]) -> bool:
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
