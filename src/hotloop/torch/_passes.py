"""A network's forward and backward pass on PyTorch's tensors, on one device and in one type.

A call keeps no activations: the backward pass goes forward again, from the same input, weights and
masks. So any number of calls can await their backward passes, and a fused MLP stays on chip.
A small network's pass takes the GPU less time than it takes Python, so each call here counts.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hotloop._backends.interface import Program, Storage
from hotloop._backends.locks import Lock
from hotloop._backends.memory import Buffer
from hotloop._backends.records import COUNTERS
from hotloop._backends.selection import open_backend
from hotloop._errors import InputError
from hotloop._graph.ops import ALIGNMENT
from hotloop._graph.values import Mask, Parameter, Source
from hotloop._model.engine import shared_capacity
from hotloop._model.snapshot import Snapshot

_MOST_DRAWS = 2**47
_COUNTER_NAMES = COUNTERS.names or ()
_INPUTS, _TARGETS, _RESULTS = Source.INPUTS.value, Source.TARGETS.value, Source.RESULTS.value


class Saved(NamedTuple):
    """With its input, all that a call's backward pass depends on."""

    training: bool
    call: int
    weights: torch.Tensor  # one after another
    draws: torch.Tensor | None  # which picks the dropout masks


def precision_for(dtype: torch.dtype, wanted: str) -> str:
    """The weights' type decides between float64 and the others."""
    if dtype == torch.float64:
        return "float64"
    return "float32" if wanted == "float64" else wanted


class Passes:
    _lock: Lock

    def __init__(
        self, start: Snapshot, device: torch.device, dtype: torch.dtype, threads: Any, plan: str
    ) -> None:
        if device.type not in ("cpu", "cuda") or dtype not in (torch.float32, torch.float64):
            raise InputError(
                f"the module is {dtype} on {device}, but must be float32 or float64 on a CPU or an "
                'NVIDIA GPU; for speed, give the Model precision="bfloat16"'
            )
        self.dtype, self._device, self._network = dtype, device, start.network
        self._backend = open_backend(
            str(device),
            precision_for(dtype, start.precision),
            threads,
            plan if device.type == "cuda" else "auto",
        )
        network = self._network
        self._layout = layout = self._backend.layout(network.parameters)
        self._parameters, self._gradients = (
            torch.zeros(size, dtype=dtype, device=device)
            for size in (layout.size, layout.trained_size)
        )
        counters = torch.zeros(len(_COUNTER_NAMES), dtype=torch.int64, device=device)
        self._draws = counters[_COUNTER_NAMES.index("draws")]
        flats = [self._buffer(each) for each in (self._parameters, self._gradients)]
        optimizer_state, counter_rows = (
            flats[1].view((0,), flats[1].dtype),
            self._buffer(counters, (1,), COUNTERS),
        )
        self._storage = Storage(layout, 1, flats[0], flats[1], optimizer_state, counter_rows)
        self._fixed, self._to_layout = self._packing()
        self._joined_size = len(self._fixed) + sum(each.size for each in network.saved)
        self._row_size = math.prod(network.input_shape)
        self._trained_sizes = [each.size for each in network.trained]
        self._running = [index for index, each in enumerate(network.saved) if not each.is_trained]
        running = [network.saved[index] for index in self._running]
        self._from_gradients, self._from_running = map(self._unpacking, (network.trained, running))
        training_ops = network.lone_forward(training=True).ops
        self._has_masks = any(isinstance(value, Mask) for op in training_ops for value in op.reads)
        self._programs: dict[tuple[bool, bool | None, int], Program] = {}
        self._lock = Lock()
        self._calls = itertools.count()
        self._packed_call = -1  # whose weights the storage holds
        self._stream = None
        if device.type == "cuda":
            self._stream = torch.accelerator.current_stream(device.index)
            self._handle = torch.cuda.current_stream(device).cuda_stream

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
        joined = torch.cat([self._fixed, *map(torch.flatten, weights)])
        if joined.numel() != self._joined_size:
            raise InputError("a Module's weights cannot change their shapes; make a new Module")
        saved = Saved(training, next(self._calls), joined, draws)
        with self._lock:
            self._run(saved, None, x, None, output)
            if training and self._running:
                moved = self._parameters.index_select(0, self._from_running)
                parts = moved.split_with_sizes([len(weights[index]) for index in self._running])
                for index, part in zip(self._running, parts, strict=True):
                    weights[index].copy_(part)
        return output, saved

    def backward(
        self, x: torch.Tensor, grad_output: torch.Tensor, saved: Saved, reaches_inputs: bool
    ) -> list[torch.Tensor | None]:
        """The gradients by `x`, and by each of `forward`'s weights."""
        by_inputs = x.new_empty(x.shape) if reaches_inputs else None
        with self._lock:
            self._run(saved, reaches_inputs, x, grad_output, by_inputs)
            joined = self._gradients.index_select(0, self._from_gradients)
        parts = (joined if x.numel() else joined.zero_()).split_with_sizes(self._trained_sizes)
        gradients: list[torch.Tensor | None] = [
            part if len(each.shape) == 1 else part.view(each.shape)
            for part, each in zip(parts, self._network.trained, strict=True)
        ]
        for index in self._running:
            gradients.insert(index, None)
        return [by_inputs, *gradients]

    def _run(
        self,
        saved: Saved,
        reaches_inputs: bool | None,
        x: torch.Tensor,
        grad_output: torch.Tensor | None,
        results: torch.Tensor | None,
    ) -> None:
        """`reaches_inputs` is None for the forward pass."""
        stream = self._follow_stream()
        if self._packed_call != saved.call:
            torch.index_select(saved.weights, 0, self._to_layout, out=self._parameters)
            self._packed_call = saved.call
        if saved.draws is not None:
            self._draws.copy_(saved.draws)
        if not (rows := x.numel() // self._row_size):
            return
        x, grad_output = _plain(x), None if grad_output is None else _plain(grad_output)
        addresses = [0] * len(Source)
        for source, tensor in ((_INPUTS, x), (_TARGETS, grad_output), (_RESULTS, results)):
            addresses[source] = 0 if tensor is None else tensor.data_ptr()
        key = saved.training, reaches_inputs, 1 << (rows - 1).bit_length()
        program = self._programs.get(key) or self._compile(*key)
        program.run_batch("step", rows, addresses, stream)

    def _follow_stream(self) -> int:
        """PyTorch's current one. Calls share their memory, so a new stream waits for the last."""
        if self._stream is None:
            return 0
        if (stream := torch.accelerator.current_stream(self._device.index)) != self._stream:
            # A capture may wait for nothing outside it, and PyTorch waits before it begins.
            if not torch.cuda.is_current_stream_capturing():
                stream.wait_stream(self._stream)
            self._stream, self._handle = stream, torch.cuda.current_stream(self._device).cuda_stream
        return int(self._handle)

    def _compile(self, training: bool, reaches_inputs: bool | None, rows: int) -> Program:
        """No program is ever dropped, since a CUDA graph of the caller's may use it."""
        network, backend = self._network, self._backend
        capacity = shared_capacity(network, backend.real, rows)
        if (key := (training, reaches_inputs, capacity)) not in self._programs:
            graph = (
                network.lone_forward(training)
                if reaches_inputs is None
                else network.lone_backward(training, reaches_inputs)
            )
            self._programs[key] = backend.compile(graph, capacity, self._storage)
            backend.synchronize()  # its buffers are cleared on a stream of our own
        return self._programs.setdefault((training, reaches_inputs, rows), self._programs[key])


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """As the kernels read it."""
    if tensor.is_contiguous() and not (tensor.is_neg() or tensor.data_ptr() % ALIGNMENT):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
