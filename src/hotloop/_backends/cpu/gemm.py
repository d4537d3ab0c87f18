"""A dense layer's three GEMMs, on one register-blocked micro-kernel.

A weight is stored in panels: [outputs / panel][padded inputs][panel]. A tile of the result is a
few rows by a few vectors of columns, and stays in registers for the whole sum. Each kernel has
tiles of every width, and takes the panel's at run time, so that a new layer size compiles nothing.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from hotloop._backends.cpu.code import FLOAT64, INT64, Code, Pointer, Value, Variable
from hotloop._backends.cpu.instructions import call
from hotloop._backends.cpu.kernel import Kernel
from hotloop._backends.cpu.machine import CACHE_LINE
from hotloop._backends.cpu.pointwise import Pointwise
from hotloop._backends.cpu.records import TILE_FIELDS
from hotloop._backends.cpu.sparsity import Masks, masks_by_column, masks_by_row
from hotloop._backends.cpu.sums import MOST_TERMS, accumulates, write_or_add
from hotloop._backends.cpu.update import Updater
from hotloop._graph.formula import Formula

# Takes a result's row, its vector's first column in the panel, and the vector.
Store = Callable[[Value, Value, Value], None]
_UNROLLED = 4
_RUN = MOST_TERMS // 4  # of a long tile's depth


@dataclass(frozen=True)
class Operands:
    """result[i, j] = sum over k < depth of left[i * row_step + k * depth_step] * right[k, j]"""

    left: Pointer
    row_step: Value | int
    depth_step: Value | int
    right: Pointer
    right_stride: Value | int
    depth: Value | int  # a number is unrolled
    right_offsets: Sequence[Value] | None = None  # of a row's vectors, unless they adjoin
    masks: Masks | None = None

    def from_row(self, row: Value) -> "Operands":
        masks = self.masks and self.masks.from_row(row)
        return replace(self, left=self.left + row * self.row_step, masks=masks)


def _live_columns(code: Code) -> Value:
    """Those of the vectors that hold more than padding."""
    return (code.argument("width") + (code.lanes - 1)) // code.lanes * code.lanes


def _each_column_tile(
    code: Code, first: Value, last: Value, widths: Sequence[int] = ()
) -> Iterator[tuple[Value, int]]:
    """Inside a loop each, the start and the width of the tiles that cover some live columns."""
    last = code.intrinsic("smax", code.intrinsic("smin", last, _live_columns(code)), first)
    for width in widths or code.tile_widths:
        stop = last - (last - first) % width
        with code.loop(first, stop, width) as start:
            yield start, width
        first = stop


def _stored_at(code: Code, output: Value) -> Value:
    """Where an output's weight for the first input lies."""
    within = output & (code.argument("panel") - 1)
    return (output - within) * code.argument("weight_inputs") + within


class Tile:
    """Sums of `height` rows by a panel, in registers.

    Long ones are moved to float64 totals on the stack after each run of their terms.
    """

    def __init__(
        self, code: Code, height: int, panel: int, is_long: bool, unrolls: bool = True
    ) -> None:
        self.height = height
        self._code, self._panel, self._unrolls = code, panel, unrolls and height > 1
        self._sums = [
            [Variable(code, code.real_vector(0)) for _ in range(panel // code.lanes)]
            for _ in range(height)
        ]
        self._totals = code.stack(FLOAT64, height * panel) if is_long else None
        if self._totals:
            self._terms = Variable(code, code.integer(0))  # in the registers
            with code.loop(0, height * panel, code.lanes) as offset:
                self._totals[offset] = code.constant(0, FLOAT64, code.lanes)

    def add(self, operands: Operands, meanwhile: Callable[[], None] = lambda: None) -> None:
        """`meanwhile` emits prefetches, every few steps of the sum."""
        code, depth = self._code, operands.depth
        if not self._totals:
            self._add_run(operands, meanwhile)
            return
        with code.loop(0, depth, _RUN) as k:
            run = replace(
                operands,
                left=operands.left + k * operands.depth_step,
                right=operands.right + k * operands.right_stride,
                depth=depth if isinstance(depth, int) else code.intrinsic("smin", depth - k, _RUN),
            )
            self._add_run(run, meanwhile)
            self._terms.value += run.depth
            with code.when(self._terms.value >= _RUN):
                self._flush(self._totals)

    def _flush(self, totals: Pointer) -> None:
        code = self._code
        self._terms.value = code.integer(0)
        for index, partial in enumerate(itertools.chain.from_iterable(self._sums)):
            offset = index * code.lanes
            totals[offset] = totals.vector(offset) + partial.value.to_float(FLOAT64)
            partial.value = code.real_vector(0)

    def _add_run(self, operands: Operands, meanwhile: Callable[[], None]) -> None:
        code, depth = self._code, operands.depth
        if isinstance(depth, int):
            for step in range(depth):
                self._add_step(operands, code.integer(step))
            return
        if masks := operands.masks:
            assert not self._totals
            for k in masks.steps(code, len(self._sums), depth):
                self._add_step(operands, k)
            depth = code.where(masks.are_made, 0, depth)
        unrolled_depth = code.integer(0)
        if self._unrolls:
            unrolled_depth = depth // _UNROLLED * _UNROLLED
            with code.loop(0, unrolled_depth, _UNROLLED) as k:
                meanwhile()
                for step in range(_UNROLLED):
                    self._add_step(operands, k + step)
        with code.loop(unrolled_depth, depth) as k:
            self._add_step(operands, k)

    def _add_step(self, operands: Operands, k: Value) -> None:
        code = self._code
        left_column = operands.left + k * operands.depth_step
        right_row = operands.right + k * operands.right_stride
        offsets = operands.right_offsets or range(0, self._panel, code.lanes)
        right = [right_row.vector(offset) for offset in offsets]
        for i, row in enumerate(self._sums):
            factor = left_column[i * operands.row_step].spread(code.lanes)
            for total, vector in zip(row, right, strict=True):
                total.value = code.intrinsic("fmuladd", factor, vector, total.value)

    def spill(self) -> Pointer:
        """To the stack, row by row."""
        code, count = self._code, len(self._sums) * self._panel
        spilled = code.stack(code.real, count)
        if self._totals:
            self._flush(self._totals)
            with code.loop(0, count, code.lanes) as offset:
                spilled[offset] = self._totals.vector(offset).to_float(code.real)
            return spilled
        for index, total in enumerate(itertools.chain.from_iterable(self._sums)):
            spilled[index * code.lanes] = total.value
        return spilled

    def store(self, row: Value, store: Store, is_looped: bool) -> None:
        """A loop emits a long `store` only once."""
        code, panel = self._code, self._panel
        if is_looped or self._totals:
            spilled = self.spill()
            with code.loop(0, len(self._sums) * panel, code.lanes) as offset:
                store(row + offset // panel, offset % panel, spilled.vector(offset))
            return
        for index, total in enumerate(itertools.chain.from_iterable(self._sums)):
            down, column = divmod(index * code.lanes, panel)
            store(row + down, code.integer(column), total.value)


def _each_tile(code: Code, rows: Value, panel: int) -> Iterator[tuple[Value, int]]:
    """Inside a loop each, the first row and the height: of tall tiles, of four rows, and of one."""
    tall = 8 if panel == code.lanes else 6
    tall_rows = rows // tall * tall
    if tall == 6:  # a rest of 8 rows is faster as 4 + 4 than as 6 + 1 + 1
        gives_back = ((rows % tall) // 2).equals(1) & (tall_rows > 0)
        tall_rows = code.where(gives_back, tall_rows - tall, tall_rows)
    four_rows = rows - (rows - tall_rows) % 4
    zero = code.integer(0)
    for height, start, stop in (
        (tall, zero, tall_rows),
        (4, tall_rows, four_rows),
        (1, four_rows, rows),
    ):
        with code.loop(start, stop, height) as row:
            yield row, height


def each_product(
    code: Code,
    operands: Operands,
    rows: Value,
    panel: int,
    before_tile: Callable[[Value, int], None] = lambda row, height: None,
    meanwhile: Callable[[], None] = lambda: None,
    is_long: bool = False,
) -> Iterator[tuple[Value, Tile]]:
    """Inside a loop each, the tiles of one panel of the result, with their first rows.

    `before_tile` and `meanwhile` emit prefetches.
    """
    for row, height in _each_tile(code, rows, panel):
        before_tile(row, height)
        # Low tiles take few of the rows. With run-time offsets, LLVM would spill registers.
        unrolls = height > 4 and not (operands.right_offsets and panel > code.lanes)
        tile = Tile(code, height, panel, is_long, unrolls)
        tile.add(operands.from_row(row), meanwhile)
        yield row, tile


def transposed(rows: list[Value]) -> list[Value]:
    """Interleaving the two halves log2(lanes) times transposes a square."""
    lanes = len(rows)
    for _ in range(lanes.bit_length() - 1):
        halves = zip(rows[: lanes // 2], rows[lanes // 2 :], strict=True)
        rows = [row for upper, lower in halves for row in upper.interleave(lower)]
    return rows


def transpose_panel(
    code: Code, result: Pointer, stride: int, inputs: tuple[Value, Value], weight_panel: Value | int
) -> None:
    """A range of inputs of the argument `weight`, as a row for each of its `depth` outputs."""
    lanes, first = code.lanes, inputs[0]
    with code.loop(0, code.argument("depth"), lanes) as output, code.loop(*inputs, lanes) as part:
        within = output & (weight_panel - 1)
        block = code.pointer("weight") + (output - within) * code.argument("weight_inputs")
        block += part * weight_panel + within
        rows = [block.vector(index * weight_panel) for index in range(lanes)]
        for index, row in enumerate(transposed(rows)):
            result[(output + index) * stride + (part - first)] = row


@dataclass(frozen=True)
class Dense(Kernel):
    """epilogue(input @ weight.T); or, if it `transposes`, epilogue(input @ weight).

    The second needs the weights transposed. Each tile's are made in `scratch` as they are needed,
    which costs a few percent and leaves no copy to keep up to date.

    Without an `epilogue` of its own it calls that argument, a `TileEpilogue`, for each tile. So a
    new formula compiles in a twentieth of the time.
    """

    epilogue: Pointwise | None
    is_long: bool
    transposes: bool
    skips_zeros: bool

    def emit(self, code: Code) -> None:
        left, stride = code.tensor("input", "input_stride"), code.argument("input_stride")
        depth, panel, live = code.argument("depth"), code.argument("panel"), _live_columns(code)
        if self.transposes:
            scratch, widest = code.pointer("scratch"), code.tile_widths[0]
            with code.loop(0, live, widest) as start:
                columns = start, code.intrinsic("smin", start + widest, live)
                transpose_panel(code, scratch, widest, columns, panel)
                for first, width in _each_column_tile(code, *columns):
                    operands = Operands(left, stride, 1, scratch + (first - start), widest, depth)
                    self._column_tile(code, operands, first, width)
        else:
            masks = masks_by_row(code, left, stride, depth) if self.skips_zeros else None
            widest = code.tile_widths[0]
            # Panels as wide as a tile have constant offsets, without which LLVM spills registers.
            whole = code.where(panel.equals(widest), live // widest * widest, 0)
            with code.loop(0, whole, widest) as first:
                right = code.pointer("weight") + first * code.argument("weight_inputs")
                operands = Operands(left, stride, 1, right, widest, depth, masks=masks)
                self._column_tile(code, operands, first, widest)
            for first, width in _each_column_tile(code, whole, live, code.tile_widths[-2:]):
                places = [_stored_at(code, first + each) for each in range(0, width, code.lanes)]
                right, offsets = code.pointer("weight") + places[0], [p - places[0] for p in places]
                operands = Operands(left, stride, 1, right, panel, depth, offsets, masks)
                self._column_tile(code, operands, first, width)
        with (
            code.loop(live, code.argument("padded"), code.lanes) as column,
            code.loop(0, code.rows) as row,
        ):
            self._finish(code, Tile(code, 1, code.lanes, is_long=False), row, column, code.lanes)

    def _column_tile(self, code: Code, operands: Operands, first: Value, width: int) -> None:
        prefetch = self._next_tile_prefetcher(code, first, width)
        for row, tile in each_product(
            code, operands, code.rows, width, meanwhile=prefetch, is_long=self.is_long
        ):
            self._finish(code, tile, row, first, width)

    def _finish(self, code: Code, tile: Tile, top: Value, left: Value, width: int) -> None:
        if epilogue := self.epilogue:
            tile.store(top, lambda row, at, y: epilogue.apply(code, row, left + at, y), False)
            return
        fields = tile.spill().address, top, left, code.integer(tile.height), code.integer(width)
        for name, value in zip(TILE_FIELDS, fields, strict=True):
            code.chunk(name)[0] = value
        callee = code.pointer("epilogue", INT64)
        call(callee[0], callee[1], code.chunk("rows").address)

    def _next_tile_prefetcher(self, code: Code, first: Value, width: int) -> Callable[[], None]:
        """Other cores have just updated the weights, so they are fetched one column tile ahead."""
        if self.transposes or width < code.tile_widths[0]:
            return lambda: None
        following = code.pointer("weight") + (first + width) * code.argument("weight_inputs")
        step = code.integer(_UNROLLED * width) // (code.rows // 8 + 1) + 1
        offset = Variable(code, code.integer(0))

        def prefetch() -> None:
            (following + offset.value).prefetch()
            offset.value += code.intrinsic("umin", step, CACHE_LINE // code.itemsize)

        return prefetch


@dataclass(frozen=True)
class DenseWeightGradient(Kernel):
    """A block of grad.T @ input: `inputs` inputs from `first_input`, by a range of outputs.

    With a `rule`, the chunk is the whole batch, and the gradient goes from the registers straight
    into the update. Otherwise it is written, or added, to `gradients`.
    """

    rule: Formula | None
    is_long: bool
    skips_zeros: bool

    def emit(self, code: Code) -> None:
        updater = Updater(code, self.rule) if self.rule else None
        left = code.tensor("input", "input_stride") + code.argument("first_input")
        sizes = code.argument("input_stride"), code.argument("inputs")
        masks = masks_by_column(code, left, *sizes) if self.skips_zeros else None
        outputs = code.argument("first_output"), code.argument("last_output")
        for output, width in _each_column_tile(code, *outputs):
            self._column_tile(code, output, width, updater, masks)
        if updater:
            updater.finish()

    def _column_tile(
        self, code: Code, output: Value, width: int, updater: Updater | None, masks: Masks | None
    ) -> None:
        first_input, panel = code.argument("first_input"), code.argument("panel")
        left, grad = code.tensor("input", "input_stride") + first_input, code.tensor("grad")
        adds = code.boolean(False) if updater else accumulates(code)

        def place(row: Value, column: Value) -> Value:
            return _stored_at(code, output + column) + (first_input + row) * panel

        def store(row: Value, column: Value, total: Value) -> None:
            if updater:
                updater.apply(place(row, column), total)
            else:
                write_or_add(code, place(row, column), total, adds, self.is_long)

        def prefetch(row: Value, height: int) -> None:
            columns = range(0, width, CACHE_LINE // code.itemsize)
            for down, column in itertools.product(range(height), columns):
                offset = place(row + down, code.integer(column))
                if updater:
                    updater.prefetch(offset)
                else:
                    (code.pointer("gradients") + offset).prefetch(to_write=True)

        steps = 1, code.argument("input_stride")
        operands = Operands(
            left, *steps, grad + output, code.argument("stride"), code.rows, masks=masks
        )
        for row, tile in each_product(code, operands, code.argument("inputs"), width, prefetch):
            tile.store(row, store, is_looped=bool(updater))


@dataclass(frozen=True)
class BiasGradient(Kernel):
    is_long: bool

    def emit(self, code: Code) -> None:
        adds = accumulates(code)
        outputs = code.argument("first_output"), code.argument("last_output")
        for output, width in _each_column_tile(code, *outputs):
            parts = range(0, width, code.lanes)
            sums = {part: Variable(code, code.real_vector(0)) for part in parts}
            with code.loop(0, code.rows) as row:
                grad = code.tensor("grad") + (row * code.argument("stride") + output)
                for part, total in sums.items():
                    total.value += grad.vector(part)
            for part, total in sums.items():
                write_or_add(code, output + part, total.value, adds, self.is_long)
