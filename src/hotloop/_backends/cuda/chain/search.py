"""Finds the fused plan's chain: which layers it takes, on what team, with which gradients."""

from collections.abc import Iterator, Sequence
from itertools import islice

from hotloop._backends.cuda import cost
from hotloop._backends.cuda.chain.layout import (
    Chain,
    GradientOps,
    Needs,
    Team,
    lay_out,
    layers_of,
    weight_patches,
)
from hotloop._backends.cuda.job import MOST_ARGUMENTS
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.memory import format_bytes
from hotloop._graph import ops

_TEAMS = (Team(8, 8), Team(4, 4), Team(8, 4), Team(8, 2), Team(8, 1))
# Without gradients, the team is the same for any number of rows: the first of these that fits.
_INFERENCE_TEAMS = (Team(16, 16), Team(8, 8))
_MOST_LAYERS = 16
_MOST_ROWS_ALONE = 1024
NOT_PLAIN = "it is for dense layers, apart from images and BatchNorm"


def chainable(stage: Sequence[ops.Op]) -> list[ops.Op]:
    """The ops that treat each row by itself."""
    others = ops.GradientOp | ops.SumWeights | ops.Update | ops.Advance
    return [op for op in stage if not isinstance(op, others)]


def obstacle(context: Context, chain: Chain, needs: Needs, most_instructions: int) -> str | None:
    """Why a kernel around this chain cannot run, as the end of a sentence."""
    if needs.shared_bytes > (limit := context.limits.shared_bytes):
        return (
            f"would need {format_bytes(needs.shared_bytes)} of shared memory, "
            f"and a block has {format_bytes(limit)}"
        )
    if needs.registers - needs.spillable > chain.team.most_registers:
        return "would need more registers than a block has"
    if 2 * sum(len(op.reads) + len(op.writes) for op in chain.all_ops) > MOST_ARGUMENTS:
        return "would have too many operands for one kernel"
    if needs.instructions > most_instructions:
        return "would take too long to compile"
    return None


def find_chain(context: Context, most_instructions: int) -> Chain | str:
    """The fastest by `cost`, or why there is none."""
    stage = context.graph.ops
    all_layers = layers_of(stage)
    found: list[Chain] = []
    reason = "the network has no dense layer"
    for chained in _tails(chainable(stage)):
        if not all(op.is_plain for op in chained):
            reason = NOT_PLAIN
            break
        bare = lay_out(context, chained, [], _INFERENCE_TEAMS[-1], 0)
        if problem := obstacle(context, bare, bare.needs, most_instructions):
            reason = f"even its last layer {problem}"
            break
        layers = [layer for layer in all_layers if layer.weight.output.parameter in bare.offsets]
        teams = _TEAMS if layers else _INFERENCE_TEAMS
        fitting = [
            each
            for team in teams
            for each in _forms(context, chained, layers, team, most_instructions)
        ]
        found += fitting if layers else fitting[:1]
    return min(found, key=lambda chain: cost.fused(context, chain)) if found else reason


def find_whole_pass(context: Context, most_instructions: int) -> Chain | None:
    """For one block, which then has the whole of each gradient and needs no other launch."""
    stage = context.graph.ops
    is_lone_pass = not any(isinstance(op, ops.Advance) for op in stage)
    if not (is_lone_pass and context.capacity <= _MOST_ROWS_ALONE):
        return None
    room = context.limits.shared_bytes
    chain = lay_out(context, chainable(stage), layers_of(stage), _TEAMS[-1], room)
    return None if obstacle(context, chain, chain.needs, most_instructions) else chain


def _tails(path: Sequence[ops.Op]) -> Iterator[Sequence[ops.Op]]:
    """From the last dense layer's product to its input gradient, then from each earlier one's."""
    products = [ops.unfused(op) for op in path]
    forward = [(i, op.weight) for i, op in enumerate(products) if isinstance(op, ops.Dense)]
    ends = {op.weight: i for i, op in enumerate(products) if isinstance(op, ops.DenseInputGradient)}
    for start, weight in reversed(forward[-_MOST_LAYERS:]):
        if start == forward[0][0] and all(op.is_plain for op in path):
            yield path
        else:  # the targets are gathered beside an earlier layer, off the step's path
            tail = path[start : ends.get(weight, len(path)) + 1]
            yield [op for op in tail if not isinstance(ops.unfused(op), ops.Gather)]


def _forms(
    context: Context,
    chained: Sequence[ops.Op],
    layers: Sequence[GradientOps],
    team: Team,
    most_instructions: int,
) -> Iterator[Chain]:
    """With no gradient on chip, and with as many as fit: first those that take least room."""
    ranked = sorted(layers, key=lambda layer: weight_patches(layer.weight.output.parameter))
    # Two small teams share a multiprocessor.
    spare_bytes = context.limits.room_for_each_of(max(1, 8 // team.warps))
    for counts in ([0], range(len(ranked), 0, -1)):
        chains = (lay_out(context, chained, ranked[:count], team, spare_bytes) for count in counts)
        yield from islice(
            (c for c in chains if not obstacle(context, c, c.needs, most_instructions)), 1
        )
