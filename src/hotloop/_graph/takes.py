"""The tables of `Take`: chaining two, and transposing one."""

from dataclasses import replace
from itertools import accumulate

import numpy as np
from numpy.typing import ArrayLike

from hotloop._errors import InputError
from hotloop._graph import ops
from hotloop._graph.values import FrozenArray, Gradient, Parameter, Tensor

_MOST_TABLE_ENTRIES = 2**27


def require_table_size(entries: int) -> None:
    if entries > _MOST_TABLE_ENTRIES:
        raise InputError(
            f"the slices, joins, transposes and repeats move over {_MOST_TABLE_ENTRIES:,} values "
            "of a row, which is the limit"
        )


def table(indices: ArrayLike) -> FrozenArray:
    return FrozenArray(np.atleast_2d(indices), np.int32)


def unit_size(value: Tensor | Parameter | Gradient, unit: str) -> int:
    """How many values it has in each of a take's units."""
    if not isinstance(value, Tensor):
        return (value.parameter if isinstance(value, Gradient) else value).size
    return {"pixel": value.width, "row": value.size, "all": (value.rows or 0) * value.size}[unit]


def input_starts(op: ops.Take) -> list[int]:
    """Where each input's numbers start, and then their end."""
    return list(accumulate((unit_size(value, op.unit) for value in op.inputs), initial=0))


def chained(first: ops.Take, then: ops.Take) -> ops.Take:
    """`then`, with the inputs of `first`, which only moves values, in place of its output."""
    replaced = (first.inputs if value is first.output else (value,) for value in then.inputs)
    result = replace(then, inputs=tuple(dict.fromkeys(v for each in replaced for v in each)))
    starts = dict(zip(result.inputs, input_starts(result), strict=False))

    def renumbering(op: ops.Take, known: dict[object, np.ndarray]) -> np.ndarray:
        numbers = [
            known[v] if v in known else starts[v] + np.arange(unit_size(v, op.unit))
            for v in op.inputs
        ]
        return np.asarray(np.concatenate([*numbers, [-1]])[op.indices.array])  # so -1 stays -1

    indices = renumbering(then, {first.output: renumbering(first, {})[0]})
    return replace(result, indices=table(indices))


def transposed(op: ops.Take, position: int, grad: Tensor, output: Tensor | Gradient) -> ops.Take:
    """For each value of an input, the sum of `grad` at the places that took it."""
    start, stop = input_starts(op)[position : position + 2]
    indices = op.indices.array
    terms, places = np.nonzero((indices >= start) & (indices < stop))
    taken = indices[terms, places] - start
    order = np.argsort(taken, kind="stable")
    counts = np.bincount(taken, minlength=stop - start)
    require_table_size(counts.max() * (stop - start))
    ranks = np.arange(len(taken)) - np.repeat(np.cumsum(counts) - counts, counts)
    result = np.full((max(1, counts.max()), stop - start), -1, np.int32)
    result[ranks, taken[order]] = places[order]
    return ops.Take((grad,), table(result), op.unit, output)
