"""Derivatives of formulas, from the table of primitives. They are formulas too, so they nest."""

from collections.abc import Mapping, Sequence

from hotloop._graph.expr import Expr, as_number
from hotloop._graph.formula import Formula
from hotloop._graph.primitives import PRIMITIVES


def pull_back(
    formula: Formula, values: Sequence[Expr], by_results: Mapping[int, Expr]
) -> dict[int, Expr]:
    """Reverse mode: the gradient by each argument that has one.

    `values` are `formula.values`, and `by_results` has gradients by the results' positions.
    """
    gradients: dict[int, Expr] = {}
    for position, gradient in by_results.items():
        _add(gradients, formula.results[position], gradient)
    for number, step in reversed(list(enumerate(formula.steps, formula.arity))):
        if number in gradients and step.operands:
            operands = [as_number(values[index]) for index in step.operands]
            derivative = PRIMITIVES[step.operation].derivative
            parts = derivative(values[number], gradients[number], *operands)
            for index, part in zip(step.operands, parts, strict=True):
                if part is not None:
                    _add(gradients, index, as_number(part))
    return {index: gradients[index] for index in range(formula.arity) if index in gradients}


def push_forward(
    formula: Formula, values: Sequence[Expr], of_arguments: Mapping[int, Expr]
) -> dict[int, Expr]:
    """Forward mode: the tangent of each result that has one, by its position."""
    tangents = dict(of_arguments)
    for number, step in enumerate(formula.steps, formula.arity):
        operands = [as_number(values[index]) for index in step.operands]
        for position, index in enumerate(step.operands):
            if index in tangents:
                derivative = PRIMITIVES[step.operation].derivative
                part = derivative(values[number], tangents[index], *operands)[position]
                if part is not None:
                    _add(tangents, number, as_number(part))
    return {i: tangents[result] for i, result in enumerate(formula.results) if result in tangents}


def _add(sums: dict[int, Expr], index: int, part: Expr) -> None:
    sums[index] = sums[index] + part if index in sums else part
