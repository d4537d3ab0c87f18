"""The CPU's `Launcher`: a kernel that checks the batch, and then the step."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop._backends.cpu import jit
from hotloop._backends.cpu.code import INT64, Code, Record, Variable
from hotloop._backends.cpu.kernel import Kernel
from hotloop._backends.cpu.machine import Target
from hotloop._backends.cpu.records import CHUNK
from hotloop._backends.interface import Program
from hotloop._backends.launcher import (
    BATCH_SIZE,
    DATASET_ROWS,
    DIVERGED,
    OVERFLOWED,
    ROWS,
    Launcher,
    Outcome,
    Port,
)
from hotloop._backends.records import RUN

_CHECKED = np.dtype([("values", "i8"), ("bounds", "i8"), ("width", "i8")])
_DONE = Outcome.DONE  # a member takes a tenth of a microsecond to look up


@dataclass(frozen=True)
class CheckBounds(Kernel):
    """Sets `diverged` in the record `run`, unless all of `count` arrays are within their bounds."""

    def emit(self, code: Code) -> None:
        run = Record(code, code.argument("run"), RUN)
        is_bad = Variable(code, code.boolean(False).spread(code.lanes))
        with code.loop(0, code.argument("count")) as index:
            array = Record(code, code.argument("arrays") + index * _CHECKED.itemsize, _CHECKED)
            values, width, rows = code.pointer(array["values"]), array["width"], run["rows"]
            bounds = code.pointer(array["bounds"])
            with code.loop(0, rows) as row, code.loop(0, width, code.lanes) as column:
                # Lanes past the width are zeros, and so are their bounds.
                inside = code.columns(column).cast("zext", INT64) < width
                low, high, is_whole = (
                    (bounds + (each * width + column)).masked_vector(inside) for each in range(3)
                )
                value = (values + (row * width + column)).masked_vector(inside)
                has_fraction = (is_whole > 0) & (code.intrinsic("floor", value) < value)
                is_bad.value |= has_fraction | ~((value >= low) & (value <= high))
        run["diverged"] = (is_bad.value.bits() > 0).cast("zext", INT64)


class CpuLauncher(Launcher):
    """`step_for(rows)` gives a function that runs one step."""

    checks_first = True

    def __init__(
        self,
        program: Program,
        target: Target,
        most_rows: int,
        ports: Sequence[Port],
        step_for: Callable[[int], Callable[[], None]],
    ) -> None:
        backend, self._step_for = program.backend, step_for
        buffers = [backend.allocate((most_rows, port.width), port.dtype) for port in ports]
        self.arrays = [buffer.on_host for buffer in buffers]
        addresses = {p.source: buffer.address for p, buffer in zip(ports, buffers, strict=True)}
        self._sources = [addresses.get(source, 0) for source in program.sources]
        self._initial = bytearray(RUN.itemsize)
        self._record = program.record.on_host.view(np.uint8).data
        self._words = self._record.cast("q")
        self.totals = program.history.on_host[0].data
        self._rows = 0

        self._bounds = [(port, port.bounds) for port in ports if port.bounds is not None]
        self._checked = np.array(
            [(addresses[p.source], bounds.ctypes.data, p.width) for p, bounds in self._bounds],
            _CHECKED,
        )
        if self._bounds:
            self._check = jit.function(CheckBounds(), ("run", "arrays", "count"), target)
            arguments = program.record.address, self._checked.ctypes.data, len(self._checked)
            self._chunk = backend.zeros((1,), CHUNK)
            self._arguments = struct.pack("qqq", *arguments), self._chunk.address

    def configure(self, record: NDArray[Any]) -> None:
        record["sources"][0, : len(self._sources)] = self._sources
        self._initial[:], self._rows = record.tobytes(), 0

    def launch(self, rows: int, given: Sequence[Any]) -> Outcome:
        if rows != self._rows:
            self._rows, initial = 0, memoryview(self._initial).cast("q")
            initial[ROWS] = initial[DATASET_ROWS] = initial[BATCH_SIZE] = rows
            self._step = self._step_for(rows)
            self._rows = rows
        self._record[:] = self._initial
        words = self._words
        if self._bounds:
            self._check(*self._arguments)
            if words[DIVERGED]:
                return Outcome.REFUSED
        self._step()
        if words[OVERFLOWED]:
            return Outcome.OVERFLOWED
        return Outcome.STOPPED if words[DIVERGED] else _DONE
