"""Takes out of a map what the hardware does at no cost.

A fused region's matmuls are so cheap that each instruction for a value counts. The instruction that
rounds a result can also clip it at zero.
"""

import functools

from hotloop._graph.formula import Formula, new_arguments, record


@functools.lru_cache(maxsize=256)
def without_last_relus(formula: Formula) -> tuple[Formula, tuple[bool, ...]]:
    """What is left, and for each result whether it is still to be clipped."""
    results = formula(*(arguments := new_arguments(formula.arity)))
    are_relus = tuple(result.operation == "relu" for result in results)
    inner = [y.operands[0] if is_relu else y for y, is_relu in zip(results, are_relus, strict=True)]
    return record(arguments, inner), are_relus
