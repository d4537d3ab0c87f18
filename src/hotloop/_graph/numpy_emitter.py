"""Formulas computed by NumPy."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hotloop._graph.formula import Formula

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "constant": np.float64,
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "negate": np.negative,
    "absolute": np.absolute,
    "copysign": np.copysign,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "where": np.where,
    "floor": np.floor,
    "rint": np.rint,
    "fmod": np.fmod,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "power": np.power,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "sin": np.sin,
    "cos": np.cos,
    "arctan2": np.arctan2,
}


def evaluate(formula: Formula, *arguments: Any) -> list[Any]:
    # Both sides of a `where` are computed, so an overflow may be harmless.
    with np.errstate(all="ignore"):
        return formula.emit(_OPERATIONS, arguments)
