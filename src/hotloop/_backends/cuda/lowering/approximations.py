"""Puts the hardware's approximate functions where tf32 or half precision hides their errors.

That is between two matmuls: the first has left an error of 2^-11 in a formula's inputs, and the
second rounds its results as coarsely. Features of the raw data, outputs and losses stay true.
"""

import functools
from collections.abc import Collection
from dataclasses import replace

from hotloop._backends.cuda.lowering.rounding import rough_values, shown_values
from hotloop._graph import ops
from hotloop._graph.expr import Expr, apply, as_number
from hotloop._graph.formula import Formula, expanded, new_arguments, record
from hotloop._graph.graph import Graph
from hotloop._graph.primitives import APPROXIMATE_COSTS
from hotloop._graph.values import Tensor, is_vector

_FUNCTIONS = {name.removesuffix("_approx") for name in APPROXIMATE_COSTS} - {"multiply"}
# These are within a few units in the last place, so that any later step can take them.
_FINE = {"exp", "sqrt", "divide"}
_WHOLE_NUMBERS = {"floor", "rint", "fmod"}
# A small error in an operand of these can become a large one, as it can in a divisor.
_MAGNIFYING = {"log", "log1p", "sqrt", "power", "arctan2"}


def approximated(graph: Graph, exact: Collection[Tensor]) -> Graph:
    """Before fusion."""
    rough, shown = rough_values(graph), shown_values(graph, exact)

    def rewrite(op: ops.Op) -> ops.Op:
        if not isinstance(op, ops.Map) or not shown.isdisjoint(op.outputs):
            return op
        tensors = [each for each in op.inputs if isinstance(each, Tensor) and not is_vector(each)]
        if not tensors or not rough.issuperset(tensors):
            return op
        formula = _approximate(op.formula)
        return op if formula is op.formula else replace(op, formula=formula)

    return graph.rewritten(lambda stage: list(map(rewrite, stage)))


@functools.lru_cache(maxsize=256)
def _approximate(original: Formula) -> Formula:
    formula = expanded(original, but=("relu",))  # which `shortcuts.py` looks for
    names = {step.operation for step in formula.steps}
    if names & _WHOLE_NUMBERS or names.isdisjoint(_FUNCTIONS):
        return original
    magnified: set[int] = set()
    for number, (name, operands, _) in reversed(list(enumerate(formula.steps, formula.arity))):
        is_magnifying = number in magnified or name in _MAGNIFYING
        magnified.update(operands if is_magnifying else operands[1:] * (name == "divide"))
    sums = (step for step in formula.steps if step.operation in ("add", "subtract"))
    summed = {index for step in sums for index in step.operands}
    values: list[Expr] = list(arguments := new_arguments(formula.arity))
    for number, (name, indices, constant) in enumerate(formula.steps, formula.arity):
        inputs = [values[index] for index in indices]
        is_safe = name in _FINE or number not in magnified
        if name == "divide" and inputs[0].is_constant(1):
            name, inputs = "reciprocal_approx", inputs[1:]
        elif is_safe and (name in _FUNCTIONS or (name == "multiply" and number in summed)):
            name += "_approx"
        values.append(apply(name, *inputs) if inputs else as_number(constant))
    return record(arguments, [values[index] for index in formula.results])
