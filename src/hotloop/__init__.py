"""Train small and mid-size neural networks on kernels compiled for the whole loop."""

from hotloop import _mistakes, losses, nn, ops, optim, random
from hotloop._backends.selection import Device, devices
from hotloop._calculus import grad, laplacian
from hotloop._errors import (
    DeviceError,
    DivergenceError,
    FileError,
    HotloopError,
    InputError,
    MissingExtraError,
    OutOfMemoryError,
)
from hotloop._graph.traced.tensor import Tensor
from hotloop._images.pretrained.models import pretrained
from hotloop._matrix.matrix import Matrix
from hotloop._matrix.queue import release_memory, synchronize
from hotloop._matrix.recording import Recording, capture
from hotloop._model.from_torch import from_torch
from hotloop._model.model import Model
from hotloop._model.scores import History
from hotloop._model.stepping import Inspection
from hotloop._model.views import Views
from hotloop._pipeline.pipeline import Pipeline, load
from hotloop._pipeline.train import train
from hotloop._sweep.result import Ensemble, SweepResult
from hotloop._sweep.sweep import sweep
from hotloop._version import __version__

__all__ = [
    "Device",
    "DeviceError",
    "DivergenceError",
    "Ensemble",
    "FileError",
    "History",
    "HotloopError",
    "InputError",
    "Inspection",
    "Matrix",
    "MissingExtraError",
    "Model",
    "OutOfMemoryError",
    "Pipeline",
    "Recording",
    "SweepResult",
    "Tensor",
    "Views",
    "__version__",
    "capture",
    "devices",
    "from_torch",
    "grad",
    "laplacian",
    "load",
    "losses",
    "nn",
    "ops",
    "optim",
    "pretrained",
    "random",
    "release_memory",
    "sweep",
    "synchronize",
    "train",
]

_mistakes.explain_attributes(__name__, History, Pipeline)
