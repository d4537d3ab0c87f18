"""The arrays of one call: on which device, of what type, and in what form the result goes back."""

from typing import Any

import numpy as np

from hotloop._backends.selection import full_name
from hotloop._backends.view import View
from hotloop._errors import InputError
from hotloop._foreign_arrays import require_shareable
from hotloop._matrix import compute, transfer
from hotloop._matrix.matrix import Matrix, values_of
from hotloop._matrix.queue import Queue, queue_for, refuse_while_recording
from hotloop._matrix.transfer import Placed, Values
from hotloop._model import arrays


class Operands:
    """Host arrays join the others on their device. Only float32 and float64 fix the type."""

    def __init__(self, device: str, out: Any = None, **given: Any) -> None:
        if out is not None:
            require_shareable(out)
            given["out"] = out
        self._values = {name: values_of(name, array) for name, array in given.items()}
        places = {name: v.queue for name, v in self._values.items() if isinstance(v, Placed)}
        if len(places) < len(given):
            refuse_while_recording("an operation on host arrays")
        self.queue, self._is_for_host = _common_queue(places, device), not places
        typed = {name: v for name, v in self._values.items() if hasattr(given[name], "dtype")}
        self.dtype = _common_type(typed)
        self._given_out = out
        self.out = None if out is None else self._out_view(out)

    def __getitem__(self, name: str) -> View:
        values = self._values[name]
        if isinstance(values, Placed):
            if values.view.dtype == self.dtype:
                return values.view
        elif self.queue.is_host:
            is_usable = values.dtype == self.dtype and values.flags.aligned
            return self.queue.borrow(values if is_usable else arrays.contiguous(values, self.dtype))
        return transfer.copied(values, self.queue, self.dtype)

    def _out_view(self, out: Any) -> View:
        values = self._values["out"]
        if not isinstance(values, Placed) and not isinstance(out, np.ndarray):
            kind = type(out).__name__
            raise InputError(f"out must be a Matrix, a NumPy array or a GPU array, not {kind}")
        dtype = values.view.dtype if isinstance(values, Placed) else values.dtype
        if dtype != self.dtype or (isinstance(out, np.ndarray) and out.dtype != dtype):
            raise InputError(f"out is {out.dtype}, but the result is {self.dtype}")
        if isinstance(values, Placed):
            return values.view
        if self.queue.is_host:
            return self.queue.borrow(values)
        compute.require_writable(View.of_array(values), "out")
        return self.queue.empty(values.shape, dtype)

    def result(self, view: View) -> Any:
        """`view` is `out`, or else is new."""
        if self._given_out is not None:
            if isinstance(self._given_out, np.ndarray) and not self.queue.is_host:
                self._given_out[...] = transfer.to_host(self.queue, view)
            return self._given_out
        if not self._is_for_host:
            return Matrix._of(self.queue, view)
        return np.asarray(view) if self.queue.is_host else transfer.to_host(self.queue, view)


def _common_queue(places: dict[str, Queue], device: str) -> Queue:
    if not places:
        return queue_for(device)
    (first, queue), *others = places.items()
    for name, other in others:
        if other is not queue:
            raise InputError(f"{first} is on {queue.name}, and {name} on {other.name}")
    if device != "auto" and full_name(device) != queue.name:
        raise InputError(f"{first} is on {queue.name}, but device is {device!r}")
    return queue


def _common_type(values: dict[str, Values]) -> np.dtype[Any]:
    types = {transfer.float_type(each): name for name, each in reversed(values.items())}
    if transfer.FLOAT32 in types and transfer.FLOAT64 in types:
        single, double = types[transfer.FLOAT32], types[transfer.FLOAT64]
        raise InputError(f"{single} is float32, and {double} is float64; convert one of them")
    return transfer.FLOAT32 if transfer.FLOAT32 in types else transfer.FLOAT64
