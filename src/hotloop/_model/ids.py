"""Checks the ids of look-ups, and labels: on the host before anything runs, wherever it can."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotloop._backends.memory import require_host_memory
from hotloop._errors import InputError
from hotloop._graph.traced import operations as op
from hotloop._graph.traced.evaluation import (
    are_bad_indices,
    evaluate,
    follows_from_data,
    values_up_to,
)
from hotloop._graph.traced.nodes import Function, Node, reachable

_BLOCK_VALUES = 1 << 20
_UNCHECKED_VALUES = 1 << 24
_LARGEST_EXACT = 1 << 24  # of float32's whole numbers

# The needed inputs by index, with their names.
NamedArrays = Mapping[int, tuple[str, NDArray[Any]]]


class IdChecks(NamedTuple):
    inputs: Sequence[Node]
    on_host: list[Node]
    on_device: list[Node]  # those that follow from weights, samples or sums over the batch

    @property
    def computed(self) -> list[Node]:
        """Those on the host that are more than values of the data."""
        batched = (node for node in self.on_host if node.has_batch)
        arithmetic = op.Map | op.Dense | op.Reduce
        return [
            node
            for node in batched
            if any(isinstance(each.operation, arithmetic) for each in reachable([node]))
        ]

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


def counts_by_column(all_checks: Iterable[IdChecks]) -> dict[int, NDArray[Any]] | None:
    """For each input with ids, how many each column may name: infinity for other columns.

    None if some ids on the host are more than values of the data, each with a constant offset.
    """
    moves = op.Input | op.Reshape | op.Slice | op.Transpose | op.Concat | op.Broadcast | op.Index
    found: dict[int, NDArray[Any]] = {}
    for checks in all_checks:
        starts = np.cumsum([0, *(each.size for each in checks.inputs)])
        for node in (node for node in checks.on_host if node.has_batch):
            ids, limits = _without_offsets(node)
            if not all(isinstance(each.operation, moves) for each in reachable([ids])):
                return None
            numbered = {
                each: np.arange(start, start + each.size, dtype=float).reshape(1, *each.sizes)
                for each, start in zip(checks.inputs, starts, strict=False)
            }
            numbers = evaluate(ids, numbered).ravel().astype(np.intp)
            for index, each in enumerate(checks.inputs):
                is_own = (numbers >= starts[index]) & (numbers < starts[index + 1])
                if is_own.any():
                    counts = found.setdefault(index, np.full(each.size, np.inf))
                    np.minimum.at(counts, numbers[is_own] - starts[index], limits[is_own])
    return found


def _without_offsets(node: Node) -> tuple[Node, NDArray[Any]]:
    """Of `ids + offsets`, as where columns share a table: the ids, and how many each may name."""
    assert isinstance(node.operation, op.Index)
    count, (total,) = node.operation.count, node.operands
    if total.operation == op.Map("add") and count <= _LARGEST_EXACT:
        ids, constant = total.operands
        if isinstance(constant.operation, op.Constant) and ids.shape == total.shape:
            offsets = np.broadcast_to(constant.operation.values.array, (1, *ids.sizes)).ravel()
            if not are_bad_indices(offsets, count).any():
                return ids, count - offsets
    return node, np.full(node.size, count)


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


def _blocks(
    node: Node, checks: IdChecks, arrays: NamedArrays
) -> Iterator[tuple[str, int, dict[Node, NDArray[Any]]]]:
    """The name of the arrays that `node` follows from; and a first row, with their next rows."""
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
        yield name, first, block


def check_ids(checks: IdChecks, arrays: NamedArrays, real: np.dtype[Any]) -> None:
    """NaN passes, as in `predict`."""
    for node in (node for node in checks.on_host if node.has_batch):
        for name, first, block in _blocks(node, checks, arrays):
            _check(node, values_up_to(node, block, real)[node], name, first)


def check_exact(checks: IdChecks, given: NamedArrays) -> None:
    """That float32 changes no id that is computed from large numbers, as by a hash."""
    for node in checks.computed:
        for name, first, block in _blocks(node, checks, given):
            exact = values_up_to(node, block)
            is_large = np.zeros(len(exact[node]), bool)
            for values in (v for each, v in exact.items() if each.has_batch):
                is_large |= (abs(values) > _LARGEST_EXACT).reshape(len(values), -1).any(axis=1)
            if not is_large.any():
                continue
            with np.errstate(over="ignore"):
                inputs = {each: v.astype(np.float32).astype(float) for each, v in block.items()}
            changes = abs(values_up_to(node, inputs, np.float32)[node] - exact[node])
            if (is_wrong := is_large & (changes > 0).reshape(len(changes), -1).any(axis=1)).any():
                raise InputError(
                    f"in row {first + is_wrong.argmax()} of {name}, an id is computed from numbers "
                    f"beyond {_LARGEST_EXACT:,}, which float32 rounds; compute the ids beforehand, "
                    'or use precision="float64"' + f". See {node.origin}" * bool(node.origin)
                )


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
