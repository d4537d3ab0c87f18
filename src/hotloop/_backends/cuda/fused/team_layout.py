"""Where a region whose warps work in teams keeps each value."""

import bisect
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from hotloop._backends.cuda.fused.dataflow import FRAGMENT, RowSum, Tile, fragments
from hotloop._backends.cuda.fused.layout import (
    CALL_REGISTERS,
    Accumulator,
    BlockShape,
    FusedRegion,
    Layouts,
    Slot,
    unit_for,
)
from hotloop._backends.cuda.fused.structure import extent_of
from hotloop._backends.cuda.fused.team_flow import Phase, TeamFlow
from hotloop._backends.cuda.job import QUICK_TO_COMPILE
from hotloop._graph import ops
from hotloop._graph.values import Tensor

_LOOP_REGISTERS = 28
_OPERAND_FRAGMENTS = 3  # that are on their way from shared memory during a matmul
_SUMMING_REGISTERS = 56  # beside the sums, in a warp that does nothing else


def loops(accumulator: Accumulator) -> bool:
    """Whether it takes a phase's terms in a loop. Tensor cores would then wait for their loads."""
    return accumulator.grid.unit.element == "Real"


@dataclass(frozen=True, eq=False)
class TeamRegion(FusedRegion):
    """Slots whose phases do not overlap share their offsets."""

    flow: TeamFlow
    exact_slots: Mapping[Tensor, Slot]  # from which all but matmuls read
    held: frozenset[Tensor]  # whose partitions stay in the registers from phase to phase
    shares_code: bool = False  # between equal layers, as functions

    @cached_property
    def called_phases(self) -> list[int]:
        """Those that come several times, and take all their operands from shared memory."""
        outside = self.held | self.in_memory
        kinds = {
            number: phase.kind
            for number, phase in enumerate(self.flow.phases)
            if self.shares_code and phase.is_plain
            if all(outside.isdisjoint(node.op.tensors) for node in phase.nodes)
        }
        counts = Counter(kinds.values())
        return [number for number, kind in kinds.items() if counts[kind] > 1]

    def _passing_code(self) -> int:
        called = [self.flow.phases[number] for number in self.called_phases]
        distinct = {phase.kind: phase for phase in called}.values()
        saved = sum(len(each.nodes) for each in called) - sum(len(each.nodes) for each in distinct)
        return round(super()._passing_code() * (1 - saved / len(self.flow.nodes)))

    def _adding_code(self) -> int:
        code = (each.instructions // (each.terms if loops(each) else 1) for each in self.sums)
        return self.block_shape.row_tiles * sum(code)

    def _registers(self) -> int:
        if self.block_shape.summing_warps.start:
            return max(self.working_registers, self.sum_registers + _SUMMING_REGISTERS)
        return super()._registers()

    @cached_property
    def other_instructions(self) -> int:
        flow, count = self.flow, self.flow.pointwise_instructions
        stashed = (slot.value for slot in self.offsets if slot.value in flow.made_in)
        count += sum(6 * flow.own_fragments(tile.width) for tile in stashed)
        count += sum(12 * flow.own_fragments(tensor.width) for tensor in self.in_memory)
        for phase in flow.phases:
            reloaded = {t for node in phase.nodes for t in node.reloaded} - self.held
            count += sum(2 * flow.own_fragments(tensor.width) for tensor in reloaded)
        return count + sum(2 * fragments(t.width) for op in flow.ops for t in flow.exchanged[op])


class TeamLayouts(Layouts):
    flow: TeamFlow

    def lay_out(
        self, gradients: Sequence[RowSum], block_shape: BlockShape, spare_bytes: float
    ) -> TeamRegion:
        """A long one shares its code, and to that end holds nothing that it can stash."""
        quick = self._laid_out(gradients, block_shape, may_hold=True)
        if quick.needs.instructions <= QUICK_TO_COMPILE:
            return quick
        short = replace(self._laid_out(gradients, block_shape, may_hold=False), shares_code=True)
        fits = short.shared_bytes <= self._context.limits.shared_bytes
        return short if fits and short.called_phases else quick

    def _laid_out(
        self, gradients: Sequence[RowSum], block_shape: BlockShape, may_hold: bool
    ) -> TeamRegion:
        context, flow, elements = self._context, self.flow, self._elements
        unit = unit_for(context.precision, context.limits, 1, on_stash=True)
        sums = self._accumulators([*gradients, *flow.partial_sums], block_shape.summing_warps)
        last_reads: dict[Slot, int] = {}
        exact_slots: dict[Tensor, Slot] = {}

        def read(slot: Slot, phase: int) -> None:
            last_reads[slot] = max(phase, last_reads.get(slot, phase))

        def exact_slot(tensor: Tensor) -> Slot:
            slot = Slot(tensor, elements.for_reloading(tensor))
            is_rounded = slot.kind == "Half" or elements.in_registers(tensor) != "Real"
            is_plain = not is_rounded and slot not in last_reads
            return exact_slots.setdefault(tensor, Slot(tensor, "Real") if is_plain else slot)

        for term in (term for each in sums for term in each.sum.terms):
            for tile in term:
                read(Slot(tile, elements.for_matmuls(tile)), flow.summed_in(term))
        for node in sorted(flow.nodes, key=lambda node: not node.matmul):
            for tensor in flow.exchanged[node.op]:
                rounded = Slot(tensor, elements.for_matmuls(tensor))
                read(rounded if node.matmul else exact_slot(tensor), flow.phase_of[node.op])

        sum_registers = self._sum_registers(sums)
        fixed = _LOOP_REGISTERS + CALL_REGISTERS * bool(flow.called)
        taken = fixed + (0 if block_shape.summing_warps.start else sum_registers)
        room = block_shape.most_registers - taken if may_hold else 0
        in_use, held = list(self._registers_by_phase), set()
        for tensor, last in self._last_reloads.items():
            span, size = range(flow.made_in[tensor], last + 1), self._size(tensor)
            is_stashed = last_reads.get(Slot(tensor, elements.for_reloading(tensor)), -1) >= last
            if is_stashed or max(in_use[number] for number in span) + size > room:
                read(exact_slot(tensor), last)
                continue
            held.add(tensor)
            for number in span:
                in_use[number] += size

        offsets, start = self._parameters(unit)
        shared_bytes = self._place(last_reads, block_shape, start, offsets)
        return TeamRegion(
            flow,
            elements,
            sums,
            block_shape,
            unit,
            offsets,
            stashed=frozenset(flow.reloads),
            reused_slots=frozenset(),
            shared_bytes=shared_bytes,
            working_registers=fixed + max(in_use),
            sum_registers=sum_registers,
            keeps_inputs_ahead=False,
            kept=context.graph.kept,
            exact_slots=exact_slots,
            held=frozenset(held),
        )

    def _place(
        self,
        last_reads: Mapping[Slot, int],
        block_shape: BlockShape,
        start: int,
        offsets: dict[Slot, int],
    ) -> int:
        """Each slot takes the first gap that fits. Returns the end of the stash."""
        taken: list[tuple[int, int, int]] = []  # from, to, and until which phase
        end = start
        for slot in sorted(last_reads, key=lambda s: (self._made_in(s), -last_reads[s])):
            taken = [each for each in taken if each[2] >= self._made_in(slot)]
            offset, nbytes = start, self._stash_bytes(slot, block_shape)
            for first, stop, _ in taken:
                if offset + nbytes <= first:
                    break
                offset = stop
            bisect.insort(taken, (offset, offset + nbytes, last_reads[slot]))
            offsets[slot], end = offset, max(end, offset + nbytes)
        return end

    def _made_in(self, slot: Slot) -> int:
        assert isinstance(slot.value, Tile)
        return self.flow.made_in[slot.value]

    @cached_property
    def _last_reloads(self) -> dict[Tensor, int]:
        """The last phase that needs each partition from an earlier one. Short waits go first."""
        flow = self.flow
        last = {
            tensor: flow.phase_of[node.op]
            for node in flow.nodes
            for tensor in flow.partitioned(node.op)
            if tensor in node.reloaded
        }
        return dict(sorted(last.items(), key=lambda item: item[1] - flow.made_in[item[0]]))

    def _size(self, tensor: Tensor) -> int:
        is_rounded = tensor in self._context.rounded_tensors
        return 2 * self.flow.own_fragments(tensor.width) * (2 if is_rounded else self._real_size)

    @cached_property
    def _registers_by_phase(self) -> list[int]:
        return list(map(self._phase_registers, self.flow.phases))

    def _phase_registers(self, phase: Phase) -> int:
        """A rough count: the matmuls' results, and what their operands or a whole row take."""
        flow, a_fragment = self.flow, 2 * self._real_size
        matmuls = [node for node in phase.nodes if node.matmul]
        results = [
            flow.own_fragments(extent_of(node.op).width)
            for node in matmuls
            if flow.exchanged[node.op]
        ]
        widest = max(
            (flow.own_fragments(extent_of(node.op).width) for node in phase.nodes), default=0
        )
        rows = [
            sum(fragments(t.width) for t in node.op.tensors if t.width > FRAGMENT)
            for node in phase.nodes
            if isinstance(ops.unfused(node.op), ops.Take | ops.RowReduce | ops.Loss)
        ]
        count = sum(results) + max([_OPERAND_FRAGMENTS, widest, *rows])
        return a_fragment * count + sum(map(self._size, phase.read))
