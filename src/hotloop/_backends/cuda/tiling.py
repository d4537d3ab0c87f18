"""Chooses a product's tile from its shape and the device's limits, never from a timing.

So the order of every sum, and with it every bit, is the same on each run.
"""

import itertools
import math
from dataclasses import dataclass, replace

from hotloop._backends.cuda.limits import THREADS, WARP, Limits
from hotloop._backends.memory import round_up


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
_MOST_SUM_BYTES_A_THREAD = 256
_MOST_STAGES = 4
# Half of an H100's multiprocessor, so that two blocks fit, or one beside the next kernel's.
_SHARED_BYTES_A_BLOCK = 112 << 10
_FEWEST_ROWS_A_PART = 256

# A rough model of a multiprocessor, in cycles. It only has to rank the shapes.
_LOADED_BYTES_A_CYCLE = 32
_STORED_BYTES_A_CYCLE = 32
_BLOCK_CYCLES = 500
_LAUNCH_CYCLES = 3000


def choose(product: Product, unit: Unit, limits: Limits) -> tuple[Tiling, int]:
    """The tiling, and the depth of each part."""
    options = []
    for shape in _SHAPES:
        if tiling := _fit(shape, product, unit, limits):
            options += [(tiling, depth) for depth in _part_depths(tiling, product, limits)]
    return min(options, key=lambda option: cycles(option[0], option[1], product, limits))


def _fit(
    shape: tuple[int, int, int, int], product: Product, unit: Unit, limits: Limits
) -> Tiling | None:
    """The deepest pipeline of this shape that the device has room for."""
    rows, columns, warp_rows, warp_columns = shape
    if warp_rows * warp_columns * unit.sum_itemsize // WARP > _MOST_SUM_BYTES_A_THREAD:
        return None
    tiling = Tiling(unit, rows, columns, 0, warp_rows, warp_columns, 0)
    least = tiling.planes * unit.step
    usual = max(least, (512 if tiling.planes >= 4 else 128 * tiling.planes) // unit.itemsize)
    deepest = max(least, min(usual, 1 << (product.depth - 1).bit_length()))
    depths = (deepest, max(least, deepest // 2), least)
    for depth, most_stages in itertools.product(depths, range(_MOST_STAGES, 1, -1)):
        stages = min(most_stages, math.ceil(product.depth / depth) + 1)
        tiling = replace(tiling, depth=depth, stages=stages)
        if tiling.shared_bytes(product) <= min(limits.shared_bytes, _SHARED_BYTES_A_BLOCK):
            return tiling
    return None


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
