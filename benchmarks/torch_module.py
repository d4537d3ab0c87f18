"""Forward and backward through `hotloop.torch.Module`, against the same layers in eager PyTorch."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from benchmarks.with_hotloop import build_model
from benchmarks.workloads import workloads

_WORKLOADS = ("tiny", "field", "field128", "mlp", "wide", "lenet")
_ROUND_SECONDS = 0.1


def _seconds(work: Callable[[], object], wait: Callable[[], None]) -> float:
    wait()
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < _ROUND_SECONDS:
        work()
        count += 1
    wait()
    return (time.perf_counter() - began) / count


def _row(name: str, device: str, rounds: int) -> str:
    import torch

    from hotloop.torch import Module

    workload = workloads(device)[name]
    model = build_model(workload, device, "auto")
    x = torch.randn(workload.batch_size, *model.input_shape, device=device)
    dy = torch.randn(workload.batch_size, *model.output_shape, device=device) + 1
    ours, eager = Module(model), model.to_torch().to(device).train()
    eager.to(memory_format=torch.channels_last)
    eager_x = x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
    is_rounded = model.precision == "bfloat16"
    eager_dy = dy.bfloat16() if is_rounded else dy
    eager_forward = torch.autocast(device, torch.bfloat16)(eager.forward) if is_rounded else eager

    def through_ours() -> None:
        ours.zero_grad()
        ours(x).backward(dy)

    def through_eager() -> None:
        eager.zero_grad()
        eager_forward(eager_x).backward(eager_dy)

    def gradients(module: Any) -> Any:
        return torch.cat([each.grad.flatten() for each in module.parameters()]).double()

    cells, wait = [], torch.cuda.synchronize if device == "cuda" else lambda: None
    for has_threads in (True, False):
        with torch.autograd.set_multithreading_enabled(has_threads):
            works = through_ours, through_eager
            times = [[_seconds(work, wait) for work in works] for _ in range(rounds + 1)][1:]
        own, other = (1e6 * statistics.median(each) for each in zip(*times, strict=True))
        cells += [f"{own:,.0f}", f"{other:,.0f}", f"{other / own:.2f}x"]
    exact = model.to_torch().to(device, torch.float64).train()
    exact(x.double()).backward(dy.double())
    expected = gradients(exact)
    cells += [f"{(gradients(m) - expected).norm() / expected.norm():.0e}" for m in (ours, eager)]
    return f"| `{name}` | {' | '.join(cells)} |"


def table(device: str, rounds: int) -> str:
    import torch

    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")
    lines = [
        "| microseconds | `Module` | eager | ratio | one thread: `Module` | eager | ratio "
        "| error: `Module` | eager |",
        "| --- |" + " --: |" * 8,
    ]
    names = [name for name in _WORKLOADS if name in workloads(device)]
    return "\n".join([*lines, *(_row(name, device, rounds) for name in names), ""])
