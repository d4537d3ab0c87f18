"""Runs of elements with no padding after them: whole vectors, and then a masked one."""

from collections.abc import Iterator
from dataclasses import dataclass

from hotloop._backends.cpu.code import INT32, Code, Pointer, Value
from hotloop._backends.cpu.products import transposed


@dataclass(frozen=True)
class Lanes:
    """One vector of a run."""

    first: Value
    mask: Value | None

    def load(self, run: Pointer) -> Value:
        if self.mask is None:
            return run.vector(self.first)
        return (run + self.first).masked_vector(self.mask)

    def store(self, run: Pointer, value: Value) -> None:
        if self.mask is None:
            run[self.first] = value
        else:
            (run + self.first).store_masked(value, self.mask)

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


def transpose_block(
    code: Code,
    source: Pointer,
    source_stride: Value,
    out: Pointer,
    out_stride: Value | int,
    rows: Value,
    columns: Value,
) -> None:
    """`source` has so many rows and columns. Squares go through the registers, and then the rim."""
    lanes = code.lanes
    whole_rows, whole_columns = rows // lanes * lanes, columns // lanes * lanes
    with code.loop(0, whole_columns, lanes) as column, code.loop(0, whole_rows, lanes) as row:
        square = [source.vector((row + index) * source_stride + column) for index in range(lanes)]
        for index, line in enumerate(transposed(square)):
            out[(column + index) * out_stride + row] = line
    with code.loop(0, columns) as column:
        first_row = code.where(column < whole_columns, whole_rows, 0)
        with code.loop(first_row, rows) as row:
            out[column * out_stride + row] = source[row * source_stride + column]
