"""How values flow through a fused region's ops, whatever the shape of its blocks."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from hotloop._backends.cuda.fused.shortcuts import without_last_relus
from hotloop._backends.cuda.fused.shuffles import take_instructions
from hotloop._backends.cuda.fused.structure import RowOp, extent_of, matmul_of, row_tensors
from hotloop._backends.cuda.lowering.context import Context
from hotloop._graph import ops
from hotloop._graph.formula import Formula
from hotloop._graph.values import (
    Gradient,
    Parameter,
    PartialSums,
    Sample,
    Tensor,
    Vector,
    is_vector,
)

FRAGMENT = 16
_CROSS_ENTROPY_COST = 50
_CALL_INSTRUCTIONS = 12  # mostly moves of its operands

Tile = Tensor | PartialSums  # of which a warp holds 16 rows
Flow = TypeVar("Flow", bound="Dataflow")


def fragments(size: int) -> int:
    return math.ceil(size / FRAGMENT)


def weight_fragments(weight: Parameter) -> int:
    return fragments(weight.shape[0]) * fragments(weight.shape[1])


@dataclass(frozen=True)
class Node:
    """An op, and the tensors that it reads and that are no longer in the registers."""

    op: RowOp
    reloaded: tuple[Tensor, ...]
    matmul: ops.Matmul | None


@dataclass(frozen=True, eq=False)
class RowSum:
    """What a block can add up over its rows: a weight's gradient, a vector, or one of each.

    With both, the vector's terms are among the `grad`s of the weight's, and share their loads.
    """

    products: tuple[ops.DenseWeightGradient, ...] = ()
    vector: Gradient | PartialSums | None = None
    vector_ops: tuple[ops.BiasGradient, ...] = ()

    @property
    def weight(self) -> Parameter | None:
        return self.products[0].output.parameter if self.products else None

    @cached_property
    def vector_terms(self) -> tuple[Tile, ...]:
        if isinstance(self.vector, PartialSums):
            return (self.vector,)
        return tuple(op.grad for op in self.vector_ops)

    @cached_property
    def terms(self) -> list[tuple[Tile, ...]]:
        """The factors of each."""
        products: list[tuple[Tile, ...]] = [(op.input, op.grad) for op in self.products]
        return products + [(tile,) for tile in self.vector_terms]

    @cached_property
    def shape(self) -> tuple[int, int]:
        """Outputs and inputs. A vector alone has no inputs."""
        if self.products:
            return self.products[0].grad.width, self.products[0].input.width
        return self.vector_terms[0].width, 0

    @property
    def ops(self) -> tuple[ops.DenseWeightGradient | ops.BiasGradient, ...]:
        return *self.products, *self.vector_ops


def terms_of(total: RowSum) -> Iterator[tuple[Sequence[Tile], bool]]:
    """Each one's factors, and whether the first is a term of the vector too."""
    pending = Counter(total.vector_terms)
    for op in total.products:
        yield (op.grad, op.input), pending[op.grad] > 0
        pending[op.grad] -= 1
    yield from (((tile,), True) for tile in (+pending).elements())


class Dataflow:
    """If it `calls`, each long formula is a function, and else is written out for each value."""

    team = 1  # the warps that share a row tile

    def __init__(self, context: Context, region: Sequence[RowOp], calls: bool = False) -> None:
        self.ops = tuple(region)
        self.called = {op for op in region if calls and self.is_worth_a_call(op)}
        self.rows = extent_of(region[0]).rows
        self.nodes = tuple(self._nodes())
        self.matmuls = [node.matmul for node in self.nodes if node.matmul]
        self.gathers = [op for op in map(ops.unfused, region) if isinstance(op, ops.Gather)]
        self.weights = list(dict.fromkeys(op.weight for op in self.matmuls))
        self.reloads = Counter(tensor for node in self.nodes for tensor in node.reloaded)
        self.writers = {
            v: node for node in self.nodes for v in node.op.writes if isinstance(v, Tile)
        }
        self.tensors = row_tensors(tensor for op in region for tensor in op.tensors)
        self._context = context

    def _nodes(self) -> Iterator[Node]:
        """A tensor stays in the registers until the next matmul, and a single column for good."""
        held: set[Tensor] = set()
        for op in self.ops:
            node = Node(op, tuple(t for t in row_tensors(op.reads) if t not in held), matmul_of(op))
            held.update(node.reloaded)
            if node.matmul:
                held = {tensor for tensor in held if tensor.width == 1}
            held.update(row_tensors(op.writes))
            yield node

    def own_fragments(self, width: int) -> int:
        """A warp's fragments of such a row."""
        return math.ceil(fragments(width) / self.team)

    def is_worth_a_call(self, op: RowOp) -> bool:
        has_own_loop = isinstance(ops.unfused(op), ops.CrossEntropy | ops.RowReduce | ops.Lookup)
        is_long = not has_own_loop and 4 * _formula_cost(op) > 3 * _CALL_INSTRUCTIONS
        return is_long and self._vec4s(op) > 2

    def _vec4s(self, op: RowOp) -> int:
        """That a lane has."""
        return 2 * (fragments if isinstance(op, ops.Loss) else self.own_fragments)(
            extent_of(op).width
        )

    def _pointwise_instructions(self, op: RowOp) -> int:
        """A rough count."""
        mapped = ops.pointwise_part(op)
        samples = sum(isinstance(value, Sample) for value in op.reads)
        each = _formula_cost(op) + 12 * samples + len(mapped.tensors) // 2
        return 4 * self._vec4s(op) * each + _producing_instructions(ops.unfused(op))

    @cached_property
    def biases(self) -> list[Parameter]:
        """Those that start a matmul's sums."""
        layers = (op for op in self.matmuls if isinstance(op, ops.Dense))
        return list(dict.fromkeys(op.bias for op in layers if op.bias))

    @cached_property
    def vectors(self) -> list[Vector]:
        """Those that a formula or a loss reads."""
        parts = map(ops.pointwise_part, self.ops)
        read = dict.fromkeys(v for op in parts for v in op.reads if isinstance(v, Vector))
        return list(filter(is_vector, read))

    @cached_property
    def partial_sums(self) -> list[RowSum]:
        return [RowSum(vector=tile) for tile in self.writers if isinstance(tile, PartialSums)]

    @cached_property
    def gradients(self) -> list[RowSum]:
        """Of the layers that it runs, if it has the operands and no other region has them."""
        tensors = set(self.tensors)
        parameters = {*self.weights, *self.biases, *self.vectors}
        users = dict.fromkeys(op for t in reversed(self.tensors) for op in self._context.users[t])
        products: dict[Gradient, list[ops.DenseWeightGradient]] = {}
        vectors: dict[Gradient, list[ops.BiasGradient]] = {}
        free = [op for op in users if op not in self._context.fused_ops]
        for op in (op for op in free if isinstance(op, ops.DenseWeightGradient)):
            if op.output.parameter in parameters and tensors.issuperset(op.tensors):
                products.setdefault(op.output, []).append(op)
        multiplied = {op.grad for terms in products.values() for op in terms}
        if self._context.fused_ops:  # one of several regions: no later one would take these
            multiplied |= tensors.intersection(self.writers)
        for bias_op in (op for op in free if isinstance(op, ops.BiasGradient)):
            is_own = bias_op.output.parameter in parameters or bias_op.grad in multiplied
            if is_own and tensors.issuperset(bias_op.tensors):
                vectors.setdefault(bias_op.output, []).append(bias_op)
        sums = []
        for terms in (
            products[key] for key in map(Gradient, self.weights[::-1]) if key in products
        ):
            grads = [op.grad for op in terms]
            fitting = (key for key, own in vectors.items() if _is_among(own, grads))
            bias = next(fitting, None)
            sums.append(RowSum(tuple(terms), bias, tuple(vectors.pop(bias)) if bias else ()))
        return sums + [RowSum((), key, tuple(terms)) for key, terms in vectors.items()]

    @cached_property
    def outside_users(self) -> dict[Tensor, set[ops.Op]]:
        inside = set(self.ops)
        return {tensor: set(self._context.users[tensor]) - inside for tensor in self.tensors}

    @cached_property
    def fragment_matmuls(self) -> int:
        """How many there are on a warp's way through the region."""
        return sum(
            fragments(op.tensors[0].width) * self.own_fragments(op.output.width)
            for op in self.matmuls
        )

    @cached_property
    def pointwise_instructions(self) -> int:
        """That a warp executes."""
        calling = sum(_CALL_INSTRUCTIONS * self._vec4s(op) for op in self.called)
        return sum(map(self._pointwise_instructions, self.ops)) + calling

    @cached_property
    def repeated_instructions(self) -> int:
        """Those of them that are no code of their own."""
        functions = {_formula(op): _formula_cost(op) for op in self.called}
        executed = sum(_formula_cost(op) * self._vec4s(op) for op in self.called)
        return 4 * (executed - sum(functions.values()))

    def needs_digits(self, tensor: Tensor) -> bool:
        """Whether anything does more with it than multiply it or test its sign."""
        is_read = (_needs_digits(op, tensor) for op in self._context.users[tensor])
        return tensor in self._context.graph.kept or any(is_read)

    @cached_property
    def rounded_in_stash(self) -> set[Tensor]:
        """In half precision, as under autocast: also what matmuls leave for epilogues."""
        exact = {tensor for node in self.nodes if not node.matmul for tensor in node.reloaded}
        exact |= self._context.exact_tensors
        rounded = self._context.rounded_tensors
        of_matmuls = {tile for tile, node in self.writers.items() if node.matmul}
        return {t for t in self.reloads if t in rounded or (t in of_matmuls and t not in exact)}

    @cached_property
    def bystanders(self) -> list[list[Tensor]]:
        """For each node, what waits in the registers for a later one."""
        live: dict[Tensor, None] = {}
        waiting = []
        for node in reversed(self.nodes):
            waiting.append([tensor for tensor in live if tensor not in node.op.tensors])
            live = dict.fromkeys(waiting[-1] + row_tensors(node.op.reads))
            for tensor in node.reloaded:
                del live[tensor]
        return waiting[::-1]


def _is_among(terms: Sequence[ops.BiasGradient], grads: Sequence[Tensor]) -> bool:
    return terms[0].grad in grads and Counter(op.grad for op in terms) <= Counter(grads)


def _needs_digits(op: ops.Op, tensor: Tensor) -> bool:
    if tensor not in op.reads or isinstance(op, ops.WeightGradient | ops.BiasGradient):
        return False
    if isinstance(op, ops.Fused):
        if tensor in op.producer.reads and not matmul_of(op):
            return True
        op = op.epilogue
    if not isinstance(op, ops.Map):
        return True
    positions = (index for index, value in enumerate(op.inputs) if value is tensor)
    return not all(map(op.formula.tests_only_sign, positions))


def both_ways(flow: Callable[..., Flow]) -> list[Flow]:
    """Without calls, which is faster; and with them, if that compiles sooner."""
    plain = flow()
    return [plain, flow(calls=True)] if any(map(plain.is_worth_a_call, plain.ops)) else [plain]


def _formula(op: RowOp) -> Formula | None:
    mapped = ops.pointwise_part(op)
    return mapped.formula if isinstance(mapped, ops.Map | ops.PointwiseLoss) else None


def _formula_cost(op: RowOp) -> int:
    if (formula := _formula(op)) is None:
        return _CROSS_ENTROPY_COST
    return formula.cost if isinstance(op, ops.PointwiseLoss) else _cost(formula)


@functools.lru_cache(maxsize=256)
def _cost(formula: Formula) -> int:
    return without_last_relus(formula)[0].cost


def _producing_instructions(op: ops.Op) -> int:
    match op:
        case ops.Take():
            return take_instructions(op)
        case ops.RowReduce():
            return 8 * fragments(op.input.width) + 8
        case ops.Lookup():
            return 12 * fragments(op.output.width) + 16
    return 0
