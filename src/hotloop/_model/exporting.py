"""A model for other libraries."""

from typing import Any

from hotloop._files import PathLike
from hotloop._model.snapshot import Snapshot


def write_onnx(path: PathLike, state: Snapshot, overwrite: bool) -> None:
    raise NotImplementedError


def torch_module(state: Snapshot) -> Any:
    raise NotImplementedError
