"""Whether a convolution runs on halo.cuh, and in which cells."""

import itertools
import math
from dataclasses import dataclass

from hotloop._backends.cuda.limits import Limits
from hotloop._backends.memory import round_up
from hotloop._graph.window import Window

SLOT_CHANNELS = 64
WARPGROUP = 128
_SLOT_BYTES = 128
_GROUP_POSITIONS = 128
_WEIGHT_BYTES = SLOT_CHANNELS * _SLOT_BYTES
_SUM_BYTES = 2 * _GROUP_POSITIONS * (SLOT_CHANNELS + 4) * 4
_RESERVED_BYTES_A_BLOCK = 1024
_FEWEST_STAGES = 3
# A rough model in cycles, on the scale of `tiling`'s. A step is 64 by 64 channels of a group's tap.
_STEP_CYCLES = 330
_BLOCK_CYCLES = 2500


@dataclass(frozen=True)
class Cells:
    """The template arguments of halo.cuh's `Cells`."""

    window: Window
    is_gradient: bool
    down: int
    across: int

    def groups(self, rows: int) -> int:
        y, x = (a.size if self.is_gradient else a.outputs for a in (self.window.y, self.window.x))
        positions = rows * round_up(y, self.down) * round_up(x, self.across)
        return math.ceil(positions / _GROUP_POSITIONS)

    @property
    def nbytes(self) -> int:
        """Of a group with its halo."""
        slots = (self.down + self.window.y.span - 1) * (self.across + self.window.x.span - 1)
        return round_up(slots * _GROUP_POSITIONS // (self.down * self.across), 8) * _SLOT_BYTES


@dataclass(frozen=True)
class HaloPlan:
    cells: Cells
    stages: int
    shared_bytes: int
    parts: int  # of a weight gradient
    cycles: float

    def beats(self, other_cycles: float) -> bool:
        return self.cycles < other_cycles


def _all_cells(window: Window, is_gradient: bool) -> list[Cells]:
    if (window.y.stride, window.x.stride) != (1, 1):
        return []
    return [Cells(window, is_gradient, *shape) for shape in itertools.product((16, 8, 4), (8, 4))]


def _best(plans: list[HaloPlan], rows: int) -> HaloPlan | None:
    fitting = (plan for plan in plans if plan.stages >= _FEWEST_STAGES)
    return min(
        fitting,
        key=lambda plan: (plan.cycles, plan.cells.groups(rows), plan.cells.nbytes),
        default=None,
    )


def slot_tiles(channels: int) -> int:
    return math.ceil(channels / SLOT_CHANNELS)


def plan_product(
    window: Window, is_gradient: bool, rows: int, depth: int, columns: int, limits: Limits
) -> HaloPlan | None:
    """From `depth` channels to `columns`. Two blocks must fit on a multiprocessor."""
    room = (limits.shared_bytes - _RESERVED_BYTES_A_BLOCK) // 2
    plans = []
    for cells in _all_cells(window, is_gradient):
        stages = min(6, (room - 2 * cells.nbytes) // _WEIGHT_BYTES)
        shared_bytes = max(_SUM_BYTES, 2 * cells.nbytes + stages * _WEIGHT_BYTES)
        blocks = math.ceil(cells.groups(rows) / 2) * slot_tiles(columns)
        working = slot_tiles(depth) * (window.taps + 1) * 2 * _STEP_CYCLES
        cycles = math.ceil(blocks / limits.multiprocessors) * (working + _BLOCK_CYCLES)
        plans.append(HaloPlan(cells, stages, shared_bytes, 1, cycles))
    return _best(plans, rows)


def plan_weight_gradient(
    window: Window, rows: int, channels: int, outputs: int, limits: Limits
) -> HaloPlan | None:
    if (window.y.kernel, window.x.kernel) != (3, 3):
        return None
    tiles, plans = slot_tiles(channels) * slot_tiles(outputs), []
    for cells in _all_cells(window, is_gradient=False):
        stage_bytes = _GROUP_POSITIONS * _SLOT_BYTES + cells.nbytes
        stages = min(4, limits.shared_bytes // stage_bytes)
        parts = max(1, min(limits.multiprocessors // tiles, cells.groups(rows) // 2))
        working = math.ceil(cells.groups(rows) / parts) * window.taps * _STEP_CYCLES
        # Its launch is its own, and its copies are large.
        cycles = math.ceil(tiles * parts / limits.multiprocessors) * working + 6 * _BLOCK_CYCLES
        plans.append(HaloPlan(cells, stages, stages * stage_bytes, parts, cycles))
    return _best(plans, rows)
