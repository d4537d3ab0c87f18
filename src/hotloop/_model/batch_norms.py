"""A network's BatchNorms, and which of their running statistics training changes."""

from collections.abc import Collection, Iterable, Iterator

from hotloop._graph.traced import operations as op
from hotloop._graph.traced.nodes import Node
from hotloop._model.network import Network

_STATISTICS = slice(3, 5)  # of a BatchNorm's operands


def batch_norm_weights(network: Network) -> set[str]:
    """With their running statistics."""
    return _names(each for _, node in _batch_norms(network) for each in node.operands[1:])


def frozen_statistics(network: Network, frozen: Collection[str]) -> set[str]:
    return _statistics(node for norm, node in _batch_norms(network) if norm.is_frozen(node, frozen))


def tracked_statistics(network: Network, frozen: Collection[str]) -> set[str]:
    norms = _batch_norms(network)
    return _statistics(
        node for norm, node in norms if norm.training and not norm.is_frozen(node, frozen)
    )


def _batch_norms(network: Network) -> Iterator[tuple[op.BatchNorm, Node]]:
    nodes = (node for function in network.functions for node in function.nodes)
    return ((node.operation, node) for node in nodes if isinstance(node.operation, op.BatchNorm))


def _statistics(norms: Iterable[Node]) -> set[str]:
    return _names(each for node in norms for each in node.operands[_STATISTICS])


def _names(nodes: Iterable[Node]) -> set[str]:
    return {node.operation.name for node in nodes if isinstance(node.operation, op.Weight)}
