"""What is at a path that a run is to write, and whether it may be replaced without asking."""

import enum
import re
from pathlib import Path

from hotloop import _checks as checks
from hotloop._errors import FileError
from hotloop._files import OVERWRITE, PathLike, is_vacant, require_kind
from hotloop._model import model_file

RESUME = "--resume (resume=True)"
# Protocol Buffers: the IR version, and then the tag of another of a model's fields.
_ONNX_START = re.compile(rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]")


class FileStatus(enum.Enum):
    """The values of the last three are a checkpoint's `status`."""

    NOTHING = "nothing"  # or a run without a step
    OTHER_FILE = "other file"
    MODEL = "model"
    RUNNING = "running"
    FINISHED = "finished"
    DIVERGED = "diverged"


_REFUSALS = {
    FileStatus.OTHER_FILE: "is not a hotloop model or is damaged. Choose another file",
    FileStatus.MODEL: "holds a model, but no run to resume. Choose another file",
    FileStatus.RUNNING: f"holds an unfinished run. Add {RESUME} to finish it",
    FileStatus.FINISHED: "holds a finished run. Move it",
    FileStatus.DIVERGED: (
        "holds the best epoch of a run that diverged, which cannot be resumed. Move it"
    ),
}


def identify(path: PathLike) -> FileStatus:
    if is_vacant(path):
        return FileStatus.NOTHING
    if (header := model_file.read_header(path)) is None:
        return FileStatus.OTHER_FILE
    if header.run is None or "sweep" in header.run:
        return FileStatus.MODEL
    if header.run.get("steps") == 0:
        return FileStatus.NOTHING
    ended = (FileStatus.FINISHED, FileStatus.DIVERGED)
    return next(
        (each for each in ended if each.value == header.run.get("status")), FileStatus.RUNNING
    )


def refusal(path: PathLike, existing: FileStatus) -> FileError:
    return FileError(f"{path} {_REFUSALS[existing]}, or add {OVERWRITE} to replace it")


def check_onnx_target(path: PathLike, overwrite: bool) -> None:
    if not checks.flag("overwrite", overwrite):
        require_kind(path, _ONNX_START, "an ONNX file")


def unfinished_beside(checkpoint: PathLike) -> Path:
    """Where a run is kept while `checkpoint` still holds an earlier, finished one."""
    return Path(f"{checkpoint}.unfinished")
