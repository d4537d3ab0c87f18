"""`Pipeline`: a model with the encoder that lets it take raw data."""

import math
import os
from typing import Any, Self, final

import numpy as np

from hotloop._data.dataset import Dataset, Part
from hotloop._data.reading import read_dataset
from hotloop._errors import InputError
from hotloop._files import PathLike
from hotloop._model import arrays, snapshot
from hotloop._model.arrays import Array
from hotloop._model.inference import regression_scores
from hotloop._model.model import Model
from hotloop._model.training import History
from hotloop._pipeline.encoder import ArrayEncoder, real_targets


@final
class Pipeline:
    """What `hotloop.train` and the command line make. It answers in the user's labels and units.

    Data is a path or an array of inputs; for `evaluate`, a path or inputs with targets. Of a data
    set with its own test part, that part is used.
    """

    model: Model
    history: History | None  # of the training that made it; None once loaded from a file
    validation: dict[str, float] | None  # likewise: `evaluate` on the validation rows
    _encoder: ArrayEncoder

    def __init__(self) -> None:
        raise TypeError("a Pipeline comes from hotloop.train or hotloop.load")

    @classmethod
    def _of(cls, encoder: ArrayEncoder, model: Model) -> Self:
        pipeline = cls.__new__(cls)
        pipeline._encoder, pipeline.model = encoder, model
        pipeline.history = pipeline.validation = None
        return pipeline

    def __repr__(self) -> str:
        return f"<Pipeline for {self.task}, around {self.model!r}>"

    @property
    def task(self) -> str:
        """Either "classification" or "regression"."""
        return "classification" if self._encoder.classes else "regression"

    @property
    def classes(self) -> list[Any] | None:
        """The labels, in the order of `predict_proba`'s columns. None for regression."""
        return list(self._encoder.classes) if self._encoder.classes else None

    def predict(self, data: Any) -> Array:
        """A label for each row, or the target in its own units: (rows,), or (rows, targets)."""
        x = self._inputs(_inputs_of(data))
        if self._encoder.target_scaling is None:
            return np.asarray(np.array(self.classes)[self.model.predict_classes(x)])
        values = self._encoder.target_scaling.undo(self.model.predict(x))
        return values[:, 0] if values.shape[1] == 1 else values

    def predict_proba(self, data: Any) -> Array:
        """(rows, classes)"""
        return self.model.predict_proba(self._inputs(_inputs_of(data)))

    def _classify(self, x: Array) -> tuple[Array, Array]:
        """The labels and the probabilities, from one pass."""
        numbers, probabilities = self.model._classify(self._inputs(x))
        return np.array(self.classes)[numbers], probabilities

    def evaluate(self, data: Any, y: Any = None) -> dict[str, float]:
        """As `Model.evaluate`, with a regression's scores in the target's own units."""
        return self._evaluate(as_dataset(data if y is None else (data, y)).to_score)

    def _evaluate(self, part: Part) -> dict[str, float]:
        x, y = self._encode(part)
        if self._encoder.target_scaling is None:
            return self.model.evaluate(x, y)
        predictions = self._encoder.target_scaling.undo(self.model.predict(x))
        scores = regression_scores(predictions, real_targets(part.targets))
        return {"loss": scores["rmse"] ** 2, **scores}

    def to(self, device: str) -> Self:
        self.model.to(device)
        return self

    def save(self, path: PathLike) -> None:
        """Write the model and the encoder to one safetensors file, atomically."""
        snapshot.write(path, self.model._snapshot(), self._encoder.describe())

    def _encode(self, part: Part) -> tuple[Array, Array]:
        return self._inputs(part), self._encoder.targets(part.targets, self.model._real)

    def _inputs(self, data: Part | Array) -> Array:
        name, x = (data.name, data.x) if isinstance(data, Part) else ("x", data)
        shape = self.model.input_shape
        if shape == (1,):
            x = as_rows(x)
        if x.ndim == 2 and x.shape[1] == math.prod(shape):  # flattened images
            x = x.reshape(len(x), *shape)
        arrays.check_input_shape(name, x.shape, self.model._engine.network)
        arrays.require_finite(name, x)
        return self._encoder.inputs(x, self.model._real)


def as_rows(x: Array) -> Array:
    """A list of numbers is a column: one feature a row."""
    return x[:, None] if x.ndim == 1 else x


def as_dataset(data: Any, name: str = "the data") -> Dataset:
    if isinstance(data, str | os.PathLike):
        return read_dataset(data)
    if isinstance(data, tuple) and len(data) == 2:
        try:
            y = np.asarray(data[1])
        except ValueError as error:
            raise InputError(f"y is not an array: {error}") from error
        return Dataset(Part(name, arrays.numeric("x", data[0]), y))
    raise InputError(f"{name} must be a path or a pair (x, y), not {type(data).__name__}")


def _inputs_of(data: Any) -> Part | Array:
    if isinstance(data, str | os.PathLike):
        return read_dataset(data).to_predict
    return arrays.numeric("x", data)


def load(path: PathLike, device: str = "auto", *, threads: int | None = None) -> Any:
    """Open a saved `Model` or `Pipeline`, whichever it is, on any device."""
    state, description = snapshot.read(path)
    if description is None:
        return Model._restore(state, device, threads)
    with snapshot.damage_reported(path):
        sizes = map(math.prod, (state.network.input_shape, state.network.output_shape))
        encoder = ArrayEncoder.restore(description, *sizes)
    return Pipeline._of(encoder, Model._restore(state, device, threads))
