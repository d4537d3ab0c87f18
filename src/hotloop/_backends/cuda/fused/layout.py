"""Where a fused region keeps each value, and how much of a multiprocessor that takes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from hotloop._backends.cuda.fused.shortcuts import shorten
from hotloop._backends.cuda.limits import WARP, Limits
from hotloop._backends.cuda.lowering.context import Context
from hotloop._backends.memory import round_up
from hotloop._graph import ops
from hotloop._graph.formula import Formula
from hotloop._graph.ops import Op
from hotloop._graph.values import Mask, Parameter, Role, Tensor

FRAGMENT = 16
NARROW_INPUTS = 2 * FRAGMENT  # so few can wait in the registers during other work
_MOST_REGISTERS = 255
_WARPGROUP = 4
_BANK_BYTES = 128
_LOOP_REGISTERS = 36
_REGISTER_FILE = 1 << 16
_MOST_WARPS = 16  # on a multiprocessor; more would each get too few registers
_INSTRUCTIONS = {"divide": 9, "sqrt": 9, "exp": 8, "log1p": 25, "tanh": 16, "erf": 22}


def fragments(size: int) -> int:
    return math.ceil(size / FRAGMENT)


def weight_fragments(weight: Parameter) -> int:
    return math.prod(map(fragments, weight.shape))


@dataclass(frozen=True)
class FragmentUnit:
    """An arithmetic unit of fragment_matmul.cuh, and a warp's cost to multiply two fragments."""

    name: str
    element: str
    cycles: int
    instructions: int


_WARPGROUPS = FragmentUnit("WarpgroupFragments", "Bfloat16", 23, 1)
_UNITS = {
    "bfloat16": FragmentUnit("TensorFragments", "Bfloat16", 25, 3),
    "tf32": FragmentUnit("TensorFragments", "ExactTf32", 76, 15),
    "float32": FragmentUnit("PlainFragments", "Real", 390, 38),
    "float64": FragmentUnit("PlainFragments", "Real", 880, 44),
}


def _unit(context: Context, warps_together: int) -> FragmentUnit:
    has_warpgroups = context.limits.has_warpgroups and warps_together % _WARPGROUP == 0
    is_bfloat16 = context.precision == "bfloat16"
    return _WARPGROUPS if has_warpgroups and is_bfloat16 else _UNITS[context.precision]


@dataclass(frozen=True)
class BlockShape:
    """A block's warps. The first `row_tiles` of them have rows, and all compute gradients."""

    warps: int
    row_tiles: int

    @property
    def rows(self) -> int:
        return FRAGMENT * self.row_tiles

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


@dataclass(frozen=True)
class GradientOps:
    """The ops that compute a dense layer's gradients."""

    weight: ops.DenseWeightGradient
    bias: ops.BiasGradient | None

    @property
    def gradient_ops(self) -> list[ops.GradientOp]:
        return [self.weight, *([self.bias] if self.bias else [])]


def layers_of(stage: Sequence[ops.Op]) -> list[GradientOps]:
    """A `Residual` gives two layers the same `grad`, so a bias goes by its layer's name too."""

    def key(op: ops.GradientOp) -> tuple[str, Tensor]:
        return op.output.parameter.name.rpartition(".")[0], op.grad

    biases = {key(op): op for op in stage if isinstance(op, ops.BiasGradient)}
    weights = (op for op in stage if isinstance(op, ops.DenseWeightGradient))
    return [GradientOps(op, biases.get(key(op))) for op in weights]


@dataclass(frozen=True)
class LayerGradient:
    """The template arguments of the kernels' `LayerGradient`, and a warp's fragments each way."""

    layer: GradientOps
    unit: FragmentUnit
    warps_down: int
    warps_across: int
    first_warp: int
    down: int
    across: int

    def __str__(self) -> str:
        shape = self.layer.weight.output.parameter.shape
        sizes = (*shape, self.warps_down, self.warps_across, self.first_warp)
        return f"LayerGradient<{self.unit.name}, {', '.join(map(str, sizes))}>"


def _divide(
    context: Context, layer: GradientOps, block_shape: BlockShape, first_warp: int
) -> LayerGradient:
    """The fewest fragments a warp, on the fewest warps."""
    outputs, inputs = map(fragments, layer.weight.output.parameter.shape)
    options = []
    for warps_down in (count for count in (8, 4, 2, 1) if count <= block_shape.warps):
        across = math.ceil(inputs / (block_shape.warps // warps_down))
        unit = _unit(context, warps_down)
        first = first_warp - first_warp % (_WARPGROUP if unit == _WARPGROUPS else 1)
        down, warps_across = math.ceil(outputs / warps_down), math.ceil(inputs / across)
        options.append(LayerGradient(layer, unit, warps_down, warps_across, first, down, across))
    return min(options, key=lambda g: (g.down * g.across, g.warps_down * g.warps_across, g.down))


@dataclass(frozen=True)
class Node:
    """An op, and the tensors that it reads and that are no longer in the registers."""

    op: ops.Op
    reloaded: tuple[Tensor, ...]

    @property
    def matmul(self) -> ops.Matmul | None:
        producer = ops.unfused(self.op)
        return producer if isinstance(producer, ops.Matmul) else None


def _nodes(fused_ops: Sequence[ops.Op]) -> Iterator[Node]:
    """A tensor stays in the registers until the next matmul."""
    held: set[object] = set()
    for op in fused_ops:
        node = Node(op, tuple(v for v in op.reads if isinstance(v, Tensor) and v not in held))
        held = {*op.writes} if node.matmul else {*held, *node.reloaded, *op.writes}
        yield node


@dataclass(frozen=True)
class FusedRegion:
    """Consecutive ops that one kernel runs in registers: a fused MLP."""

    nodes: tuple[Node, ...]
    gradients: tuple[LayerGradient, ...]  # those that are computed on chip
    block_shape: BlockShape
    unit: FragmentUnit
    offsets: Mapping[Tensor | Parameter, int]  # of the parameters and the stash, in shared memory
    in_memory: frozenset[Tensor]
    shared_bytes: int
    working_registers: int
    gradient_registers: int
    # The next iteration's inputs are loaded during the region, or else during the gradients.
    keeps_inputs_ahead: bool

    def __str__(self) -> str:
        text = f"a fused region of {', '.join(map(ops.op_name, self.ops))}"
        if names := [each.layer.weight.output.parameter.name for each in self.gradients]:
            text += f", with the gradients of {', '.join(names)}"
        return f"{text}, {self.block_shape.rows} rows at a time"

    @property
    def ops(self) -> tuple[Op, ...]:
        return tuple(node.op for node in self.nodes)

    @property
    def all_ops(self) -> tuple[Op, ...]:
        return *self.ops, *(op for each in self.gradients for op in each.layer.gradient_ops)

    @property
    def uses_warpgroups(self) -> bool:
        return _WARPGROUPS in (self.unit, *(each.unit for each in self.gradients))

    @property
    def weights(self) -> list[Parameter]:
        return [v for v in self.offsets if isinstance(v, Parameter) and v.role == Role.WEIGHT]

    @cached_property
    def fragment_matmuls(self) -> int:
        """How many there are on a warp's way through the region."""
        return sum(weight_fragments(node.matmul.weight) for node in self.nodes if node.matmul)

    @cached_property
    def other_instructions(self) -> int:
        """On that way: the formulas, and moving fragments to and from memory and the stash."""
        moved = [v for op in self.ops for v in op.writes if isinstance(v, Tensor)]
        moved += [tensor for node in self.nodes for tensor in node.reloaded]
        moving = sum(
            fragments(tensor.width)
            * (4 * (tensor in self.offsets) + 12 * (tensor in self.in_memory))
            for tensor in moved
        )
        return moving + sum(map(_pointwise_instructions, self.ops))

    @cached_property
    def needs(self) -> Needs:
        """In the fused plan."""
        loading = 40 * sum(map(weight_fragments, self.weights)) // self.block_shape.warps
        summing = sum(
            g.down
            * (self.block_shape.row_tiles * (g.across * g.unit.instructions + 12) + 20 * g.across)
            for g in self.gradients
        )
        passing = self.fragment_matmuls * self.unit.instructions + self.other_instructions
        registers = self.working_registers + self.gradient_registers
        return Needs(self.shared_bytes, loading + passing + summing, registers)


def _pointwise_instructions(op: ops.Op) -> int:
    """A rough count. A lane has 8 values of each fragment."""
    mapped = shorten(op.epilogue).epilogue if isinstance(op, ops.Fused) else op
    formula = getattr(mapped, "formula", None)
    each = 50  # a softmax or a cross-entropy
    if isinstance(formula, Formula):
        operations = (step.operation for step in formula.steps if step.operands)
        each = sum(_INSTRUCTIONS.get(operation, 1) for operation in operations)
        each = each // 4 if isinstance(op, ops.Vec4Map) else each
    each += 12 * sum(isinstance(value, Mask) for value in op.reads) + len(mapped.tensors) // 2
    return 8 * fragments(mapped.tensors[0].width) * each


def lay_out(
    context: Context,
    fused_ops: Sequence[ops.Op],
    on_chip: Sequence[GradientOps],
    block_shape: BlockShape,
    spare_bytes: float,
) -> FusedRegion:
    """`on_chip` are the layers whose gradients it computes.

    What only the region itself reads again is stashed too, while the total is within `spare_bytes`.
    """
    itemsize, real_size = context.unit.itemsize, context.unit.sum_itemsize
    nodes, unit = tuple(_nodes(fused_ops)), _unit(context, block_shape.row_tiles)
    offsets: dict[Tensor | Parameter, int] = {}
    shared_bytes = 0

    def place(value: Tensor | Parameter, limit: float = math.inf) -> None:
        nonlocal shared_bytes
        if isinstance(value, Tensor):
            nbytes = block_shape.rows * FRAGMENT * fragments(value.width) * itemsize
        elif value.role == Role.WEIGHT:
            nbytes = FRAGMENT * FRAGMENT * weight_fragments(value) * itemsize
        else:
            nbytes = FRAGMENT * fragments(value.size) * (16 if unit == _WARPGROUPS else real_size)
        if value not in offsets and shared_bytes + nbytes <= limit:
            offsets[value] = shared_bytes
            shared_bytes += round_up(nbytes, _BANK_BYTES)

    # Biases go first, since compute-sanitizer takes a warpgroup to read twice a bias's bytes.
    parameters = [value for op in fused_ops for value in op.reads if isinstance(value, Parameter)]
    for role in (Role.BIAS, Role.WEIGHT):
        for parameter in (parameter for parameter in parameters if parameter.role == role):
            place(parameter)
    gradients, first_warp = [], 0
    for layer in on_chip:
        place(layer.weight.input)
        place(layer.weight.grad)
        gradients.append(gradient := _divide(context, layer, block_shape, first_warp))
        first_warp = (
            gradient.first_warp + gradient.warps_down * gradient.warps_across
        ) % block_shape.warps
    written = {value for op in fused_ops for value in op.writes}
    reloaded = [tensor for node in nodes for tensor in node.reloaded]
    for tensor in reloaded:
        if tensor in written or reloaded.count(tensor) > 1:
            place(tensor, spare_bytes)

    inside = {*map(id, fused_ops), *(id(op) for layer in on_chip for op in layer.gradient_ops)}
    tensors = {tensor for op in fused_ops for tensor in op.tensors}
    in_memory = {t for t in tensors if not inside.issuperset(map(id, context.users[t]))}
    in_memory |= {tensor for tensor in reloaded if tensor not in offsets}
    in_memory |= tensors & context.graph.kept
    working = max(_registers(context, node, offsets) for node in nodes)
    first = ops.unfused(fused_ops[0])
    ahead = 0
    if isinstance(first, ops.Gather) and not on_chip and first.output.width <= NARROW_INPUTS:
        ahead = 2 * fragments(first.output.width) * real_size
    return FusedRegion(
        nodes,
        tuple(gradients),
        block_shape,
        unit,
        offsets,
        frozenset(in_memory),
        shared_bytes,
        _LOOP_REGISTERS + working + ahead,
        sum(g.down * (8 * g.across + 2) for g in gradients) * real_size // 4,
        ahead > 0,
    )


def _registers(context: Context, node: Node, stashed: Mapping[Tensor | Parameter, int]) -> int:
    """A rough count. An op's results take the place of what it has read."""

    def size(tensor: Tensor, is_rounded: bool = False) -> int:
        itemsize = context.unit.itemsize if is_rounded else context.unit.sum_itemsize
        return 2 * fragments(tensor.width) * itemsize

    if node.matmul is None:
        read = [value for value in node.op.reads if isinstance(value, Tensor)]
        return sum(map(size, read or node.op.tensors[:1]))
    left, result = node.matmul.tensors
    others = [tensor for tensor in node.reloaded if tensor != left]
    # From memory they are read before the matmul, and from the stash after it.
    early = sum(size(t, t in context.rounded_tensors) for t in others if t not in stashed)
    return size(result) + early + size(left, is_rounded=True)
