"""A PyTorch tensor as a node, wherever its batch is.

PyTorch may move the batch to any axis, or merge it with others, as its attention does. A node has
it first. So such a tensor is held as its rows: (batch, *its shape at a batch size of 1).
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from hotloop._errors import InputError
from hotloop._graph.traced import building as build
from hotloop._graph.traced.nodes import Node, Shape

MIXES_ROWS = "it mixes the batch's rows in a way that hotloop has no operation for"


class Form(NamedTuple):
    sizes: tuple[int, ...]  # at a batch size of 1
    axis: int | None  # whose size is a multiple of the batch's
    dtype: torch.dtype

    @property
    def is_plain(self) -> bool:
        """Without a batch, or with the batch as its first axis."""
        return self.axis is None or (self.axis == 0 and self.sizes[0] == 1)

    def shape(self, by_rows: bool = False, rank: int = 0) -> Shape:
        """Of its node. By rows, it may be given that many axes after the batch."""
        if self.axis is None:
            return self.sizes
        if self.is_plain and not by_rows:
            return (None, *self.sizes[1:])
        return (None, *[1] * (rank - len(self.sizes)), *self.sizes)


@dataclass(eq=False)
class Storage:
    """What a tensor shares with its views."""

    owner: str = ""  # such as "its input", if it must not be written to
    version: int = 0


@dataclass(frozen=True, eq=False)
class Value:
    content: Node | torch.Tensor  # a tensor, if it follows from constants alone
    form: Form
    storage: Storage
    version: int = 0
    inner: int = 1  # the batch's axis is (outer, batch, inner), merged

    def node(self, by_rows: bool = False, rank: int = 0) -> Node:
        if isinstance(self.content, Node):
            return build.in_shape(self.content, self.form.shape(by_rows, rank))
        wide = torch.bool if self.form.dtype == torch.bool else torch.float64
        return build.node_of(self.content.to("cpu", wide).numpy(force=True))


def form_of(example: torch.Tensor, batch: Any) -> Form:
    """`batch` is the symbol for the batch's size."""
    sizes, axes = [], []
    for axis, size in enumerate(example.shape):
        if isinstance(size, torch.SymInt) and not (size := size.node.expr).is_number:
            if size.free_symbols != {batch}:
                raise InputError("its result's shape depends on a tensor's values")
            if not (size := size / batch).is_Integer:
                raise InputError(MIXES_ROWS)
            axes.append(axis)
        sizes.append(int(size))
    if len(axes) > 1:
        raise InputError(MIXES_ROWS)
    return Form(tuple(sizes), axes[0] if axes else None, example.dtype)


def inner_after_reshape(old: Value, new: Form) -> int:
    if old.form.axis is None or new.axis is None:
        return 1
    behind = old.inner * math.prod(old.form.sizes[old.form.axis + 1 :])
    inner, rest = divmod(behind, math.prod(new.sizes[new.axis + 1 :]))
    if rest or new.sizes[new.axis] % inner:
        raise InputError(MIXES_ROWS)
    return inner


def permuted(value: Value, order: list[int], result: Form) -> Node:
    moved = [axis for axis in order if value.form.sizes[axis] > 1]
    if value.form.axis is None or (value.form.is_plain and result.is_plain):
        return build.transpose(value.node(), order)
    if moved == sorted(moved):
        return value.node()
    return build.transpose(value.node(by_rows=True), [0, *(axis + 1 for axis in order)])
