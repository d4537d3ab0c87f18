"""`train`: every decision between a data set and a trained `Pipeline`."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hotloop import _checks as checks
from hotloop import nn, optim
from hotloop._data.dataset import Dataset, Part
from hotloop._data.images import Images
from hotloop._data.reading import DIGITS
from hotloop._errors import InputError
from hotloop._files import PathLike
from hotloop._graph import random
from hotloop._model import arrays
from hotloop._model.arrays import Array
from hotloop._model.model import Model
from hotloop._model.snapshot import LARGEST_SEED
from hotloop._pipeline import encoder as encoding
from hotloop._pipeline import image_inputs
from hotloop._pipeline.architecture import Architecture, Shape
from hotloop._pipeline.network_file import is_network_file, read_architecture
from hotloop._pipeline.pipeline import Pipeline
from hotloop._pipeline.presets import preset, preset_for_images
from hotloop._pipeline.raw_data import as_dataset, as_rows

SCHEDULES = ("cosine", "constant", "plateau")
_VALIDATION_FRACTION = 0.2
_USUAL_STEPS = 4000


def train(
    data: Any = None,
    *,
    task: str | None = None,
    model: PathLike | None = None,
    image_size: int | tuple[int, int] | None = None,
    augment: Sequence[str] = (),
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float = 1e-3,
    schedule: str = "cosine",
    validation: Any = None,
    device: str = "auto",
    precision: str = "auto",
    seed: int = 0,
    progress: bool | None = None,
) -> Pipeline:
    """Train with Adam on a path or a pair (x, y), as `hotloop train` does.

    Without `data` it uses the digits in the package. `validation` is more data, or the fraction
    to hold out; by default it is the data set's own validation or test part, or else a fifth.
    `model` is a preset's name or a TOML file; by default it suits the data. Image files are
    stretched to `image_size`, which is one side or (height, width).
    """
    recipe = Recipe(
        task, model, epochs, batch_size, lr, schedule, device, precision, seed, image_size, augment
    )
    return recipe.prepare(data, validation).run(progress)


def fit_encoder(
    rows: Part, classes: tuple[Any, ...] | None, scales_inputs: bool
) -> encoding.ArrayEncoder:
    targets = rows.targets if classes else encoding.real_targets(rows.targets)
    return encoding.ArrayEncoder.fit(as_rows(rows.x), targets, classes, scales_inputs)


@dataclass(frozen=True)
class Training:
    """A pipeline that is about to be trained."""

    pipeline: Pipeline
    rows: Part
    held_out: Part | None
    epochs: int
    batch_size: int
    augment: tuple[str, ...]
    model_name: str
    are_resized: bool

    def run(self, progress: bool | None) -> Pipeline:
        pipeline = self.pipeline
        pipeline.history = pipeline.model.fit(
            *pipeline._encode(self.rows),
            epochs=self.epochs,
            batch_size=self.batch_size,
            validation=pipeline._encode(self.held_out) if self.held_out else None,
            augment=self.augment,
            progress=progress,
        )
        pipeline.validation = pipeline._evaluate(self.held_out) if self.held_out else None
        return pipeline


@dataclass(frozen=True)
class Recipe:
    task: str | None
    model: PathLike | None
    epochs: int | None
    batch_size: int | None
    lr: float
    schedule: str
    device: str
    precision: str
    seed: int
    image_size: int | tuple[int, int] | None = None
    augment: Sequence[str] = ()

    def prepare(self, data: Any, validation: Any) -> Training:
        architecture, optimizer = self._architecture(), optim.Adam(self._rate())
        size = image_inputs.checked_size(self.image_size)
        checks.integer("seed", self.seed, 0, LARGEST_SEED)
        dataset = as_dataset(DIGITS if data is None else data)
        classes = self._classes(dataset.main)
        whole = _training_rows(dataset.main, architecture, size)
        if architecture is None:
            architecture = (
                preset_for_images(whole.x.shape[1:]) if dataset.holds_pixels else preset("mlp")
            )
        are_images = dataset.holds_pixels or architecture.takes_images or bool(self.augment)
        if not isinstance(dataset.main, Images):
            whole = _arranged(whole, architecture, size, are_images)
        rows, held_out = self._split(dataset, whole, validation, is_stratified=bool(classes))

        x = as_rows(rows.x)
        scaling = _scaling_layers(x, dataset.holds_pixels, are_images)
        outputs = len(classes) if classes else math.prod(rows.targets.shape[1:])
        model = Model(
            [*scaling, *architecture.layers(x.shape[1:], outputs)],
            x.shape[1:],
            loss="cross_entropy" if classes else "mse",
            optimizer=optimizer,
            device=self.device,
            precision=self.precision,
            seed=self.seed,
        )
        pipeline = Pipeline._of(fit_encoder(rows, classes, scales_inputs=not scaling), model)
        return Training(
            pipeline,
            rows,
            pipeline._decoded(held_out) if held_out else None,
            *self._length(len(x)),
            model._engine.network.checked_augmentations(self.augment),
            architecture.name,
            are_resized=isinstance(dataset.main, Images),
        )

    def _architecture(self) -> Architecture | None:
        if self.model is None:
            return None
        is_file = is_network_file(self.model)
        return read_architecture(self.model) if is_file else preset(str(self.model))

    def _classes(self, part: Part | Images) -> tuple[Any, ...] | None:
        """None for regression."""
        y = part.targets
        task = (
            encoding.guess_task(y)
            if self.task is None
            else checks.choice("task", self.task, encoding.TASKS)
        )
        if task == "classification":
            return encoding.find_classes(y)
        encoding.real_targets(y)
        return None

    def _rate(self) -> float | optim.Schedule:
        lr = checks.number("lr", self.lr, low=0)
        if checks.choice("schedule", self.schedule, SCHEDULES) == "constant":
            return lr
        return optim.Cosine(lr) if self.schedule == "cosine" else optim.Plateau(lr, 0.5, patience=2)

    def _length(self, rows: int) -> tuple[int, int]:
        """(epochs, batch size). A small data set gets small batches and many epochs."""
        batch_size = min(128, max(16, 1 << (rows // 64).bit_length()))
        if self.batch_size is not None:
            batch_size = checks.integer("batch_size", self.batch_size)
        if self.epochs is not None:
            return checks.integer("epochs", self.epochs), batch_size
        return min(200, max(10, round(_USUAL_STEPS / math.ceil(rows / batch_size)))), batch_size

    def _split(
        self, dataset: Dataset[Part | Images], whole: Part, validation: Any, is_stratified: bool
    ) -> tuple[Part, Part | Images | None]:
        """`whole` is the data set's main part."""
        if validation is None and dataset.to_validate:
            return whole, dataset.to_validate
        if validation is not None and not isinstance(validation, numbers.Real):
            other = as_dataset(validation, "the validation data")
            return whole, other.to_validate or other.to_score
        fraction = (
            _VALIDATION_FRACTION
            if validation is None
            else checks.fraction("validation", validation)
        )
        if fraction == 0:
            return whole, None
        count = len(whole.x)
        groups = np.zeros(count, np.intp)
        if is_stratified:
            groups = np.unique(encoding.labels(whole.targets), return_inverse=True)[1]
        order = random.split_order(count, self.seed, groups)
        # Every nth row of each class in turn; never its first, so that training sees every class.
        is_held = np.diff(np.floor(np.arange(count + 1) * fraction + 0.5)) > 0
        is_held &= np.diff(groups[order], prepend=-1) == 0
        if not is_held.any():
            raise InputError(
                f"{whole.name} has too few rows ({count}) to hold {fraction:.3g} of them out; "
                "set validation to 0, or to other data"
            )
        return whole.take(np.sort(order[~is_held])), whole.take(np.sort(order[is_held]))


def _training_rows(
    part: Part | Images, architecture: Architecture | None, size: tuple[int, int] | None
) -> Part:
    if isinstance(part, Images):
        return image_inputs.decoded_for_training(part.with_targets(), architecture, size)
    arrays.require_finite(part.name, part.x)
    return part


def _arranged(
    part: Part, architecture: Architecture, size: tuple[int, int] | None, are_images: bool
) -> Part:
    """Arrays in the shape that the model will take. They are never resized."""
    shape: Shape = as_rows(part.x).shape[1:]
    if architecture.input_shape:
        shape = architecture.input_shape
    elif are_images or size:
        wanted_by = "augmentation" if are_images else "an image size"
        shape = image_inputs.shape_of_arrays(
            part, architecture.name if architecture.takes_images else wanted_by
        )
    x = image_inputs.arranged(as_rows(part.x), shape)
    if x.shape[1:] != shape:
        raise InputError(
            f"{architecture.name} has the input_shape {list(shape)}, "
            f"but the rows of {part.name} have shape {x.shape[1:]}"
        )
    if size and size != shape[1:]:
        raise InputError(
            f"only image files are resized, and {part.name} holds arrays of shape {shape}; "
            "leave the image size out"
        )
    return Part(part.name, x, part.y)


def _scaling_layers(x: Array, are_pixels: bool, are_images: bool) -> list[nn.Layer]:
    """The model's first layer, or none where it is the encoder that scales."""
    if are_pixels:
        return [nn.Normalize(0, image_inputs.WHITE)]
    if x.dtype == np.uint8:
        return [nn.Normalize(0, encoding.largest_bytes(x))]
    return [image_inputs.to_unit_range(x)] if are_images and x.ndim == 4 else []
