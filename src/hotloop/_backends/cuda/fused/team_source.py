"""Writes the statements of a region whose warps work in teams."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.fused.dataflow import FRAGMENT, Node, Tile, terms_of
from hotloop._backends.cuda.fused.layout import WARPGROUPS, Accumulator, FusedRegion, Slot
from hotloop._backends.cuda.fused.source import RegionWriter, on_chip
from hotloop._backends.cuda.fused.structure import RowOp
from hotloop._backends.cuda.fused.team_flow import Phase, TeamFlow
from hotloop._backends.cuda.fused.team_layout import TeamRegion, loops
from hotloop._backends.cuda.job import Job
from hotloop._backends.cuda.lowering.context import Context
from hotloop._graph import ops
from hotloop._graph.values import Parameter, Tensor

_END_PHASE = "end_phase<false>();"


class TeamWriter(RegionWriter):
    _region: TeamRegion
    _flow: TeamFlow
    _worker = "team"

    def __init__(self, context: Context, region: FusedRegion, job: Job) -> None:
        super().__init__(context, region, job)
        self._functions: dict[str, str] = {}  # their names, by their code
        self._passed: dict[Slot, str] | None = None  # the offsets that a function takes

    def loop_body(self) -> list[str]:
        """A team's. It has the sums too, unless other warps take those."""
        region, flow, lines = self._region, self._flow, list[str]()
        if self._gathers:
            self._row_tiles[self._gathers[0]] = "ahead"
        for number, phase in enumerate(flow.phases):
            lines += self._barrier(number)
            if self._gathers and phase is flow.phases[-1]:
                lines.append(self.gather_ahead("next_index"))
            if not region.block_shape.summing_warps.start:
                lines += self._sums_in(number)
            lines += [self._call(phase)] if number in region.called_phases else self._phase(phase)
        functions = (emitter.braced(f"struct {n}", [c]) + ";" for c, n in self._functions.items())
        team = f"const TeamRows<{flow.team}> team{{warp}};"
        return [*self._called.definitions(), *functions, team, *lines, _END_PHASE]

    def summing_body(self) -> list[str]:
        """Of the warps that are in no team."""
        numbers = range(len(self._flow.phases))
        return [
            *(line for n in numbers for line in (*self._barrier(n), *self._sums_in(n))),
            _END_PHASE,
        ]

    def _terms_in(self, number: int, each: Accumulator) -> list[tuple[Sequence[Tile], bool]]:
        return [term for term in terms_of(each.sum) if self._flow.summed_in(term[0]) == number]

    def _barrier(self, number: int) -> Iterator[str]:
        units = [each.grid.unit for each in self._region.sums if self._terms_in(number, each)]
        if number and (units or self._flow.phases[number].nodes):
            yield emitter.call("end_phase", [WARPGROUPS in units]) + ";"

    def _sums_in(self, number: int) -> Iterator[str]:
        for index, each in enumerate(self._region.sums):
            total, terms = f"sum{index}", self._terms_in(number, each)
            products = [factors for factors, _ in terms if len(factors) == 2]
            if len(products) < 2 or not loops(each):
                yield from (self._adding(total, *term) for term in terms)
                continue
            yield from (self._adding(total, tiles[:1], True) for tiles, is_sum in terms if is_sum)
            operands = map(self._one_of, zip(*products, strict=True))
            call = emitter.call(
                "accumulate", [self._region.block_shape.row_tiles, False], *operands
            )
            yield "#pragma unroll 1"
            head = f"for (int term = 0; term < {len(products)}; ++term)"
            yield emitter.braced(head, [f"{total}.{call};"])

    def _one_of(self, tiles: Sequence[Tile]) -> str:
        slots = [Slot(tile, self._region.elements.for_matmuls(tile)) for tile in tiles]
        offset = emitter.call("one_of", [], "term", *map(self._region.offsets.get, slots))
        return on_chip(slots[0], offset)

    def _call(self, phase: Phase) -> str:
        """Of a function that takes its offsets, and which equal phases therefore share."""
        numbers, self._numbers, self._passed = self._numbers, itertools.count(), {}
        lines, passed = ["const WarpRows warp = team;", *self._phase(phase)], self._passed
        self._numbers, self._passed = numbers, None
        offsets = "".join(f", int {name}" for name in passed.values())
        head = f"static __noinline__ void run(TeamRows<{self._flow.team}> team, int rows{offsets})"
        name = self._functions.setdefault(
            emitter.braced(head, lines), f"Phase{len(self._functions)}"
        )
        arguments = "team", "rows", *map(self._region.offsets.get, passed)
        return emitter.call(f"{name}::run", [], *arguments) + ";"

    def _on_chip(self, value: Tile | Parameter, kind: str) -> str:
        if self._passed is None:
            return super()._on_chip(value, kind)
        slot = Slot(value, kind)
        return on_chip(slot, self._passed.setdefault(slot, f"offset{len(self._passed)}"))

    def _phase(self, phase: Phase) -> Iterator[str]:
        for tensor in phase.read:
            template = [self._region.elements.in_registers(tensor)]
            call = emitter.call(
                "read_partition", template, "team", self._rows, self._memory(tensor)
            )
            yield f"const auto {self._new(tensor)} = {call};"
        yield from self._matmuls_from_stash(phase.nodes)
        for tensor in phase.read:
            yield from self._stash(tensor)
        at_hand = set(self._region.held)
        for node in phase.nodes:
            for tensor in self._flow.partitioned(node.op):
                if tensor in node.reloaded and tensor not in at_hand:
                    at_hand.add(tensor)
                    yield self._unstashed("unstash_partition", tensor)
            if node.matmul and self._flow.exchanged[node.op]:
                yield from self._finish(node.op)
            else:
                yield from self._with_whole_rows(node.op)

    def _matmuls_from_stash(self, nodes: Sequence[Node]) -> Iterator[str]:
        """Those with one weight share its loads."""
        alike: dict[tuple[bool, int, str], list[str]] = defaultdict(list)
        for op in (node.matmul for node in nodes if node.matmul and self._flow.exchanged[node.op]):
            yield f"{self._tile_type('Real', op.output)} {self._new(op, 'matmul')};"
            operands = self._row_tiles[op], self._start(op), self._for_sums(op.tensors[0])
            key = isinstance(op, ops.Dense), op.output.width, self._weight(op)
            alike[key].append(emitter.call("Product", [], *operands))
        for (*template, weight), products in alike.items():
            unit = f"{self._region.unit.name}{{}}"
            yield emitter.call("multiply_stashed", template, unit, "team", weight, *products) + ";"

    def _with_whole_rows(self, op: RowOp) -> Iterator[str]:
        partitions = {tensor: self._row_tiles[tensor] for tensor in self._flow.exchanged[op]}
        yield from (self._unstashed("unstash_whole", tensor) for tensor in partitions)
        yield from self._produce(producer := ops.unfused(op))
        if isinstance(producer, ops.Take):
            yield self._partition_of(producer)
            self._row_tiles.update(partitions.items())  # its epilogue may read them too
        yield from self._finish(op)
        self._row_tiles.update(partitions.items())

    def _results(self, op: RowOp, outputs: Sequence[Tile]) -> Iterator[str]:
        if not isinstance(op, ops.Loss) or all(tile.width <= FRAGMENT for tile in outputs):
            yield from super()._results(op, outputs)
            return
        for tile in outputs:
            kind = super()._tile_type(self._region.elements.in_registers(tile), tile)
            yield f"auto {self._new(tile)} = {kind}::zeros();"
        yield from self._compute(op)
        yield from map(self._partition_of, outputs)

    def _partition_of(self, key: object) -> str:
        whole = self._row_tiles[key]
        return f"const auto {self._new(key)} = partition_of(team, {whole});"

    def _unstashed(self, function: str, tensor: Tensor) -> str:
        chip = self._on_chip(*self._region.exact_slots[tensor])
        return f"const auto {self._new(tensor)} = {function}(team, {chip});"

    def _stash(self, tile: Tile) -> Iterator[str]:
        region, rows = self._region, self._flow.rows
        is_factor = any(tile in term for each in region.sums for term in each.sum.terms)
        has_rows_past = rows is None or rows % region.block_shape.rows
        rounded = Slot(tile, region.elements.for_matmuls(tile))
        exact = region.exact_slots.get(tile) if isinstance(tile, Tensor) else None
        for slot in dict.fromkeys((rounded, exact)):
            if slot and slot in region.offsets:
                end = self._rows if slot == rounded and is_factor and has_rows_past else "kAllRows"
                chip, held = self._on_chip(*slot), self._row_tiles[tile]
                yield f"stash_partition(team, {end}, {chip}, {held});"

    def _tile_type(self, element: str, tile: Tile) -> str:
        return f"TeamTile<{element}, {tile.width}, {self._flow.team}>"

    def _write(self, tensor: Tensor) -> str:
        arguments = "team", self._rows, self._memory(tensor), self._row_tiles[tensor]
        return emitter.call("write_partition", [], *arguments) + ";"

    def _gathered(self, op: ops.Gather, index: str) -> str:
        return f"gather_partition<{self._flow.team}>(source{self._gathers.index(op)}, {index})"

    def _matmul(self, template: Sequence[object], *operands: str) -> str:
        return emitter.call("team_matmul", template, "team", *operands)

    def _counted(self, sums: str) -> str:
        return f"team.counted_once({sums})"
