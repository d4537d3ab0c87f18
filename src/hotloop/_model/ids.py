"""Checks the ids of look-ups, and labels: on the host before anything runs, wherever it can."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotloop._backends.memory import require_host_memory
from hotloop._errors import InputError
from hotloop._graph.traced import operations as op
from hotloop._graph.traced.evaluation import are_bad_indices, evaluate, follows_from_data
from hotloop._graph.traced.nodes import Function, Node, reachable

_BLOCK_VALUES = 1 << 20
_UNCHECKED_VALUES = 1 << 24


class IdChecks(NamedTuple):
    inputs: Sequence[Node]
    on_host: list[Node]
    on_device: list[Node]  # those that follow from weights, samples or sums over the batch

    @property
    def needed_inputs(self) -> list[int]:
        needed = set(reachable(self.on_host))
        return [index for index, node in enumerate(self.inputs) if node in needed]


def id_checks(
    inputs: Sequence[Node], roots: Iterable[Node], exempt: Collection[Node] = ()
) -> IdChecks:
    checks = IdChecks(inputs, [], [])
    for node in reachable(roots):
        if isinstance(node.operation, op.Index) and node not in exempt:
            (checks.on_host if follows_from_data(node) else checks.on_device).append(node)
    _check_constants(checks.on_host)  # of a loaded graph too, which loading does not compute
    return checks


def check_constant_ids(function: Function) -> None:
    """So that the error comes as soon as it is traced."""
    indices = (n for n in function.nodes if isinstance(n.operation, op.Index) and not n.has_batch)
    _check_constants(filter(follows_from_data, indices))


def _check_constants(indices: Iterable[Node]) -> None:
    for node in indices:
        if not node.has_batch:
            _require_memory(reachable([node]), 1)
            _check(node, evaluate(node, {}), "a constant", None)


def _require_memory(nodes: Sequence[Node], rows: int) -> None:
    """`evaluate` keeps every value, in float64."""
    count = sum(node.size * (rows if node.has_batch else 1) for node in nodes)
    if count > _UNCHECKED_VALUES:
        require_host_memory(8 * count, "checking the ids")


def check_ids(checks: IdChecks, arrays: dict[int, tuple[str, NDArray[Any]]]) -> None:
    """`arrays` has the needed inputs by index, with their names. NaN passes, as in `predict`."""
    for node in (node for node in checks.on_host if node.has_batch):
        nodes = reachable([node])
        used = {each: arrays[index] for index, each in enumerate(checks.inputs) if each in nodes}
        name = " with ".join(name for name, _ in used.values()) or "a constant"
        rows = max((len(array) for _, array in used.values()), default=0)
        length = max(1, _BLOCK_VALUES // sum(each.size for each in nodes if each.has_batch))
        _require_memory(nodes, length)
        for first in range(0, rows, length):
            block = {
                each: array[first : first + length].reshape(-1, *each.sizes).astype(np.float64)
                for each, (_, array) in used.items()
            }
            _check(node, evaluate(node, block), name, first)


def _check(node: Node, values: NDArray[Any], name: str, first_row: int | None) -> None:
    assert isinstance(node.operation, op.Index)
    if (is_bad := are_bad_indices(values, node.operation.count) & ~np.isnan(values)).any():
        index = np.unravel_index(is_bad.argmax(), values.shape)
        row = "" if first_row is None else f" in row {first_row + index[0]}"
        raise bad_id(node, f"{name} gives {values[index]:.10g}{row}")


def bad_id(node: Node, what: str = "the network computes one that is not") -> InputError:
    assert isinstance(node.operation, op.Index)
    rule = f"an id or a label must be a whole number from 0 to {node.operation.count - 1}"
    return InputError(f"{rule}, but {what}" + f". See {node.origin}" * bool(node.origin))
