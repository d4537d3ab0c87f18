from pathlib import Path
from typing import Annotated

import typer

from hotloop._cli.common_options import ModelArgument
from hotloop._cli.output import say
from hotloop._errors import FileError
from hotloop._files import check_destinations
from hotloop._pipeline.pipeline import Pipeline, load


def export(
    model: ModelArgument,
    file: Annotated[Path, typer.Argument(help="The .onnx file to write.")],
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace FILE even if it is not an ONNX file.")
    ] = False,
) -> None:
    """Write a model as an ONNX file, for any number of rows."""
    check_destinations({"FILE": file}, [model])
    if file.suffix.lower() != ".onnx":
        raise FileError(f"cannot write {file}: a model is exported to an .onnx file")
    loaded = load(model, "cpu")
    loaded.export_onnx(file, overwrite=overwrite)
    say(f"Exported to {file}.")
    if isinstance(loaded, Pipeline) and loaded.columns:
        say("It takes the encoded columns, which its metadata lists, and not the table's own.")
