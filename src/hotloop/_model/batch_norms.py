"""A network's BatchNorms, and which of their running statistics training changes."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from hotloop._graph.traced import operations as op
from hotloop._model.network import Network


class BatchNormNames(NamedTuple):
    """An empty name stands for a constant."""

    weight: str
    bias: str
    mean: str
    variance: str

    def is_frozen(self, frozen: Collection[str]) -> bool:
        """Then it normalises by its running statistics in training too, as the lowering has it."""
        return self.mean in frozen or (self.weight in frozen and self.bias in frozen)


def batch_norms(network: Network, only_training: bool = False) -> list[BatchNormNames]:
    return [
        BatchNormNames(*(getattr(each.operation, "name", "") for each in node.operands[1:]))
        for function in network.functions
        for node in function.nodes
        if isinstance(node.operation, op.BatchNorm)
        and (node.operation.training or not only_training)
    ]


def frozen_statistics(network: Network, frozen: Collection[str]) -> set[str]:
    return _statistics(each for each in batch_norms(network) if each.is_frozen(frozen))


def tracked_statistics(network: Network, frozen: Collection[str]) -> set[str]:
    training = batch_norms(network, only_training=True)
    return _statistics(each for each in training if not each.is_frozen(frozen))


def _statistics(norms: Iterable[BatchNormNames]) -> set[str]:
    return {name for each in norms for name in (each.mean, each.variance)}
