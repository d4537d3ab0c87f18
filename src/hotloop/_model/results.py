"""The arrays that a caller passes as `out`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hotloop._backends.host import shared_array
from hotloop._backends.memory import Buffer
from hotloop._backends.tasks import DLPACK_CPU
from hotloop._backends.view import View
from hotloop._errors import InputError
from hotloop._model import device_arrays
from hotloop._model.arrays import Array, Examples
from hotloop._model.engine import Engine


def checked_results(
    engine: Engine, outs: Sequence[Any], shapes: Sequence[tuple[int, ...]], inputs: Examples
) -> list[Array | Buffer]:
    results = [device_arrays.results(engine, out) or _on_host(out) for out in outs]
    real = engine.backend.real
    for index, (each, shape) in enumerate(zip(results, shapes, strict=True)):
        if not isinstance(each, Buffer | np.ndarray):
            kind = type(each).__name__
            raise InputError(
                f"out must be a NumPy array or an array on the model's device, not {kind}"
            )
        if each.shape != shape or each.dtype != real:
            raise InputError(
                f"out is {each.dtype} of shape {each.shape}, but must be {real} of shape {shape}"
            )
        if problem := unwritable(each, [*inputs.sources.values(), *results[:index]]):
            raise InputError(problem)
    return results


def _on_host(out: Any) -> Any:
    """A `Matrix` on the CPU, or the like, is written where it lies."""
    is_on_host = hasattr(out, "__dlpack_device__") and out.__dlpack_device__()[0] == DLPACK_CPU
    return shared_array(out) if is_on_host else out


def unwritable(out: Array | Buffer | View, others: Sequence[Any]) -> str | None:
    """Why, if it is read-only or may overlap another. Arrays on a device are contiguous."""
    is_on_host = isinstance(out, np.ndarray)
    if not (out.flags.writeable if is_on_host else getattr(out, "is_writable", True)):  # type: ignore[union-attr]
        return "out is read-only"
    for other in others:
        if isinstance(other, np.ndarray) != is_on_host:
            continue
        if (
            np.may_share_memory(out, other)
            if isinstance(out, np.ndarray)
            else -out.nbytes < out.address - other.address < other.nbytes
        ):
            return "out overlaps x" + ", or itself" * (len(others) > 1)
    return None
