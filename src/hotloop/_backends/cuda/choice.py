"""Which plan runs a graph, and why."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from hotloop._backends.cuda.cost import Costs
from hotloop._backends.cuda.fused.job import lower_region
from hotloop._backends.cuda.fused.layout import FusedRegion
from hotloop._backends.cuda.fused.search import find_regions, find_whole_pass
from hotloop._backends.cuda.job import QUICK_TO_COMPILE
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.plan import Plan, make_plan
from hotloop._backends.cuda.resident.layout import ResidentStep
from hotloop._backends.cuda.resident.plan import (
    ResidentPlan,
    find_resident_step,
    make_resident_plan,
)
from hotloop._errors import InputError

# A longer wait than QUICK_TO_COMPILE is for a plan that was asked for by name, and for a sweep.
_SLOW_TO_COMPILE = 15_000
_SPILLS_IF_ASKED_FOR = 128  # registers
_ASKED_FOR = "It was asked for."
_RESIDENT = "The weights and the optimizer's state fit in one block."
_FUSED = "A warp can take its rows through these layers without leaving the chip."

T = TypeVar("T")


@dataclass(frozen=True)
class Choice:
    plan: str
    reason: str
    regions: Sequence[FusedRegion] = ()  # of the fused plan
    resident: ResidentStep | None = None


def planned(wanted: str, context: Context, members: int = 1) -> tuple[Choice, Plan | ResidentPlan]:
    choice = choose_plan(wanted, context, members)
    if choice.resident:
        return choice, make_resident_plan(choice.resident, members)
    return choice, make_plan(context, [lower_region(context, each) for each in choice.regions])


def choose_plan(wanted: str, context: Context, members: int = 1) -> Choice:
    """`members` of a sweep train at once in the resident plan, and else one after another."""
    if context.is_watched:
        if wanted != "layered" and (whole := find_whole_pass(context, _SLOW_TO_COMPILE)):
            return Choice("fused", "The whole pass fits in one block.", [whole])
        return Choice("layered", "Only this plan keeps a pass's tensors.")
    if wanted == "layered":
        return Choice("layered", _ASKED_FOR)
    if wanted == "auto" or not _is_fit(context):
        return _fastest(context, members, prefers_fused=wanted == "fused")
    if wanted == "fused":
        regions = find_regions(context, Costs(context), _SLOW_TO_COMPILE)
        return Choice(wanted, _ASKED_FOR, _required(wanted, regions))
    step = find_resident_step(context, _SLOW_TO_COMPILE, _SPILLS_IF_ASKED_FOR)
    return Choice(wanted, _ASKED_FOR, resident=_required(wanted, step))


def _is_fit(context: Context) -> bool:
    """Unlike `train_step`, it keeps no gradients, which the resident plan could not."""
    return context.update is not None and not context.graph.keeps_gradients


def _required(plan: str, found: T | str) -> T:
    if isinstance(found, str):
        raise InputError(f'the {plan} plan does not fit: {found}. Use plan="auto".')
    return found


def _fastest(context: Context, members: int, prefers_fused: bool) -> Choice:
    costs = Costs(context)
    layered = costs.layered(context.graph.ops)
    cycles = {"layered": math.inf if prefers_fused else members * layered}
    choices: dict[str, Choice | str] = {}
    if _is_fit(context):
        step = find_resident_step(context, _SLOW_TO_COMPILE if members > 1 else QUICK_TO_COMPILE)
        choices["resident"] = (
            step if isinstance(step, str) else Choice("resident", _RESIDENT, (), step)
        )
        if not isinstance(step, str):
            waves = math.ceil(members / context.limits.multiprocessors)
            cycles["resident"] = waves * costs.resident(step)
    regions = find_regions(context, costs, QUICK_TO_COMPILE)
    choices["fused"] = regions if isinstance(regions, str) else Choice("fused", _FUSED, regions)
    if not isinstance(regions, str):
        cycles["fused"] = members * (layered + sum(map(costs.fused, regions)))
    best = min(cycles, key=cycles.__getitem__)
    reasons: list[str] = []
    for plan, choice in choices.items():
        if plan == best and isinstance(choice, Choice):
            return replace(choice, reason=" ".join([choice.reason, *reasons]))
        verdict = f"does not fit: {choice}" if isinstance(choice, str) else "would be slower"
        reasons.append(f"The {plan} plan {verdict}.")
    return Choice("layered", " ".join(reasons))
