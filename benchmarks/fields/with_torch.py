"""PyTorch in the forms of `benchmarks.with_torch`, on one ready batch."""

from typing import Any

import torch

from benchmarks.fields.peer_losses import loss
from benchmarks.fields.problems import Field
from benchmarks.runner import Runner
from benchmarks.with_torch import Steps


def loss_of(field: Field, weights: dict[str, Any], *batch: Any) -> Any:
    types = {"index": torch.int64, "matmul": weights["0.weight"].dtype}
    if field.precision == "bfloat16":
        types["matmul"] = torch.bfloat16
    return loss(field, torch, lambda x, kind: x.to(types[kind]), weights, *batch)


def prepare(field: Field, device: str, form: str) -> Runner:
    torch.backends.cuda.matmul.allow_tf32 = field.precision != "float32"
    is_compiled, is_graphed = form == "compiled", device == "cuda" and form != "eager"
    if is_graphed:
        torch.cuda.set_stream(torch.cuda.Stream())
    weights = {
        name: torch.tensor(values, device=device, requires_grad=True)
        for name, values in field.initial_weights().items()
    }
    batch = [torch.tensor(each[0], device=device) for each in field.arrays()]
    options = {"fused": True, "capturable": is_graphed}
    optimizer = torch.optim.Adam(weights.values(), *field.adam, **options)
    objective = torch.compile(loss_of) if is_compiled else loss_of

    def step() -> None:
        optimizer.zero_grad()
        objective(field, weights, *batch).backward()
        optimizer.step()

    return Steps(step, device, is_graphed)
