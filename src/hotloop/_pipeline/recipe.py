"""Every decision between a data set and its training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from hotloop import _checks as checks
from hotloop import nn, optim
from hotloop._data.dataset import Dataset, Part
from hotloop._data.images import Images
from hotloop._data.outliers import outlying_targets
from hotloop._data.pixel_format import WHITE, PixelFormat
from hotloop._data.reading import DIGITS
from hotloop._data.scaling import Scaling
from hotloop._data.targets import TASKS, find_classes, guess_task, real_targets
from hotloop._errors import InputError
from hotloop._files import PathLike
from hotloop._model import arrays, model_file
from hotloop._model.arrays import Array
from hotloop._model.augmentation import checked_augmentations
from hotloop._model.comparison import RowShape
from hotloop._model.learner import Where
from hotloop._model.model import Model, learner_of, real_of
from hotloop._model.overwriting import FileStatus, identify, unfinished_beside
from hotloop._model.snapshot import LARGEST_SEED
from hotloop._pipeline import image_files, image_inputs
from hotloop._pipeline.architecture import Architecture
from hotloop._pipeline.encoder import ArrayEncoder, largest_bytes
from hotloop._pipeline.holdout import held_fraction, is_fraction, split_dataset
from hotloop._pipeline.network_file import is_network_file, read_architecture
from hotloop._pipeline.pipeline import Pipeline
from hotloop._pipeline.pixels import Pixels
from hotloop._pipeline.presets import preset, preset_for_images
from hotloop._pipeline.raw_data import as_dataset, as_rows
from hotloop._pipeline.search_recipe import SearchOptions, SearchRecipe
from hotloop._pipeline.training import TableSource, Training
from hotloop._sweep.checkpoint import member_headers
from hotloop._tables import split
from hotloop._tables.describe.training_table import Roles, TrainingTable
from hotloop._tables.read.options import Reading
from hotloop._tables.read.table import number_text
from hotloop._tables.read.typed import is_categorical
from hotloop._tables.sources import reading_for, table_to_train_on, tables_to_score
from hotloop._tables.train.settings import Overrides

SCHEDULES = ("cosine", "constant", "plateau")
_USUAL_STEPS = 4000
_USUAL_RATE = 1e-3


@dataclass(frozen=True)
class Recipe:
    task: str | None
    model: PathLike | None
    epochs: int | None
    batch_size: int | None
    lr: float | None
    schedule: str | None
    device: str
    precision: str
    seed: int
    image_size: int | tuple[int, int] | None = None
    augment: Sequence[str] = ()
    roles: Roles = field(default_factory=Roles)
    reading: Reading = field(default_factory=Reading)
    class_weight: Any = None
    threads: int | None = None
    search: SearchOptions | None = None  # None where a table gets one network, as in a sweep
    as_format_1: bool = False

    def resuming(self, checkpoint: PathLike | None) -> "Recipe":
        """A run that an earlier release began goes on by that release's rules."""
        if checkpoint is None:
            return self
        beside = unfinished_beside(checkpoint)
        run = checkpoint if identify(beside) is FileStatus.NOTHING else beside
        headers = model_file.read_header(run), *member_headers(checkpoint)
        if not any(header and header.as_format_1 for header in headers):
            return self
        if self.search:
            self.search.refuse(f"{checkpoint} holds a run of one network")
        return replace(self, as_format_1=True, search=None)

    def prepare(self, data: Any, validation: Any, keeps_table: bool = False) -> Training:
        """With `keeps_table`, the result has a table's `source`."""
        architecture, size = self._architecture(), image_inputs.checked_size(self.image_size)
        self._rate()
        checks.integer("seed", self.seed, 0, LARGEST_SEED)
        if self.task is not None:
            checks.choice("task", self.task, TASKS)
        search = self.search or SearchOptions()
        if architecture:
            search.refuse(f"--model names one network, {architecture.name}")
        is_asked = bool(search.given) or self.class_weight is not None
        own_reading = reading_for(data, validation, self.reading)
        if found := table_to_train_on(data, own_reading, self.roles, is_asked):
            whole = TrainingTable(found[0], self.reading, found[1], self.task, self.as_format_1)
            reading = reading_for(validation, data, self.reading)
            if self.augment or self.image_size:
                raise InputError(f"that option is for images, and {whole.table.name} is a table")
            if self.search and not architecture:
                return self._searching(self.search).prepare(whole, validation, reading, keeps_table)
            return self._on_table(
                whole, architecture or preset("mlp"), validation, reading, keeps_table
            )
        is_pair = isinstance(data, tuple) and len(data) == 2
        task = self.task or ("classification" if is_pair and is_categorical(data[1]) else None)
        dataset = as_dataset(DIGITS if data is None else data)
        classes = _classes(dataset.main, task)
        if is_pair and not (classes or self.as_format_1):
            _refuse_outlying_targets(dataset.main)
        return self._on_arrays(dataset, classes, architecture, size, validation)

    def _searching(self, options: SearchOptions) -> SearchRecipe:
        epochs, batch_size = (
            None if value is None else checks.integer(name, value)
            for name, value in (("epochs", self.epochs), ("batch_size", self.batch_size))
        )
        fixed = Overrides(epochs, batch_size, None if self.lr is None else float(self.lr))
        where, precision = Where(self.device, self.threads), self.precision
        return SearchRecipe(
            options, fixed, self.class_weight, self.schedule, where, precision, int(self.seed)
        )

    def _on_table(
        self,
        whole: TrainingTable,
        architecture: Architecture,
        validation: Any,
        reading: Reading,
        keeps_table: bool,
    ) -> Training:
        """`reading` is for the `validation` table."""
        if architecture.takes_images:
            name = architecture.name
            raise InputError(f"{name} is for images, and {whole.table.name} is a table")
        if architecture.takes_ids:
            raise _lacks_ids(architecture, f"the columns of {whole.table.name} are standardised")
        classes, fraction = whole.classes, held_fraction(validation)
        trained, held = split.held_out(whole, whole.rows, fraction, self.seed, not self.as_format_1)
        groups = whole.groups(whole.rows) if keeps_table and not self.as_format_1 else None
        encoder = whole.fit(trained)
        new_model = partial(self._model, [], architecture, classes, whole.y[0].size)
        if architecture.input_shape not in (None, (encoder.width,)):
            raise InputError(
                f"{architecture.name} has the input_shape {list(architecture.input_shape or ())}, "
                f"but the columns of {whole.table.name} give {encoder.width:,} inputs; leave it out"
            )
        model, scored_table = new_model((encoder.width,)), whole.table
        rows, held_out = whole.parts(encoder, (trained, held), real_of(model), keeps_table)
        if not is_fraction(validation):
            scored_table, targets = tables_to_score(validation, encoder, reading)
            held_out, held = encoder.rows_to_score(
                scored_table, targets, reading, classes, real_of(model)
            )
        pipeline = Pipeline._of(self._encoder(rows, classes, scales_inputs=False), model, encoder)
        held_out_weights = None
        if held_out and is_fraction(validation):
            held_out_weights = whole.weights_of(held, self.class_weight)
        elif held_out and self.class_weight is not None:
            held_out_weights = whole.class_weights(self.class_weight)[pipeline._targets(held_out)]
        return Training(
            pipeline,
            rows,
            held_out,
            *self._length(len(trained)),
            architecture.name,
            lambda some: Pipeline._of(
                self._encoder(some, classes, False), new_model(some.x.shape[1:])
            ),
            notes=whole.table.notes,
            source=TableSource(whole, scored_table, held if held_out else trained, groups)
            if keeps_table
            else None,
            as_format_1=self.as_format_1,
            weights=whole.weights_of(trained, self.class_weight),
            held_out_weights=held_out_weights,
        )

    def _on_arrays(
        self,
        dataset: Dataset[Part | Images],
        classes: tuple[Any, ...] | None,
        architecture: Architecture | None,
        size: tuple[int, int] | None,
        validation: Any,
    ) -> Training:
        if architecture and architecture.takes_ids and isinstance(dataset.main, Images):
            raise _lacks_ids(architecture, "image files are scaled")
        whole, format = _training_rows(dataset.main, architecture, size, self.as_format_1)
        if architecture is None:
            architecture = (
                preset_for_images(whole.x.shape[1:]) if dataset.holds_pixels else preset("mlp")
            )
        are_images = dataset.holds_pixels or architecture.takes_images or bool(self.augment)
        if not isinstance(dataset.main, Images):
            whole = _arranged(whole, architecture, size, are_images)
        rows, held_out, test = split_dataset(
            dataset, whole, validation, self.seed, bool(classes), self.as_format_1
        )

        if self.augment and sum(size > 1 for size in rows.targets.shape[1:]) > 1:
            raise InputError(
                "augment moves the images but not their targets, and those of shape "
                f"{rows.targets.shape[1:]} may hold positions; leave augment out, and add flipped "
                "or cropped copies to the data"
            )

        def fit_pipeline(some: Part) -> Pipeline:
            x, targets = as_rows(some.x), math.prod(some.targets.shape[1:])
            if architecture.takes_ids:
                model = self._model([], architecture, classes, targets, x.shape[1:])
                return Pipeline._of(self._encoder(some, classes, scales_inputs=False), model)
            pixels = Pixels.of(x, format, are_images, may_stretch=not self.as_format_1)
            are_pixels = dataset.holds_pixels or bool(pixels and pixels.span)
            scaling = _scaling_layers(x, are_pixels, are_images)
            model = self._model(scaling, architecture, classes, targets, x.shape[1:])
            encoder = self._encoder(some, classes, scales_inputs=not scaling)
            return Pipeline._of(replace(encoder, pixels=pixels), model)

        pipeline, notes = fit_pipeline(rows), []
        if format and (pixels := pipeline._encoder.pixels):
            channels, height, width = pipeline.model.input_shape
            colours = "greyscale" if channels == 1 else "colour"
            notes = [
                f"Images are read in {colours} at {height}x{width}; --image-size sets the size.",
                *image_files.describe(pixels),
            ]
        if tested := pipeline._decoded(test) if test else None:
            pipeline._encode(tested)  # a fault in it must show before the training, not after
        return Training(
            pipeline,
            rows,
            pipeline._decoded(held_out) if held_out else None,
            *self._length(len(rows.x)),
            architecture.name,
            fit_pipeline,
            checked_augmentations(self.augment, learner_of(pipeline.model).network.objective()),
            notes,
            test=tested,
            as_format_1=self.as_format_1,
        )

    def _encoder(
        self, rows: Part, classes: tuple[Any, ...] | None, scales_inputs: bool
    ) -> ArrayEncoder:
        x = as_rows(rows.x)
        fit = Scaling.fit_bounded if x.ndim == 2 and not self.as_format_1 else Scaling.fit
        target_scaling = None if classes else Scaling.fit(real_targets(rows.targets))
        return ArrayEncoder(fit(x) if scales_inputs else None, classes, target_scaling)

    def _model(
        self,
        scaling: list[nn.Layer],
        architecture: Architecture,
        classes: tuple[Any, ...] | None,
        targets: int,
        shape: RowShape,
    ) -> Model:
        return Model(
            [*scaling, *architecture.layers(shape, len(classes) if classes else targets)],
            shape,
            loss="cross_entropy" if classes else "mse",
            optimizer=optim.Adam(self._rate()),
            device=self.device,
            precision=self.precision,
            seed=self.seed,
            threads=self.threads,
        )

    def _architecture(self) -> Architecture | None:
        if self.model is None:
            return None
        is_file = is_network_file(self.model)
        return read_architecture(self.model) if is_file else preset(str(self.model))

    def _rate(self) -> float | optim.Schedule:
        lr = _USUAL_RATE if self.lr is None else checks.number("lr", self.lr, low=0)
        if self.schedule is None or checks.choice("schedule", self.schedule, SCHEDULES) == "cosine":
            return optim.Cosine(lr)
        return lr if self.schedule == "constant" else optim.Plateau(lr, 0.5, patience=2)

    def _length(self, rows: int) -> tuple[int, int]:
        """(epochs, batch size). A small data set gets small batches and many epochs."""
        batch_size = min(128, max(16, 1 << (rows // 64).bit_length()))
        if self.batch_size is not None:
            batch_size = checks.integer("batch_size", self.batch_size)
        if self.epochs is not None:
            return checks.integer("epochs", self.epochs), batch_size
        return min(200, max(10, round(_USUAL_STEPS / math.ceil(rows / batch_size)))), batch_size


def _lacks_ids(architecture: Architecture, reason: str) -> InputError:
    return InputError(
        f"{architecture.name} has an Embedding, which takes ids, but {reason}; "
        "give it arrays of whole numbers, such as x and y in an .npz file"
    )


def _classes(part: Part | Images, task: str | None) -> tuple[Any, ...] | None:
    """None for regression."""
    if (task or guess_task(part.targets)) == "classification":
        return find_classes(part.targets)
    real_targets(part.targets)
    return None


def _refuse_outlying_targets(part: Part | Images) -> None:
    """Only where the rows can be taken as a table, whose options settle it."""
    if isinstance(part, Part) and part.x.ndim <= 2 and part.targets.size == len(part.x):
        y = real_targets(part.targets)[:, 0]
        for row in outlying_targets(y)[:1].tolist():
            value = number_text(float(y[row]))
            raise InputError(
                f"y[{row}] is {value}, so far from the other targets that it would outweigh them "
                f"all. Correct it, or pass missing={value} to leave such rows out, or "
                f"not_missing={value} if it is right"
            )


def _training_rows(
    part: Part | Images,
    architecture: Architecture | None,
    size: tuple[int, int] | None,
    as_format_1: bool,
) -> tuple[Part, PixelFormat | None]:
    if isinstance(part, Images):
        return image_inputs.decoded_for_training(
            part.with_targets(), architecture, size, as_format_1
        )
    arrays.require_finite(part.name, part.x)
    return part, None


def _arranged(
    part: Part, architecture: Architecture, size: tuple[int, int] | None, are_images: bool
) -> Part:
    """Arrays in the shape that the model will take. They are never resized."""
    shape: RowShape = as_rows(part.x).shape[1:]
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
        return [nn.Normalize(0, WHITE)]
    if x.dtype == np.uint8:
        return [nn.Normalize(0, largest_bytes(x))]
    return [image_inputs.to_unit_range(x)] if are_images and x.ndim == 4 else []
