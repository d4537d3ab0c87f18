"""Runs of elements with no padding after them: whole vectors, and then a masked one."""

from collections.abc import Iterator
from dataclasses import dataclass

from hotloop._backends.cpu.code import INT32, Code, Pointer, Value
from hotloop._backends.cpu.gemm import transposed
from hotloop._backends.cpu.machine import CACHE_LINE
from hotloop._backends.view import View

_STREAMED_BYTES = 32 << 20  # a result this large would not stay in the caches anyway


@dataclass(frozen=True)
class Lanes:
    """One vector of a run."""

    first: Value
    mask: Value | None

    def load(self, run: Pointer) -> Value:
        if self.mask is None:
            return run.vector(self.first)
        return (run + self.first).masked_vector(self.mask)

    def store(self, run: Pointer, value: Value, streams: bool = False) -> None:
        if self.mask is not None:
            (run + self.first).store_masked(value, self.mask)
        elif streams:
            (run + self.first).store_streaming(value)
        else:
            run[self.first] = value

    def within(self, mask: Value) -> Value:
        return mask if self.mask is None else mask & self.mask


def first_lanes(code: Code, count: Value) -> Value:
    return code.columns(code.integer(0)) < count.cast("trunc", INT32)


def each_vector(code: Code, count: Value, start: Value | int = 0) -> Iterator[Lanes]:
    """Yields twice, so the caller's code is emitted twice."""
    whole = count // code.lanes * code.lanes
    with code.loop(start, whole, code.lanes) as first:
        yield Lanes(first, None)
    with code.when(whole < count):
        yield Lanes(whole, first_lanes(code, count - whole))


def suits_streaming(out: View, run_length: int) -> bool:
    """An ordinary store first reads its cache line. Streaming a part of a line is slower still."""
    has_whole_lines = (out.address | run_length * out.dtype.itemsize) % CACHE_LINE == 0
    return has_whole_lines and out.nbytes >= _STREAMED_BYTES


def transpose_block(
    code: Code,
    source: Pointer,
    source_stride: Value,
    out: Pointer,
    out_stride: Value | int,
    rows: Value,
    columns: Value,
) -> None:
    """`source` has so many rows and columns. Squares go through the registers, then the edges."""
    lanes = code.lanes
    whole_rows, whole_columns = rows // lanes * lanes, columns // lanes * lanes
    with code.loop(0, whole_columns, lanes) as column, code.loop(0, whole_rows, lanes) as row:
        square = [source.vector((row + index) * source_stride + column) for index in range(lanes)]
        for index, vector in enumerate(transposed(square)):
            out[(column + index) * out_stride + row] = vector
    with code.loop(0, columns) as column:
        first_row = code.where(column < whole_columns, whole_rows, 0)
        with code.loop(first_row, rows) as row:
            out[column * out_stride + row] = source[row * source_stride + column]
