"""Copies all of a model's weights between C-ordered arrays and a flat buffer, in one call."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hotloop._backends.cpu import jit
from hotloop._backends.cpu.backend import CpuBackend
from hotloop._backends.cpu.code import INT32, INT64, Code, Pointer, Record, Value, Variable
from hotloop._backends.cpu.gemm import transposed
from hotloop._backends.cpu.kernel import Kernel
from hotloop._backends.cpu.matrix.runs import each_vector, first_lanes
from hotloop._backends.cpu.matrix.threads import smaller
from hotloop._backends.cpu.records import CHUNK
from hotloop._backends.layout import Layout
from hotloop._backends.memory import Buffer
from hotloop._graph.values import Form, Parameter

_BYTES_WORTH_THREADS = 1 << 18
_RUN = 1 << 14  # values, of what lies alike on both sides
# A run, or a panel of a matrix. Offsets count values.
_ITEM = np.dtype(
    [
        ("array", "i8"),  # its number
        ("offset", "i8"),  # in that array
        ("stored", "i8"),  # an address
        ("rows", "i8"),  # the panel's outputs
        ("columns", "i8"),
        ("panel", "i8"),  # 0 for a run
        ("places", "i8"),  # the address of each column's offset in the panel, as int32
    ]
)


@dataclass(frozen=True)
class Repack(Kernel):
    """`arrays` has their addresses. It writes those if it `unpacks`, and else reads them."""

    unpacks: bool

    def emit(self, code: Code) -> None:
        claimed, one = code.pointer("claimed", INT64), code.integer(1)
        number = Variable(code, claimed.add_atomically(one))
        with code.repeat_while(lambda: number.value < code.argument("items")):
            item = Record(code, code.argument("table") + number.value * _ITEM.itemsize, _ITEM)
            array = code.pointer(code.pointer("arrays", INT64)[item["array"]]) + item["offset"]
            stored, columns = code.pointer(item["stored"]), item["columns"]
            source, result = (stored, array) if self.unpacks else (array, stored)
            with code.when(item["panel"].equals(0)):
                for lanes in each_vector(code, columns):
                    lanes.store(result, lanes.load(source))
            rows, places = item["rows"], code.pointer(item["places"], INT32)
            with code.loop(0, columns, code.lanes) as left, code.loop(0, rows, code.lanes) as top:
                sizes = smaller(rows - top, code.lanes), smaller(columns - left, code.lanes)
                self._square(
                    array + (top * columns + left), columns, stored + top, places + left, *sizes
                )
            number.value = claimed.add_atomically(one)

    def _square(
        self,
        array: Pointer,
        stride: Value,
        stored: Pointer,
        places: Pointer,
        rows: Value,
        columns: Value,
    ) -> None:
        """A partial one goes through the stack, so that a whole one needs no mask."""
        code, lanes = array.code, array.code.lanes
        is_whole = rows.equals(lanes) & columns.equals(lanes)
        spare, inside = code.stack(code.real, lanes * lanes), first_lanes(code, columns)
        square = code.pointer(code.where(is_whole, array.address, spare.address))
        step = code.where(is_whole, stride, lanes)

        def column(index: int) -> Value:
            """Those past the last repeat it."""
            return places[smaller(columns - 1, index)].cast("zext", INT64)

        if self.unpacks:
            vectors = transposed([stored.vector(column(index)) for index in range(lanes)])
            for index, vector in enumerate(vectors):
                square[index * step] = vector
            with code.when(~is_whole), code.loop(0, rows) as row:
                (array + row * stride).store_masked(spare.vector(row * lanes), inside)
            return
        with code.when(~is_whole), code.loop(0, lanes) as row:
            spare[row * lanes] = (array + row * stride).masked_vector(inside & (row < rows))
        vectors = transposed([square.vector(index * step) for index in range(lanes)])
        for index in reversed(range(lanes)):  # so that the last column is written last
            stored[column(index)] = vectors[index]


class Repacker:
    """Between `flat`, whose padding it leaves zero, and an array for each of `parameters`."""

    def __init__(
        self,
        backend: CpuBackend,
        layout: Layout,
        parameters: Sequence[Parameter],
        flat: Buffer,
        unpacks: bool,
    ) -> None:
        target, items, self._places = backend.target, [], []
        for number, parameter in enumerate(parameters):
            placement = layout.placements[parameter]
            start, size = flat.address + placement.offset * target.itemsize, parameter.size
            if parameter.form is not Form.MATRIX:
                items += [
                    (number, at, start + at * target.itemsize, 0, min(_RUN, size - at), 0, 0)
                    for at in range(0, size, _RUN)
                ]
                continue
            columns, panel = size // parameter.outputs, placement.panel
            channel, tap = np.divmod(np.arange(columns, dtype=np.int32), parameter.taps)
            self._places.append((tap * placement.channels + channel) * np.int32(panel))
            for first in range(0, parameter.outputs, panel):
                stored = start + first * placement.inputs * target.itemsize
                sizes = min(panel, parameter.outputs - first), columns, panel
                items.append(
                    (number, first * columns, stored, *sizes, self._places[-1].ctypes.data)
                )
        self._table = np.array(items, _ITEM)
        words = np.zeros(1 + len(parameters), np.int64)  # the items claimed, and the addresses
        self._words, self._packing = words.data, struct.Struct(f"{len(words)}q")
        addresses = self._table.ctypes.data, words.ctypes.data, words.ctypes.data + 8
        self._arguments = struct.pack("4q", len(items), *addresses)
        kernel = Repack(unpacks), ("items", "table", "claimed", "arrays"), target
        self._function, self._address = jit.function(*kernel), jit.kernel_address(*kernel)
        is_large = target.itemsize * sum(each.size for each in parameters) > _BYTES_WORTH_THREADS
        self._pool, self._chunk = (
            backend.foreign_pool if is_large else None,
            backend.zeros((1,), CHUNK),
        )

    def __call__(self, addresses: Sequence[int]) -> None:
        self._packing.pack_into(self._words, 0, 0, *addresses)
        if not (self._pool and self._pool(self._address, self._arguments)):
            self._function(self._arguments, self._chunk.address)
