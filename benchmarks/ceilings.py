"""The hardware's limits, as PyTorch reaches them on large problems."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Ceilings:
    flops_a_second: dict[str, float]
    bytes_a_second: float

    def __str__(self) -> str:
        rates = [
            f"{rate / 1e12:.3g} TFLOP/s in {name}" for name, rate in self.flops_a_second.items()
        ]
        return f"{', '.join(rates)}, {self.bytes_a_second / 1e9:,.0f} GB/s"

    def floor_seconds(self, workload: Workload) -> float:
        computing = workload.flops / self.flops_a_second[workload.precision]
        return max(computing, workload.least_bytes / self.bytes_a_second)


def measure(device: str) -> Ceilings:
    import numpy as np
    import torch

    def best_seconds(work: Callable[[], object]) -> float:
        times = []
        for _ in range(10):
            began = time.perf_counter()
            work()
            if device == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - began)
        return min(times)

    def matmul_rate(matrix: "torch.Tensor | np.ndarray") -> float:
        return 2 * len(matrix) ** 3 / best_seconds(lambda: matrix @ matrix)

    torch.backends.cuda.matmul.allow_tf32 = True
    if device == "cuda":
        matrix = torch.randn(8192, 8192, device=device)
        rates = {"tf32": matmul_rate(matrix), "bfloat16": matmul_rate(matrix.bfloat16())}
        rates["float16"] = matmul_rate(matrix.half())
    else:  # the two ship different BLAS libraries, and each is the faster on some processors
        matrix = torch.randn(2048, 2048)
        rates = {"float32": max(matmul_rate(matrix), matmul_rate(matrix.numpy()))}
    source, destination = (torch.randn(1 << 27, device=device) for _ in range(2))
    bandwidth = 2 * source.nbytes / best_seconds(lambda: destination.copy_(source))
    return Ceilings(rates, bandwidth)
