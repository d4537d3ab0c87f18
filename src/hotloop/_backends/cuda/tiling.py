"""Chooses a product's tile from its shape and the device's limits, never from a timing.

So the order of every sum, and with it every bit, is the same on each run.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from hotloop._backends.cuda.limits import THREADS, WARP, Limits
from hotloop._backends.memory import format_bytes, round_up
from hotloop._backends.tasks import InvalidLaunchError, Setting, Variants


@dataclass(frozen=True)
class Unit:
    """An arithmetic unit of warp_product.cuh."""

    name: str
    itemsize: int
    step: int
    products_per_cycle: int  # of one multiprocessor, as these kernels reach it

    @property
    def sum_itemsize(self) -> int:
        return max(self.itemsize, 4)


def unit_for(precision: str, limits: Limits) -> Unit:
    if precision == "float64":
        return Unit("Float64TensorUnit" if limits.has_tensor_unit else "PlainUnit", 8, 4, 50)
    return {
        "float32": Unit("PlainUnit", 4, 4, 80),
        "tf32": Unit("TensorUnit<float>", 4, 8, 350),
        "bfloat16": Unit("TensorUnit<Bfloat16>", 2, 16, 800),
    }[precision]


@dataclass(frozen=True)
class Product:
    rows: int
    columns: int
    depth: int
    depth_is_contiguous: tuple[bool, bool]  # in each operand
    can_be_cut: bool = False  # along the depth, into parts that are summed afterwards


@dataclass(frozen=True)
class Tiling:
    """The template arguments of tile_product.cuh's `Tiling`."""

    unit: Unit
    rows: int
    columns: int
    depth: int
    warp_rows: int
    warp_columns: int
    stages: int

    def __str__(self) -> str:
        sizes = (
            self.rows,
            self.columns,
            self.depth,
            self.warp_rows,
            self.warp_columns,
            self.stages,
        )
        return f"Tiling<{self.unit.name}, {', '.join(map(str, sizes))}>"

    @property
    def planes(self) -> int:
        return THREADS // WARP * self.warp_rows * self.warp_columns // (self.rows * self.columns)

    @property
    def sum_bytes(self) -> int:
        """Of a thread."""
        return self.warp_rows * self.warp_columns * self.unit.sum_itemsize // WARP

    @property
    def blocks_a_multiprocessor(self) -> int:
        """As far as the registers go."""
        return 2 if self.sum_bytes <= _MOST_SUM_BYTES_A_THREAD else 1

    def tiles(self, product: Product) -> int:
        return math.ceil(product.rows / self.rows) * math.ceil(product.columns / self.columns)

    def shared_bytes(self, product: Product) -> int:
        """As `SharedTile` and `tile_product` lay it out."""
        itemsize, stage = self.unit.itemsize, 0
        for outer, contiguous in zip(
            (self.rows, self.columns), product.depth_is_contiguous, strict=True
        ):
            padding = 8 if itemsize == 2 or (itemsize == 4 and not contiguous) else 4
            stage += (
                outer * (self.depth + padding) if contiguous else self.depth * (outer + padding)
            )
        sums = self.planes * self.rows * (self.columns + 8) * self.unit.sum_itemsize
        return max(self.stages * stage * itemsize, sums)


# (rows, columns, a warp's rows, a warp's columns)
_SHAPES = (
    (16, 16, 16, 16),
    (16, 32, 16, 32),
    (32, 16, 32, 16),
    (32, 32, 16, 32),
    (16, 64, 16, 32),
    (64, 16, 32, 16),
    (32, 64, 32, 32),
    (64, 32, 32, 32),
    (128, 16, 16, 16),
    (64, 64, 32, 32),
    (128, 32, 16, 32),
    (64, 128, 32, 32),
    (128, 64, 32, 32),
    (128, 128, 64, 32),
)
# With those that only a `Setting` can name.
TILES = {f"{s[0]}x{s[1]}": s for s in (*_SHAPES, (128, 256, 64, 64), (256, 128, 64, 64))}
_SLICE_DEPTHS = (8, 16, 32, 64, 128)
_MOST_SUM_BYTES_A_THREAD = 256  # or twice that, for a block that has a multiprocessor to itself
_MOST_STAGES = 4
# Half of an H100's multiprocessor, so that two blocks fit, or one beside the next kernel's.
_SHARED_BYTES_A_BLOCK = 112 << 10
_FEWEST_ROWS_A_PART = 256

# A rough model of a multiprocessor, in cycles. It only has to rank the shapes.
_LOADED_BYTES_A_CYCLE = 32
_STORED_BYTES_A_CYCLE = 32
_BLOCK_CYCLES = 500
_LAUNCH_CYCLES = 3000


def choose(
    product: Product, unit: Unit, limits: Limits, setting: Setting | None = None
) -> tuple[Tiling, int]:
    """The tiling, and the depth of each part."""
    if setting:
        return fastest([variant(setting, product, unit, limits)], product, limits)
    return fastest(fitting(_SHAPES, product, unit, limits), product, limits)


def fastest(tilings: Sequence[Tiling], product: Product, limits: Limits) -> tuple[Tiling, int]:
    options = [(each, depth) for each in tilings for depth in _part_depths(each, product, limits)]
    return min(options, key=lambda option: cycles(option[0], option[1], product, limits))


def fitting(
    shapes: Iterable[tuple[int, int, int, int]],
    product: Product,
    unit: Unit,
    limits: Limits,
    may_run_alone: bool = False,
) -> list[Tiling]:
    """The deepest pipeline of each shape that the device has room for."""
    found: list[Tiling] = []
    for rows, columns, *warp in shapes:
        tiling = Tiling(unit, rows, columns, 0, warp[0], warp[1], 0)
        if tiling.blocks_a_multiprocessor == 1 and not may_run_alone:
            continue
        least = tiling.planes * unit.step
        usual = max(least, (512 if tiling.planes >= 4 else 128 * tiling.planes) // unit.itemsize)
        usual *= 2 // tiling.blocks_a_multiprocessor  # no other block hides its barriers
        deepest = max(least, min(usual, 1 << (product.depth - 1).bit_length()))
        depths = (deepest, max(least, deepest // 2), least)
        staged = (_staged(replace(tiling, depth=d), product, _room(tiling, limits)) for d in depths)
        found += itertools.islice(filter(None, staged), 1)
    return found


def _room(tiling: Tiling, limits: Limits) -> int:
    is_alone = tiling.blocks_a_multiprocessor == 1
    return limits.shared_bytes if is_alone else min(limits.shared_bytes, _SHARED_BYTES_A_BLOCK)


def _staged(tiling: Tiling, product: Product, room: int) -> Tiling | None:
    """With as many stages as are of use, and fit."""
    most = min(_MOST_STAGES, math.ceil(product.depth / tiling.depth) + 1)
    options = (replace(tiling, stages=stages) for stages in range(most, 1, -1))
    return next((each for each in options if each.shared_bytes(product) <= room), None)


def variants(default: Tiling) -> Variants:
    values = list(TILES), sorted({*_SLICE_DEPTHS, default.depth})
    return Variants(("tile", "depth"), values, (f"{default.rows}x{default.columns}", default.depth))


def variant(setting: Setting, product: Product, unit: Unit, limits: Limits) -> Tiling:
    (rows, columns, warp_rows, warp_columns), depth = TILES[setting[0]], setting[1]
    tiling = Tiling(unit, rows, columns, depth, warp_rows, warp_columns, 2)
    if tiling.sum_bytes > 2 * _MOST_SUM_BYTES_A_THREAD:
        raise InvalidLaunchError("its sums need more registers than a thread has")
    if depth < (least := tiling.planes * unit.step):
        raise InvalidLaunchError(f"its warps share a depth of at least {least}")
    for room in (_room(tiling, limits), limits.shared_bytes):
        if staged := _staged(tiling, product, room):
            return staged
    raise InvalidLaunchError(
        f"it needs {format_bytes(tiling.shared_bytes(product))} of shared memory, "
        f"and a block has {format_bytes(limits.shared_bytes)}"
    )


def _part_depths(tiling: Tiling, product: Product, limits: Limits) -> list[int]:
    counts = [1]
    if product.can_be_cut:
        filling = [blocks * limits.multiprocessors // tiling.tiles(product) for blocks in (1, 2)]
        counts += [max(1, min(count, product.depth // _FEWEST_ROWS_A_PART)) for count in filling]
    return [round_up(math.ceil(product.depth / count), tiling.depth) for count in counts]


def cycles(tiling: Tiling, part_depth: int, product: Product, limits: Limits) -> float:
    unit, area = tiling.unit, tiling.rows * tiling.columns
    parts = math.ceil(product.depth / part_depth)
    loading = (tiling.rows + tiling.columns) * unit.itemsize / _LOADED_BYTES_A_CYCLE
    multiplying = area / unit.products_per_cycle
    # The two overlap, but not perfectly.
    summing = min(part_depth, product.depth) * (
        max(loading, multiplying) + min(loading, multiplying) / 4
    )
    storing = area * unit.sum_itemsize / _STORED_BYTES_A_CYCLE
    waves = math.ceil(tiling.tiles(product) * parts / limits.multiprocessors)
    if parts == 1:
        return waves * (_BLOCK_CYCLES + summing + storing)
    # A second block on each multiprocessor covers the first one's waits.
    return waves * (2 * storing + summing) + (_BLOCK_CYCLES + summing / 8) / waves + _LAUNCH_CYCLES
