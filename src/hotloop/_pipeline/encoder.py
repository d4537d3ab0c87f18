"""Between raw arrays and a model: input scaling, class names and a target's units."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from hotloop import _checks as checks
from hotloop._data.outliers import Bounds
from hotloop._data.scaling import Scaling, exported_type
from hotloop._data.targets import FEW_CLASSES, labels, real_targets
from hotloop._errors import InputError
from hotloop._images.encode.pixels import Pixels
from hotloop._model.arrays import Array


@dataclass(frozen=True)
class ArrayEncoder:
    """Fitted on the training rows. It has either `classes` or `target_scaling`.

    Bytes and images have no `input_scaling`: they stay as they are up to the
    model's first layer, which scales them.
    """

    input_scaling: Scaling | None
    classes: tuple[Any, ...] | None
    target_scaling: Scaling | None
    pixels: Pixels | None = None

    @property
    def exported_input_type(self) -> Any:
        if self.pixels and self.pixels.span and not self.pixels.format:
            return exported_type(Scaling(self.pixels.median, self.pixels.span))
        return exported_type(self.input_scaling)

    def inputs(self, x: Array, real: Any) -> Array:
        x = self.pixels.stretch(x, real) if self.pixels else x
        return self.input_scaling.apply(x, real) if self.input_scaling else x

    def targets(self, y: Array, real: Any) -> Array:
        if self.target_scaling:
            values = real_targets(y)
            if values.shape[1] != len(self.target_scaling.mean):
                raise InputError(
                    f"the targets have shape {y.shape}, but the model was trained on "
                    f"{len(self.target_scaling.mean)} for each row"
                )
            return self.target_scaling.apply(values, real)
        classes = self.classes or ()
        # By name too: a folder 7 is the class 7, and the reverse.
        numbers = {key: n for n, label in enumerate(classes) for key in (label, str(label))}
        distinct, places = np.unique(labels(y), return_inverse=True)
        known = [numbers.get(label, numbers.get(str(label))) for label in distinct.tolist()]
        if None in known:
            label, shown = distinct.tolist()[known.index(None)], map(repr, classes[:FEW_CLASSES])
            raise InputError(
                f"the label {label!r} is not one of the model's classes ({', '.join(shown)})"
            )
        return np.array(known, np.int64)[places]

    def describe(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def restore(cls, description: dict[str, Any], shape: tuple[int, ...], outputs: int) -> Self:
        """`shape` is the model's input shape."""

        def scaling(name: str, size: int) -> Scaling | None:
            if description[name] is None:
                return None
            mean = checks.vector(name, description[name]["mean"])
            std = checks.vector(
                name, description[name]["std"], low=np.finfo(float).smallest_subnormal
            )
            stored = description[name]["bounds"]
            bounds = None if stored is None else tuple(map(Bounds.restore, stored))
            if not len(mean) == len(std) == len(mean if bounds is None else bounds) == size:
                raise InputError(f"{name} does not fit the model")
            return Scaling(mean, std, bounds)

        target_scaling = scaling("target_scaling", outputs)
        classes = None if target_scaling else tuple(description["classes"])
        if classes is not None and not len(classes) == len(set(classes)) == outputs:
            raise InputError("the classes do not fit the model")
        pixels = (
            None if description["pixels"] is None else Pixels.restore(description["pixels"], shape)
        )
        return cls(scaling("input_scaling", math.prod(shape)), classes, target_scaling, pixels)


def largest_bytes(x: Array) -> Array:
    """What to divide by: one value for images, and one for each column of a table."""
    largest = np.maximum(x.max(), 1)
    return np.asarray(largest if x.ndim > 2 else np.where(x.any(axis=0), x.max(axis=0), largest))
