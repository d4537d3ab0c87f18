"""A model for other libraries."""

from typing import Any

import numpy as np

from hotloop._exchange import to_onnx
from hotloop._files import PathLike
from hotloop._model.overwriting import check_onnx_target
from hotloop._model.snapshot import Snapshot


def write_onnx(path: PathLike, state: Snapshot, overwrite: bool) -> None:
    check_onnx_target(path, overwrite)
    network, learned = state.network, state.learned
    assert learned is not None
    to_onnx.file_of(network.forward[False], learned.weights, network.has_several_inputs).write(path)


def torch_module(state: Snapshot) -> Any:
    from hotloop._exchange.to_torch import module_of

    network, learned = state.network, state.learned
    assert learned is not None
    usual = np.dtype(np.float64 if state.precision == "float64" else np.float32)
    real = next((weight.dtype for weight in learned.weights.values()), usual)
    parts = network.tree, network.forward, network.weights
    return module_of(*parts, learned.weights, state.frozen, real)
