"""A network's forward and backward pass on PyTorch's tensors, on one device and in one type.

A call keeps no activations: the backward pass goes forward again, from the same input, weights and
masks. So any number of calls can await their backward passes, and a fused MLP stays on chip.
A small network's pass takes the GPU less time than it takes Python, so each call here counts.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hotloop._backends.interface import Program, Storage
from hotloop._backends.locks import Lock
from hotloop._backends.memory import Buffer
from hotloop._backends.records import COUNTERS
from hotloop._backends.selection import open_backend
from hotloop._errors import InputError
from hotloop._graph.graph import Graph, with_gradients
from hotloop._graph.ops import ALIGNMENT
from hotloop._graph.traced.nodes import Node
from hotloop._graph.values import Parameter
from hotloop._model.engine import shared_capacity
from hotloop._model.ids import bad_id
from hotloop._model.objective import widest_row
from hotloop._model.snapshot import Snapshot
from hotloop._model.steps import STAGE, has_samples
from hotloop.torch._graphs import BAD_IDS, backward_graph, forward_graph, ids_of

_MOST_DRAWS = 2**47
_COUNTER_NAMES = COUNTERS.names or ()


class Saved(NamedTuple):
    """With its inputs, all that a call's backward pass depends on."""

    training: bool
    call: int
    rows: int
    weights: torch.Tensor  # one after another
    draws: torch.Tensor | None  # which picks the samples, such as dropout's masks


class _Pass(NamedTuple):
    """A graph, and the weights that it gives something for: new statistics, or gradients."""

    graph: Graph
    draws: bool
    weights: list[tuple[int, tuple[int, ...] | None]]  # each one's place, and shape unless flat
    sizes: list[int]
    stored_at: torch.Tensor
    programs: dict[int, Program]  # by capacity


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
        network, self._frozen = self._network, start.frozen
        self._weights = list(network.parameters.values())
        self._layout = layout = self._backend.layout(self._weights)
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
        self._zero, self._to_layout = self._parameters.new_zeros(1), self._packing()
        self._joined_size = 1 + sum(each.size for each in self._weights)
        self._inputs = [f"x{index}" for index in range(len(network.input_shapes))]
        self._outputs = [(f"y{index}", shape) for index, shape in enumerate(network.output_shapes)]
        self._input_grads = [f"d{name}" for name in self._inputs]
        self._output_grads = [f"d{name}" for name, _ in self._outputs]
        self._ids = {mode: ids_of(function) for mode, function in network.forward.items()}
        # By mode, and for a backward pass by which inputs and weights need gradients.
        self._passes: dict[tuple[bool, tuple[bool, ...] | None], _Pass] = {}
        self._lock = Lock()
        self._calls = itertools.count()
        self._packed_call = -1  # whose weights the storage holds
        self._stream = None
        if device.type == "cuda":
            self._stream = torch.accelerator.current_stream(device.index)
            self._handle = torch.cuda.current_stream(device).cuda_stream

    def _packing(self) -> torch.Tensor:
        """For each stored value, its place among the weights, which follow a zero for padding."""
        ends = np.cumsum([1, *(each.size for each in self._weights)])
        numbers = map(np.arange, ends, ends[1:])
        places = np.zeros(self._layout.size, np.int64)
        self._layout.pack(dict(zip(self._network.parameters, numbers, strict=True)), places)
        return self._indices(places)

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
        self,
        inputs: Sequence[torch.Tensor],
        weights: Sequence[torch.Tensor],
        leading: torch.Size,
        training: bool,
    ) -> tuple[list[torch.Tensor], Saved]:
        """In training, it also moves the running statistics among `weights`."""
        own = self._passes.get((training, None)) or self._new_pass(training, None)
        new_empty, rows = inputs[0].new_empty, leading.numel()
        draws = torch.randint(_MOST_DRAWS, (), device=self._device) if own.draws else None
        joined = torch.cat([self._zero, *map(torch.flatten, weights)])
        if joined.numel() != self._joined_size:
            raise InputError("a Module's weights cannot change their shapes; make a new Module")
        saved = Saved(training, next(self._calls), rows, joined, draws)
        outputs, arrays = [], {}
        for name, shape in self._outputs:
            arrays[name] = y = new_empty((*leading, *shape))
            outputs.append(y)
        for index, name in enumerate(self._inputs):
            arrays[name] = _plain(inputs[index])
        if ids := self._ids[training]:
            arrays[BAD_IDS] = new_empty((rows, len(ids)))
        with self._lock:
            self._run(own, saved, arrays)
            if ids:
                _check_ids(ids, arrays[BAD_IDS])
            if own.weights:
                moved = self._parameters.index_select(0, own.stored_at).split_with_sizes(own.sizes)
                for (index, _), part in zip(own.weights, moved, strict=True):
                    weights[index].copy_(part)
        return outputs, saved

    def backward(
        self,
        inputs: Sequence[torch.Tensor],
        grad_outputs: Sequence[torch.Tensor],
        saved: Saved,
        wanted: tuple[bool, ...],
    ) -> list[torch.Tensor | None]:
        """The gradients by those that are `wanted` of the inputs, and then of the weights."""
        own = self._passes.get((saved.training, wanted)) or self._new_pass(saved.training, wanted)
        gradients: list[torch.Tensor | None] = [None] * len(wanted)
        arrays = {}
        for index, name in enumerate(self._output_grads):
            arrays[name] = _plain(grad_outputs[index])
        for index, x in enumerate(inputs):
            arrays[self._inputs[index]] = _plain(x)
            if (name := self._input_grads[index]) in own.graph.sources:
                gradients[index] = arrays[name] = x.new_empty(x.shape)
        with self._lock:
            self._run(own, saved, arrays)
            joined = self._gradients.index_select(0, own.stored_at)
        parts = (joined if saved.rows else joined.zero_()).split_with_sizes(own.sizes)
        first = len(inputs)
        for (index, shape), part in zip(own.weights, parts, strict=True):
            gradients[first + index] = part if shape is None else part.view(shape)
        return gradients

    def _new_pass(self, training: bool, wanted: tuple[bool, ...] | None) -> _Pass:
        if wanted is None:
            graph = forward_graph(self._network, training, self._frozen)
            given = {value for op in graph.ops for value in op.writes}
        else:
            count = len(self._inputs)
            inputs = list(itertools.compress(range(count), wanted))
            weights = list(itertools.compress(self._weights, wanted[count:]))
            if untrained := [each.name for each in weights if not each.is_trained]:
                raise InputError(f"{untrained[0]} is not trainable, so it can have no gradient")
            graph = backward_graph(self._network, training, self._frozen, inputs, weights)
            given = set(with_gradients(graph.ops))
        places = {each: index for index, each in enumerate(self._weights) if each in given}
        with torch.inference_mode(False):  # its tensor also serves later calls
            new = _Pass(
                graph,
                has_samples(graph.ops),
                [(i, None if len(each.shape) == 1 else each.shape) for each, i in places.items()],
                [each.size for each in places],
                self._unpacking(list(places)),
                {},
            )
        return self._passes.setdefault((training, wanted), new)

    def _run(self, own: _Pass, saved: Saved, arrays: Mapping[str, torch.Tensor]) -> None:
        stream = self._follow_stream()
        if self._packed_call != saved.call:
            torch.index_select(saved.weights, 0, self._to_layout, out=self._parameters)
            self._packed_call = saved.call
        if saved.draws is not None:
            self._draws.copy_(saved.draws)
        if (rows := saved.rows) and own.graph.ops:
            rounded = 1 << (rows - 1).bit_length()
            program = own.programs.get(rounded) or self._compile(own, rounded)
            addresses = {name: tensor.data_ptr() for name, tensor in arrays.items()}
            program.run_batch(STAGE, rows, addresses, stream)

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

    def _compile(self, own: _Pass, rows: int) -> Program:
        """No program is ever dropped, since a CUDA graph of the caller's may use it."""
        backend, widest = self._backend, max(map(widest_row, self._network.forward.values()))
        if (capacity := shared_capacity(widest, backend.real, rows)) not in own.programs:
            own.programs[capacity] = backend.compile(own.graph, capacity, self._storage)
            backend.synchronize()  # its buffers are cleared on a stream of our own
        return own.programs.setdefault(rows, own.programs[capacity])


def _check_ids(ids: Sequence[Node], are_bad: torch.Tensor) -> None:
    """A GPU is not waited for. It fails an assertion, as it does for PyTorch's own look-ups."""
    if are_bad.is_cuda:
        torch._assert_async(~are_bad.any(), "an id or a label is no whole number in its range")
    elif are_bad.any():
        row, index = are_bad.nonzero()[0].tolist()
        raise bad_id(
            ids[index], f"one in row {row} is not" if ids[index].has_batch else "one is not"
        )


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """As the kernels read it."""
    if tensor.is_contiguous() and not (tensor.is_neg() or tensor.data_ptr() % ALIGNMENT):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
