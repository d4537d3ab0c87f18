"""What training lowers, as one graph from the data's arrays to its terms and its metrics."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

from hotloop import losses
from hotloop._errors import InputError
from hotloop._graph.lowering.terms import Part, parts_of
from hotloop._graph.traced import operations as op
from hotloop._graph.traced.building import in_shape
from hotloop._graph.traced.evaluation import mixes_rows
from hotloop._graph.traced.inlining import substituted
from hotloop._graph.traced.nodes import Function, Node, reachable
from hotloop._graph.traced.tensor import Tensor, unwrapped
from hotloop._model.comparison import require_named_terms
from hotloop._model.ids import IdChecks, id_checks
from hotloop.losses._loss import ClassifierLoss

_LAYERS_AS_ONE = 16  # dense ones, whose results may all be held at once, as an ensemble's are


class Outputs(NamedTuple):
    """The outputs of an objective's function, by what they are."""

    terms: tuple[Node, ...]
    metrics: tuple[Node, ...]
    hits: tuple[Node, ...]  # one, if the accuracy is a metric like any other
    of_network: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Objective:
    """`functions` are for training and for evaluation. Their inputs are x, and then any targets."""

    functions: Mapping[bool, Function]
    counts: tuple[int, int, int]  # of its terms, its metrics and its hits
    term_names: tuple[str, ...]  # or none
    metric_names: tuple[str, ...] = ()
    target_count: int = 0
    built_in_loss: losses.Loss | None = None  # which checks its own labels

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def digest(self) -> str:
        graphs = "".join(function.digest for function in self.functions.values())
        return f"{graphs} {self.term_names} {self.metric_names}"

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of a row of each array, by the name of its source."""
        inputs = self.functions[False].inputs
        count = len(inputs) - self.target_count
        names = [*(f"x{i}" for i in range(count)), *(f"y{i}" for i in range(self.target_count))]
        return {name: node.sizes for name, node in zip(names, inputs, strict=True)}

    def outputs(self, training: bool) -> Outputs:
        rest, groups = self.functions[training].outputs, []
        for count in self.counts:
            groups.append(rest[:count])
            rest = rest[count:]
        return Outputs(groups[0], groups[1], groups[2], rest)

    @cached_property
    def _parts(self) -> dict[Node, list[Part]]:
        scored = (
            node for mode in self.functions for some in self.outputs(mode)[:3] for node in some
        )
        return {node: parts_of(node) for node in scored}

    def parts(self, node: Node) -> list[Part]:
        return self._parts[node]

    def roots(self, training: bool) -> list[Node]:
        """What is computed for the terms and the metrics."""
        scored = (node for some in self.outputs(training)[:3] for node in some)
        return [part.node for node in scored for part in self.parts(node)]

    @cached_property
    def mixes_rows(self) -> bool:
        """Whether a score in evaluation depends on how the rows are cut into batches."""
        return any(map(mixes_rows, reachable(self.roots(False))))

    @property
    def has_accuracy(self) -> bool:
        return isinstance(self.built_in_loss, ClassifierLoss) and self.counts[0] == 1

    @cached_property
    def takes_labels(self) -> bool:
        """Whether its loss has a cross-entropy, whose outputs are no estimates of the targets."""
        operations = [node.operation for node in reachable(self.outputs(False).terms)]
        return any(
            isinstance(o, op.CrossEntropy) or o == op.Map("binary_cross_entropy")
            for o in operations
        )

    @cached_property
    def takes_class_labels(self) -> bool:
        """Whether every term is a cross-entropy with one label a row."""
        return all(
            isinstance(term.operation, op.CrossEntropy) and term.size == 1
            for term in self.outputs(False).terms
        )

    @cached_property
    def widest(self) -> int:
        return max(map(widest_row, self.functions.values()))

    @cached_property
    def id_checks(self) -> dict[bool, IdChecks]:
        checks = {}
        for mode, function in self.functions.items():
            terms = self.outputs(mode).terms if self.built_in_loss else ()
            given = (t.operands[1] for t in terms if isinstance(t.operation, op.CrossEntropy))
            labels = reachable(given)
            checks[mode] = id_checks(function.inputs, self.roots(mode), exempt=labels)
        return checks

    @cached_property
    def distinct_id_checks(self) -> list[IdChecks]:
        """Those of evaluation, and those of training if its ids are computed in another way."""
        by_digest = {
            Function(
                tuple(checks.inputs), tuple(checks.on_host), len(checks.on_host)
            ).digest: checks
            for checks in self.id_checks.values()
        }
        return list(by_digest.values())

    def require_weighable(self) -> None:
        for term in self.outputs(True).terms:
            for node in (part.node for part in self.parts(term) if not part.node.has_batch):
                if any(each.has_batch for each in reachable([node])):
                    raise InputError(
                        "sample_weight needs a loss with a value for each row, and this one is a "
                        "function of sums over the batch; pass the weights as an array to minimize"
                    )


def widest_row(function: Function) -> int:
    """The most values that a row of any of its tensors has. Many branches count as a wide one."""
    rows = [node for node in function.nodes if node.has_batch]
    in_dense_layers = sum(node.size for node in rows if isinstance(node.operation, op.Dense))
    return max(1, in_dense_layers // _LAYERS_AS_ONE, *(node.size for node in rows))


def of_terms(functions: Mapping[bool, Function]) -> Objective:
    """From an objective of the user's."""
    train, infer = functions[True], functions[False]
    if train.packing != infer.packing:
        raise InputError("the objective returns other terms in training than in evaluation")
    require_named_terms("the objective", train)
    return Objective(functions, (len(train.outputs), 0, 0), _term_names(train))


def _term_names(function: Function) -> tuple[str, ...]:
    return function.packing if isinstance(function.packing, tuple) else ()


def supervised(
    forward: Mapping[bool, Function],
    loss: Function | None,
    metrics: Mapping[str, Function],
    built_in: losses.Loss | None,
) -> Objective:
    """The network, followed by its loss and its metrics."""
    if loss is None:
        return Objective(forward, (0, 0, 0), ())
    if built_in and built_in._weighs_rows and forward[False].packing is not None:
        raise InputError(
            "class_weights and ignore_index are for one output; for several, write the loss as a "
            "function"
        )
    if both := metrics.keys() & set(_term_names(loss)):
        raise InputError(f"{min(both)!r} names both a metric and a term of the loss")
    functions, counts = {}, (0, 0, 0)
    for mode, network in forward.items():
        first, given = len(network.inputs), loss.inputs[len(network.outputs) :]
        targets = [Node(op.Input(first + i, node.shape)) for i, node in enumerate(given)]
        terms, *scores = (
            _applied(each, [*network.outputs, *targets]) for each in (loss, *metrics.values())
        )
        hits = []
        if built_in and network.packing is None:
            # A sigmoid that is folded into the loss is not in the comparison with zero either.
            logits = (
                terms[0].operands[0]
                if terms[0].operation == op.Map("binary_cross_entropy")
                else network.outputs[0]
            )
            hits = [built_in._hits(Tensor(logits), Tensor(targets[0]))]
        hits = [unwrapped(each) for each in hits if each is not None]
        counts = len(terms), len(scores), len(hits)
        outputs = *terms, *(score for (score,) in scores), *hits, *network.outputs
        functions[mode] = Function(
            (*network.inputs, *targets), outputs, len(outputs), network.calls
        )
    return Objective(functions, counts, _term_names(loss), tuple(metrics), len(given), built_in)


def _applied(function: Function, arguments: list[Node]) -> list[Node]:
    pairs = zip(function.inputs, arguments, strict=True)
    copies = substituted(function.outputs, {old: in_shape(new, old.shape) for old, new in pairs})
    return [copies[node] for node in function.outputs]
