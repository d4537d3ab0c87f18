"""A region whose stash cannot hold all of its sums' factors, and so sums them during its pass.

The factors wait in the registers. In each round, the warps stash those of some terms, and add these
between two barriers. So a block of an older GPU still has rows for all of its warps.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.fused.dataflow import Node, RowSum, Tile, fragments, terms_of
from hotloop._backends.cuda.fused.layout import Accumulator, BlockShape, FusedRegion, Layouts, Slot
from hotloop._backends.cuda.fused.source import RegionWriter, accumulating, barrier, on_chip
from hotloop._graph.values import Tensor

_PARTS = (1, 2, 4)


class Term(NamedTuple):
    sum_index: int
    factors: Sequence[Tile]
    sums_columns: bool
    last_node: int  # that makes or reads a factor first


def _factors_of(terms: Sequence[Term]) -> list[Tile]:
    return list(dict.fromkeys(tile for term in terms for tile in term.factors))


class Round(NamedTuple):
    terms: Sequence[Term]
    slots: Mapping[Slot, range]  # of bytes

    @property
    def tiles(self) -> list[Tile]:
        """In the order of their slots."""
        return _factors_of(self.terms)

    @property
    def last_node(self) -> int:
        return self.terms[-1].last_node


@dataclass(frozen=True, eq=False)
class InterleavedRegion(FusedRegion):
    rounds: Sequence[Round] = ()
    parts: int = 1  # of the block's rows, which each round stashes one after another

    def __str__(self) -> str:
        return f"{super().__str__()}, summed during the pass"

    @property
    def barriers(self) -> int:
        return 2 * (len(self.rounds) * self.parts - 1)

    @cached_property
    def other_instructions(self) -> int:
        stashed = (tile for each in self.rounds for tile in each.tiles)
        return super().other_instructions + sum(4 * fragments(tile.width) for tile in stashed)

    def _adding_code(self) -> int:
        return super()._adding_code() // self.parts


class InterleavedLayouts(Layouts):
    def lay_out(
        self, gradients: Sequence[RowSum], block_shape: BlockShape, spare_bytes: float
    ) -> InterleavedRegion:
        """With the fewest parts that fit in `spare_bytes`, and then the fewest rounds."""
        assert block_shape.row_tiles == block_shape.warps
        flow = self.flow
        sums = self._accumulators([*gradients, *flow.partial_sums], block_shape.summing_warps)
        terms = sorted(self._terms(sums), key=lambda term: term.last_node)
        factors = frozenset(_factors_of(terms))
        plain = super().lay_out([], block_shape, 0)
        offsets, start = self._parameters(plain.unit)
        for parts in _PARTS:
            part = BlockShape(block_shape.warps, block_shape.row_tiles // parts)
            least = max((_end(self._round([term], part, 0)) for term in terms), default=0)
            if start + least <= spare_bytes:
                break
        stashed = {tensor for tensor in flow.reloads if tensor in factors}
        for tensor in (t for t in flow.reloads if t in flow.writers and t not in factors):
            slot = Slot(tensor, self._elements.for_reloading(tensor))
            if (end := start + self._stash_bytes(slot, block_shape)) + least <= spare_bytes:
                offsets[slot], start = start, end
                stashed.add(tensor)
        rounds: list[Round] = []
        for term in terms:
            joined = self._round([*(rounds[-1].terms if rounds else ()), term], part, start)
            if rounds and _end(joined) <= spare_bytes:
                rounds[-1] = joined
            else:
                rounds.append(self._round([term], part, start))
        working = self._working_registers(stashed, self._held_registers(rounds))
        region = replace(
            plain,
            sums=sums,
            offsets=offsets,
            stashed=frozenset(stashed),
            reused_slots=frozenset(),
            shared_bytes=max(map(_end, rounds), default=start),
            working_registers=working,
            sum_registers=self._sum_registers(sums),
            keeps_inputs_ahead=False,
        )
        return InterleavedRegion(**vars(region), rounds=rounds, parts=parts)

    @cached_property
    def _first_nodes(self) -> dict[Tile, int]:
        first: dict[Tile, int] = {}
        for number, node in enumerate(self.flow.nodes):
            for tile in (*node.reloaded, *(v for v in node.op.writes if isinstance(v, Tile))):
                first.setdefault(tile, number)
        return first

    def _terms(self, sums: Sequence[Accumulator]) -> Iterator[Term]:
        for index, each in enumerate(sums):
            for factors, sums_columns in terms_of(each.sum):
                last = max(self._first_nodes[tile] for tile in factors)
                yield Term(index, factors, sums_columns, last)

    def _round(self, terms: Sequence[Term], part: BlockShape, start: int) -> Round:
        slots = [Slot(tile, self._elements.for_matmuls(tile)) for tile in _factors_of(terms)]
        ends = itertools.accumulate((self._stash_bytes(s, part) for s in slots), initial=start)
        spans = itertools.starmap(range, itertools.pairwise(ends))
        return Round(terms, dict(zip(slots, spans, strict=True)))

    def _held_registers(self, rounds: Sequence[Round]) -> list[int]:
        """For each node, of the factors that wait and that `_node_registers` does not count."""
        flow = self.flow
        last = {tile: each.last_node for each in rounds for tile in each.tiles}
        for number, node in enumerate(flow.nodes):
            last |= {t: max(last[t], number) for t in node.reloaded if t in last}
        counts = []
        for number, (node, bystanders) in enumerate(zip(flow.nodes, flow.bystanders, strict=True)):
            counted = {*bystanders, *(node.matmul.tensors if node.matmul else node.op.tensors)}
            held = (t for t, end in last.items() if self._first_nodes[t] <= number <= end)
            waiting = (t for t in held if t not in counted and t not in node.op.writes)
            counts.append(sum(map(self._tile_registers, waiting)))
        return counts

    def _tile_registers(self, tile: Tile) -> int:
        is_half = self._elements.in_registers(tile) == "Half"
        return 2 * fragments(tile.width) * (2 if is_half else self._real_size)


def _end(of: Round) -> int:
    return max(span.stop for span in of.slots.values())


class InterleavedWriter(RegionWriter):
    _region: InterleavedRegion

    def loop_body(self) -> list[str]:
        return self.iteration(bool(self._gathers), "next_index")

    def _node(self, node: Node, reloaded: Sequence[Tensor]) -> Iterator[str]:
        factors = {tile for each in self._region.rounds for tile in each.tiles}
        held = factors.intersection(self._row_tiles)
        yield from super()._node(node, [tensor for tensor in reloaded if tensor not in held])

    def _after(self, node: Node) -> Iterator[str]:
        region = self._region
        for each in (r for r in region.rounds if self._flow.nodes[r.last_node] is node):
            yield "#pragma unroll 1"
            head = f"for (int part = 0; part < {region.parts}; ++part)"
            yield emitter.braced(head, list(self._round(each)))

    def _round(self, of: Round) -> Iterator[str]:
        region = self._region
        row_tiles = region.block_shape.row_tiles // region.parts
        # A warp stashes its rows at its own number, so each part's matrices start further back.
        places = (on_chip(s, f"{r.start} - part * {len(r)}") for s, r in of.slots.items())
        own = dict(zip(of.tiles, places, strict=True))
        stashing = [f"stash({chip}, {self._row_tiles[tile]});" for tile, chip in own.items()]
        stashing += self._clear_rows_past(own)
        yield "__syncthreads();"
        head = f"if (own_warp() / {row_tiles} == part)" * (region.parts > 1)
        yield emitter.braced(head, stashing)
        yield barrier(region.uses_warpgroups)
        chips = {slot.value: on_chip(slot, span.start) for slot, span in of.slots.items()}
        for term in of.terms:
            factors = [chips[tile] for tile in term.factors]
            yield accumulating(f"sum{term.sum_index}", factors, row_tiles, term.sums_columns)

    def _end_iteration(self) -> list[str]:
        return []
