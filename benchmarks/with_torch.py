"""PyTorch with fused Adam, on ready batches.

"eager" is the plain loop. "compiled" puts the loss and the optimizer through `torch.compile`.
On a GPU, "graph" and "compiled" also replay each step from a CUDA graph.
"""

import itertools
from collections.abc import Callable

import torch

from benchmarks.runner import Runner
from benchmarks.stacked_torch import FusedStackedAdam, StackedNetwork, TraceableStackedAdam
from benchmarks.workloads import Workload, member_rates

# Enough for the optimizer to make its state, and for everything to be compiled.
_FIRST_STEPS = 3


def prepare(workload: Workload, device: str, form: str) -> Runner:
    torch.backends.cuda.matmul.allow_tf32 = True
    is_compiled, is_graphed = form == "compiled", device == "cuda" and form != "eager"
    if workload.task == "inference":
        step = _inference_step(workload, device, is_compiled)
    else:
        step = _training_step(workload, device, is_compiled, is_graphed)
    return _Steps(step, device, is_graphed)


class _Steps(Runner):
    def __init__(self, step: Callable[[], object], device: str, is_graphed: bool) -> None:
        self._wait = (torch.cuda if device == "cuda" else torch.cpu).synchronize
        self._step = step  # a graph does not keep its tensors alive, but this does
        self._graph = _capture(step) if is_graphed else None
        self.run(_FIRST_STEPS)

    def run(self, repeats: int) -> None:
        step = self._graph.replay if self._graph else self._step
        for _ in range(repeats):
            step()
        self._wait()

    def peak_gpu_bytes(self) -> int:
        return int(torch.cuda.max_memory_allocated())


def _capture(step: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """The graph reads one batch where it lies, so it pays for no copy."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(_FIRST_STEPS):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph


def _dtype(workload: Workload) -> torch.dtype:
    return torch.bfloat16 if workload.precision == "bfloat16" else torch.float32


def _training_step(
    workload: Workload, device: str, is_compiled: bool, is_graphed: bool
) -> Callable[[], None]:
    x, y = (torch.from_numpy(array).to(device) for array in workload.data())
    x = x.to(_dtype(workload))
    ready = list(zip(x.split(workload.batch_size), y.split(workload.batch_size), strict=True))
    batches = itertools.repeat(ready[0]) if is_graphed else itertools.cycle(ready)
    loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    if workload.task == "sweep":
        stack = StackedNetwork(workload, device)
        loss, parameters = stack.loss, stack.parameters
        rates = torch.from_numpy(member_rates()).to(device)
        update = (
            TraceableStackedAdam(parameters, rates).step
            if is_compiled
            else FusedStackedAdam(parameters, rates, capturable=is_graphed).step
        )
    else:
        loss, parameters = _network(workload, device)
        update = torch.optim.Adam(parameters, fused=not is_compiled, capturable=is_graphed).step
    if is_compiled:
        loss, update = torch.compile(loss), torch.compile(update)

    def step() -> None:
        for parameter in parameters:
            parameter.grad = None
        loss(*next(batches)).backward()
        update()

    return step


def _network(
    workload: Workload, device: str
) -> tuple[Callable[[torch.Tensor, torch.Tensor], torch.Tensor], list[torch.Tensor]]:
    """Its loss on a batch, and its parameters."""
    layers = [
        layer for sizes in workload.layers for layer in (torch.nn.Linear(*sizes), torch.nn.ReLU())
    ]
    network = torch.nn.Sequential(*layers[:-1]).to(device)
    criterion = (
        torch.nn.CrossEntropyLoss() if workload.loss == "cross_entropy" else torch.nn.MSELoss()
    )
    is_bfloat16 = workload.precision == "bfloat16"

    def loss(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=is_bfloat16, cache_enabled=False):
            output = network(x)
        return criterion(output.float(), y)

    return loss, list(network.parameters())


def _inference_step(workload: Workload, device: str, is_compiled: bool) -> Callable[[], object]:
    """The weights, the batch and the output are all in the workload's precision."""
    batch = torch.from_numpy(workload.data()[0][: workload.batch_size]).to(device, _dtype(workload))
    *hidden, last = (
        torch.nn.Linear(*sizes, device=device, dtype=batch.dtype).requires_grad_(False)
        for sizes in workload.layers
    )

    def plain(x: torch.Tensor) -> torch.Tensor:
        for layer in hidden:
            x = layer(x).relu()
        return last(x)

    def fused(x: torch.Tensor) -> torch.Tensor:
        for layer in hidden:  # the bias and the ReLU in the product's own kernel
            x = torch._addmm_activation(layer.bias, x, layer.weight.T)
        return last(x)

    forward = torch.compile(plain) if is_compiled else fused
    return lambda: forward(batch)
