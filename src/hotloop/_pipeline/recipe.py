"""`train`: every decision between a data set and a trained `Pipeline`."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from hotloop import _checks as checks
from hotloop import nn, optim
from hotloop._data.dataset import Dataset, Part
from hotloop._data.reading import DIGITS
from hotloop._errors import InputError
from hotloop._graph import random
from hotloop._model import arrays
from hotloop._model.model import Model
from hotloop._model.snapshot import LARGEST_SEED
from hotloop._pipeline import encoder as encoding
from hotloop._pipeline.pipeline import Pipeline, as_dataset, as_rows
from hotloop._pipeline.presets import hidden_layers

SCHEDULES = ("cosine", "constant", "plateau")
_VALIDATION_FRACTION = 0.2
_USUAL_STEPS = 4000


def train(
    data: Any = None,
    *,
    task: str | None = None,
    model: str = "mlp",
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
    """
    recipe = Recipe(task, model, epochs, batch_size, lr, schedule, device, precision, seed)
    return recipe.prepare(data, validation).run(progress)


def fit_encoder(rows: Part, classes: tuple[Any, ...] | None) -> encoding.ArrayEncoder:
    targets = rows.targets if classes else encoding.real_targets(rows.targets)
    return encoding.ArrayEncoder.fit(as_rows(rows.x), targets, classes)


@dataclass(frozen=True)
class Training:
    """A pipeline that is about to be trained."""

    pipeline: Pipeline
    rows: Part
    held_out: Part | None
    epochs: int
    batch_size: int

    def run(self, progress: bool | None) -> Pipeline:
        pipeline = self.pipeline
        pipeline.history = pipeline.model.fit(
            *pipeline._encode(self.rows),
            epochs=self.epochs,
            batch_size=self.batch_size,
            validation=pipeline._encode(self.held_out) if self.held_out else None,
            progress=progress,
        )
        pipeline.validation = pipeline._evaluate(self.held_out) if self.held_out else None
        return pipeline


@dataclass(frozen=True)
class Recipe:
    task: str | None
    model: str
    epochs: int | None
    batch_size: int | None
    lr: float
    schedule: str
    device: str
    precision: str
    seed: int

    def prepare(self, data: Any, validation: Any) -> Training:
        layers, optimizer = hidden_layers(self.model), optim.Adam(self._rate())
        checks.integer("seed", self.seed, 0, LARGEST_SEED)
        dataset = as_dataset(DIGITS if data is None else data)
        arrays.require_finite(dataset.main.name, dataset.main.x)
        y = dataset.main.targets
        task = (
            encoding.guess_task(y)
            if self.task is None
            else checks.choice("task", self.task, encoding.TASKS)
        )
        classes = encoding.find_classes(y) if task == "classification" else None
        if classes is None:
            encoding.real_targets(y)
        rows, held_out = self._split(dataset, validation, is_stratified=classes is not None)

        x = as_rows(rows.x)
        encoder = fit_encoder(rows, classes)
        if encoder.input_scaling is None:
            layers.insert(0, nn.Normalize(0, encoding.largest_bytes(x)))
        model = Model(
            [*layers, nn.Dense(len(classes) if classes else math.prod(y.shape[1:]))],
            x.shape[1:],
            loss="cross_entropy" if classes else "mse",
            optimizer=optimizer,
            device=self.device,
            precision=self.precision,
            seed=self.seed,
        )
        return Training(Pipeline._of(encoder, model), rows, held_out, *self._length(len(x)))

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
        self, dataset: Dataset, validation: Any, is_stratified: bool
    ) -> tuple[Part, Part | None]:
        if validation is None and dataset.to_validate:
            return dataset.main, dataset.to_validate
        if validation is not None and not isinstance(validation, numbers.Real):
            other = as_dataset(validation, "the validation data")
            return dataset.main, other.to_validate or other.to_score
        fraction = (
            _VALIDATION_FRACTION
            if validation is None
            else checks.fraction("validation", validation)
        )
        whole = dataset.main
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
