import io
import re
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from hotloop._cli.common_options import DeviceOption, JsonOption, ModelArgument
from hotloop._cli.output import metrics_text, print_csv, print_json, say, write_csv
from hotloop._cli.reading_options import reads_tables
from hotloop._data.dataset import Part
from hotloop._data.images import Images
from hotloop._data.reading import read_dataset, read_several
from hotloop._errors import FileError, InputError
from hotloop._files import check_destinations, require_kind, write_atomically
from hotloop._model import arrays
from hotloop._model.arrays import Array
from hotloop._model.model import Model, classified, learner_of
from hotloop._pipeline.pipeline import NO_TABLE, Pipeline, load
from hotloop._pipeline.raw_data import as_rows
from hotloop._tables.read.options import Reading

_PREDICTIONS = re.compile(rb'\x93NUMPY|(file,)?"?prediction')
_DATA_HELP = (
    "A table; an .npz, .npy or IDX file,"
    " a folder of IDX files, CIFAR-10's binary batches, or images in "
    "a folder or zip. Its test part, if it has one."
)


@reads_tables
def predict(
    reading: Reading,
    model: ModelArgument,
    data: Annotated[list[Path], typer.Argument(help=f"{_DATA_HELP} Or any image files.")],
    out: Annotated[
        Path | None,
        typer.Option(help="Write CSV, or an .npy array of the predictions alone, here."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace --out even if it holds no predictions.")
    ] = False,
    device: DeviceOption = "auto",
) -> None:
    """Write a CSV row for each row or image: its prediction, and each class's probability."""
    if out:
        check_destinations({"--out": out}, [model, *data])
        if out.suffix.lower() not in ("", ".csv", ".txt", ".npy"):
            raise FileError(f"cannot write {out}: predictions go to a .csv or an .npy file")
        if not overwrite:
            require_kind(out, _PREDICTIONS, "a file of predictions")
    loaded = _load(model, device)
    table = loaded._table if isinstance(loaded, Pipeline) else None
    if len(data) > 1 and table:
        raise InputError("this model was trained on a table, and takes one at a time")
    part = (
        _read(loaded, data[0], reading, is_scored=False) if len(data) == 1 else read_several(data)
    )
    predictions, probabilities = _predictions(loaded, part)
    columns = {"file": np.array(part.names)} if isinstance(part, Images) else {}
    answers = predictions.reshape(len(predictions), -1).T
    names = [f"prediction_{n}" for n in (table.target_names if table else range(len(answers)))]
    columns |= dict(zip(names if len(names) > 1 else ["prediction"], answers, strict=True))
    columns |= {f"probability_{label}": each for label, each in probabilities.items()}
    if out and out.suffix.lower() == ".npy":
        array_file = io.BytesIO()
        np.save(array_file, predictions)
        write_atomically(out, array_file.getvalue())
    elif out:
        text_file = io.StringIO()
        write_csv(text_file, columns)
        write_atomically(out, text_file.getvalue().encode())
    else:
        print_csv(columns)
    if out:
        say(f"Wrote {len(predictions):,} predictions to {out}.")


@reads_tables
def evaluate(
    reading: Reading,
    model: ModelArgument,
    data: Annotated[Path, typer.Argument(help=_DATA_HELP)],
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Score a model on data with known targets."""
    loaded = _load(model, device)
    part = _read(loaded, data, reading, is_scored=True)
    if isinstance(loaded, Pipeline):
        metrics = loaded._evaluate(part)
    else:
        metrics = loaded.evaluate(_plain_rows(part), part.targets)
    if as_json:
        print_json(metrics)
    else:
        print(f"{len(part.targets):,} rows: {metrics_text(metrics)}")


def _load(path: Path, device: str) -> Any:
    loaded = load(path, device)
    if isinstance(loaded, Model):
        network = learner_of(loaded).network
        if network.has_several_inputs or network.packing is not None:
            raise InputError(
                f"{path} has several inputs or outputs, and this command is for models with one "
                "of each; open it in Python, with hotloop.load"
            )
    return loaded


def _read(loaded: Model | Pipeline, path: Path, reading: Reading, is_scored: bool) -> Part | Images:
    if isinstance(loaded, Pipeline) and loaded._table:
        rows = (loaded._to_score if is_scored else loaded._to_predict)(path, reading)
        assert isinstance(rows, Part)
        return rows
    reading.refuse(NO_TABLE)
    dataset = read_dataset(path)
    part = dataset.to_score if is_scored else dataset.to_predict
    if part is not dataset.main:
        say(f"Using {part.name}")
    return loaded._checked(part) if isinstance(loaded, Pipeline) else part


def _plain_rows(part: Part | Images) -> Array:
    """For a model without an encoder."""
    if isinstance(part, Images):
        raise InputError(
            "this model was saved from a hotloop.Model, which does not know how its images were "
            "scaled; give it arrays like those that it was trained on, in an .npz or .npy file"
        )
    return as_rows(part.x)


def _predictions(loaded: Model | Pipeline, part: Part | Images) -> tuple[Array, dict[Any, Array]]:
    """The answers, and each class's probabilities."""
    if isinstance(loaded, Pipeline):
        if loaded.classes is None:
            return loaded._predict(part), {}
        labels, probabilities = loaded._classify(part)
        return labels, dict(zip(loaded.classes, probabilities.T, strict=True))
    x = _plain_rows(part)
    arrays.require_finite("the data", x)
    if learner_of(loaded).network.classifier is None:
        return loaded.predict(x), {}
    classes, probabilities = classified(loaded, x)
    probabilities = probabilities.reshape(len(x), -1)
    first_class = 1 if probabilities.shape[1] == 1 else 0
    return classes, dict(enumerate(probabilities.T, first_class))
