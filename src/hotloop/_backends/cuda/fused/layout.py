"""Where a fused region keeps each value, and how much of a multiprocessor that takes."""

import functools
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hotloop._backends.cuda.fused.dataflow import (
    FRAGMENT,
    Dataflow,
    Node,
    RowSum,
    Tile,
    fragments,
    weight_fragments,
)
from hotloop._backends.cuda.fused.structure import row_tensors
from hotloop._backends.cuda.limits import HALF_PRECISIONS, WARP, Limits
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.memory import round_up
from hotloop._graph import ops
from hotloop._graph.values import Parameter, Sample, Tensor

NARROW_INPUTS = 2 * FRAGMENT  # so few can wait in the registers during other work
BANK_BYTES = 128
VECTOR = "ChipVector"
_MOST_REGISTERS = 255
_WARPGROUP = 4
_LOOP_REGISTERS = 36
CALL_REGISTERS = 16
_REGISTER_FILE = 1 << 16
_MOST_WARPS = 16  # on a multiprocessor; more would each get too few registers


class FragmentUnit(NamedTuple):
    """An arithmetic unit of fragment_matmul.cuh, and a warp's cost to multiply two fragments."""

    name: str
    element: str
    cycles: int
    instructions: int
    bias: str = VECTOR


WARPGROUPS = FragmentUnit("WarpgroupFragments", "Half", 23, 1, "WarpgroupFragments::Bias")
_UNITS = {
    **dict.fromkeys(HALF_PRECISIONS, FragmentUnit("TensorFragments", "Half", 25, 3)),
    "tf32": FragmentUnit("TensorFragments", "ExactTf32", 76, 15),
    "float32": FragmentUnit("PlainFragments", "Real", 390, 38),
    "float64": FragmentUnit("PlainFragments", "Real", 880, 44),
}
# Where both operands are in shared memory, which saves the shuffles.
_UNITS_ON_STASH = _UNITS | {
    "float32": FragmentUnit("PlainFragments", "Real", 230, 20),
    "float64": FragmentUnit("PlainFragments", "Real", 520, 24),
}


def unit_for(precision: str, limits: Limits, warps_together: int, on_stash: bool) -> FragmentUnit:
    has_warpgroups = limits.has_warpgroups and warps_together % _WARPGROUP == 0
    if has_warpgroups and precision in HALF_PRECISIONS:
        return WARPGROUPS
    return (_UNITS_ON_STASH if on_stash else _UNITS)[precision]


@dataclass(frozen=True)
class BlockShape:
    """A block's warps. The first have rows, a `team` for each row tile."""

    warps: int
    row_tiles: int
    team: int = 1

    @property
    def rows(self) -> int:
        return FRAGMENT * self.row_tiles

    @property
    def summing_warps(self) -> range:
        """All of them, unless some are left beside teams."""
        with_rows = self.row_tiles * self.team
        return range(with_rows if self.team > 1 and with_rows < self.warps else 0, self.warps)

    @property
    def most_registers(self) -> int:
        return min(_MOST_REGISTERS, _REGISTER_FILE // (WARP * self.warps))


@dataclass(frozen=True)
class Needs:
    """A kernel's, roughly. Of a thread's `registers`, so many can wait in the L1 cache."""

    shared_bytes: int
    instructions: int
    registers: int
    spillable: int = 0

    def blocks_a_multiprocessor(self, block_shape: BlockShape, limits: Limits) -> int:
        return min(
            limits.blocks_that_fit(max(self.shared_bytes, 1)),
            _REGISTER_FILE
            // (WARP * block_shape.warps * min(self.registers, block_shape.most_registers)),
            _MOST_WARPS // block_shape.warps,
        )


class WarpGrid(NamedTuple):
    """The warps that divide a sum among them, and each one's fragments `down` and `across`."""

    unit: FragmentUnit
    warps_down: int
    warps_across: int
    down: int
    across: int

    @property
    def sums(self) -> int:
        """In each lane."""
        return self.down * (8 * self.across + 2)

    @property
    def fragments(self) -> int:
        """Of all the warps."""
        return self.warps_down * self.warps_across * self.down * self.across

    @property
    def cycles(self) -> int:
        """For a row tile's part of a matmul."""
        return self.down * self.across * self.unit.cycles


@functools.lru_cache(maxsize=1024)
def _divide(outputs: int, inputs: int, warps: int, precision: str, limits: Limits) -> WarpGrid:
    """The fewest fragments a warp, on the fewest warps."""
    if not inputs:
        down = math.ceil(outputs / warps)
        return WarpGrid(_UNITS[precision], math.ceil(outputs / down), 1, down, 0)
    options = []
    for warps_down in (count for count in (8, 4, 2, 1) if count <= warps):
        down, across = math.ceil(outputs / warps_down), math.ceil(inputs / (warps // warps_down))
        unit = unit_for(precision, limits, warps_down, on_stash=True)
        options.append(WarpGrid(unit, warps_down, math.ceil(inputs / across), down, across))
    # For plain multiply-adds, a fragment across takes four times the loads of one down.
    is_plain = _UNITS[precision].element == "Real"
    return min(
        options,
        key=lambda g: (
            g.down * g.across,
            g.warps_down * g.warps_across,
            g.across if is_plain else g.down,
        ),
    )


class Accumulator(NamedTuple):
    """A sum in the registers of some of a block's warps. As a string, it is its type in CUDA."""

    sum: RowSum
    grid: WarpGrid
    first_warp: int

    def __str__(self) -> str:
        (outputs, inputs), grid = self.sum.shape, self.grid
        warps = f"{grid.warps_down}, {grid.warps_across}, {self.first_warp}"
        if not inputs:
            return f"VectorGradient<{outputs}, {warps}>"
        return f"LayerGradient<{grid.unit.name}, {outputs}, {inputs}, {warps}>"

    @property
    def terms(self) -> int:
        return len(self.sum.products or self.sum.vector_terms)

    @property
    def instructions(self) -> int:
        """For a row tile's terms."""
        return self.terms * self.grid.down * (self.grid.across * self.grid.unit.instructions + 12)


class Slot(NamedTuple):
    """A value in shared memory. `kind` is a matrix's element, or a vector's type."""

    value: Tile | Parameter
    kind: str


class Elements:
    """The types in which a region's tiles are held, multiplied and stashed."""

    def __init__(self, context: Context, flow: Dataflow) -> None:
        self._flow, self._rounded = flow, context.rounded_tensors
        self._element = _UNITS[context.precision].element
        self._multiplied = {op.tensors[0] for op in flow.matmuls}
        self.for_matmuls = functools.cache(self._for_matmuls)

    def _for_matmuls(self, tile: Tile) -> str:
        """A derivative such as y * (1 - y) needs all of y. Rounding it for good is quicker."""
        if not isinstance(tile, Tensor):
            return "Real"
        is_tf32 = self._element == "ExactTf32"
        return "Tf32" if is_tf32 and not self._flow.needs_digits(tile) else self._element

    def in_registers(self, tile: Tile) -> str:
        is_half = self._element == "Half"
        is_rounded = tile in (self._rounded if is_half else self._multiplied)
        return self.for_matmuls(tile) if is_rounded else "Real"

    def for_reloading(self, tensor: Tensor) -> str:
        is_exact = self._element == "Half" and tensor not in self._flow.rounded_in_stash
        return "Real" if is_exact else self.for_matmuls(tensor)


@dataclass(frozen=True, eq=False)
class FusedRegion:
    """Ops that one kernel runs in registers: a fused MLP."""

    flow: Dataflow
    elements: Elements
    sums: tuple[Accumulator, ...]  # those that are computed on chip
    block_shape: BlockShape
    unit: FragmentUnit
    offsets: Mapping[Slot, int]  # of the parameters and the stash
    stashed: frozenset[Tensor]  # for reloading
    reused_slots: frozenset[Slot]  # that hold such a tensor until they are written
    shared_bytes: int
    working_registers: int
    sum_registers: int
    # The next iteration's inputs are loaded during the region, or else during the sums.
    keeps_inputs_ahead: bool
    kept: frozenset[Tensor]  # the graph's

    def __str__(self) -> str:
        text = f"a fused region of {', '.join(map(ops.op_name, self.flow.ops))}"
        firsts = [each.sum.ops[0] for each in self.sums if each.sum.ops]
        if names := [op.output.parameter.name for op in firsts]:
            text += f", with the gradients of {', '.join(names)}"
        text += f", {self.block_shape.rows} rows at a time"
        return text + f" in teams of {self.flow.team} warps" * (self.flow.team > 1)

    @cached_property
    def ops(self) -> tuple[ops.Op, ...]:
        return *self.flow.ops, *(op for each in self.sums for op in each.sum.ops)

    @cached_property
    def in_memory(self) -> frozenset[Tensor]:
        flow, inside = self.flow, set(self.ops)
        return frozenset(
            tensor
            for tensor, users in flow.outside_users.items()
            if not inside.issuperset(users)
            or tensor in self.kept
            or (tensor in flow.reloads and tensor not in self.stashed)
        )

    @property
    def arguments(self) -> int:
        """The most that its job has. A sample takes three, and an op's own are at most two."""
        flow = self.flow
        samples = sum(isinstance(value, Sample) for op in flow.ops for value in op.reads)
        own = sum(not (node.matmul or isinstance(node.op, ops.Map)) for node in flow.nodes)
        tensors = sum(1 + flow.reloads[tensor] for tensor in self.in_memory)
        parameters = len(flow.weights) + len(flow.biases) + len(flow.vectors)
        return 3 * samples + 2 * own + tensors + parameters + 2 * len(self.sums)

    @property
    def sum_fragments(self) -> int:
        """Of the weights' gradients, that a warp has at most."""
        return sum(each.grid.down * each.grid.across for each in self.sums)

    @property
    def barriers(self) -> int:
        """Those of an iteration that its sums add to the usual two."""
        return 0

    @property
    def uses_warpgroups(self) -> bool:
        return WARPGROUPS in (self.unit, *(each.grid.unit for each in self.sums))

    @cached_property
    def other_instructions(self) -> int:
        """On a warp's way: the formulas, and moving fragments to and from memory and the stash."""
        flow, on_chip, in_memory = self.flow, {slot.value for slot in self.offsets}, self.in_memory
        return flow.pointwise_instructions + sum(
            flow.own_fragments(tile.width) * (4 * (tile in on_chip) + 12 * (tile in in_memory))
            for tile in (*flow.writers, *flow.reloads.elements())
        )

    @cached_property
    def needs(self) -> Needs:
        """In the fused plan."""
        flow, shape = self.flow, self.block_shape
        loading = 40 * sum(map(weight_fragments, flow.weights)) // shape.warps
        instructions = (
            loading + self._passing_code() + self._adding_code() + 20 * self.sum_fragments
        )
        return Needs(self.shared_bytes, instructions, self._registers())

    def _registers(self) -> int:
        return self.working_registers + self.sum_registers

    def _passing_code(self) -> int:
        executed = self.flow.fragment_matmuls * self.unit.instructions + self.other_instructions
        return executed - self.flow.repeated_instructions

    def _adding_code(self) -> int:
        return self.block_shape.row_tiles * sum(each.instructions for each in self.sums)


class Layouts:
    """The ways to lay out one region."""

    def __init__(self, context: Context, flow: Dataflow) -> None:
        self.flow, self._context = flow, context
        self._elements = Elements(context, flow)
        self._real_size = context.unit.sum_itemsize

    @cached_property
    def _registers(self) -> list[tuple[int, list[tuple[Tensor, int]]]]:
        return list(map(self._node_registers, self.flow.nodes, self.flow.bystanders))

    def lay_out(
        self, gradients: Sequence[RowSum], block_shape: BlockShape, spare_bytes: float
    ) -> FusedRegion:
        """With these gradients on chip.

        What only the region reads again is stashed too, while the total is within `spare_bytes`.
        """
        context, flow, elements = self._context, self.flow, self._elements
        unit = unit_for(context.precision, context.limits, block_shape.row_tiles, on_stash=False)
        offsets, shared_bytes = self._parameters(unit)

        def stash(tile: Tile, element: str, limit: float = math.inf) -> bool:
            nonlocal shared_bytes
            nbytes = self._stash_bytes(slot := Slot(tile, element), block_shape)
            if slot not in offsets and shared_bytes + nbytes <= limit:
                offsets[slot] = shared_bytes
                shared_bytes += nbytes
            return slot in offsets

        sums = self._accumulators([*gradients, *flow.partial_sums], block_shape.summing_warps)
        tiles = dict.fromkeys(tile for each in sums for term in each.sum.terms for tile in term)
        for_sums = [Slot(tile, elements.for_matmuls(tile)) for tile in tiles]
        for tile in tiles:
            stash(tile, elements.for_matmuls(tile))
        stashed, reused = set(), set()
        for tensor, count in flow.reloads.items():
            limit = spare_bytes if tensor in flow.writers or count > 1 else 0
            own = Slot(tensor, elements.for_reloading(tensor))
            if own not in offsets and (later := self._free_until_read(own, for_sums)):
                offsets[own] = offsets[later]
                for_sums.remove(later)
                reused.add(later)
            if stash(tensor, own.kind, limit):
                stashed.add(tensor)

        ahead = 0
        if flow.gathers and not sums and (width := flow.gathers[0].output.width) <= NARROW_INPUTS:
            ahead = 2 * fragments(width) * self._real_size
        return FusedRegion(
            flow,
            elements,
            sums,
            block_shape,
            unit,
            offsets,
            frozenset(stashed),
            frozenset(reused),
            shared_bytes,
            self._working_registers(stashed, [ahead] * len(flow.nodes)),
            self._sum_registers(sums),
            ahead > 0,
            context.graph.kept,
        )

    def _working_registers(self, stashed: Collection[Tensor], held: Sequence[int]) -> int:
        """With so many more `held` at each node."""
        # From memory an epilogue's operands are read before the matmul, and from the stash after.
        working = max(
            more + least + sum(count for tensor, count in early if tensor not in stashed)
            for more, (least, early) in zip(held, self._registers, strict=True)
        )
        return _LOOP_REGISTERS + working + CALL_REGISTERS * bool(self.flow.called)

    def _sum_registers(self, sums: Sequence[Accumulator]) -> int:
        return sum(each.grid.sums for each in sums) * self._real_size // 4

    def _bytes(self, slot: Slot, count: int) -> int:
        itemsize = {"Half": 2, WARPGROUPS.bias: 16}.get(slot.kind, self._real_size)
        return round_up(count * itemsize, BANK_BYTES)

    def _stash_bytes(self, slot: Slot, block_shape: BlockShape) -> int:
        return self._bytes(slot, block_shape.rows * round_up(slot.value.width, FRAGMENT))

    def _parameters(self, unit: FragmentUnit) -> tuple[dict[Slot, int], int]:
        """Their offsets, and the end of the last."""
        # Biases go first, since compute-sanitizer takes a warpgroup to read twice a bias's bytes.
        counts = {Slot(b, unit.bias): round_up(b.size, FRAGMENT) for b in self.flow.biases}
        counts |= {Slot(v, VECTOR): round_up(v.width, FRAGMENT) for v in self.flow.vectors}
        for weight in self.flow.weights:
            counts[Slot(weight, unit.element)] = FRAGMENT * FRAGMENT * weight_fragments(weight)
        *starts, end = itertools.accumulate(map(self._bytes, counts, counts.values()), initial=0)
        return dict(zip(counts, starts, strict=True)), end

    def _free_until_read(self, own: Slot, for_sums: Sequence[Slot]) -> Slot | None:
        """The first slot of that size that is written only after the last reload of `own`.

        So an activation's slope waits in the place of the gradient that is computed from it.
        """
        flow = self.flow
        last = max(index for index, node in enumerate(flow.nodes) if own.value in node.reloaded)
        written = [value for node in flow.nodes[last:] for value in node.op.writes]
        fitting = [
            slot
            for slot in for_sums
            if slot.value in written
            and fragments(slot.value.width) == fragments(own.value.width)
            and (slot.kind == "Half") == (own.kind == "Half")
        ]
        return min(fitting, key=lambda slot: written.index(slot.value), default=None)

    def _accumulators(self, sums: Sequence[RowSum], summing: range) -> tuple[Accumulator, ...]:
        """Each starts at the warp after the last one's, so that small sums run side by side."""
        context, accumulators, first, warps = self._context, [], 0, len(summing)
        for each in sums:
            grid = _divide(*map(fragments, each.shape), warps, context.precision, context.limits)
            first -= first % (_WARPGROUP if grid.unit == WARPGROUPS else 1)
            if summing.start and first + grid.warps_down * grid.warps_across > warps:
                first = 0  # it would wrap round to a team
            accumulators.append(Accumulator(each, grid, summing.start + first))
            first = (first + grid.warps_down * grid.warps_across) % warps
        return tuple(accumulators)

    def _node_registers(
        self, node: Node, bystanders: Sequence[Tensor]
    ) -> tuple[int, list[tuple[Tensor, int]]]:
        """A rough count, in which an op's results take the place of what it has read.

        And what each operand of a matmul's epilogue adds, if it comes from memory.
        """
        context = self._context

        def size(tensor: Tensor, is_rounded: bool = False) -> int:
            itemsize = context.unit.itemsize if is_rounded else self._real_size
            return 2 * fragments(tensor.width) * itemsize

        def held(tensor: Tensor) -> int:
            return size(tensor, tensor in context.rounded_tensors)

        waiting = sum(held(t) // (4 if t.width == 1 else 1) for t in bystanders)
        if node.matmul is None:
            sides = row_tensors(node.op.reads), row_tensors(node.op.writes)
            return waiting + max(sum(map(size, side)) for side in sides), []
        left, result = node.matmul.tensors
        early = [(tensor, held(tensor)) for tensor in node.reloaded if tensor is not left]
        return waiting + size(result) + size(left, is_rounded=True), early
