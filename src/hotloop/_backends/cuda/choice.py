"""Which plan runs a graph, and why."""

import math
from dataclasses import dataclass

from hotloop._backends.cuda import cost
from hotloop._backends.cuda.fused.layout import FusedRegion
from hotloop._backends.cuda.fused.search import find_region, find_whole_pass
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.plan import Plan, make_plan
from hotloop._backends.cuda.resident.plan import (
    ResidentPlan,
    find_resident_region,
    make_resident_plan,
    resident_needs,
)
from hotloop._errors import InputError

# A fused region is straight-line code, and 1,000 instructions take about 0.5 s to compile.
# The longer wait is for a plan that was asked for by name, and for a sweep's grid of members.
_QUICK_TO_COMPILE = 4000
_SLOW_TO_COMPILE = 15_000
_REASONS = {
    "resident": "The weights and the optimizer's state fit in one block.",
    "fused": "A warp can take its rows through these layers without leaving the chip.",
}


@dataclass(frozen=True)
class Choice:
    plan: str
    reason: str
    region: FusedRegion | None = None


def planned(wanted: str, context: Context, members: int = 1) -> tuple[Choice, Plan | ResidentPlan]:
    choice = choose_plan(wanted, context, members)
    if choice.region and choice.plan == "resident":
        return choice, make_resident_plan(context, choice.region, members)
    return choice, make_plan(context, choice.region)


def choose_plan(wanted: str, context: Context, members: int = 1) -> Choice:
    """`members` of a sweep train at once in the resident plan, and else one after another."""
    if context.is_watched:
        if wanted != "layered" and (whole := find_whole_pass(context, _SLOW_TO_COMPILE)):
            return Choice("fused", "The whole pass fits in one block.", whole)
        return Choice("layered", "Only this plan keeps a step's gradients and tensors.")
    if wanted == "layered":
        return Choice("layered", "It was asked for.")
    trains = context.update is not None
    if wanted != "auto" and trains:
        find = find_region if wanted == "fused" else find_resident_region
        region = find(context, _SLOW_TO_COMPILE)
        if isinstance(region, str):
            raise InputError(f'the {wanted} plan does not fit: {region}. Use plan="auto".')
        return Choice(wanted, "It was asked for.", region)

    most_instructions = _SLOW_TO_COMPILE if members > 1 else _QUICK_TO_COMPILE
    candidates = {"resident": find_resident_region(context, most_instructions)} if trains else {}
    candidates["fused"] = find_region(context, _QUICK_TO_COMPILE)
    regions = {
        plan: region for plan, region in candidates.items() if isinstance(region, FusedRegion)
    }
    layered = cost.layered(context, context.graph.ops)
    cycles = {}
    if not (wanted == "fused" and "fused" in regions):  # which also holds for its inference
        cycles["layered"] = members * layered
    if "fused" in regions:
        cycles["fused"] = members * (layered + cost.fused(context, regions["fused"]))
    if "resident" in regions:
        waves = math.ceil(members / context.limits.multiprocessors)
        registers = resident_needs(context, regions["resident"]).registers
        cycles["resident"] = waves * cost.resident(context, regions["resident"], registers)
    best = min(cycles, key=cycles.__getitem__)
    reasons = [_REASONS[best]] if best in _REASONS else []
    for plan, region in candidates.items():
        if plan == best:
            break
        verdict = f"does not fit: {region}" if isinstance(region, str) else "would be slower"
        reasons.append(f"The {plan} plan {verdict}.")
    return Choice(best, " ".join(reasons), regions.get(best))
