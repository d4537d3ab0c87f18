"""Finds the fused plan's chain: which layers it takes, on what team, with which gradients."""

from collections.abc import Iterator, Sequence

from hotloop._backends.cuda import cost
from hotloop._backends.cuda.chain.layout import (
    MOST_INSTRUCTIONS,
    MOST_REGISTERS,
    Chain,
    Layer,
    Team,
    lay_out,
    layers_of,
    weight_patches,
)
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.memory import format_bytes
from hotloop._graph import ops

_TEAMS = (Team(8, 8), Team(4, 4), Team(8, 4), Team(8, 2))
_MOST_LAYERS = 16


def chainable(stage: Sequence[ops.Op]) -> list[ops.Op]:
    """The ops that treat each row by itself."""
    others = ops.GradientOp | ops.SumMasses | ops.Update | ops.Advance
    return [op for op in stage if not isinstance(op, others)]


def obstacle(context: Context, chain: Chain, registers: int, shared_bytes: int) -> str | None:
    """Why a kernel around this chain cannot run, as the end of a sentence."""
    if shared_bytes > (limit := context.limits.shared_bytes):
        return (
            f"would need {format_bytes(shared_bytes)} of shared memory, "
            f"and a block has {format_bytes(limit)}"
        )
    if registers > MOST_REGISTERS:
        return f"would need about {registers} registers a thread, and there are {MOST_REGISTERS}"
    if chain.instructions > MOST_INSTRUCTIONS:
        return "would be too much code for one kernel"
    return None


def find_chain(context: Context) -> Chain | str:
    """The fastest by `cost`, or why there is none."""
    stage = context.graph.ops
    found: list[Chain] = []
    reason = "the network has no dense layer"
    for chained in _tails(chainable(stage)):
        bare = lay_out(context, chained, [], _TEAMS[0], 0)
        if problem := obstacle(context, bare, bare.registers, bare.shared_bytes):
            reason = f"even its last layer {problem}"
            break
        layers = [
            layer for layer in layers_of(stage) if layer.weight.output.parameter in bare.offsets
        ]
        for team in _TEAMS if layers else _TEAMS[:1]:
            found += _with_gradients(context, chained, layers, team)
    return min(found, key=lambda chain: cost.fused(context, chain)) if found else reason


def _tails(path: Sequence[ops.Op]) -> Iterator[Sequence[ops.Op]]:
    """From the last dense layer's product to its input gradient, then from each earlier one's."""
    products = [ops.unfused(op) for op in path]
    forward = [(i, op.weight) for i, op in enumerate(products) if isinstance(op, ops.Dense)]
    ends = {op.weight: i for i, op in enumerate(products) if isinstance(op, ops.DenseInputGradient)}
    for start, weight in reversed(forward[-_MOST_LAYERS:]):
        if start == forward[0][0]:
            yield path
        else:  # the targets are gathered beside an earlier layer, off the step's path
            tail = path[start : ends.get(weight, len(path)) + 1]
            yield [op for op in tail if not isinstance(ops.unfused(op), ops.Gather)]


def _with_gradients(
    context: Context, chained: Sequence[ops.Op], layers: Sequence[Layer], team: Team
) -> Iterator[Chain]:
    """With no gradient on chip, and with as many as fit: first those that take least room."""
    ranked = sorted(layers, key=lambda layer: weight_patches(layer.weight.output.parameter))
    # Two small teams share a multiprocessor.
    spare_bytes = context.limits.shared_bytes * team.warps // 8 - 1024
    yield lay_out(context, chained, [], team, spare_bytes)
    for count in range(len(ranked), 0, -1):
        chain = lay_out(context, chained, ranked[:count], team, spare_bytes)
        if not obstacle(context, chain, chain.registers, chain.shared_bytes):
            yield chain
            return
