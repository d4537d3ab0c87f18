"""Writes the statements of a chain, for the fused plan's job and for the resident kernel."""

from collections.abc import Iterator

from hotloop._backends.cuda import emitter
from hotloop._backends.cuda.chain.layout import PATCH, Chain, Link
from hotloop._backends.cuda.chain.shortcuts import shorten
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


class ChainWriter:
    """The statements need `run`, `counters`, `rows`, `warp` and `index`.

    A loss also needs `weight_sum` and `losses`. `job` gets their run-time arguments.
    """

    def __init__(self, context: Context, chain: Chain, job: Job) -> None:
        self._context = context
        self._chain = chain
        self._job = job
        self._strips: dict[Tensor, str] = {}
        self._produced: dict[ops.Op, str] = {}
        self._count = 0
        self._stashed: set[Tensor] = set()
        self._multiplied = {link.product.tensors[0] for link in chain.links if link.product}
        self._narrow_inputs = [
            tensor
            for link in chain.links
            for tensor in link.recalled
            if isinstance(link.op, Loss) and tensor.width <= PATCH
        ]
        self._gathers = [op for op in map(ops.unfused, chain.ops) if isinstance(op, ops.Gather)]

    @property
    def sources(self) -> list[str]:
        return list(map(_source, self._gathers))

    def declare_sources(self, run: str) -> list[str]:
        return [f"const auto {_source(op)} = {gathered(op, run)};" for op in self._gathers]

    def on_chip(self, value: Tensor | Parameter) -> str:
        offset = self._chain.offsets[value]
        if isinstance(value, Parameter) and value.role == Role.BIAS:
            return f"{self._chain.unit.name}::Bias({offset})"
        width = value.width if isinstance(value, Tensor) else value.shape[1]
        return f"ChipMatrix<{self._element(value)}, {width}>({offset})"

    def declare_gradients(self) -> list[str]:
        return [f"{kind} gradient{index};" for index, kind in enumerate(self._chain.gradients)]

    def declare_ahead(self) -> str:
        return f"decltype(gather_strip({self.sources[0]}, 0)) ahead;"

    def gather_ahead(self, index: str) -> str:
        return f"ahead = gather_strip({self.sources[0]}, {index});"

    def with_rows(self, lines: list[str]) -> str:
        """For those of the team's warps that have any."""
        team = self._chain.team
        head = "" if team.strips == team.warps else f"if (own_warp() < {team.strips})"
        return emitter.braced(head, lines)

    def turn(self, gathers_ahead: bool, next_index: str = "") -> str:
        """Takes the team's rows through the chain, and leaves what the gradients need.

        With `gathers_ahead`, its inputs are in `ahead`. It leaves those of any `next_index` there.
        """
        links, carried = self._chain.links, self._gathers[:1] if gathers_ahead else []
        self._produced.update(dict.fromkeys(carried, "ahead"))
        # A narrow target is asked for at once, so that it has arrived when the loss needs it.
        lines = [self._gather(op) for op in self._gathers if op.output.width <= PATCH]
        lines += map(self._read, self._narrow_inputs)
        refilling = links[0 if self._chain.keeps_inputs_ahead else -1]
        for link in links:
            lines += self._link(link)
            if carried and next_index and link is refilling:
                lines.append(self.gather_ahead(next_index))
        return self.with_rows(lines)

    def meet(self) -> str:
        return emitter.call("meet_warps", [self._chain.uses_warpgroups]) + ";"

    def accumulate(self) -> list[str]:
        lines = [self.meet()]
        for index, gradient in enumerate(self._chain.gradients):
            op, strips = gradient.layer.weight, self._chain.team.strips
            operands = self.on_chip(op.grad), self.on_chip(op.input)
            lines.append(f"gradient{index}.{emitter.call('accumulate', [strips], *operands)};")
        return lines

    def _name(self, value: Operand | None) -> str:
        if isinstance(value, Tensor):
            return self._strips[value]
        assert value not in self._chain.offsets, "a bias starts its product's sums"
        return self._context.operand(self._job, value)

    def _new(self, tensor: Tensor) -> str:
        self._count += 1
        self._strips[tensor] = f"strip{self._count}"
        return self._strips[tensor]

    def _define(self, tensor: Tensor, expression: str) -> str:
        return f"const auto {self._new(tensor)} = {expression};"

    def _kind(self, tensor: Tensor) -> str:
        is_rounded = tensor in self._multiplied or tensor in self._context.rounded_tensors
        return self._element(tensor) if is_rounded else "Real"

    def _element(self, value: Tensor | Parameter) -> str:
        """A derivative such as y * (1 - y) needs all of y. Rounding it for good is quicker."""
        element = self._chain.unit.element
        if element != "ExactTf32" or isinstance(value, Parameter):
            return element
        is_exact = any(_needs_digits(op, value) for op in self._context.users[value])
        return element if is_exact else "Tf32"

    def _gather(self, op: ops.Gather) -> str:
        if op in self._produced:
            return ""
        self._produced[op] = op.source.name.lower()
        return f"const auto {self._produced[op]} = gather_strip({_source(op)}, index);"

    def _link(self, link: Link) -> Iterator[str]:
        op, chain = link.op, self._chain
        stashed = [tensor for tensor in link.recalled if tensor in self._stashed]
        for tensor in link.recalled:
            if tensor not in stashed and tensor not in self._narrow_inputs:
                yield self._read(tensor)
                yield from self._stash(tensor)
        if isinstance(op, ops.Fused):
            yield self._produce(op)
        for tensor in stashed:
            yield self._define(tensor, f"unstash({self.on_chip(tensor)})")
        outputs = [value for value in op.writes if isinstance(value, Tensor)]
        for tensor in outputs:
            kind = f"Strip<{self._kind(tensor)}, {tensor.width}>"
            yield f"auto {self._new(tensor)} = {kind}::zeros();"
        yield f"{self._compute(op)};"
        for tensor in outputs:
            yield from self._stash(tensor)
            if tensor in chain.in_memory:
                destination = self._context.operand(self._job, tensor)
                yield f"write_strip(warp, rows, {destination}, {self._strips[tensor]});"

    def _read(self, tensor: Tensor) -> str:
        source = self._context.operand(self._job, tensor)
        reading = emitter.call("read_strip", [self._kind(tensor)], "warp", "rows", source)
        return self._define(tensor, reading)

    def _stash(self, tensor: Tensor) -> Iterator[str]:
        if tensor in self._chain.offsets:
            self._stashed.add(tensor)
            yield f"stash({self.on_chip(tensor)}, {self._strips[tensor]});"

    def _produce(self, op: ops.Fused) -> str:
        """Defines what goes into the epilogue."""
        producer, unit = op.producer, self._chain.unit.name
        if isinstance(producer, ops.Gather):
            return self._gather(producer)
        assert isinstance(producer, ops.Matmul)
        bias = shorten(op.epilogue).bias
        start = self.on_chip(bias) if bias else "Zeros{}"
        operands = start, self._strips[producer.tensors[0]], self.on_chip(producer.weight)
        template = [unit, isinstance(producer, ops.Dense), producer.output.width]
        self._count += 1
        self._produced[producer] = f"product{self._count}"
        product = emitter.call("chain_product", template, *operands)
        return f"const auto {self._produced[producer]} = {product};"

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
