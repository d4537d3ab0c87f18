"""Forward and backward through `hotloop.torch.Module`, against the same layers in eager PyTorch."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from benchmarks.with_hotloop import build_model
from benchmarks.workloads import workloads

_WORKLOADS = ("field", "field128", "mlp", "lenet", "cifar")
_TURN_SECONDS = 0.1


def _seconds(work: Callable[[], object], wait: Callable[[], None]) -> float:
    wait()
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < _TURN_SECONDS:
        work()
        count += 1
    wait()
    return (time.perf_counter() - began) / count


def _row(name: str, device: str, turns: int) -> str:
    import torch

    from hotloop.torch import Module

    workload = workloads(device)[name]
    model = build_model(workload, device, "auto")
    x = torch.randn(workload.batch_size, *model.input_shape, device=device)
    y = torch.randn(workload.batch_size, *model.output_shape, device=device)
    ours, eager = Module(model), model.to_torch().to(device).train()
    is_image, is_rounded = x.dim() == 4, model.precision == "bfloat16"
    eager_x = x.contiguous(memory_format=torch.channels_last) if is_image else x
    eager.to(memory_format=torch.channels_last)

    def passes(module: Any, x: Any, autocasts: bool) -> Callable[[], Any]:
        def work() -> Any:
            module.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=autocasts):
                loss = torch.nn.functional.mse_loss(module(x), y)
            loss.backward()

        return work

    def gradients(module: Any) -> Any:
        return torch.cat([each.grad.flatten() for each in module.parameters()]).double()

    exact = model.to_torch().to(device, torch.float64).train()
    torch.nn.functional.mse_loss(exact(x.double()), y.double()).backward()
    works = passes(ours, x, False), passes(eager, eager_x, is_rounded)
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    rounds = [[_seconds(work, wait) for work in works] for _ in range(turns + 1)][1:]
    times = [1e6 * statistics.median(each) for each in zip(*rounds, strict=True)]
    errors = [
        float((gradients(each) - gradients(exact)).norm() / gradients(exact).norm())
        for each in (ours, eager)
    ]
    figures = f"{times[0]:,.0f} | {times[1]:,.0f} | {times[1] / times[0]:.2f}x"
    return f"| `{name}` | {figures} | {errors[0]:.0e} | {errors[1]:.0e} |"


def table(device: str, turns: int) -> str:
    import torch

    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")
    lines = [
        "| microseconds | `Module` | eager | eager / `Module` | `Module`'s error | eager's |",
        "| --- | --: | --: | --: | --: | --: |",
    ]
    return "\n".join([*lines, *(_row(name, device, turns) for name in _WORKLOADS), ""])
