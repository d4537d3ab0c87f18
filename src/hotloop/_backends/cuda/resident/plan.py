"""Whether a whole training step fits on chip, and the kernel that then runs it."""

import math
from dataclasses import dataclass
from itertools import accumulate

from hotloop._backends.cuda.chain.layout import (
    NARROW_INPUTS,
    Chain,
    Needs,
    Team,
    lay_out,
    layers_of,
    patches,
)
from hotloop._backends.cuda.chain.search import NOT_PLAIN, chainable, obstacle
from hotloop._backends.cuda.limits import THREADS, WARP
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.rowwise import LOSS_BYTES_A_WARP
from hotloop._backends.cuda.resident.source import PREPARED_STEPS, resident_source
from hotloop._backends.memory import round_up
from hotloop._backends.records import COUNTERS, RUN

_WARPS = THREADS // WARP
# One multiprocessor is no match for all of them long before this.
_MOST_ROWS = 4096
_AHEAD_REGISTERS = 32
_UPDATE_INSTRUCTIONS = 340  # for a patch, with loading and saving its state


@dataclass(frozen=True)
class ResidentPlan:
    source: str
    threads: int
    shared_bytes: int

    @property
    def sources(self) -> list[str]:
        return [self.source]


def find_resident_chain(context: Context, most_instructions: int) -> Chain | str:
    """With as many rows at a time as fit; or why there is none."""
    stage = context.graph.ops
    if not all(op.is_plain for op in stage):
        return NOT_PLAIN
    if not (layers := layers_of(stage)):
        return "the network has no dense layer"
    if context.capacity > _MOST_ROWS:
        return f"a batch has at most {_MOST_ROWS:,} rows there, not {context.capacity:,}"
    all_strips = patches(context.capacity)
    even_shares = {math.ceil(all_strips / turns) for turns in range(1, all_strips + 1)}
    for strips in sorted((count for count in even_shares if count <= _WARPS), reverse=True):
        chain = lay_out(context, chainable(stage), layers, Team(_WARPS, strips), math.inf)
        problem = obstacle(context, chain, resident_needs(context, chain), most_instructions)
        if problem is None:
            return chain
    return f"the network {problem}"


def make_resident_plan(context: Context, chain: Chain, members: int) -> ResidentPlan:
    blocks = 1
    if members > context.limits.multiprocessors:
        chain, blocks = _sharing_multiprocessors(context, chain)
    offsets, shared_bytes = _offsets(context, chain)
    gathers_ahead = blocks == 1 and _can_gather_ahead(context, chain)
    source = resident_source(context, chain, offsets, blocks, gathers_ahead)
    return ResidentPlan(source, WARP * chain.team.warps, shared_bytes)


def _sharing_multiprocessors(context: Context, chain: Chain) -> tuple[Chain, int]:
    """Members fill each other's waits. Half a team finds the same bits, in fewer registers."""
    blocks = resident_needs(context, chain).blocks_a_multiprocessor(chain.team, context.limits)
    if blocks == 1 and chain.team.strips <= _WARPS // 2:
        team, layers = Team(_WARPS // 2, chain.team.strips), layers_of(context.graph.ops)
        half = lay_out(context, chain.ops, layers, team, math.inf)
        needs = resident_needs(context, half)
        fitting = needs.blocks_a_multiprocessor(team, context.limits)
        has_same_units = [g.unit for g in half.gradients] == [g.unit for g in chain.gradients]
        if fitting > 1 and has_same_units and needs.registers <= team.most_registers:
            return half, fitting
    return chain, blocks


def _can_gather_ahead(context: Context, chain: Chain) -> bool:
    width = chain.ops[0].tensors[0].width
    registers = resident_needs(context, chain).registers + _AHEAD_REGISTERS
    has_room = width <= NARROW_INPUTS and registers <= chain.team.most_registers
    return has_room and context.capacity <= chain.team.rows


def resident_needs(context: Context, chain: Chain) -> Needs:
    assert context.update is not None
    copies = context.update.state_size + (context.precision == "bfloat16")  # of the exact weights
    state = copies * chain.gradient_registers
    # With one turn a step, the gradients are found only once the chain's registers are free.
    has_one_turn = context.capacity <= chain.team.rows
    working = chain.working_registers if has_one_turn else chain.needs.registers
    updating = _UPDATE_INSTRUCTIONS * sum(each.down * each.across for each in chain.gradients)
    # The optimizer's state is used only once a step, so the compiler may spill it.
    return Needs(
        _offsets(context, chain)[1], chain.needs.instructions + updating, working + state, state
    )


def _offsets(context: Context, chain: Chain) -> tuple[dict[str, int], int]:
    """Of what the kernel keeps in shared memory after the chain's values, and their end."""
    sizes = {
        "run": RUN.itemsize,
        "counters": COUNTERS.itemsize,
        "table": PREPARED_STEPS * context.coefficient_bytes,
        "by_warp": _WARPS * LOSS_BYTES_A_WARP,
        "orders": 2 * 4 * context.capacity,
    }
    padded = (round_up(size, 16) for size in sizes.values())
    *starts, end = accumulate(padded, initial=chain.shared_bytes)
    return dict(zip(sizes, starts, strict=True)), end
