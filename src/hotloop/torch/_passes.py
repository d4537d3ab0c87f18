"""A network's forward and backward pass on PyTorch's tensors, on one device and in one type.

A call keeps no activations: the backward pass goes forward again, from the same input, weights and
masks. So any number of calls can await their backward passes, and a chain stays on the chip.
"""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from hotloop._backends.interface import Feed, Program, Storage
from hotloop._backends.memory import Buffer
from hotloop._backends.records import CLOCK
from hotloop._backends.selection import open_backend
from hotloop._errors import InputError
from hotloop._graph.ops import ALIGNMENT
from hotloop._graph.values import Mask, Parameter, Source
from hotloop._model.engine import shared_capacity
from hotloop._model.snapshot import Snapshot

_MOST_DRAWS = 2**47
_COUNTERS = CLOCK.names or ()


class Saved(NamedTuple):
    """With its input, all that a call's backward pass depends on."""

    training: bool
    weights: torch.Tensor  # one after another
    draws: torch.Tensor | None  # which picks the dropout masks


class Passes:
    def __init__(
        self, start: Snapshot, device: torch.device, dtype: torch.dtype, threads: Any, plan: str
    ) -> None:
        if device.type not in ("cpu", "cuda") or dtype not in (torch.float32, torch.float64):
            raise InputError(
                f"the module is {dtype} on {device}, but must be float32 or float64 on a CPU or an "
                'NVIDIA GPU; for speed, give the Model precision="bfloat16"'
            )
        self.dtype, self._device, self._network = dtype, device, start.network
        precision = "float32" if start.precision == "float64" else start.precision
        self._backend = open_backend(
            str(device),
            "float64" if dtype == torch.float64 else precision,
            threads,
            plan if device.type == "cuda" else "auto",
        )
        network = self._network
        self._layout = layout = self._backend.layout(network.parameters)
        self._parameters, self._gradients = (
            torch.zeros(size, dtype=dtype, device=device)
            for size in (layout.size, layout.trained_size)
        )
        clock = torch.zeros(len(_COUNTERS), dtype=torch.int64, device=device)
        self._draws = clock[_COUNTERS.index("draws")]
        flats = [self._buffer(each) for each in (self._parameters, self._gradients)]
        moments, clocks = flats[1].view((0,), flats[1].dtype), self._buffer(clock, (1,), CLOCK)
        self._storage = Storage(layout, 1, flats[0], flats[1], moments, clocks)
        self._fixed, self._to_layout = self._packing()
        running = [each for each in network.saved if not each.is_trained]
        self._from_gradients, self._from_running = map(self._unpacking, (network.trained, running))
        training_ops = network.lone_forward(training=True).ops
        self._has_masks = any(isinstance(value, Mask) for op in training_ops for value in op.reads)
        self._programs: dict[tuple[bool, bool | None, int], Program] = {}
        self._lock = threading.Lock()
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def _packing(self) -> tuple[torch.Tensor, torch.Tensor]:
        """What goes before the weights; and for each stored value, its place among all those."""
        constants = self._network.constants()
        sizes = {name: each.size for name, each in constants.items()}
        sizes |= {each.name: each.size for each in self._network.saved}
        ends = np.cumsum([1, *sizes.values()])  # the first value is the zero for all padding
        places = np.zeros(self._layout.size, np.int64)
        self._layout.pack(dict(zip(sizes, map(np.arange, ends, ends[1:]), strict=False)), places)
        fixed = np.concatenate([[0.0], *constants.values()])
        return torch.tensor(fixed, dtype=self.dtype, device=self._device), self._indices(places)

    def _unpacking(self, parameters: Sequence[Parameter]) -> torch.Tensor:
        places = self._layout.unpack(np.arange(self._layout.size), parameters).values()
        return self._indices(np.concatenate([np.zeros(0, np.int64), *map(np.ravel, places)]))

    def _indices(self, places: Any) -> torch.Tensor:
        dtype = torch.int32 if self._layout.size < 2**31 - 1 else torch.int64
        return torch.tensor(places, dtype=dtype, device=self._device)

    def _buffer(
        self, tensor: torch.Tensor, shape: tuple[int, ...] | None = None, dtype: Any = None
    ) -> Buffer:
        dtype = self._backend.real if dtype is None else dtype
        return Buffer(tensor.data_ptr(), shape or (tensor.numel(),), dtype, tensor)

    def forward(
        self, x: torch.Tensor, weights: Sequence[torch.Tensor], training: bool
    ) -> tuple[torch.Tensor, Saved]:
        """In training, it also moves the running statistics among `weights`."""
        network, draws = self._network, None
        output = x.new_empty((*x.shape[: -len(network.input_shape)], *network.output_shape))
        if training and self._has_masks:
            draws = torch.randint(_MOST_DRAWS, (), device=self._device)
        with self._turn():
            joined = torch.cat([self._fixed, *(each.reshape(-1) for each in weights)])
            saved = Saved(training, joined, draws)
            self._run(saved, None, {Source.INPUTS: _plain(x), Source.RESULTS: output})
            if training and len(self._from_running):
                pairs = zip(weights, network.saved, strict=True)
                running = [weight for weight, each in pairs if not each.is_trained]
                moved = self._parameters.index_select(0, self._from_running)
                for old, new in zip(running, moved.split(list(map(len, running))), strict=True):
                    old.copy_(new)
        return output, saved

    def backward(
        self, x: torch.Tensor, error: torch.Tensor, saved: Saved, reaches_inputs: bool
    ) -> list[torch.Tensor | None]:
        """The gradients by `x`, and by each of `forward`'s weights."""
        sources = {Source.INPUTS: _plain(x), Source.TARGETS: _plain(error)}
        if reaches_inputs:
            sources[Source.RESULTS] = x.new_empty(x.shape)
        with self._turn():
            if not x.numel():
                self._gradients.zero_()
            self._run(saved, reaches_inputs, sources)
            joined = self._gradients.index_select(0, self._from_gradients)
        parts = iter(joined.split_with_sizes([each.size for each in self._network.trained]))
        gradients = [
            next(parts).view(p.shape) if p.is_trained else None for p in self._network.saved
        ]
        return [sources.get(Source.RESULTS), *gradients]

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Calls share the storage and the programs, so threads and streams take turns."""
        with self._lock:
            if self._stream and (stream := torch.cuda.current_stream(self._device)) != self._stream:
                # A capture may wait for nothing outside it, and PyTorch waits before it begins.
                if not torch.cuda.is_current_stream_capturing():
                    stream.wait_stream(self._stream)
                self._stream = stream
            yield

    def _run(
        self, saved: Saved, reaches_inputs: bool | None, sources: Mapping[Source, torch.Tensor]
    ) -> None:
        """`reaches_inputs` is None for the forward pass."""
        torch.index_select(saved.weights, 0, self._to_layout, out=self._parameters)
        if saved.draws is not None:
            self._draws.copy_(saved.draws)
        if rows := sources[Source.INPUTS].numel() // math.prod(self._network.input_shape):
            buffers = {
                source: self._buffer(tensor, (rows, tensor.numel() // rows))
                for source, tensor in sources.items()
            }
            program = self._program(saved.training, reaches_inputs, rows)
            stream = self._stream.cuda_stream if self._stream else 0
            program.run_batch("step", Feed(buffers, rows, rows, seed=0), stream)

    def _program(self, training: bool, reaches_inputs: bool | None, rows: int) -> Program:
        """None is ever dropped, since a CUDA graph of the caller's may use it."""
        network, backend = self._network, self._backend
        capacity = shared_capacity(network, backend.real, 1 << (rows - 1).bit_length())
        if (key := (training, reaches_inputs, capacity)) not in self._programs:
            graph = (
                network.lone_forward(training)
                if reaches_inputs is None
                else network.lone_backward(training, reaches_inputs)
            )
            self._programs[key] = backend.compile(graph, capacity, self._storage)
            backend.synchronize()  # its buffers are cleared on a stream of our own
        return self._programs[key]


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """As the kernels read it."""
    tensor = tensor.resolve_neg().contiguous()
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor
