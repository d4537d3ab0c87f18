import re
from pathlib import Path
from typing import Annotated

import typer

from hotloop._cli.common_options import ModelArgument
from hotloop._cli.output import say
from hotloop._errors import FileError
from hotloop._files import check_destinations, require_kind
from hotloop._pipeline.pipeline import Pipeline, load

# Protocol Buffers: the IR version, and then the tag of another of a model's fields.
_ONNX_START = re.compile(rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]")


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
    if not overwrite:
        require_kind(file, _ONNX_START, "an ONNX file")
    loaded = load(model, "cpu")
    loaded.export_onnx(file)
    say(f"Exported to {file}.")
    if isinstance(loaded, Pipeline) and loaded.columns:
        say("It takes the encoded columns, which its metadata lists, and not the table's own.")
