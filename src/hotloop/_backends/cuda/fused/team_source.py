"""Writes the statements of a region whose warps work in teams."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.fused.dataflow import FRAGMENT, Node, Tile
from hotloop._backends.cuda.fused.layout import WARPGROUPS, Accumulator, FusedRegion, Slot
from hotloop._backends.cuda.fused.source import RegionWriter, barrier, on_chip, terms_of
from hotloop._backends.cuda.fused.structure import RowOp
from hotloop._backends.cuda.fused.team_flow import Phase, TeamFlow
from hotloop._backends.cuda.fused.team_layout import TeamRegion
from hotloop._backends.cuda.job import Job
from hotloop._backends.cuda.lowering.context import Context
from hotloop._graph import ops
from hotloop._graph.values import Parameter, Tensor


class TeamWriter(RegionWriter):
    _region: TeamRegion
    _flow: TeamFlow
    _worker = "team"

    def __init__(self, context: Context, region: FusedRegion, job: Job) -> None:
        super().__init__(context, region, job)
        self._functions: dict[str, str] = {}  # their names, by their code
        self._passed: dict[Slot, str] | None = None  # the offsets that a function takes

    def loop_body(self) -> list[str]:
        region, flow, lines = self._region, self._flow, list[str]()
        if self._gathers:
            self._row_tiles[self._gathers[0]] = "ahead"
        for number, phase in enumerate(flow.phases):
            adding = list(self._sums_in(number))
            if number and (adding or phase.nodes):
                lines.append(barrier(any(each.grid.unit == WARPGROUPS for each, _ in adding)))
            if self._gathers and phase is flow.phases[-1]:
                lines.append(self.gather_ahead("next_index"))
            lines += [line for _, own in adding for line in own]
            if number in region.called_phases:
                own = {f"TeamRows<{flow.team}> team": "team", "int rows": "rows"}
                lines.append(self._call("void", own, self._called_phase(phase)) + ";")
            else:
                lines += self._phase(phase)
        functions = (emitter.braced(f"struct {n}", [c]) + ";" for c, n in self._functions.items())
        team = f"const TeamRows<{flow.team}> team{{warp}};"
        return [*self._called.definitions(), *functions, team, *lines, "__syncthreads();"]

    def _sums_in(self, number: int) -> Iterator[tuple[Accumulator, list[str]]]:
        """With the statements that add that phase's terms."""
        for index, each in enumerate(self._region.sums):
            terms = [term for term in terms_of(each.sum) if self._flow.summed_in(term[0]) == number]
            if len(terms) > 1 and each in self._region.called_sums:
                body = itertools.chain((self._adding("sum", *t) for t in terms), ["return sum;"])
                call = self._call(str(each), {f"{each} sum": f"sum{index}"}, body)
                yield each, [f"sum{index} = {call};"]
            elif terms:
                yield each, [self._adding(f"sum{index}", *term) for term in terms]

    def _call(self, result: str, arguments: Mapping[str, str], body: Iterator[str]) -> str:
        """Of a function, which equal bodies share. `body` names its offsets as it is written."""
        numbers, self._numbers, self._passed = self._numbers, itertools.count(), {}
        lines, passed = list(body), self._passed
        self._numbers, self._passed = numbers, None
        parameters = ", ".join([*arguments, *(f"int {name}" for name in passed.values())])
        code = emitter.braced(f"static __noinline__ {result} of({parameters})", lines)
        name = self._functions.setdefault(code, f"Step{len(self._functions)}")
        offsets = map(self._region.offsets.get, passed)
        return emitter.call(f"{name}::of", [], *arguments.values(), *offsets)

    def _on_chip(self, value: Tile | Parameter, kind: str) -> str:
        if self._passed is None:
            return super()._on_chip(value, kind)
        slot = Slot(value, kind)
        return on_chip(slot, self._passed.setdefault(slot, f"offset{len(self._passed)}"))

    def _called_phase(self, phase: Phase) -> Iterator[str]:
        yield "const WarpRows warp = team;"
        yield from self._phase(phase)

    def _phase(self, phase: Phase) -> Iterator[str]:
        for tensor in phase.read:
            template = [self._region.elements.in_registers(tensor)]
            call = emitter.call("read_share", template, "team", self._rows, self._memory(tensor))
            yield f"const auto {self._new(tensor)} = {call};"
        yield from self._matmuls_from_stash(phase.nodes)
        for tensor in phase.read:
            yield from self._stash(tensor)
        at_hand = set(self._region.held)
        for node in phase.nodes:
            for tensor in self._flow.shared_out(node.op):
                if tensor in node.reloaded and tensor not in at_hand:
                    at_hand.add(tensor)
                    yield self._unstashed("unstash_share", tensor)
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
        shares = {tensor: self._row_tiles[tensor] for tensor in self._flow.exchanged[op]}
        yield from (self._unstashed("unstash_whole", tensor) for tensor in shares)
        yield from self._produce(producer := ops.unfused(op))
        if isinstance(producer, ops.Take):
            yield self._share_of(producer)
            self._row_tiles.update(shares.items())  # its epilogue may read them too
        yield from self._finish(op)
        self._row_tiles.update(shares.items())

    def _results(self, op: RowOp, outputs: Sequence[Tile]) -> Iterator[str]:
        if not isinstance(op, ops.Loss) or all(tile.width <= FRAGMENT for tile in outputs):
            yield from super()._results(op, outputs)
            return
        for tile in outputs:
            kind = super()._tile_type(self._region.elements.in_registers(tile), tile)
            yield f"auto {self._new(tile)} = {kind}::zeros();"
        yield from self._compute(op)
        yield from map(self._share_of, outputs)

    def _share_of(self, key: object) -> str:
        whole = self._row_tiles[key]
        return f"const auto {self._new(key)} = share_of(team, {whole});"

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
                yield f"stash_share(team, {end}, {self._on_chip(*slot)}, {self._row_tiles[tile]});"

    def _tile_type(self, element: str, tile: Tile) -> str:
        return f"TeamTile<{element}, {tile.width}, {self._flow.team}>"

    def _write(self, tensor: Tensor) -> str:
        arguments = "team", self._rows, self._memory(tensor), self._row_tiles[tensor]
        return emitter.call("write_share", [], *arguments) + ";"

    def _gathered(self, op: ops.Gather, index: str) -> str:
        return f"gather_share<{self._flow.team}>(source{self._gathers.index(op)}, {index})"

    def _matmul(self, template: Sequence[object], *operands: str) -> str:
        return emitter.call("team_matmul", template, "team", *operands)

    def _counted(self, sums: str) -> str:
        return f"team.counted_once({sums})"
