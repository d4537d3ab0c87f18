"""What a backend compiles: stages of ops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from hotloop._graph import ops
from hotloop._graph.ops import Op
from hotloop._graph.random import VIEWS
from hotloop._graph.values import Gradient, Parameter, Role, Tensor, Value


@dataclass(frozen=True, eq=False)
class Graph:
    """Named lists of ops, each run as a whole. A stage may read what an earlier one wrote.

    The caller may read the tensors in `kept` afterwards. Gradients reach the model's storage only
    with `keeps_gradients`; otherwise a backend may hand them straight to the update. A stage
    without an `Advance` stays on its first batch, and reports no totals.
    """

    stages: Mapping[str, tuple[Op, ...]]
    kept: frozenset[Tensor] = frozenset()
    keeps_gradients: bool = True
    # A rewrite keeps them in order, so that a plan and its program lay them out alike.
    constants: tuple[Parameter, ...] = ()

    def __post_init__(self) -> None:
        read = (value for op in self.ops for value in op.reads if isinstance(value, Parameter))
        found = (each for each in read if each.role is Role.CONSTANT)
        object.__setattr__(self, "constants", tuple(dict.fromkeys((*self.constants, *found))))

    @cached_property
    def ops(self) -> list[Op]:
        return [op for stage in self.stages.values() for op in stage]

    @cached_property
    def lasting(self) -> frozenset[Value]:
        """The tensors that must outlive the stage that wrote them."""
        values: set[Value] = set(self.kept)
        for stage in self.stages.values():
            written = {value for op in stage for value in op.writes}
            read = (value for op in stage for value in op.reads if isinstance(value, Tensor))
            values.update(value for value in read if value not in written)
        return frozenset(values)

    @cached_property
    def sources(self) -> tuple[str, ...]:
        """The arrays that are bound when it runs. A kernel knows each by its position here."""
        users = list(map(ops.unfused, self.ops))
        kinds = ops.Gather | ops.Scatter | ops.SumWeights
        views = {VIEWS for op in users if isinstance(op, ops.Gather) and VIEWS in op.augment}
        return tuple(sorted({op.source for op in users if isinstance(op, kinds)} | views))

    @cached_property
    def total_count(self) -> int:
        slots = [op.slot for op in self.ops if isinstance(op, ops.Loss)]
        slots += [op.hits_slot for op in self.ops if isinstance(op, ops.CrossEntropy)]
        return 1 + max(slots, default=ops.WEIGHT_SUM)

    def flops(self, batch_rows: int) -> int:
        """The arithmetic in the matmuls, which is nearly all of it."""
        return sum(_flops(op, batch_rows) for op in map(ops.unfused, self.ops))

    def rewritten(self, rewrite: Callable[[Sequence[Op]], Sequence[Op]]) -> "Graph":
        stages = {name: tuple(rewrite(stage)) for name, stage in self.stages.items()}
        return replace(self, stages=stages)


def _flops(op: Op, batch_rows: int) -> int:
    if not isinstance(op, ops.Matmul | ops.Convolution | ops.WeightGradient):
        return 0
    weight = op.output.parameter if isinstance(op, ops.WeightGradient) else op.weight
    windows = op.window.outputs if isinstance(op, ops.Windowed) else 1
    return 2 * weight.size * windows * (op.tensors[0].rows or batch_rows)


def with_gradients(some_ops: Sequence[Op]) -> tuple[Parameter, ...]:
    """The parameters whose gradients they compute."""
    written = (value for op in some_ops for value in op.writes if isinstance(value, Gradient))
    return tuple(dict.fromkeys(gradient.parameter for gradient in written))
