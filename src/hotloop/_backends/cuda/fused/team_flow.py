"""How values flow through a region whose warps work in teams. See kernels/team.cuh."""

from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from hotloop._backends.cuda.fused.dataflow import FRAGMENT, Dataflow, Node, Tile
from hotloop._backends.cuda.fused.structure import RowOp, matmul_of, row_tensors
from hotloop._backends.cuda.lowering.context import Context
from hotloop._graph import ops
from hotloop._graph.values import Sample, Tensor


class Phase(NamedTuple):
    """What lies between two barriers. It first `read`s some tensors from memory."""

    read: list[Tensor]
    nodes: list[Node]

    @property
    def kind(self) -> Hashable:
        """Phases of one kind, as those of equal layers are, can share their code."""
        return tuple(
            (type(ops.unfused(op)), _map_of(op).formula, *(tensor.width for tensor in op.tensors))
            for op in (node.op for node in self.nodes if _is_plain(node))
        )

    @property
    def is_plain(self) -> bool:
        """Whether it has only matmuls and maps, which need nothing from outside the chip."""
        return bool(self.nodes) and not self.read and all(map(_is_plain, self.nodes))


def _is_plain(node: Node) -> bool:
    is_drawn = any(isinstance(value, Sample) for value in node.op.reads)
    return bool(node.matmul or isinstance(node.op, ops.Map)) and not is_drawn


def _map_of(op: RowOp) -> ops.Map:
    mapped = ops.pointwise_part(op)
    assert isinstance(mapped, ops.Map)
    return mapped


def _exchanged(op: RowOp) -> list[Tensor]:
    is_whole = isinstance(op, ops.Fused | ops.Loss)
    operands = row_tensors(ops.unfused(op).reads) if is_whole else []
    return [tensor for tensor in operands if tensor.width > FRAGMENT]


class TeamFlow(Dataflow):
    """Each op runs in the first phase that it can, so derivatives go beside their values."""

    def __init__(
        self, context: Context, region: Sequence[RowOp], team: int, calls: bool = False
    ) -> None:
        self.team = team
        # The operands of which each warp needs more than its partition.
        self.exchanged = {op: _exchanged(op) for op in region}
        self.phase_of: dict[RowOp, int] = {}
        self.made_in: dict[Tile, int] = {}  # or read in
        for op in region:
            whole = self.exchanged[op]
            after = (self.made_in.get(t, 0) + (t in whole) for t in row_tensors(op.reads))
            self.phase_of[op] = phase = max(after, default=0)
            self.made_in.update((value, phase) for value in op.writes if isinstance(value, Tile))
        ordered = sorted(region, key=self.phase_of.__getitem__)
        # A narrow tensor is asked for at once, so that it has arrived when it is needed.
        self._read_in: dict[Tensor, int] = {}
        for op in ordered:
            for tensor in (t for t in row_tensors(op.reads) if t not in self.made_in):
                last = self.phase_of[op] - (tensor in self.exchanged[op])
                first = min(last, self._read_in.get(tensor, last))
                self._read_in[tensor] = first if tensor.width > FRAGMENT else 0
        self.made_in.update(self._read_in.items())
        super().__init__(context, ordered, calls)

    def _nodes(self) -> Iterator[Node]:
        for op in self.ops:
            older = (t for t in row_tensors(op.reads) if self.made_in[t] < self.phase_of[op])
            yield Node(op, tuple(older), matmul_of(op))

    @cached_property
    def phases(self) -> list[Phase]:
        """With a last one for sums alone."""
        phases = [Phase([], []) for _ in range(max(self.phase_of.values()) + 2)]
        for tensor, number in self._read_in.items():
            phases[number].read.append(tensor)
        for node in self.nodes:
            phases[self.phase_of[node.op]].nodes.append(node)
        return phases

    def partitioned(self, op: RowOp) -> list[Tensor]:
        """The operands of which each warp needs its partition."""
        mapped = op.epilogue.inputs[1:] if isinstance(op, ops.Fused) else ()
        return [t for t in row_tensors(op.reads) if t not in self.exchanged[op] or t in mapped]

    def summed_in(self, factors: Sequence[Tile]) -> int:
        """The phase in which such a term is added to its sum."""
        return 1 + max(self.made_in[tile] for tile in factors)
