from pathlib import Path
from typing import Annotated

import typer

from hotloop._cli.common_options import ModelArgument
from hotloop._cli.output import say
from hotloop._errors import FileError, InputError
from hotloop._files import check_destinations
from hotloop._pipeline.export import RAW_NEEDS_A_TABLE
from hotloop._pipeline.pipeline import Pipeline, load


def export(
    model: ModelArgument,
    file: Annotated[Path, typer.Argument(help="The .onnx file to write.")],
    raw: Annotated[
        bool, typer.Option("--raw", help="Take a table's own columns, each as a named input.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace FILE even if it is not an ONNX file.")
    ] = False,
) -> None:
    """Write a model as an ONNX file, for any number of rows."""
    check_destinations({"FILE": file}, [model])
    if file.suffix.lower() != ".onnx":
        raise FileError(f"cannot write {file}: a model is exported to an .onnx file")
    loaded = load(model, "cpu")
    if isinstance(loaded, Pipeline):
        loaded.export_onnx(file, raw=raw, overwrite=overwrite)
    elif raw:
        raise InputError(RAW_NEEDS_A_TABLE)
    else:
        loaded.export_onnx(file, overwrite=overwrite)
    say(f"Exported to {file}.")
    if raw:
        say("It takes the table's columns by their names, which its metadata lists.")
    elif isinstance(loaded, Pipeline) and loaded.columns:
        say("It takes the encoded columns that its metadata lists. --raw takes the table's own.")
