"""An update's rule on NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop._graph.numpy_emitter import evaluate
from hotloop._graph.ops import Rule
from hotloop._graph.orthogonal import rescaling
from hotloop._graph.values import Parameter


def apply_rule(
    rule: Rule, parameter: Parameter, own: Sequence[NDArray[Any]], shared: Sequence[Any]
) -> list[NDArray[Any]]:
    """(overflowed, weight, *state), from (weight, gradient, *state) and (*norms, *coefficients)."""
    if rule.orthogonalize is None:
        return evaluate(rule.formula, *own, *shared)
    factor = rescaling(parameter, weight := own[0])
    direction = evaluate(rule.formula, *own, np.zeros_like(weight), *shared, factor)[-1]
    orthogonal = rule.orthogonalize(parameter, direction)
    return evaluate(rule.formula, *own, orthogonal, *shared, factor)[:-1]
