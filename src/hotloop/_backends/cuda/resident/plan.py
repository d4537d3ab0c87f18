"""Whether a whole training step fits on chip, and the kernel that then runs it."""

import math
from dataclasses import dataclass
from itertools import accumulate

from hotloop._backends.cuda.chain.layout import (
    MOST_REGISTERS,
    Chain,
    Team,
    lay_out,
    layers_of,
    patches,
)
from hotloop._backends.cuda.chain.search import chainable, obstacle
from hotloop._backends.cuda.limits import THREADS, WARP
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.rowwise import LOSS_BYTES_A_WARP
from hotloop._backends.cuda.resident.source import PREPARED_STEPS, resident_source
from hotloop._backends.memory import round_up
from hotloop._backends.records import CLOCK, RUN

_WARPS = THREADS // WARP
# One multiprocessor is no match for all of them long before this.
_MOST_ROWS = 4096
# The optimizer's state is used once a step, so some of it can wait in the L1 cache.
_SPILLED_REGISTERS = 128


@dataclass(frozen=True)
class ResidentPlan:
    source: str
    shared_bytes: int


def find_resident_chain(context: Context) -> Chain | str:
    """With as many rows at a time as fit; or why there is none."""
    stage = context.graph.ops
    if not (layers := layers_of(stage)):
        return "the network has no dense layer"
    if context.capacity > _MOST_ROWS:
        return f"a batch has at most {_MOST_ROWS:,} rows there, not {context.capacity:,}"
    all_strips = patches(context.capacity)
    even_shares = {math.ceil(all_strips / turns) for turns in range(1, all_strips + 1)}
    for strips in sorted((count for count in even_shares if count <= _WARPS), reverse=True):
        chain = lay_out(context, chainable(stage), layers, Team(_WARPS, strips), math.inf)
        registers = resident_registers(context, chain) - _SPILLED_REGISTERS
        problem = obstacle(
            context, chain, max(registers, chain.working_registers), _offsets(context, chain)[1]
        )
        if problem is None:
            return chain
    return f"the network {problem}"


def make_resident_plan(context: Context, chain: Chain, members: int) -> ResidentPlan:
    offsets, shared_bytes = _offsets(context, chain)
    # Two members on a multiprocessor fill each other's waits.
    registers = min(resident_registers(context, chain), MOST_REGISTERS)
    fitting = chain.blocks_a_multiprocessor(context.limits, registers, shared_bytes)
    blocks = fitting if members > context.limits.multiprocessors else 1
    return ResidentPlan(resident_source(context, chain, offsets, blocks), shared_bytes)


def resident_registers(context: Context, chain: Chain) -> int:
    assert context.update is not None
    copies = context.update.moments + (context.precision == "bfloat16")  # of the exact weights
    # With one turn a step, the gradients are found only once the chain's registers are free.
    if context.capacity <= chain.team.rows:
        return copies * chain.gradient_registers + chain.working_registers
    return copies * chain.gradient_registers + chain.registers


def _offsets(context: Context, chain: Chain) -> tuple[dict[str, int], int]:
    """Of what the kernel keeps in shared memory after the chain's values, and their end."""
    sizes = {
        "run": RUN.itemsize,
        "clock": CLOCK.itemsize,
        "table": PREPARED_STEPS * context.coefficient_bytes,
        "by_warp": _WARPS * LOSS_BYTES_A_WARP,
        "orders": 2 * 4 * context.capacity,
    }
    padded = (round_up(size, 16) for size in sizes.values())
    *starts, end = accumulate(padded, initial=chain.shared_bytes)
    return dict(zip(sizes, starts, strict=True)), end
