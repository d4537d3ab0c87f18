"""The graph of ops that each of a model's calls runs."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from hotloop._errors import InputError
from hotloop._graph import ops
from hotloop._graph.graph import Graph, with_gradients
from hotloop._graph.lowering.layouts import Held
from hotloop._graph.lowering.lowering import Lowering, Source
from hotloop._graph.lowering.terms import Totals
from hotloop._graph.merging import merge
from hotloop._graph.ops import Op, Update
from hotloop._graph.pooling import pool_before_maps
from hotloop._graph.pruning import prune
from hotloop._graph.random import EVALUATION_STREAM
from hotloop._graph.traced.nodes import Call, Function, Node
from hotloop._graph.values import Parameter, Sample, Tensor
from hotloop._graph.verifier import verified
from hotloop._graph.vjp import vjp
from hotloop._model.ids import id_checks
from hotloop._model.network import Network
from hotloop._model.objective import Objective
from hotloop._model.scores import Readout

STAGE = "step"
ROW_WEIGHTS = "row_weights"  # what each row's loss is multiplied by
MEAN_WEIGHTS = "mean_weights"  # what each row adds to the divisor of a mean loss


class Variant(NamedTuple):
    """What a graph depends on besides its function: how the arrays come."""

    sources: tuple[Source, ...]
    weighted: bool = False


def plain_variant(names: Iterable[str]) -> Variant:
    return Variant(tuple(map(Source, names)))


@dataclass(frozen=True)
class Step:
    """A graph, with what its caller needs to read its results."""

    graph: Graph
    readout: Readout = field(default_factory=Readout)
    tensors: dict[Node, Held] = field(default_factory=dict)  # that it keeps
    grads: dict[str, dict[Tensor, Tensor]] = field(default_factory=dict)  # by stage, of those
    function: Function | None = None  # that those nodes are of

    @cached_property
    def draws(self) -> bool:
        return has_samples(self.graph.ops)

    @cached_property
    def sources_by_stage(self) -> dict[str, tuple[str, ...]]:
        return {name: Graph({name: stage}).sources for name, stage in self.graph.stages.items()}

    @cached_property
    def gradients_by_stage(self) -> dict[str, frozenset[Parameter]]:
        return {name: frozenset(with_gradients(stage)) for name, stage in self.graph.stages.items()}


def has_samples(some_ops: Iterable[ops.Op]) -> bool:
    return any(isinstance(value, Sample) for op in some_ops for value in op.reads)


def lowering_for(
    network: Network,
    variant: Variant,
    roots: Sequence[Node],
    training: bool,
    frozen: Collection[str] = (),
) -> Lowering:
    first_stream = 0 if training else EVALUATION_STREAM
    return Lowering(network.parameters, variant.sources, roots, frozen, first_stream)


def single_stage(
    stage: Sequence[ops.Op], keeps_gradients: bool, kept: Iterable[Tensor] = ()
) -> Graph:
    return verified(prune(Graph({STAGE: tuple(stage)}, frozenset(kept), keeps_gradients)))


def merged(stage: Sequence[ops.Op], kept: Collection[Tensor] = ()) -> list[ops.Op]:
    for some in (stage, result := merge(stage, kept)):
        verified(Graph({STAGE: tuple(some)}))
    return result


def trainable(network: Network, frozen: Collection[str]) -> list[Parameter]:
    return [parameter for parameter in network.trained if parameter.name not in frozen]


def top_calls(function: Function) -> list[Call]:
    """Those of its layers: of the modules that the function calls, or that the network does."""
    calls, is_in_root = [], False
    for call in reversed(function.calls):
        is_in_root = not call.path if call.depth == 0 else is_in_root
        if call.path and call.depth == is_in_root:
            calls.append(call)
    return calls[::-1] or list(function.calls[-1:])


def prediction(network: Network, function: Function, variant: Variant) -> Step:
    """Output i goes to the array "result{i}" if it has the batch's rows, and is kept if not."""
    lowering = lowering_for(network, variant, function.outputs, training=False)
    lowering.lower(function.outputs)
    tensors = {}
    for index, node in enumerate(function.outputs):
        if node.has_batch:
            lowering.ops.append(ops.Scatter(lowering.flat(node), f"result{index}"))
        else:
            tensors[node] = lowering.held(node)
    kept = [each.tensor for each in tensors.values()]
    checked = id_checks(function.inputs, function.outputs).on_device
    readout = Readout(id_slots=dict(zip(Totals(lowering).check(checked), checked, strict=True)))
    stage = [*merged(lowering.ops, kept), ops.Advance(draws=has_samples(lowering.ops))]
    return Step(single_stage(stage, False, kept), readout, tensors, function=function)


def _add_scores(
    lowering: Lowering, objective: Objective, training: bool, weighted: bool
) -> Readout:
    totals = Totals(lowering, (ROW_WEIGHTS, MEAN_WEIGHTS) if weighted else None)
    outputs, checked = objective.outputs(training), objective.id_checks[training].on_device
    terms = [totals.term(objective.parts(node)) for node in outputs.terms]
    accuracy = [each for node in outputs.hits for each in totals.metric(objective.parts(node))]
    if objective.has_accuracy:
        accuracy += totals.hits
    metrics = [totals.metric(objective.parts(node)) for node in outputs.metrics]
    return Readout(
        [summand for term in terms for summand in term],
        accuracy,
        dict(zip(objective.term_names, terms, strict=False)),
        dict(zip(objective.metric_names, metrics, strict=True)),
        dict(zip(totals.check(checked), checked, strict=True)),
    )


def evaluation(network: Network, objective: Objective, variant: Variant) -> Step:
    lowering = lowering_for(network, variant, objective.roots(False), training=False)
    readout = _add_scores(lowering, objective, False, variant.weighted)
    stage = [*merged(lowering.ops), ops.Advance(draws=has_samples(lowering.ops))]
    return Step(single_stage(stage, keeps_gradients=False), readout)


@dataclass(frozen=True)
class Gradients:
    """A training step but for its update, which depends on the weights that it reaches."""

    ops: tuple[Op, ...]
    parameters: tuple[Parameter, ...]
    readout: Readout

    def step(self, update: Update, keeps_gradients: bool) -> Step:
        stage = [*self.ops, update, ops.Advance(draws=True, steps=True)]
        return Step(single_stage(stage, keeps_gradients), self.readout)


def gradients(
    network: Network, objective: Objective, variant: Variant, frozen: Collection[str]
) -> Gradients:
    lowering = lowering_for(network, variant, objective.roots(True), True, frozen)
    readout = _add_scores(lowering, objective, True, variant.weighted)
    with_losses = pool_before_maps(merged(lowering.ops))
    forward, backward, _ = vjp(with_losses, trainable(network, frozen), saves_slopes=True)
    reached = set(with_gradients(backward))
    parameters = tuple(parameter for parameter in network.trained if parameter in reached)
    return Gradients((*forward, *backward, *lowering.closing_ops), parameters, readout)


def lone_update(update: ops.Update) -> Step:
    return Step(single_stage([update, ops.Advance(steps=True)], keeps_gradients=True))


class Staging(NamedTuple):
    training: bool
    keeps_everything: bool = False  # each layer's output, and the gradient by it
    has_effects: bool = True  # on the running statistics, and on the next draws


def staged(
    network: Network,
    objective: Objective,
    variant: Variant,
    frozen: Collection[str],
    staging: Staging,
) -> Step:
    """A "forward" stage, then either "from_targets" or "from_gradient" as the backward pass.

    The second reads the gradient by output i from the array "dy{i}".
    """
    function, outputs = (
        objective.functions[staging.training],
        objective.outputs(staging.training).of_network,
    )
    inputs = function.inputs[: len(function.inputs) - objective.target_count]
    layers = [node for call in top_calls(function) for node in call.outputs]
    shown = [*inputs, *(layers if staging.keeps_everything else ()), *outputs]
    lowering = lowering_for(
        network, variant, [*shown, *objective.roots(staging.training)], staging.training, frozen
    )
    lowering.copies_reshapes = staging.keeps_everything
    lowering.lower(shown)
    tensors = {node: lowering.held(node) for node in shown}
    seeded = (
        []
        if staging.keeps_everything
        else [
            lowering.flat(node) if tensors[node].is_by_position else tensors[node].tensor
            for node in outputs
        ]
    )
    closing, forward, lowering.ops = list(lowering.closing_ops), lowering.ops, []
    readout = _add_scores(lowering, objective, staging.training, variant.weighted)
    kept = {each.tensor for each in tensors.values()}
    later = {value for op in lowering.ops for value in op.tensors}
    forward = merged(forward, {*kept, *seeded, *later})
    draws = staging.has_effects and (staging.training or has_samples(forward))
    stages = {"forward": (*forward, *closing * staging.has_effects, ops.Advance(draws=draws))}

    by: list[Tensor | Parameter] = [
        *trainable(network, frozen),
        *(tensors[node].tensor for node in (shown if staging.keeps_everything else inputs)),
    ]
    with_losses, backward, all_grads = vjp([*forward, *merged(lowering.ops)], by)
    stages["from_targets"] = (*with_losses[len(forward) :], *backward, ops.Advance())
    grads = {"from_targets": all_grads}
    if seeded:
        gathers = [ops.Gather(f"dy{i}", "real", y.like()) for i, y in enumerate(seeded)]
        seeds = {
            y: [g.output for g, each in zip(gathers, seeded, strict=True) if each is y]
            for y in seeded
        }
        _, backward, grads["from_gradient"] = vjp(forward, by, seeds)
        stages["from_gradient"] = (*gathers, *backward, ops.Advance())
    grads = {
        stage: {t: found[t] for t in by if isinstance(t, Tensor) and t in found}
        for stage, found in grads.items()
    }
    kept.update(grad for found in grads.values() for grad in found.values())
    return Step(verified(prune(Graph(stages, frozenset(kept)))), readout, tensors, grads, function)


def require_trained(network: Network, parameters: Collection[Parameter]) -> None:
    """`parameters` are those that have a gradient."""
    if network.trained and not parameters:
        raise InputError(
            "there is nothing to train: the loss depends on no weight that is not frozen, or only "
            "through derivatives that are zero, as ReLU's second is"
        )
