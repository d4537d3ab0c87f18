"""Takes out of an epilogue what the hardware does at no cost.

A fused region's matmuls are so cheap that each instruction for a value counts. A bias can start
the sums, and the instruction that rounds a result can also clip it at zero.
"""

import functools
from dataclasses import dataclass

from hotloop._graph import ops
from hotloop._graph.expr import Expr
from hotloop._graph.formula import trace
from hotloop._graph.values import Parameter, Role, Value


@dataclass(frozen=True)
class Shortened:
    epilogue: ops.Map  # what is left
    bias: Parameter | None  # is to be in the produced value already
    rectified: frozenset[Value]  # outputs that are still to be clipped


@functools.lru_cache(maxsize=256)
def shorten(epilogue: ops.Map) -> Shortened:
    """A layer adds its bias first, so nothing else sees the matmul without it."""
    biases = [v for v in epilogue.inputs if isinstance(v, Parameter) and v.role == Role.BIAS]
    inputs = tuple(value for value in epilogue.inputs if value not in biases)
    rectified = set()

    def shorter(*arguments: Expr) -> list[Expr]:
        given, bias = dict(zip(inputs, arguments, strict=True)), Expr("bias")
        full = (given.get(value, bias) for value in epilogue.inputs)
        results = epilogue.formula(*full, add=lambda a, b: a if b is bias else a + b)
        for index, result in enumerate(results):
            if _is_rectifier(result):
                rectified.add(epilogue.outputs[index])
                results[index] = result.operands[2]
        return results

    rest = ops.Map(trace(shorter, len(inputs)), inputs, epilogue.outputs)
    return Shortened(rest, biases[0] if biases else None, frozenset(rectified))


def _is_rectifier(value: Expr) -> bool:
    match value:
        case Expr(
            "where", (Expr("less", (x, Expr("constant", (), 0))), Expr("constant", (), 0), y)
        ):
            return x is y
    return False
