"""Decides how each weight is stored, from what the model's graphs do with it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from hotloop._graph.lowering.lowering import Lowering, Source
from hotloop._graph.traced import operations as op
from hotloop._graph.traced.nodes import Function
from hotloop._graph.values import Form, Parameter


def suited_to(
    parameters: Mapping[str, Parameter], functions: Sequence[Function]
) -> dict[str, Parameter]:
    """The same weights, each in a form that serves these functions too. A matrix stays as it is."""
    suited = dict(parameters)
    for function in functions:
        new_matrices = set()
        for node in function.nodes:
            is_lookup = isinstance(node.operation, op.Lookup)
            if is_lookup or isinstance(node.operation, op.Matmul):
                weight = node.operands[not is_lookup].operation
                if isinstance(weight, op.Weight) and suited[weight.name].form is not Form.MATRIX:
                    form = Form.TABLE if is_lookup else Form.MATRIX
                    suited[weight.name] = replace(suited[weight.name], form=form)
                    new_matrices.update([] if is_lookup else [weight.name])
        if new_matrices and any(len(node.shape) > 2 for node in function.nodes):
            sources = [Source("")] * len(function.inputs)
            lowering = Lowering(suited, sources, function.outputs, is_dry=True)
            lowering.taps = {
                name: each.taps
                for name, each in suited.items()
                if each.form is Form.MATRIX and name not in new_matrices
            }
            lowering.lower(function.nodes)
            suited |= {
                name: replace(suited[name], taps=lowering.taps[name]) for name in new_matrices
            }
    return suited
