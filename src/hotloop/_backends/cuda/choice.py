"""Which plan runs a graph, and why."""

import math
from dataclasses import dataclass

from hotloop._backends.cuda import cost
from hotloop._backends.cuda.chain.layout import Chain
from hotloop._backends.cuda.chain.search import find_chain
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.resident.plan import find_resident_chain, resident_registers
from hotloop._errors import InputError

_REASONS = {
    "resident": "The weights and the optimizer's state fit in one block.",
    "fused": "A warp can take its rows through these layers without leaving the chip.",
}


@dataclass(frozen=True)
class Choice:
    plan: str
    reason: str
    chain: Chain | None = None


def choose_plan(wanted: str, context: Context, members: int = 1) -> Choice:
    """`members` of a sweep train at once in the resident plan, and else one after another."""
    if context.graph.keeps_gradients:
        return Choice("layered", "Only this plan keeps a step's gradients and tensors.")
    if wanted == "layered":
        return Choice("layered", "It was asked for.")
    trains = context.update is not None
    if wanted != "auto" and trains:
        chain = find_chain(context) if wanted == "fused" else find_resident_chain(context)
        if isinstance(chain, str):
            raise InputError(f'the {wanted} plan does not fit: {chain}. Use plan="auto".')
        return Choice(wanted, "It was asked for.", chain)

    found = {"resident": find_resident_chain(context)} if trains else {}
    found["fused"] = find_chain(context)
    chains = {plan: chain for plan, chain in found.items() if isinstance(chain, Chain)}
    cycles = {"layered": members * cost.layered(context, context.graph.ops)}
    if "fused" in chains:
        cycles["fused"] = members * cost.fused(context, chains["fused"]) * (wanted != "fused")
    if "resident" in chains:
        waves = math.ceil(members / context.limits.multiprocessors)
        registers = resident_registers(context, chains["resident"])
        cycles["resident"] = waves * cost.resident(context, chains["resident"], registers)
    best = min(cycles, key=cycles.__getitem__)
    reasons = [_REASONS[best]] if best in _REASONS else []
    for plan, chain in found.items():
        if plan == best:
            break
        verdict = f"does not fit: {chain}" if isinstance(chain, str) else "would be slower"
        reasons.append(f"The {plan} plan {verdict}.")
    return Choice(best, " ".join(reasons), chains.get(best))
