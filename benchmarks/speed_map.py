"""A training step against PyTorch's in a CUDA graph, over a grid of shapes."""

import functools
import gc
import itertools
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

from benchmarks import with_hotloop
from benchmarks.layers import Conv, Dense, GlobalAvgPool, ReLU
from benchmarks.networks import Network, mlp
from benchmarks.runner import Runner
from benchmarks.timing import calibrate
from benchmarks.workloads import Workload
from hotloop._backends.cpu.machine import usable_cores

PRECISIONS = ("tf32", "bfloat16")
WIDTHS = tuple(1 << power for power in range(3, 13))
BATCHES = tuple(1 << power for power in range(0, 19, 3))
CHANNELS = (1, 4, 16, 64, 128, 256, 512)
WINDOWS = tuple((kernel, stride) for stride in (1, 2) for kernel in (1, 3, 5, 7))
_IMAGES, _CLASSES = 128, 10
_LEAST_DIFFERENCE_SECONDS = 0.02


@dataclass(frozen=True)
class Point(Workload):
    """Its place is in one `panel` of the picture."""

    panel: str = ""
    column: str = ""
    row: str = ""

    def data(self) -> tuple[Any, Any]:
        """Made on the GPU, since the largest would take the host half a minute."""
        import torch

        rows = self.batches * self.batch_size
        x = torch.randn(rows, *self.network.input_shape, device="cuda")
        return x, torch.randint(_CLASSES, (rows,), device="cuda")


def _point(network: Network, batch_size: int, precision: str, kind: str, *place: str) -> Point:
    panel, (column, row) = f"{kind}, {precision}", place
    return Point(
        *(f"{panel}: {column}, {row}", network, "cross_entropy", batch_size, precision),
        least_batches=1,
        panel=panel,
        column=column,
        row=row,
    )


def dense_point(width: int, batch_size: int, precision: str) -> Point:
    network = mlp(width, width, width, _CLASSES)
    kind = "Width across, batch down"
    return _point(network, batch_size, precision, kind, f"{width:,}", f"{batch_size:,}")


def convolutional_point(channels: int, kernel: int, stride: int, precision: str) -> Point:
    first, second = (Conv(channels, kernel, each, kernel // 2) for each in (1, stride))
    network = Network(
        (3, 32, 32), (first, ReLU(), second, ReLU(), GlobalAvgPool(), Dense(_CLASSES))
    )
    kind, window = "Channels across, kernel/stride down", f"{kernel}x{kernel}/{stride}"
    return _point(network, _IMAGES, precision, kind, str(channels), window)


def points() -> list[Point]:
    dense = itertools.product(PRECISIONS, WIDTHS, BATCHES)
    convolutional = itertools.product(PRECISIONS, CHANNELS, WINDOWS)
    return [
        *(dense_point(width, batch_size, precision) for precision, width, batch_size in dense),
        *(convolutional_point(c, *window, precision) for precision, c, window in convolutional),
    ]


def step_seconds(runner: Runner, rounds: int) -> float:
    def seconds(repeats: int) -> float:
        began = time.perf_counter()
        runner.run(repeats)
        return time.perf_counter() - began

    runner.run(1)
    lengths = calibrate(seconds, _LEAST_DIFFERENCE_SECONDS)
    differences = [seconds(lengths.long) - seconds(lengths.short) for _ in range(rounds)]
    return statistics.median(differences) / (lengths.long - lengths.short) / runner.steps_a_repeat


def time_library(library: str, some: Iterable[Point], rounds: int) -> dict[Point, float]:
    import torch

    from benchmarks import with_torch

    gc.freeze()  # or each point's collection would go through all of PyTorch's objects
    prepare, form = (with_torch, "graph") if library == "torch" else (with_hotloop, "auto")
    times = {}
    for point in some:
        times[point] = step_seconds(prepare.prepare(point, "cuda", form), rounds)
        print(f"{point.name}: {library} {1e6 * times[point]:,.1f} us", file=sys.stderr)
        gc.collect()
        torch.cuda.empty_cache()
    return times


def measure(some: Sequence[Point], rounds: int) -> dict[Point, float]:
    """PyTorch's time over hotloop's. Other processes fill the kernel cache while PyTorch runs."""
    compile_ahead = functools.partial(with_hotloop.compile_ahead, *with_hotloop.gpu_target())
    workers, spawning = max(1, usable_cores() - 2), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, spawning, functools.partial(os.nice, 19)) as pool:
        compiled = pool.map(compile_ahead, some)
        theirs = time_library("torch", some, rounds)
        list(compiled)
    ours = time_library("hotloop", some, rounds)
    return {point: theirs[point] / ours[point] for point in some}


def summary(ratios: Mapping[Point, float]) -> str:
    lines = ["| PyTorch / hotloop | least | median | most | under 1 |", "| --- |" + " --: |" * 4]
    for panel in dict.fromkeys(point.panel for point in ratios):
        own = [ratio for point, ratio in ratios.items() if point.panel == panel]
        cells = [f"{figure(own):.2f}x" for figure in (min, statistics.median, max)]
        lines.append(f"| {panel} | {' | '.join(cells)} | {sum(r < 1 for r in own)} of {len(own)} |")
    return "\n".join(lines)
