"""Keeps the rows past the batch, with which a warp fills its 16, out of every sum over rows.

They repeat the batch's last row, and a loss gives them a gradient of zero. What is linear in that
gradient is then zero too, or else the last row's own value is not finite either. Most sums so need
no instruction for it. The operands of any other are cleared in the stash.
"""

import functools
from collections.abc import Collection, Iterable, Sequence
from enum import Enum, auto

from hotloop._backends.cuda.fused.structure import RowOp
from hotloop._graph import ops
from hotloop._graph.formula import Formula
from hotloop._graph.values import Value


class _Past(Enum):
    """What a value is in such a row."""

    REPEATED = auto()
    ZERO = auto()  # or not finite, where the last row is not
    UNKNOWN = auto()


def to_clear(
    region: Sequence[RowOp], reread: Collection[Value], sums: Iterable[Sequence[Value]]
) -> set[Value]:
    """Each of `sums` adds up the product of some values. `reread` ones pass through memory."""
    known: dict[Value, _Past] = {}

    def of(values: Iterable[Value]) -> tuple[_Past, ...]:
        return tuple(known.get(value, _Past.REPEATED) for value in values)

    for op in region:
        if isinstance(op, ops.Loss):
            # A loss selects its zeros, whatever it reads.
            results: Sequence[_Past] = [_Past.ZERO] * len(op.writes)
        elif isinstance(op, ops.Fused):
            produced = _produced(op.producer, of(op.producer.tensors[:-1]))
            results = _mapped(op.epilogue.formula, (produced, *of(op.epilogue.inputs[1:])))
        else:
            results = _mapped(op.formula, of(op.inputs)) if isinstance(op, ops.Map) else ()
        for value, result in zip(op.writes, results, strict=True):
            # From memory, such rows read as zeros.
            is_lost = value in reread and result is _Past.REPEATED
            known[value] = _Past.UNKNOWN if is_lost else result
    cleared: set[Value] = set()
    for factors in sums:
        cleared.update(value for value in factors if known.get(value) is _Past.UNKNOWN)
        if set(of(factors)) == {_Past.REPEATED}:
            cleared.add(factors[-1])
    return cleared


def _produced(op: ops.Producer, inputs: Sequence[_Past]) -> _Past:
    is_linear = not (
        isinstance(op, ops.Lookup)
        or (isinstance(op, ops.Dense) and op.bias)
        or (isinstance(op, ops.Take | ops.RowReduce) and op.is_max)
    )
    if is_linear and set(inputs) == {_Past.ZERO}:
        return _Past.ZERO
    return _Past.REPEATED if set(inputs) <= {_Past.REPEATED} else _Past.UNKNOWN


@functools.lru_cache(maxsize=256)
def _mapped(formula: Formula, inputs: tuple[_Past, ...]) -> list[_Past]:
    values, zeros = list(inputs), set[int]()
    for number, (operation, operands, constant) in enumerate(formula.steps, formula.arity):
        if operation == "constant" and constant == 0:
            zeros.add(number)
        kinds = [values[index] for index in operands]
        is_zero = [values[index] is _Past.ZERO or index in zeros for index in operands]
        is_repeated = [kind is _Past.REPEATED for kind in kinds]
        match operation:
            case "add" | "subtract" | "negate":
                stays_zero = all(is_zero)
            case "multiply":
                stays_zero = _Past.ZERO in kinds and any(is_repeated)
            case "divide":
                stays_zero = kinds[0] is _Past.ZERO and is_repeated[1]
            case "where":
                stays_zero = is_repeated[0] and all(is_zero[1:])
            case _:
                stays_zero = False
        if all(is_repeated):
            values.append(_Past.REPEATED)
        else:
            values.append(_Past.ZERO if stays_zero else _Past.UNKNOWN)
    return [values[index] for index in formula.results]
