"""PyTorch with a fused optimizer, on ready batches. Images and their weights are channels-last.

"eager" is the plain loop. "compiled" puts the loss and the optimizer through `torch.compile`.
On a GPU, "graph" and "compiled" also replay each step from a CUDA graph.
"""

import gc
import itertools
from collections.abc import Callable

import torch

from benchmarks import autotuning
from benchmarks.runner import Runner
from benchmarks.stacked_torch import FusedStackedAdam, StackedNetwork, TraceableStackedAdam
from benchmarks.torch_network import sequential
from benchmarks.workloads import MOMENTUM, QUANTILE, WEIGHT_DECAY, Workload, member_rates

# Enough for the optimizer to make its state, and for everything to be compiled.
_FIRST_STEPS = 3


def prepare(workload: Workload, device: str, form: str) -> Runner:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    torch.backends.cudnn.benchmark = True
    is_compiled, is_graphed = form == "compiled", device == "cuda" and form != "eager"
    if is_graphed:
        # The default stream cannot be captured, and cuBLAS keeps a workspace for each one used.
        torch.cuda.set_stream(torch.cuda.Stream())
    if workload.task == "inference":
        step = _inference_step(workload, device, is_compiled)
    else:
        step = _training_step(workload, device, is_compiled, is_graphed)
    return Steps(step, device, is_graphed)


class Steps(Runner):
    def __init__(self, step: Callable[[], object], device: str, is_graphed: bool) -> None:
        self._wait = (torch.cuda if device == "cuda" else torch.cpu).synchronize
        self._step = step  # a graph does not keep its tensors alive, but this does
        self._graph: torch.cuda.CUDAGraph | None = None
        self.run(_FIRST_STEPS)
        if device == "cuda":
            # Autotuning is over. Its trials' workspaces are no part of what a step needs.
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        if is_graphed:  # a replay allocates nothing, so the peak is that of the capture
            self._graph = _capture(step)
        self.run(1)

    def run(self, repeats: int) -> None:
        step = self._graph.replay if self._graph else self._step
        for _ in range(repeats):
            step()
        self._wait()

    def peak_gpu_bytes(self) -> int:
        return int(torch.cuda.max_memory_allocated())


def _capture(step: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """The graph reads one batch where it lies, so it pays for no copy."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        step()
    return graph


def _dtype(workload: Workload) -> torch.dtype:
    """float16 gets no loss scale, which would only slow it down."""
    halves = {"bfloat16": torch.bfloat16, "float16": torch.float16}
    return halves.get(workload.precision, torch.float32)


def _training_step(
    workload: Workload, device: str, is_compiled: bool, is_graphed: bool
) -> Callable[[], None]:
    x, y = (torch.as_tensor(array, device=device) for array in workload.data())
    x = x.to(_dtype(workload))
    if workload.is_convolutional:
        x = x.to(memory_format=torch.channels_last)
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
        network = build_network(workload, device)
        loss = loss_of(network, workload, device)
        parameters = [each for each in network.parameters() if each.requires_grad]
        update = optimizer_for(workload, parameters, not is_compiled, is_graphed).step
    if device == "cuda" and workload.is_convolutional:
        # cuDNN remembers its choice for each shape, so the others need not wait for the compiler.
        with autotuning.one_at_a_time():
            loss(*ready[0]).backward()
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    if is_compiled:
        loss, update = torch.compile(loss), torch.compile(update)

    def step() -> None:
        for parameter in parameters:
            parameter.grad = None
        loss(*next(batches)).backward()
        update()

    return step


def optimizer_for(
    workload: Workload, parameters: list[torch.Tensor], is_fused: bool, is_graphed: bool
) -> torch.optim.Optimizer:
    if workload.optimizer == "sgd":
        return torch.optim.SGD(parameters, momentum=MOMENTUM, fused=is_fused)
    if workload.optimizer == "adamw":
        return torch.optim.AdamW(
            parameters, weight_decay=WEIGHT_DECAY, fused=is_fused, capturable=is_graphed
        )
    return torch.optim.Adam(parameters, fused=is_fused, capturable=is_graphed)


def _quantile(output: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.maximum(QUANTILE * (y - output), (1 - QUANTILE) * (output - y)).mean()


_LOSSES = {
    "mse": torch.nn.functional.mse_loss,
    "cross_entropy": torch.nn.functional.cross_entropy,
    "binary_cross_entropy": torch.nn.functional.binary_cross_entropy_with_logits,
    "huber": torch.nn.functional.huber_loss,
    "quantile": _quantile,
}


def build_network(workload: Workload, device: str) -> torch.nn.Module:
    return sequential(workload.network.sequence).to(device, memory_format=torch.channels_last)


def loss_of(
    network: torch.nn.Module, workload: Workload, device: str
) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    criterion, dtype = _LOSSES[workload.loss], _dtype(workload)
    if dtype == torch.float32:  # an autocast that is off still takes microseconds
        return lambda x, y: criterion(network(x), y)

    def loss(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, dtype, cache_enabled=False):
            output = network(x)
        return criterion(output.float(), y)

    return loss


def _inference_step(workload: Workload, device: str, is_compiled: bool) -> Callable[[], object]:
    """The weights, the batch and the output are all in the workload's precision."""
    batch = torch.from_numpy(workload.data()[0][: workload.batch_size]).to(device, _dtype(workload))
    network = build_network(workload, device).to(batch.dtype).requires_grad_(False)
    *hidden, last = (layer for layer in network if isinstance(layer, torch.nn.Linear))

    def fused(x: torch.Tensor) -> torch.Tensor:
        for layer in hidden:  # the bias and the ReLU in the matmul's own kernel
            x = torch._addmm_activation(layer.bias, x, layer.weight.T)
        return last(x)

    forward = torch.compile(network) if is_compiled else fused
    return lambda: forward(batch)
