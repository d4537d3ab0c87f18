"""Writes the statements of a fused region, for the fused plan's job and for the resident kernel."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import cast

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.fused import padding, shuffles
from hotloop._backends.cuda.fused.dataflow import FRAGMENT, Node, Tile, terms_of, weight_fragments
from hotloop._backends.cuda.fused.layout import VECTOR, FusedRegion, Slot
from hotloop._backends.cuda.fused.shortcuts import without_last_relus
from hotloop._backends.cuda.fused.structure import RowOp, extent_of
from hotloop._backends.cuda.job import Job
from hotloop._backends.cuda.lowering import pointwise, rowwise
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.lookup import lookup_call
from hotloop._backends.cuda.lowering.operands import InMemory, row_count
from hotloop._graph import ops
from hotloop._graph.values import Form, Operand, Parameter, Sample, Tensor, is_vector

_LANES_A_ROW = 4
# As many as the registers of the smallest kernels have room for.
_FRAGMENTS_IN_FLIGHT = 10


def on_chip(slot: Slot, offset: int | str) -> str:
    value, kind = slot
    if isinstance(value, Parameter) and value.form is Form.MATRIX:
        return f"ChipMatrix<{kind}, {value.shape[1]}>({offset})"
    if value.extent.rows == 1:
        return f"{kind}({offset})"
    return f"ChipMatrix<{kind}, {value.width}>({offset})"


def fetch(memory: InMemory, slots: Iterable[tuple[Slot, int]], warps: int) -> list[str]:
    """Copies vectors and weights to their offsets in shared memory."""
    batches: list[list[tuple[str, str, str]]] = [[]]
    in_flight = 0
    for slot, offset in slots:
        value = cast(Tensor | Parameter, slot.value)
        places = memory(value), on_chip(slot, offset)
        if not isinstance(value, Parameter) or value.form is Form.VECTOR:
            batches[-1].append((f"FetchedVector<{value.width}>", *places))
            continue
        first, end = 0, math.ceil(weight_fragments(value) / warps)
        while first < end:
            if in_flight == _FRAGMENTS_IN_FLIGHT:
                batches.append([])
                in_flight = 0
            count = min(end - first, _FRAGMENTS_IN_FLIGHT - in_flight)
            sizes = ", ".join(map(str, (*value.shape, first, count)))
            batches[-1].append((f"FetchedWeight<{sizes}>", *places))
            first, in_flight = first + count, in_flight + count
    return [
        emitter.braced(
            "",
            [f"const {kind} fetched{n}({source});" for n, (kind, source, _) in enumerate(batch)]
            + [f"fetched{n}.put({chip});" for n, (_, _, chip) in enumerate(batch)],
        )
        for batch in batches
        if batch
    ]


class RegionWriter:
    """The statements need `run`, `counters`, `rows`, `warp`, `index` and the `sources`.

    They add to the variables sum0, sum1, ... and to one `loss_sums` for each loss, which may need
    `weight_sum`. `job` gets their run-time arguments.
    """

    _worker = "warp"

    def __init__(self, context: Context, region: FusedRegion, job: Job) -> None:
        self._context, self._region, self._flow = context, region, region.flow
        self._memory = InMemory(context, job)
        self._rows = row_count(region.flow.rows)
        self._numbers = itertools.count()
        self._row_tiles: dict[object, str] = {}  # of tiles, and of what a gather produces
        self._stashed: set[Slot] = set()
        self._gathers = region.flow.gathers
        self._called = pointwise.CalledFormulas()

    def sources(self, run: str) -> dict[str, str]:
        """Each one's variable, and its value."""
        gathered = (pointwise.gathered(self._context, op, run) for op in self._gathers)
        return {f"source{index}": each for index, each in enumerate(gathered)}

    def declare_sums(self) -> list[str]:
        return [f"{kind} sum{index};" for index, kind in enumerate(self._region.sums)]

    def declare_ahead(self) -> str:
        return f"{self._tile_type('Real', self._gathers[0].output)} ahead;"

    def gather_ahead(self, index: str) -> str:
        return f"ahead = {self._gathered(self._gathers[0], index)};"

    def loop_body(self) -> list[str]:
        """In the fused plan, with `next_index`."""
        region, shape, gathers = self._region, self._region.block_shape, bool(self._gathers)
        head = "" if shape.row_tiles == shape.warps else f"if (own_warp() < {shape.row_tiles})"
        # The barrier's fence waits for loads. Where that holds up idle warps, the gather is later.
        late = bool(head and gathers and region.sums) and region.uses_warpgroups
        body = [emitter.braced(head, self.iteration(gathers, "" if late else "next_index"))]
        if region.sums:
            body.append(barrier(region.uses_warpgroups))
            if late:
                body.append(emitter.braced(head, [self.gather_ahead("next_index")]))
            body += [*self.accumulate(), "__syncthreads();"]
        return body

    def iteration(self, gathers_ahead: bool, next_index: str = "") -> list[str]:
        """Takes a warp's rows through the region, and leaves in the stash what the sums need.

        With `gathers_ahead`, its first gather is in `ahead`, and then that of any `next_index`.
        """
        nodes = self._flow.nodes
        if gathers_ahead:
            self._row_tiles[self._gathers[0]] = "ahead"
        # A narrow target is asked for at once, so that it has arrived when the loss needs it.
        lines = [line for op in self._gathers if _is_narrow(op.output) for line in self._gather(op)]
        losses = (node for node in nodes if isinstance(node.op, ops.Loss))
        early = {
            tensor: None
            for node in losses
            for tensor in node.reloaded
            if _is_narrow(tensor) and self._flow.reloads[tensor] == 1
            if tensor not in self._flow.writers
        }
        lines += [line for tensor in early for line in self._read(tensor)]
        refilling = nodes[-1]
        if self._region.keeps_inputs_ahead:
            refilling = next(node for node in nodes if ops.unfused(node.op) is self._gathers[0])
        for node in nodes:
            lines += self._node(node, [tensor for tensor in node.reloaded if tensor not in early])
            if gathers_ahead and next_index and node is refilling:
                lines.append(self.gather_ahead(next_index))
            lines += self._after(node)
        return [*self._called.definitions(), *lines, *self._end_iteration()]

    def _after(self, node: Node) -> Iterable[str]:
        return ()

    def _end_iteration(self) -> list[str]:
        terms = (term for each in self._region.sums for term in each.sum.terms)
        return self._clear_rows_past({t: self._for_sums(t) for term in terms for t in term})

    def accumulate(self) -> list[str]:
        """Follows a barrier."""
        return [
            self._adding(f"sum{index}", *term)
            for index, each in enumerate(self._region.sums)
            for term in terms_of(each.sum)
        ]

    def _adding(self, total: str, factors: Sequence[Tile], sums_columns: bool) -> str:
        chips = list(map(self._for_sums, factors))
        return accumulating(total, chips, self._region.block_shape.row_tiles, sums_columns)

    def _clear_rows_past(self, chips: Mapping[Tile, str]) -> list[str]:
        """In those of these stashed factors that need it."""
        region = self._region
        terms = [term for each in region.sums for term in each.sum.terms]
        reread = self._flow.reloads.keys() - region.stashed
        cleared = padding.to_clear(self._flow.ops, reread, terms)
        lines = [f"clear_rows_past(warp, {self._rows}, {chips[t]});" for t in chips if t in cleared]
        head = f"if (warp.first + kFragmentSize > {self._rows})"
        return [emitter.braced(head, lines)] if lines else []

    def _on_chip(self, value: Tile | Parameter, kind: str) -> str:
        return on_chip(slot := Slot(value, kind), self._region.offsets[slot])

    def _for_sums(self, tile: Tile) -> str:
        return self._on_chip(tile, self._region.elements.for_matmuls(tile))

    def _new(self, key: object, name: str = "row_tile") -> str:
        self._row_tiles[key] = f"{name}{next(self._numbers)}"
        return self._row_tiles[key]

    def _node(self, node: Node, reloaded: Sequence[Tensor]) -> Iterator[str]:
        op, elements = node.op, self._region.elements
        slots = [Slot(tensor, elements.for_reloading(tensor)) for tensor in reloaded]
        stashed = [slot for slot in slots if slot in self._stashed]
        for tensor, slot in zip(reloaded, slots, strict=True):
            if slot not in stashed:
                yield from self._read(tensor)
        # The stash is near, so an epilogue's operands need not take registers during the matmul.
        late = [s for s in stashed if node.matmul and s.value is not node.matmul.tensors[0]]
        yield from (self._unstash(slot) for slot in stashed if slot not in late)
        yield from self._produce(ops.unfused(op))
        yield from map(self._unstash, late)
        yield from self._finish(op)

    def _finish(self, op: RowOp) -> Iterator[str]:
        """Computes its results, and puts them wherever they are needed."""
        outputs = [value for value in op.writes if isinstance(value, Tile)]
        yield from self._results(op, outputs)
        for tile in outputs:
            yield from self._stash(tile)
            if isinstance(tile, Tensor) and tile in self._region.in_memory:
                yield self._write(tile)

    def _results(self, op: RowOp, outputs: Sequence[Tile]) -> Iterator[str]:
        for tile in outputs:
            kind = self._tile_type(self._region.elements.in_registers(tile), tile)
            yield f"auto {self._new(tile)} = {kind}::zeros();"
        yield from self._compute(op)

    def _tile_type(self, element: str, tile: Tile) -> str:
        return f"RowTile<{element}, {tile.width}>"

    def _write(self, tensor: Tensor) -> str:
        arguments = "warp", self._rows, self._memory(tensor), self._row_tiles[tensor]
        return emitter.call("write_row_tile", [], *arguments) + ";"

    def _gather(self, op: ops.Gather) -> Iterator[str]:
        if op not in self._row_tiles:
            yield f"const auto {self._new(op, 'gathered')} = {self._gathered(op, 'index')};"

    def _gathered(self, op: ops.Gather, index: str) -> str:
        return f"gather_row_tile(source{self._gathers.index(op)}, {index})"

    def _read(self, tensor: Tensor) -> Iterator[str]:
        # Only sums care about the rows past the batch. Another warp may not have written the last.
        repeats_last = bool(self._region.sums) and tensor not in self._flow.writers
        template = self._region.elements.in_registers(tensor), repeats_last
        call = emitter.call("read_row_tile", template, "warp", self._rows, self._memory(tensor))
        yield f"const auto {self._new(tensor)} = {call};"
        yield from self._stash(tensor)

    def _stash(self, tile: Tile) -> Iterator[str]:
        elements = self._region.elements
        kinds = [elements.for_matmuls(tile)]
        kinds += [elements.for_reloading(tile)] if isinstance(tile, Tensor) else []
        for slot in (Slot(tile, kind) for kind in kinds):
            if slot in self._region.offsets and slot not in self._stashed:
                self._stashed.add(slot)
                if slot in self._region.reused_slots:
                    yield "__syncwarp();"
                yield f"stash({self._on_chip(*slot)}, {self._row_tiles[tile]});"

    def _unstash(self, slot: Slot) -> str:
        return f"const auto {self._new(slot.value)} = unstash({self._on_chip(*slot)});"

    def _produce(self, op: ops.Op) -> Iterator[str]:
        """Defines the row tile that goes into an epilogue, if there is one."""
        if isinstance(op, ops.Gather):
            yield from self._gather(op)
        elif isinstance(op, ops.Take):
            yield from self._take(op)
        elif isinstance(op, ops.Matmul):
            template = [self._region.unit.name, isinstance(op, ops.Dense), op.output.width]
            operands = self._start(op), self._row_tiles[op.tensors[0]], self._weight(op)
            yield f"const auto {self._new(op, 'matmul')} = {self._matmul(template, *operands)};"

    def _matmul(self, template: Sequence[object], *operands: str) -> str:
        return emitter.call("fused_matmul", template, *operands)

    def _start(self, op: ops.Matmul) -> str:
        bias = op.bias if isinstance(op, ops.Dense) else None
        return self._on_chip(bias, self._region.unit.bias) if bias else "Zeros{}"

    def _weight(self, op: ops.Matmul) -> str:
        return self._on_chip(op.weight, self._region.unit.element)

    def _take(self, op: ops.Take) -> Iterator[str]:
        taken, pulled = self._new(op, "taken"), dict[shuffles.Pull, str]()
        yield f"TakenRowTile<{str(op.is_max).lower()}, {op.tensors[-1].width}> {taken};"
        lines = []
        for move in shuffles.moves(op):
            if move.pull not in pulled:
                position, fragment, element, lanes = move.pull
                source = self._row_tiles[op.inputs[position]]
                pulled[move.pull] = f"pulled{len(pulled)}"
                call = emitter.call("pull", [hex(lanes)], source, fragment, element)
                lines.append(f"const auto {pulled[move.pull]} = {call};")
            arguments = move.fragment, move.element, pulled[move.pull]
            call = emitter.call("put", [hex(move.mask), move.is_first], *arguments)
            lines.append(f"{taken}.{call};")
        yield emitter.braced("", lines)

    def _name(self, value: Operand | None) -> str:
        if value is None or (isinstance(value, Parameter) and value.form is not Form.VECTOR):
            return self._memory(value)
        if isinstance(value, Sample):
            return f"repeating_last_row({self._memory(value)}, {self._rows})"
        return self._on_chip(value, VECTOR) if is_vector(value) else self._row_tiles[value]

    def _compute(self, op: RowOp) -> Iterator[str]:
        own: dict[Operand | None, str] = {}

        def name(value: Operand | None) -> str:
            return own.get(value) or self._name(value)

        statements: pointwise.Statements = pointwise.vec4_statements
        if op in self._flow.called:
            statements = self._called.statements
        if extent_of(op).width > 1 and not isinstance(op, ops.CrossEntropy):
            for value in self._single_columns(op):
                variable = f"column{next(self._numbers)}"
                yield f"const OneColumn {variable}(warp, {name(value)});"
                own[value] = variable
        if isinstance(op, ops.Scatter):
            yield pointwise.scatter_call(self._context, name, op, self._worker) + ";"
        elif isinstance(op, ops.Loss):
            call = rowwise.loss_call(name, op, _LANES_A_ROW, "warp", self._rows, statements)
            yield f"add_to({loss_sums(op)}, {self._counted(call)});"
        elif isinstance(op, ops.Map):
            mapped = self._shortened(op, own)
            yield pointwise.map_call(name, mapped, self._worker, self._rows, statements) + ";"
        else:
            fused = ops.Fused(op.producer, self._shortened(op.epilogue, own))
            if isinstance(op.producer, ops.RowReduce):
                call = rowwise.row_reduce_call(name, fused, _LANES_A_ROW, "warp", "kAllRows")
            elif isinstance(op.producer, ops.Lookup):
                call = lookup_call(name, fused, self._worker, self._rows)
            else:
                epilogue = pointwise.epilogue_function(name, fused.epilogue, statements)
                call = emitter.call(
                    "finish", [], self._worker, self._row_tiles[op.producer], epilogue
                )
            yield f"{call};"

    def _counted(self, sums: str) -> str:
        return sums

    def _single_columns(self, op: RowOp) -> list[Operand]:
        """Its operands that have one value a row."""
        reads = op.reads
        if isinstance(op, ops.Fused) and not isinstance(op.producer, ops.Lookup):
            reads = op.epilogue.inputs[1:]
        operands = (value for value in dict.fromkeys(reads) if isinstance(value, Tensor | Sample))
        return [value for value in operands if value.width == 1 and not is_vector(value)]

    def _shortened(self, op: ops.Map, names: dict[Operand | None, str]) -> ops.Map:
        """With outputs that stand for its row tiles, whose `names` apply any last ReLU."""
        formula, are_relus = without_last_relus(op.formula)
        outputs = tuple(op.extent.new_tensor() for _ in op.outputs)
        for output, tile, is_relu in zip(outputs, op.outputs, are_relus, strict=True):
            plain = self._row_tiles[tile]
            names[output] = f"Rectifying<decltype({plain})>{{{plain}}}" if is_relu else plain
        return ops.Map(formula, op.inputs, outputs)


def accumulating(total: str, factors: Sequence[str], row_tiles: int, sums_columns: bool) -> str:
    """Adds a term, of one stashed factor or the product of two, to that sum."""
    template = [row_tiles, sums_columns][: len(factors)]
    return f"{total}.{emitter.call('accumulate', template, *factors)};"


def barrier(for_warpgroups: bool) -> str:
    return emitter.call("block_barrier", [for_warpgroups]) + ";"


def loss_sums(op: ops.Loss) -> str:
    """The variable that holds a thread's (loss, hits)."""
    return f"losses{op.slot}"


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.width <= FRAGMENT
