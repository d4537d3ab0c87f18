"""Every decision between arrays or small images and a network that trains from scratch."""

from dataclasses import replace
from typing import Any

import numpy as np

from hotloop import nn
from hotloop._data.dataset import Dataset, Part, as_rows
from hotloop._errors import InputError
from hotloop._images.encode import files, inputs
from hotloop._images.encode.pixels import Pixels
from hotloop._images.read.images import Images
from hotloop._images.read.pixel_format import WHITE, PixelFormat
from hotloop._images.train import defaults
from hotloop._model import arrays
from hotloop._model.arrays import Array
from hotloop._model.comparison import RowShape
from hotloop._pipeline.architecture import Architecture, lacks_ids
from hotloop._pipeline.encoder import largest_bytes
from hotloop._pipeline.holdout import split_dataset
from hotloop._pipeline.image_steps import augmentations, decoded, labels_of, reading_notes
from hotloop._pipeline.network_recipe import USUAL, Classes, NetworkRecipe, output_count
from hotloop._pipeline.pipeline import Pipeline
from hotloop._pipeline.presets import preset
from hotloop._pipeline.training import Training

_STEPS_THAT_GAIN = 1000  # from augmentation, which slows a shorter run down


def prepare_from_scratch(
    recipe: NetworkRecipe,
    dataset: Dataset[Part | Images],
    classes: Classes,
    named: Architecture | None,
    picture_shape: RowShape | None,
    validation: Any,
    on_gpu: bool,
    is_plain: bool,
) -> Training:
    """If it `is_plain`, as in a sweep, a default network trains just as one that is named.

    `picture_shape` is that of arrays that look like images.
    """
    if named and named.takes_ids and isinstance(dataset.main, Images):
        raise lacks_ids(named, "image files are scaled")
    whole, format = training_rows(dataset.main, named, recipe)
    architecture, usual = named or preset("mlp"), USUAL
    shape = None if recipe.as_format_1 else picture_shape
    shape = whole.x.shape[1:] if dataset.holds_pixels else shape
    if not named and shape:
        name, usual = defaults.from_scratch(shape, on_gpu and not is_plain)
        architecture, usual = preset(name), USUAL if is_plain else usual
    are_images = dataset.holds_pixels or architecture.takes_images or bool(recipe.augment)
    if not isinstance(dataset.main, Images):
        name, size = architecture.name, recipe.image_size
        wanted_by = "augmentation" if are_images else "an image size" * bool(size)
        wanted_by = name if architecture.takes_images else wanted_by
        whole = inputs.as_model_rows(whole, name, architecture.input_shape, size, wanted_by)
    rows, held_out, test = split_dataset(
        dataset, whole, validation, recipe.seed, bool(classes), recipe.as_format_1
    )
    epochs, batch_size, warmup = recipe.length(len(rows.x), usual)
    optimizer = recipe.optimizer(usual, warmup)

    def fit_pipeline(some: Part) -> Pipeline:
        x, pixels, scaling = as_rows(some.x), None, []
        if not architecture.takes_ids:
            pixels = Pixels.of(x, format, are_images, may_stretch=not recipe.as_format_1)
            are_pixels = dataset.holds_pixels or bool(pixels and pixels.span)
            scaling = _scaling_layers(x, are_pixels, are_images)
        layers = [*scaling, *architecture.layers(x.shape[1:], output_count(some, classes))]
        encoder = recipe.encoder(some, classes, not (scaling or architecture.takes_ids))
        model = recipe.model(layers, x.shape[1:], classes, optimizer)
        return Pipeline._of(replace(encoder, pixels=pixels), model)

    pipeline, augment = fit_pipeline(rows), recipe.augment
    is_long = not recipe.epochs or epochs * len(rows.x) >= _STEPS_THAT_GAIN * batch_size
    if augment is None and usual != USUAL and is_long:
        augment = defaults.fitting_augmentations(rows.x, labels_of(pipeline, rows), False)
    return Training(
        pipeline,
        rows,
        decoded(pipeline, held_out),
        epochs,
        batch_size,
        architecture.name,
        fit_pipeline,
        augmentations(pipeline, rows, augment),
        reading_notes(pipeline) if format else [],
        test=decoded(pipeline, test),
        as_format_1=recipe.as_format_1,
    )


def training_rows(
    part: Part | Images, architecture: Architecture | None, recipe: NetworkRecipe
) -> tuple[Part, PixelFormat | None]:
    if not isinstance(part, Images):
        arrays.require_finite(part.name, part.x)
        return part, None
    images, size = part.with_targets(), recipe.image_size
    if not (architecture and (stated := architecture.input_shape)):
        return inputs.decoded_small(images, size, recipe.as_format_1)
    if len(stated) != 3 or stated[0] not in inputs.FILE_CHANNELS:
        raise InputError(
            f"{architecture.name} has the input_shape {list(stated)}, but image files need "
            "[1, height, width] or [3, height, width]"
        )
    shape = (stated[0], *(size or stated[1:]))
    return files.decode_for_training(images, shape, recipe.as_format_1)


def _scaling_layers(x: Array, are_pixels: bool, are_images: bool) -> list[nn.Layer]:
    """The model's first layer, or none where it is the encoder that scales."""
    if are_pixels:
        return [nn.Normalize(0, WHITE)]
    if x.dtype == np.uint8:
        return [nn.Normalize(0, largest_bytes(x))]
    return [inputs.to_unit_range(x)] if are_images and x.ndim == 4 else []
