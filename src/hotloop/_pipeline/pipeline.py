"""`Pipeline`: a model with the encoder that lets it take raw data."""

import copy
import math
from dataclasses import asdict
from typing import Any, Self, TypeVar, Unpack, final

import numpy as np

from hotloop import _checks as checks
from hotloop import losses
from hotloop._data.dataset import Part, as_rows
from hotloop._data.targets import real_targets
from hotloop._display.frames import data_frame
from hotloop._errors import InputError
from hotloop._extras import require_extra
from hotloop._files import PathLike, refuse_to_replace_data
from hotloop._images.encode.inputs import (
    arranged,
    as_pillow_image,
    decoded_for_model,
    is_lone_picture,
)
from hotloop._images.read.images import Images
from hotloop._model import arrays, model_file
from hotloop._model.access import classified, learner_of, model_of, real_of, snapshot_of, where_of
from hotloop._model.arrays import Array
from hotloop._model.inference import regression_scores
from hotloop._model.learner import Where
from hotloop._model.model import Model
from hotloop._model.model_file import Contents
from hotloop._model.overwriting import check_onnx_target
from hotloop._model.scores import History
from hotloop._model.views import Views, checked_views
from hotloop._pipeline.encoder import ArrayEncoder
from hotloop._pipeline.export import write_onnx
from hotloop._pipeline.intervals import MOST_TARGETS, Errors
from hotloop._pipeline.overview import KeptEpochs, pipeline_html
from hotloop._pipeline.raw_data import as_dataset, as_inputs
from hotloop._tables.encode.encoder import TableEncoder
from hotloop._tables.importance import importances
from hotloop._tables.read.options import Reading, ReadingOptions
from hotloop._tables.sources import part_to_predict, tables_to_score
from hotloop._tables.train.scores import balanced_accuracy, scores_of

NO_TABLE = "a model that was not trained on a table"
_OUTPUTS_AT_ONCE = 1 << 23
_Rows = TypeVar("_Rows", bound=Part | Images | Array)


@final
class Pipeline:
    """A trained model with the encoder that lets it take raw data.

    `hotloop.train` and the command line make one, and `hotloop.load` opens it; it has no
    constructor. It answers in your labels and units.

    Its methods take `data` of the kind that it was trained on: a table, a path, an array of inputs,
    a list of image files, or Pillow's images. Of a data set with its own split, the test part is
    used, or else the validation part. `reading` takes the options for reading a table that `train`
    does.

    Attributes:
        model: The network, which takes encoded inputs.
        history: That of its training, in standardised units for a regression. None once it has been
            saved and loaded.
        validation: Its scores out of fold, or on the validation or test rows. Likewise None once
            loaded.
    """

    model: Model
    history: History | None  # of the training that made it; None once loaded from a file
    validation: dict[str, float] | None  # likewise: `evaluate` on the validation or test rows
    _encoder: ArrayEncoder
    _table: TableEncoder | None  # it comes first, and makes a `Part` of a table
    _errors: tuple[Errors, ...]  # for each target of a regression that was scored
    _views: Views | None
    _baseline: str | None  # for a notebook: a trivial answer's scores, in words
    _kept: KeptEpochs | None  # likewise, to mark on the curves

    def __init__(self) -> None:
        raise TypeError("a Pipeline comes from hotloop.train or hotloop.load")

    @classmethod
    def _of(cls, encoder: ArrayEncoder, model: Model, table: TableEncoder | None = None) -> Self:
        pipeline = cls.__new__(cls)
        pipeline._encoder, pipeline.model, pipeline._table = encoder, model, table
        pipeline.history = pipeline.validation = pipeline._baseline = pipeline._kept = None
        pipeline._errors, pipeline._views = (), None
        return pipeline

    def __getstate__(self) -> dict[str, Any]:
        """The bytes of its file, so that a pickle opens in later releases too."""
        public = {key: value for key, value in vars(self).items() if not key.startswith("_")}
        del public["model"]
        return {
            "file": model_file.to_bytes(self._contents()),
            **where_of(self.model)._asdict(),
            "attributes": public | {"history": self.history and vars(self.history)},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        where = Where(state["device"], state["threads"], state["plan"])
        restored = _restored(model_file.PICKLE, model_file.from_bytes(state["file"]), where)
        vars(self).update(vars(restored) | state["attributes"])
        if history := state["attributes"]["history"]:
            self.history = History(**history)

    def __copy__(self) -> Self:
        """It shares the model."""
        copied = type(self).__new__(type(self))
        vars(copied).update(vars(self))
        return copied

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copied = memo[id(self)] = type(self).__new__(type(self))
        vars(copied).update(copy.deepcopy(vars(self), memo))
        return copied

    def __repr__(self) -> str:
        return f"<Pipeline for {self.task}, around {self.model!r}>"

    def _repr_html_(self) -> str:
        training = self.validation, self._baseline, self.history, self._kept
        return pipeline_html(
            self.task, self.classes, self._table, *training, learner_of(self.model)
        )

    def to_frame(self) -> Any:
        """A pandas DataFrame of one row, so that `pandas.concat` compares several pipelines.

        `history` and `model` have their own `to_frame`.

        Returns:
            The columns `task`, `target` (a table's target columns, or else None) and `parameters`,
            and then one for each score in `validation`, which a loaded pipeline lacks.

        Raises:
            MissingExtraError: If pandas is not installed.
        """
        row = {
            "task": self.task,
            "target": ", ".join(self._table.target_names) if self._table else None,
            "parameters": learner_of(self.model).network.parameter_count,
        }
        return data_frame([row | (self.validation or {})])

    @property
    def task(self) -> str:
        """Either "classification" or "regression"."""
        return "classification" if self._encoder.classes else "regression"

    @property
    def classes(self) -> list[Any] | None:
        """The labels, in the order of `predict_proba`'s columns. None for regression."""
        return list(self._encoder.classes) if self._encoder.classes else None

    @property
    def columns(self) -> dict[str, str] | None:
        """In words, what became of each column of the table that it was trained on."""
        return {code.name: str(code) for code in self._table.columns} if self._table else None

    @property
    def views(self) -> Views | None:
        """What its predictions and scores average, for images. It can be assigned, and is saved."""
        return self._views

    @views.setter
    def views(self, views: Views | None) -> None:
        network = learner_of(self.model).network
        self._views = None if views is None else checked_views(views, network)

    def _outputs(self, x: Array) -> Array:
        return np.asarray(self.model.predict(x, views=self._views))

    def _to_predict(self, data: Any, reading: Reading) -> Part | Images | Array:
        if self._table is None:
            reading.refuse(NO_TABLE)
            takes_files = bool(self._encoder.pixels and self._encoder.pixels.format)
            if takes_files and is_lone_picture(data, self.model.input_shape):
                data = as_pillow_image(data)
            return self._checked(as_inputs(data))
        return part_to_predict(data, self._table, reading, real_of(self.model))

    def _checked(self, data: _Rows) -> _Rows:
        """New arrays, compared with those of training."""
        if (scaling := self._encoder.input_scaling) and scaling.bounds:
            scaling.check(data.name if isinstance(data, Part) else "x", self._arranged(data))
        return data

    def _to_score(self, data: Any, reading: Reading) -> Part | Images:
        if self._table is None:
            reading.refuse(NO_TABLE)
            return self._checked(as_dataset(data).to_score)
        tables, classes = tables_to_score(data, self._table, reading), self._encoder.classes
        return self._table.rows_to_score(*tables, reading, classes, real_of(self.model))[0]

    def predict(self, data: Any, **reading: Unpack[ReadingOptions]) -> Array:
        """A label for each row, or the target in its own units: (rows,), or (rows, targets)."""
        return self._predict(self._to_predict(data, Reading.of(reading)))

    def predict_files(self, data: Any) -> dict[str, Any]:
        """As `predict` for image files, folders or archives of them, but by the files' names."""
        images = self._to_predict(data, Reading())
        if not isinstance(images, Images):
            raise InputError("predict_files takes image files; for other data, use predict")
        return dict(zip(images.names, self._predict(images).tolist(), strict=True))

    def _predict(self, data: Part | Images | Array) -> Array:
        x = self._inputs(data)
        if self._encoder.target_scaling is None:
            return np.asarray(np.array(self.classes)[self._class_numbers(x)])
        values = self._encoder.target_scaling.undo(self._outputs(x))
        return values[:, 0] if values.shape[1] == 1 else values

    def _class_numbers(self, x: Array) -> Array:
        """In blocks, since rows times classes may not fit in memory."""
        blocks = np.array_split(x, 1 + len(x) * self.model.output_shape[0] // _OUTPUTS_AT_ONCE)
        return np.concatenate(
            [self.model.predict_classes(block, views=self._views) for block in blocks]
        )

    def predict_proba(self, data: Any, **reading: Unpack[ReadingOptions]) -> Array:
        """Each row's probabilities, of shape (rows, classes), in the order of `classes`."""
        x = self._inputs(self._to_predict(data, Reading.of(reading)))
        return self.model.predict_proba(x, views=self._views)

    def predict_interval(
        self, data: Any, coverage: float = 0.9, **reading: Unpack[ReadingOptions]
    ) -> tuple[Array, Array]:
        """Lower and upper bounds, each like `predict`'s result, by conformal prediction.

        Of new rows like those of training, a share of `coverage` have their target between them.
        """
        self._require_intervals(coverage)
        return self._interval(self.predict(data, **reading), coverage)

    def _require_intervals(self, coverage: float) -> None:
        if not 0 < checks.number("coverage", coverage) < 1:
            raise InputError(f"coverage is a fraction between 0 and 1, such as 0.9, not {coverage}")
        if self.classes:
            raise InputError("intervals are for a regression; a classifier has probabilities")
        if not self._errors:
            raise InputError(
                "this model has no errors on unseen rows to make intervals from. They come with "
                f"what train returns or saves, if it had validation rows and up to {MOST_TARGETS} "
                "targets; if its run was stopped, finish that with --resume"
            )

    def _interval(self, predicted: Array, coverage: float) -> tuple[Array, Array]:
        columns = zip(self._errors, predicted.reshape(len(predicted), -1).T, strict=True)
        bounds = np.stack([errors.bounds(column, coverage) for errors, column in columns], axis=-1)
        lower, upper = bounds.reshape(2, *predicted.shape)
        return lower, upper

    def importance(
        self, data: Any, y: Any = None, **reading: Unpack[ReadingOptions]
    ) -> dict[str, float]:
        """For each column, the most first: what the error rises by when its cells are shuffled.

        The error is the cross-entropy, or the RMSE in the target's units. `data` is as for
        `evaluate`, and is best made of rows that the model was not trained on.
        """
        if self._table is None:
            raise InputError(f"importance is by a table's columns, and this is {NO_TABLE}")
        part = self._to_score(data if y is None else (data, y), Reading.of(reading))
        return self._importance(self._decoded(part))

    def _importance(self, part: Part) -> dict[str, float]:
        def error(x: Array, y: Array) -> float:
            if (scaling := self._encoder.target_scaling) is None:
                return self.model.evaluate(x, y)["loss"]
            return regression_scores(scaling.undo(self.model.predict(x)), y)["rmse"]

        assert self._table is not None
        if len(part.x) < 2:
            raise InputError(f"importance shuffles rows, and {part.name} has only one")
        y = self._targets(part) if self.classes else real_targets(part.targets)
        return importances(self._table.columns, part.x, y, error)

    def _classify(self, data: Part | Images | Array) -> tuple[Array, Array]:
        """The labels and the probabilities, from one pass."""
        numbers, probabilities = classified(self.model, self._inputs(data), self._views)
        return np.array(self.classes)[numbers], probabilities

    def evaluate(
        self, data: Any, y: Any = None, **reading: Unpack[ReadingOptions]
    ) -> dict[str, float]:
        """As `Model.evaluate`, with a regression's scores in the target's own units.

        A table's classes also get `balanced_accuracy`, and `auc` if there are two and both occur.
        """
        return self._evaluate(self._to_score(data if y is None else (data, y), Reading.of(reading)))

    def _evaluate(self, data: Part | Images) -> dict[str, float]:
        part = self._decoded(data)
        x, y = self._encode(part)
        if self._encoder.target_scaling is None:
            scores = self.model.evaluate(x, y, views=self._views)
            return scores | self._scores_by_class(x, y) if self._table else scores
        predictions = self._encoder.target_scaling.undo(self._outputs(x))
        scores = regression_scores(predictions, real_targets(part.targets))
        return {"loss": scores["rmse"] ** 2, **scores}

    def _scores_by_class(self, x: Array, y: Array) -> dict[str, float]:
        if self.model.output_shape == (2,):
            scores = scores_of(self.model.predict(x), y, None, True)
            return {name: scores[name] for name in ("balanced_accuracy", "auc") if name in scores}
        # `scores_of` would need every row's logits at once.
        return {"balanced_accuracy": balanced_accuracy(y, self._class_numbers(x) == y)}

    def to(self, device: str) -> Self:
        """Move the model to `device`, in place, and return this pipeline."""
        self.model.to(device)
        return self

    def save(self, path: PathLike) -> None:
        """Write the model and the encoder to one safetensors file, atomically.

        Raises:
            FileError: If it cannot be written, or would replace a table, an array, an archive or
                an image.
        """
        refuse_to_replace_data(path)
        model_file.write(path, self._contents())

    def export_onnx(self, path: PathLike, *, raw: bool = False, overwrite: bool = False) -> None:
        """Write an ONNX file from `encode`'s array to the probabilities, or to the target.

        With `raw`, it takes a table's own columns instead, each as an input of that name.
        """
        require_extra("onnx")
        check_onnx_target(path, overwrite)
        write_onnx(path, snapshot_of(self.model), self._encoder, self._table, raw, self._views)

    def encode(self, data: Any, **reading: Unpack[ReadingOptions]) -> Array:
        """The array that the file of `export_onnx` takes for this data."""
        x = self._arranged(self._to_predict(data, Reading.of(reading)))
        return arrays.contiguous(x, self._encoder.exported_input_type).reshape(
            len(x), *self.model.input_shape
        )

    def _contents(self) -> Contents:
        return Contents(snapshot_of(self.model), self._describe())

    def _describe(self) -> dict[str, Any]:
        errors = {"errors": list(map(asdict, self._errors))} if self._errors else {}
        if self._table is None:
            views = {"views": asdict(self._views)} if self._views else {}
            return {"type": "arrays", **self._encoder.describe(), **errors, **views}
        return {"type": "table", **self._encoder.describe(), **self._table.describe(), **errors}

    def _decoded(self, data: Part | Images) -> Part:
        """Rows with targets."""
        if isinstance(data, Part):
            return data
        images = data.with_targets()
        self._targets(images)  # a class that it has never seen need not wait for the decoding
        return decoded_for_model(images, self.model.input_shape, self._encoder.pixels)

    def _encode(self, part: Part) -> tuple[Array, Array]:
        return self._inputs(part), self._targets(part)

    def _targets(self, part: Part | Images) -> Array:
        y = part.targets
        try:
            return self._encoder.targets(y, real_of(self.model))
        except InputError as error:
            raise InputError(f"in {part.name}, {error}") from None

    def _inputs(self, data: Part | Images | Array) -> Array:
        return self._encoder.inputs(self._arranged(data), real_of(self.model))

    def _arranged(self, data: Part | Images | Array) -> Array:
        pixels, are_files = self._encoder.pixels, isinstance(data, Images)
        if isinstance(data, Images):
            data = decoded_for_model(data, self.model.input_shape, pixels)
        name, x = (data.name, data.x) if isinstance(data, Part) else ("x", data)
        shape = self.model.input_shape
        x = arranged(as_rows(x) if shape == (1,) else x, shape)
        arrays.check_input_shape(name, x.shape, shape)
        arrays.require_finite(name, x)
        if pixels and not are_files:
            pixels.check(name, x)
        return x


# A pickle names only what is public.
Pipeline.__module__ = "hotloop"


def load(path: PathLike, device: str = "auto", *, threads: int | None = None) -> Any:
    """Open a saved `Model` or `Pipeline`, whichever it is, on any device.

    The file holds no code, and none is needed. A checkpoint opens too: with patience, as its best
    epoch.

    Args:
        path: A file from `save`, from `fit(checkpoint=...)` or from the command line.
        device: As for `Model`.
        threads: As for `Model`.

    Raises:
        FileError: If the file is missing, damaged, of another kind or too new.
    """
    contents, where = model_file.read(path), Where(device, threads)
    if contents.encoder is None:
        return model_of(contents.snapshot, where)
    return _restored(path, contents, where)


def _restored(path: PathLike, contents: Contents, where: Where) -> Pipeline:
    network, description, table = contents.snapshot.network, contents.encoder or {}, None
    with model_file.damage_reported(path):
        shape, (outputs, *more) = network.input_shapes[0], network.output_shapes[0]
        if network.has_several_inputs or network.packing is not None or more:
            raise InputError("a pipeline's model has one input, and one flat output")
        encoder = ArrayEncoder.restore(description, shape, outputs)
        if encoder.classes and not isinstance(network.classifier, losses.CrossEntropy):
            raise InputError("it has classes, but its loss is not cross_entropy")
        if checks.choice("the encoder's type", description["type"], ("arrays", "table")) == "table":
            targets = 1 if encoder.classes else outputs
            table = TableEncoder.restore(description, math.prod(shape), targets)
        errors = tuple(map(Errors.restore, description.get("errors", ())))
        if errors and (encoder.classes or len(errors) != outputs):
            raise InputError("its intervals do not fit the model")
        views = None
        if "views" in description:
            views = checked_views(Views(**description["views"]), network)
    pipeline = Pipeline._of(encoder, model_of(contents.snapshot, where), table)
    pipeline._errors, pipeline._views = errors, views
    return pipeline
