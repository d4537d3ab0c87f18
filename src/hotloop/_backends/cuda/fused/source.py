"""Writes the statements of a fused region, for the fused plan's job and for the resident kernel."""

from collections.abc import Iterator

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.fused.layout import FRAGMENT, FusedRegion, Node
from hotloop._backends.cuda.fused.shortcuts import shorten
from hotloop._backends.cuda.job import Job
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.cuda.lowering.pointwise import (
    Pointwise,
    epilogue_function,
    gathered,
    pointwise_call,
)
from hotloop._backends.cuda.lowering.rowwise import Loss, Rowwise, rowwise_call
from hotloop._graph import ops
from hotloop._graph.values import Operand, Parameter, Role, Tensor

_LANES_A_ROW = 4


class RegionWriter:
    """The statements need `run`, `counters`, `rows`, `warp` and `index`.

    A loss also needs `weight_sum` and `losses`. `job` gets their run-time arguments.
    """

    def __init__(self, context: Context, region: FusedRegion, job: Job) -> None:
        self._context = context
        self._region = region
        self._job = job
        self._row_tiles: dict[Tensor, str] = {}
        self._produced: dict[ops.Op, str] = {}
        self._count = 0
        self._stashed: set[Tensor] = set()
        self._multiplied = {node.matmul.tensors[0] for node in region.nodes if node.matmul}
        self._narrow_inputs = [
            tensor
            for node in region.nodes
            for tensor in node.reloaded
            if isinstance(node.op, Loss) and tensor.width <= FRAGMENT
        ]
        self._gathers = [op for op in map(ops.unfused, region.ops) if isinstance(op, ops.Gather)]

    @property
    def sources(self) -> list[str]:
        return list(map(_source, self._gathers))

    def declare_sources(self, run: str) -> list[str]:
        return [f"const auto {_source(op)} = {gathered(op, run)};" for op in self._gathers]

    def on_chip(self, value: Tensor | Parameter) -> str:
        offset = self._region.offsets[value]
        if isinstance(value, Parameter) and value.role == Role.BIAS:
            return f"{self._region.unit.name}::Bias({offset})"
        width = value.width if isinstance(value, Tensor) else value.shape[1]
        return f"ChipMatrix<{self._element(value)}, {width}>({offset})"

    def declare_gradients(self) -> list[str]:
        return [f"{kind} gradient{index};" for index, kind in enumerate(self._region.gradients)]

    def declare_ahead(self) -> str:
        return f"decltype(gather_row_tile({self.sources[0]}, 0)) ahead;"

    def gather_ahead(self, index: str) -> str:
        return f"ahead = gather_row_tile({self.sources[0]}, {index});"

    def with_rows(self, lines: list[str]) -> str:
        """For those of the block's warps that have any."""
        block_shape = self._region.block_shape
        head = (
            ""
            if block_shape.row_tiles == block_shape.warps
            else f"if (own_warp() < {block_shape.row_tiles})"
        )
        return emitter.braced(head, lines)

    def iteration(self, gathers_ahead: bool, next_index: str = "") -> str:
        """Takes the block's rows through the region, and leaves what the gradients need.

        With `gathers_ahead`, its inputs are in `ahead`. It leaves those of any `next_index` there.
        """
        nodes, carried = self._region.nodes, self._gathers[:1] if gathers_ahead else []
        self._produced.update(dict.fromkeys(carried, "ahead"))
        # A narrow target is asked for at once, so that it has arrived when the loss needs it.
        lines = [self._gather(op) for op in self._gathers if op.output.width <= FRAGMENT]
        lines += map(self._read, self._narrow_inputs)
        refilling = nodes[0 if self._region.keeps_inputs_ahead else -1]
        for node in nodes:
            lines += self._emit_node(node)
            if carried and next_index and node is refilling:
                lines.append(self.gather_ahead(next_index))
        return self.with_rows(lines)

    def barrier(self) -> str:
        return emitter.call("block_barrier", [self._region.uses_warpgroups]) + ";"

    def accumulate(self) -> list[str]:
        lines = [self.barrier()]
        for index, gradient in enumerate(self._region.gradients):
            op, row_tiles = gradient.layer.weight, self._region.block_shape.row_tiles
            operands = self.on_chip(op.grad), self.on_chip(op.input)
            lines.append(f"gradient{index}.{emitter.call('accumulate', [row_tiles], *operands)};")
        return lines

    def _name(self, value: Operand | None) -> str:
        if isinstance(value, Tensor):
            return self._row_tiles[value]
        assert value not in self._region.offsets, "a bias starts its matmul's sums"
        return self._context.operand(self._job, value)

    def _new(self, tensor: Tensor) -> str:
        self._count += 1
        self._row_tiles[tensor] = f"row_tile{self._count}"
        return self._row_tiles[tensor]

    def _define(self, tensor: Tensor, expression: str) -> str:
        return f"const auto {self._new(tensor)} = {expression};"

    def _kind(self, tensor: Tensor) -> str:
        is_rounded = tensor in self._multiplied or tensor in self._context.rounded_tensors
        return self._element(tensor) if is_rounded else "Real"

    def _element(self, value: Tensor | Parameter) -> str:
        """A derivative such as y * (1 - y) needs all of y. Rounding it for good is quicker."""
        element = self._region.unit.element
        if element != "ExactTf32" or isinstance(value, Parameter):
            return element
        is_exact = any(_needs_digits(op, value) for op in self._context.users[value])
        return element if is_exact else "Tf32"

    def _gather(self, op: ops.Gather) -> str:
        if op in self._produced:
            return ""
        self._produced[op] = op.source.name.lower()
        return f"const auto {self._produced[op]} = gather_row_tile({_source(op)}, index);"

    def _emit_node(self, node: Node) -> Iterator[str]:
        op, region = node.op, self._region
        stashed = [tensor for tensor in node.reloaded if tensor in self._stashed]
        for tensor in node.reloaded:
            if tensor not in stashed and tensor not in self._narrow_inputs:
                yield self._read(tensor)
                yield from self._stash(tensor)
        if isinstance(op, ops.Fused):
            yield self._produce(op)
        for tensor in stashed:
            yield self._define(tensor, f"unstash({self.on_chip(tensor)})")
        outputs = [value for value in op.writes if isinstance(value, Tensor)]
        for tensor in outputs:
            kind = f"RowTile<{self._kind(tensor)}, {tensor.width}>"
            yield f"auto {self._new(tensor)} = {kind}::zeros();"
        yield f"{self._compute(op)};"
        for tensor in outputs:
            yield from self._stash(tensor)
            if tensor in region.in_memory:
                destination = self._context.operand(self._job, tensor)
                yield f"write_row_tile(warp, rows, {destination}, {self._row_tiles[tensor]});"

    def _read(self, tensor: Tensor) -> str:
        source = self._context.operand(self._job, tensor)
        reading = emitter.call("read_row_tile", [self._kind(tensor)], "warp", "rows", source)
        return self._define(tensor, reading)

    def _stash(self, tensor: Tensor) -> Iterator[str]:
        if tensor in self._region.offsets:
            self._stashed.add(tensor)
            yield f"stash({self.on_chip(tensor)}, {self._row_tiles[tensor]});"

    def _produce(self, op: ops.Fused) -> str:
        """Defines what goes into the epilogue."""
        producer, unit = op.producer, self._region.unit.name
        if isinstance(producer, ops.Gather):
            return self._gather(producer)
        assert isinstance(producer, ops.Matmul)
        bias = shorten(op.epilogue).bias
        start = self.on_chip(bias) if bias else "Zeros{}"
        operands = start, self._row_tiles[producer.tensors[0]], self.on_chip(producer.weight)
        template = [unit, isinstance(producer, ops.Dense), producer.output.width]
        self._count += 1
        self._produced[producer] = f"matmul{self._count}"
        matmul = emitter.call("fused_matmul", template, *operands)
        return f"const auto {self._produced[producer]} = {matmul};"

    def _compute(self, op: ops.Op) -> str:
        if isinstance(op, ops.Fused):
            short = shorten(op.epilogue)

            def name(value: Operand | None) -> str:
                plain = self._name(value)
                is_rectified = value in short.rectified
                return f"Rectifying<decltype({plain})>{{{plain}}}" if is_rectified else plain

            epilogue = epilogue_function(name, short.epilogue)
            return emitter.call("finish", [], "warp", self._produced[op.producer], epilogue)
        if isinstance(op, Pointwise):
            return pointwise_call(self._name, op, "warp")
        assert isinstance(op, Rowwise)
        call = rowwise_call(self._name, op, _LANES_A_ROW, "warp")
        return f"add_to(losses, {call})" if isinstance(op, Loss) else call


def _source(op: ops.Gather) -> str:
    return f"all_{op.source.name.lower()}"


def _needs_digits(op: ops.Op, tensor: Tensor) -> bool:
    """Whether the op does more with the tensor than multiply it or test its sign."""
    if tensor not in op.reads or isinstance(op, ops.GradientOp):
        return False
    mapped = op.epilogue if isinstance(op, ops.Fused) else op
    if not isinstance(mapped, ops.Map):
        return True
    formula, inputs = mapped.formula, mapped.inputs
    return tensor in inputs and not formula.tests_only_sign(inputs.index(tensor))
