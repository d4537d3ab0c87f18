"""What `train` and `sweep` share: their options, and the account of what they decided."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from hotloop._cli.output import say
from hotloop._pipeline.recipe import Training

Data = Annotated[
    Path | None,
    typer.Argument(help="An .npz file or a folder of IDX files. Default: the packaged digits."),
]
Task = Annotated[
    str | None, typer.Option(help="classification or regression. Default: from the targets.")
]
Model = Annotated[str, typer.Option(help="mlp (256, 128), or widths as in mlp:64,64,64.")]
Length = Annotated[int | None, typer.Option(help="Default: to suit the data's size.")]
Schedule = Annotated[str, typer.Option(help="cosine, constant or plateau.")]
Validation = Annotated[
    str | None,
    typer.Option(metavar="DATA|FRACTION", help="Default: the data's own held-out part, or 0.2."),
]
Precision = Annotated[str, typer.Option(help="auto, float64, float32, tf32 or bfloat16.")]


def fraction_or_path(text: str | None) -> float | Path | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        return float(text)
    return Path(text)


def announce(training: Training, data: Path | None, name: str, folds: int | None = None) -> None:
    if data is None:
        say("No data given, so using 8x8 handwritten digits (E. Alpaydin and C. Kaynak, UCI).")
    pipeline, model = training.pipeline, training.pipeline.model
    held_out = len(training.held_out.x) if training.held_out else 0
    rows = f"rows in {folds:,} folds," if folds else f"training and {held_out:,} validation rows"
    say(f"Data:  {len(training.rows.x):,} {rows} of shape {model.input_shape}")
    say(
        f"Task:  {pipeline.task}"
        + (f", {len(pipeline.classes)} classes" if pipeline.classes else "")
    )
    say(
        f"Model: {name}, {model._engine.network.parameter_count:,} parameters, "
        f"on {model.device} in {model.precision}; "
        f"epochs {training.epochs:,}, batch size {training.batch_size:,}"
    )
