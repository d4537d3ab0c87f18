"""A dense layer's three GEMMs, on one register-blocked micro-kernel.

A weight is stored in panels: [outputs / panel][padded inputs][panel]. A tile of the result is a
few rows by a few vectors of columns, and stays in registers for the whole sum.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from hotloop._backends.cpu.code import FLOAT64, Code, Pointer, Value, Variable
from hotloop._backends.cpu.kernel import Kernel
from hotloop._backends.cpu.machine import CACHE_LINE
from hotloop._backends.cpu.pointwise import Pointwise
from hotloop._backends.cpu.sparsity import Masks, masks_by_column, masks_by_row
from hotloop._backends.cpu.sums import MOST_TERMS, accumulates, write_or_add
from hotloop._backends.cpu.update import Updater
from hotloop._backends.memory import round_up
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
    panel_step: Value | None = None  # to the columns past `right_stride`, if a tile has any
    masks: Masks | None = None

    def from_row(self, row: Value) -> "Operands":
        masks = self.masks and self.masks.from_row(row)
        return replace(self, left=self.left + row * self.row_step, masks=masks)

    def right_offset(self, column: int) -> Value | int:
        if self.panel_step is None:
            return column
        assert isinstance(self.right_stride, int)
        panels, within = divmod(column, self.right_stride)
        return self.panel_step * panels + within


@dataclass(frozen=True)
class ColumnTiles:
    """A GEMM's columns: whole tiles of `width`, if it has any, and then one of `rest`.

    So no vector of padding is multiplied, and narrow panels share a wide tile.
    """

    width: int
    has_whole: bool
    rest: int

    @classmethod
    def of(cls, columns: int, width: int, lanes: int) -> "ColumnTiles":
        whole, rest = divmod(round_up(columns, lanes), width)
        return cls(width, whole > 0, rest)

    def each(self, code: Code, first: Value, last: Value) -> Iterator[tuple[Value, int]]:
        """Inside a loop or a branch each, the start and width of those in a range of columns."""
        live = (code.argument("width") + (code.lanes - 1)) // code.lanes * code.lanes
        end = live - self.rest
        if self.has_whole:
            with code.loop(first, code.where(last < end, last, end), self.width) as start:
                yield start, self.width
        if self.rest:
            with code.when((first <= end) & (end < last)):
                yield end, self.rest


class Tile:
    """Sums of `height` rows by a panel, in registers.

    Long ones are moved to float64 totals on the stack after each run of their terms.
    """

    def __init__(self, code: Code, height: int, panel: int, is_long: bool = False) -> None:
        self._code, self._panel = code, panel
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
        if len(self._sums) > 1:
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
        columns = range(0, self._panel, code.lanes)
        right = [right_row.vector(operands.right_offset(column)) for column in columns]
        for i, row in enumerate(self._sums):
            factor = left_column[i * operands.row_step].spread(code.lanes)
            for total, vector in zip(row, right, strict=True):
                total.value = code.intrinsic("fmuladd", factor, vector, total.value)

    def store(self, row: Value, store: Store, is_looped: bool) -> None:
        """A loop emits a long `store` only once."""
        code, panel = self._code, self._panel
        if self._totals:
            self._flush(self._totals)
            with code.loop(0, len(self._sums) * panel, code.lanes) as offset:
                total = self._totals.vector(offset).to_float(code.real)
                store(row + offset // panel, offset % panel, total)
            return
        totals = [total.value for row in self._sums for total in row]
        if not is_looped:
            for index, total in enumerate(totals):
                down, column = divmod(index * code.lanes, panel)
                store(row + down, code.integer(column), total)
            return
        spilled = code.stack(code.real, len(totals) * code.lanes)
        for index, total in enumerate(totals):
            spilled[index * code.lanes] = total
        with code.loop(0, len(totals) * code.lanes, code.lanes) as offset:
            store(row + offset // panel, offset % panel, spilled.vector(offset))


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


def multiply_panel(
    code: Code,
    operands: Operands,
    rows: Value,
    panel: int,
    store: Store,
    store_is_long: bool,
    before_tile: Callable[[Value, int], None] = lambda row, height: None,
    meanwhile: Callable[[], None] = lambda: None,
    sum_is_long: bool = False,
) -> None:
    """All rows of one panel of the result. `before_tile` and `meanwhile` emit prefetches."""
    for row, height in _each_tile(code, rows, panel):
        before_tile(row, height)
        tile = Tile(code, height, panel, sum_is_long)
        tile.add(operands.from_row(row), meanwhile)
        tile.store(row, store, store_is_long)


def transposed(rows: list[Value]) -> list[Value]:
    """Interleaving the two halves log2(lanes) times transposes a square."""
    lanes = len(rows)
    for _ in range(lanes.bit_length() - 1):
        halves = zip(rows[: lanes // 2], rows[lanes // 2 :], strict=True)
        rows = [row for upper, lower in halves for row in upper.interleave(lower)]
    return rows


def transpose_panel(
    code: Code, result: Pointer, first_input: Value, panel: int, weight_panel: int
) -> None:
    """`panel` inputs of the argument `weight`, for each of its `depth` outputs."""
    lanes = code.lanes
    with (
        code.loop(0, code.argument("depth"), lanes) as output,
        code.loop(0, panel, lanes) as part,
    ):
        within = output % weight_panel
        block = code.pointer("weight") + (output - within) * code.argument("weight_inputs")
        block += (first_input + part) * weight_panel + within
        rows = [block.vector(index * weight_panel) for index in range(lanes)]
        for index, row in enumerate(transposed(rows)):
            result[(output + index) * panel + part] = row


@dataclass(frozen=True)
class Dense(Kernel):
    """epilogue(input @ weight.T); or, given `weight_panel`, epilogue(input @ weight).

    The second needs the weights transposed. Each panel of them is made in `scratch` as it is
    needed, which costs a few percent and leaves no copy to keep up to date.
    """

    panel: int
    column_tiles: ColumnTiles  # with `weight_panel`, no wider than a panel
    epilogue: Pointwise
    is_long: bool
    weight_panel: int | None = None
    skips_zeros: bool = False

    def emit(self, code: Code) -> None:
        left, stride = code.tensor("input", "input_stride"), code.argument("input_stride")
        masks = (
            masks_by_row(code, left, stride, code.argument("depth")) if self.skips_zeros else None
        )
        for first, width in self.column_tiles.each(code, code.integer(0), code.argument("padded")):
            self._column_tile(code, first, width, masks)
        if self.column_tiles.rest % self.panel:
            live = code.argument("padded") - -self.column_tiles.rest % self.panel
            with (
                code.loop(0, code.rows) as row,
                code.loop(live, code.argument("padded"), code.lanes) as column,
            ):
                self.epilogue.apply(code, row, column, code.real_vector(0))

    def _column_tile(self, code: Code, first: Value, width: int, masks: Masks | None) -> None:
        left, inputs = code.tensor("input", "input_stride"), code.argument("weight_inputs")
        if self.weight_panel is None:
            right = code.pointer("weight") + first * inputs
        else:
            right = code.pointer("scratch")
            transpose_panel(code, right, first, self.panel, self.weight_panel)
        steps = code.argument("input_stride"), 1
        multiply_panel(
            code,
            Operands(
                left, *steps, right, self.panel, code.argument("depth"), inputs * self.panel, masks
            ),
            code.rows,
            width,
            lambda row, column, total: self.epilogue.apply(code, row, first + column, total),
            self.epilogue.is_long,
            meanwhile=self._next_tile_prefetcher(code, first, width),
            sum_is_long=self.is_long,
        )

    def _next_tile_prefetcher(self, code: Code, first: Value, width: int) -> Callable[[], None]:
        """Other cores have just updated the weights, so they are fetched one column tile ahead."""
        if self.weight_panel is not None:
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

    panel: int
    column_tiles: ColumnTiles
    rule: Formula | None
    is_long: bool
    skips_zeros: bool

    def emit(self, code: Code) -> None:
        updater = Updater(code, self.rule) if self.rule else None
        left = code.tensor("input", "input_stride") + code.argument("first_input")
        sizes = code.argument("input_stride"), code.argument("inputs")
        masks = masks_by_column(code, left, *sizes) if self.skips_zeros else None
        outputs = code.argument("first_output"), code.argument("last_output")
        for output, width in self.column_tiles.each(code, *outputs):
            self._column_tile(code, output, width, updater, masks)
        if updater:
            updater.finish()

    def _column_tile(
        self, code: Code, output: Value, width: int, updater: Updater | None, masks: Masks | None
    ) -> None:
        first_input, inputs = code.argument("first_input"), code.argument("weight_inputs")
        left, grad = code.tensor("input", "input_stride") + first_input, code.tensor("grad")
        adds = accumulates(code)
        start = output * inputs + first_input * self.panel

        def place(row: Value, column: Value) -> Value:
            within = column % self.panel if width > self.panel else column
            return start + (column - within) * inputs + row * self.panel + within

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
        multiply_panel(
            code, operands, code.argument("inputs"), width, store, bool(updater), prefetch
        )


@dataclass(frozen=True)
class BiasGradient(Kernel):
    panel: int
    is_long: bool

    def emit(self, code: Code) -> None:
        adds = accumulates(code)
        parts = range(0, self.panel, code.lanes)
        with code.loop(
            code.argument("first_output"), code.argument("last_output"), self.panel
        ) as output:
            sums = {part: Variable(code, code.real_vector(0)) for part in parts}
            with code.loop(0, code.rows) as row:
                grad = code.tensor("grad") + (row * code.argument("stride") + output)
                for part, total in sums.items():
                    total.value += grad.vector(part)
            for part, total in sums.items():
                write_or_add(code, output + part, total.value, adds, self.is_long)
