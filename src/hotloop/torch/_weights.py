"""PyTorch's weights into a backend's layout, and gradients out of it. Optimizers need their own."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch._C._nn import flatten_dense_tensors, unflatten_dense_tensors

from hotloop._backends.cpu.backend import CpuBackend
from hotloop._backends.cpu.repacking import Repacker
from hotloop._backends.interface import Backend
from hotloop._backends.memory import Buffer
from hotloop._errors import InputError
from hotloop._graph.values import Parameter

Unpacker = Callable[[], list[torch.Tensor]]
_RESHAPED = "a Module's weights cannot change their shapes; make a new Module"


def buffer_of(tensor: torch.Tensor, dtype: np.dtype[Any], shape: tuple[int, ...] = ()) -> Buffer:
    return Buffer(tensor.data_ptr(), shape or (tensor.numel(),), dtype, tensor)


def _likes(flat: torch.Tensor, some: Sequence[Parameter]) -> list[torch.Tensor]:
    """Tensors of their shapes, with one element each."""
    return [flat.new_empty(()).expand(each.shape) for each in some]


class Weights(ABC):
    """The flat `parameters` and `gradients`, as tensors."""

    def __init__(
        self, backend: Backend, all_weights: Sequence[Parameter], device: Any, dtype: torch.dtype
    ) -> None:
        self._backend, self._all, self.layout = backend, all_weights, backend.layout(all_weights)
        self.parameters, self.gradients = (
            torch.zeros(size, dtype=dtype, device=device)
            for size in (self.layout.size, self.layout.trained_size)
        )

    @abstractmethod
    def load(self, weights: Sequence[torch.Tensor], copies: bool) -> torch.Tensor | None:
        """If it `copies`, it returns what `restore` takes."""

    @abstractmethod
    def restore(self, copy: torch.Tensor) -> None: ...

    @abstractmethod
    def unpacker(self, flat: torch.Tensor, some: Sequence[Parameter]) -> Unpacker:
        """Gives new tensors of those weights' values in `parameters` or in `gradients`."""


class GatheredWeights(Weights):
    """By PyTorch's own gather, which takes a GPU few launches."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # For each stored value, its place among the weights, which follow a zero for padding.
        ends = np.cumsum([1, *(each.size for each in self._all)])
        numbers = {
            p.name: np.arange(a, b) for p, a, b in zip(self._all, ends, ends[1:], strict=False)
        }
        places = np.zeros(self.layout.size, np.int64)
        self.layout.pack(numbers, places)
        self._to_layout, self._joined_size = self._indices(places), int(ends[-1])
        self._zero = self.parameters.new_zeros(1)

    def _indices(self, places: Any) -> torch.Tensor:
        dtype = torch.int32 if self.layout.size < 2**31 - 1 else torch.int64
        return torch.tensor(places, dtype=dtype, device=self.parameters.device)

    def load(self, weights: Sequence[torch.Tensor], copies: bool) -> torch.Tensor | None:
        joined = flatten_dense_tensors([self._zero, *weights])
        if joined.numel() != self._joined_size:
            raise InputError(_RESHAPED)
        self.restore(joined)
        return joined

    def restore(self, copy: torch.Tensor) -> None:
        torch.index_select(copy, 0, self._to_layout, out=self.parameters)

    def unpacker(self, flat: torch.Tensor, some: Sequence[Parameter]) -> Unpacker:
        places = self.layout.unpack(np.arange(self.layout.size), some).values()
        indices = self._indices(np.concatenate([np.zeros(0, np.int64), *map(np.ravel, places)]))
        likes = _likes(flat, some)
        return lambda: list(unflatten_dense_tensors(flat.index_select(0, indices), likes))


class TransposedWeights(Weights):
    """By a kernel of the CPU's, which is ten times as fast there as a gather."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._pack = self._repacker(self.parameters, self._all, unpacks=False)
        self._sizes = [each.size for each in self._all]
        self._stored = self.parameters.numpy()
        self._spare = np.empty_like(self._stored)
        self._last_copy: Callable[[], object] = lambda: None

    def _repacker(self, flat: torch.Tensor, some: Sequence[Parameter], unpacks: bool) -> Repacker:
        backend = self._backend
        assert isinstance(backend, CpuBackend)
        return Repacker(backend, self.layout, some, buffer_of(flat, backend.real), unpacks)

    def load(self, weights: Sequence[torch.Tensor], copies: bool) -> torch.Tensor | None:
        if [weight.numel() for weight in weights] != self._sizes:
            raise InputError(_RESHAPED)
        dtype = self.parameters.dtype
        plain = [
            each
            if each.dtype is dtype and each.is_cpu and each.is_contiguous() and not each.is_neg()
            else self.parameters.new_empty(each.shape).copy_(each)
            for each in weights
        ]
        self._pack([each.data_ptr() for each in plain])
        return self._copy() if copies else None

    def _copy(self) -> torch.Tensor:
        """Into the last copy's memory, once autograd has let go of that: new pages are slow."""
        if self._last_copy() is not None:
            self._spare = np.empty_like(self._stored)
        self._spare[:] = self._stored
        self._last_copy = weakref.ref(view := self._spare.view())
        return torch.from_numpy(view)

    def restore(self, copy: torch.Tensor) -> None:
        self.parameters.copy_(copy)

    def unpacker(self, flat: torch.Tensor, some: Sequence[Parameter]) -> Unpacker:
        repack = self._repacker(flat, some, unpacks=True)
        likes = _likes(flat, some)  # `empty_like` is the quickest way to a new tensor

        def unpack() -> list[torch.Tensor]:
            tensors = [
                torch.empty_like(each, memory_format=torch.contiguous_format) for each in likes
            ]
            repack([each.data_ptr() for each in tensors])
            return tensors

        return unpack
