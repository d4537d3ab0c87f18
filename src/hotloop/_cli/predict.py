import csv
import io
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from hotloop._cli.output import (
    DeviceOption,
    JsonOption,
    check_destination,
    metrics_text,
    print_json,
    say,
)
from hotloop._data.dataset import Part
from hotloop._data.reading import read_dataset
from hotloop._errors import FileError
from hotloop._files import write_atomically
from hotloop._model import arrays
from hotloop._model.arrays import Array
from hotloop._model.model import Model
from hotloop._pipeline.pipeline import Pipeline, as_rows, load
from hotloop.losses._loss import ClassifierLoss

ModelArgument = Annotated[Path, typer.Argument(help="A saved model.")]
DataArgument = Annotated[
    Path,
    typer.Argument(
        help="An .npz, .npy or IDX file, or a folder of IDX files. Its test part, if it has one."
    ),
]
# What a spreadsheet would run: text that starts like a formula, and is not just a number.
_FORMULA = re.compile(r"(?![-+][0-9.]*\Z)[-+=@\t\r]")


def predict(
    model: ModelArgument,
    data: DataArgument,
    out: Annotated[
        Path | None,
        typer.Option(help="Write CSV, or an .npy array of the predictions alone, here."),
    ] = None,
    device: DeviceOption = "auto",
) -> None:
    """Write a CSV row for each row of the data: its prediction, and each class's probability."""
    if out:
        check_destination(out, model, data)
        if out.suffix.lower() not in ("", ".csv", ".txt", ".npy"):
            raise FileError(f"cannot write {out}: predictions go to a .csv or an .npy file")
    loaded, part = load(model, device), _read(data, is_scored=False)
    predictions, probabilities = _predictions(loaded, part.x)
    if out and out.suffix.lower() == ".npy":
        array_file = io.BytesIO()
        np.save(array_file, predictions)
        write_atomically(out, array_file.getvalue())
    elif out:
        text_file = io.StringIO()
        _write_csv(text_file, predictions, probabilities)
        write_atomically(out, text_file.getvalue().encode())
    else:
        _write_csv(sys.stdout, predictions, probabilities)
    if out:
        say(f"Wrote {len(predictions):,} predictions to {out}.")


def evaluate(
    model: ModelArgument,
    data: DataArgument,
    device: DeviceOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Score a model on data with known targets."""
    loaded, part = load(model, device), _read(data, is_scored=True)
    metrics = loaded.evaluate(as_rows(part.x), part.targets)
    if as_json:
        print_json(metrics)
    else:
        print(f"{len(part.x):,} rows: {metrics_text(metrics)}")


def _read(path: Path, is_scored: bool) -> Part:
    dataset = read_dataset(path)
    part = dataset.to_score if is_scored else dataset.to_predict
    if part is not dataset.main:
        say(f"Using {part.name}")
    return part


def _predictions(loaded: Model | Pipeline, x: Array) -> tuple[Array, dict[Any, Array]]:
    """The answers, and each class's probabilities."""
    x = as_rows(x)
    if isinstance(loaded, Pipeline):
        if loaded.classes is None:
            return loaded.predict(x), {}
        labels, probabilities = loaded._classify(x)
        return labels, dict(zip(loaded.classes, probabilities.T, strict=True))
    arrays.require_finite("the data", x)
    if not isinstance(loaded.loss, ClassifierLoss):
        return loaded.predict(x), {}
    classes, probabilities = loaded._classify(x)
    probabilities = probabilities.reshape(len(x), -1)
    first_class = 1 if probabilities.shape[1] == 1 else 0
    return classes, dict(enumerate(probabilities.T, first_class))


def _write_csv(file: Any, predictions: Array, probabilities: dict[Any, Array]) -> None:
    answers = list(predictions.reshape(len(predictions), -1).T)
    names = (
        ["prediction"] if len(answers) == 1 else [f"prediction_{i}" for i in range(len(answers))]
    )
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow([*names, *(f"probability_{label}" for label in probabilities)])
    writer.writerows(zip(*map(_cells, (*answers, *probabilities.values())), strict=True))


def _cells(column: Array) -> list[str]:
    cells: list[str] = column.astype(str).tolist()
    if column.dtype.kind != "U":
        return cells
    return [f"'{cell}" if _FORMULA.match(cell) else cell for cell in cells]
