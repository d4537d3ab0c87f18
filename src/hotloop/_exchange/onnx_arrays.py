"""Values of an ONNX file with NumPy's operators, in float64 and int64, for the hash grid."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hotloop._exchange.onnx_file import OnnxFile
from hotloop._graph.grid import ArrayLibrary


def _operator(kind: str, reflected: bool = False) -> Callable[["Array", Any], "Array"]:
    def apply(self: "Array", other: Any) -> "Array":
        names = [self.name, self.like(other).name][:: -1 if reflected else 1]
        return Array(self.file, self.file.node(kind, *names), self.dtype)

    return apply


@dataclass(frozen=True)
class Array:
    file: OnnxFile
    name: str
    dtype: DTypeLike  # of the numbers that go with it

    __add__, __sub__, __rsub__ = _operator("Add"), _operator("Sub"), _operator("Sub", True)
    __mul__, __floordiv__, __mod__ = _operator("Mul"), _operator("Div"), _operator("Mod")
    __ge__, __le__ = _operator("GreaterOrEqual"), _operator("LessOrEqual")

    def like(self, value: Any) -> "Array":
        if isinstance(value, Array):
            return value
        return Array(self.file, self.file.constant(value, self.dtype), self.dtype)

    def astype(self, dtype: DTypeLike) -> "Array":
        return Array(self.file, self.file.cast(self.name, dtype), dtype)

    def taken(self, indices: Any, axis: int = 0) -> "Array":
        name = indices.name if isinstance(indices, Array) else self.file.integers(indices)
        return Array(self.file, self.file.node("Gather", self.name, name, axis=axis), self.dtype)


@dataclass(frozen=True)
class _Xor:
    """Of 32 bits. The file's operator set has none, so it looks up a byte at a time."""

    table: Array

    def __call__(self, a: Array, b: Array) -> Array:
        low, *higher = (
            self.table.taken(a // unit % 256 * 256 + b // unit % 256) * unit
            for unit in (1, 2**8, 2**16, 2**24)
        )
        return sum(higher, low)


def library_for(file: OnnxFile) -> ArrayLibrary:
    def constant(values: Any) -> Array:
        return Array(file, file.constant(values, values.dtype), values.dtype)

    def where(condition: Array, a: Any, b: Any) -> Array:
        model = next((each for each in (a, b) if isinstance(each, Array)), condition)
        names = condition.name, model.like(a).name, model.like(b).name
        return Array(file, file.node("Where", *names), model.dtype)

    def floor(x: Array) -> Array:
        return Array(file, file.node("Floor", x.name), x.dtype)

    byte = np.arange(256, dtype=np.int64)
    xor = _Xor(constant((byte[:, None] ^ byte).ravel()))
    return ArrayLibrary(constant, floor, lambda x: x.astype(np.int64), where, xor)
