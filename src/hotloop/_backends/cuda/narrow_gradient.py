"""Whether a weight gradient of few channels runs by narrow_gradient.cuh, and in which tiles."""

import math
from dataclasses import dataclass

from hotloop._backends.cuda.estimates import KernelPlan
from hotloop._backends.cuda.halos import WARPGROUP, WARPGROUPS, tiles_of
from hotloop._backends.cuda.limits import Limits, enough_parts
from hotloop._graph.window import Window

_COLUMNS = {8: 32, 16: 64, 24: 72, 32: 96}  # of an instruction, by the channels
# A rough model in cycles, on the scale of `tiling`'s.
_COLUMN_CYCLES = 0.625
_START_CYCLES = 15_000


@dataclass(frozen=True)
class NarrowPlan(KernelPlan):
    down: int
    columns: int
    warpgroups: int
    shared_bytes: int
    parts: int
    cycles: float


def plan_weight_gradient(
    window: Window,
    rows: int,
    channels: int,
    outputs: int,
    precision: str,
    limits: Limits,
    is_pooled: bool,
) -> NarrowPlan | None:
    is_plain = all((a.kernel, a.stride, a.dilation) == (3, 1, 1) for a in (window.y, window.x))
    if not (is_plain and (columns := _COLUMNS.get(channels))):
        return None
    warpgroups = WARPGROUPS - (channels == max(_COLUMNS))  # to leave each enough registers
    plans = []
    for down in range(2, 17, 2):
        # As `NarrowStage` and `add_up_warpgroups` lay it out.
        grad_bytes = down * 4 * (144 + 80) if is_pooled else down * 16 * 144
        stage_bytes = (down + 2) * 18 * 2 * channels + grad_bytes
        nbytes = max(2 * warpgroups * stage_bytes, 6 * columns * WARPGROUP)
        tiles = rows * math.ceil(window.y.outputs / down) * math.ceil(window.x.outputs / 16)
        parts = max(1, min(limits.multiprocessors // tiles_of(outputs), tiles // warpgroups))
        parts = enough_parts(parts, math.ceil(tiles / warpgroups) * down * 16, precision)
        tile_cycles = (down + 1) * 3 * max(columns, 64) * _COLUMN_CYCLES
        waves = math.ceil(parts * tiles_of(outputs) / limits.multiprocessors)
        cycles = waves * math.ceil(tiles / parts) * tile_cycles + _START_CYCLES
        plans += [NarrowPlan(down, columns, warpgroups, nbytes, parts, cycles)] * (
            nbytes <= limits.shared_bytes
        )
    return min(plans, key=lambda plan: plan.cycles, default=None)
