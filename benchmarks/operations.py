"""Single operations, against PyTorch's and against the time that a copy takes.

Both sides are called through their public functions, and on a GPU replayed from a graph.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import hotloop as hl
from benchmarks.report import percentage
from benchmarks.timing import calibrate

_CHANNELS, _SIDE, _KERNEL = 80, 256, 3
_MATMUL_SIDE = {"cpu": 2048, "cuda": 4096}
_LARGE_SIDE = {"cpu": 8192, "cuda": 16384}
_LEAST_DIFFERENCE_SECONDS = {"cpu": 0.3, "cuda": 0.03}
Work = Callable[[], object]


@dataclass(frozen=True)
class Row:
    title: str
    ours: Work
    peers: list[Work]  # the fastest counts
    nbytes: int = 0  # that it must read and write
    flops: int = 0


def _column_rows(torch: Any, device: str) -> Iterator[Row]:
    functional, shape = torch.nn.functional, (_SIDE, _SIDE)
    image = torch.rand(1, _CHANNELS, *shape, device=device)
    columns, pixels = functional.unfold(image, _KERNEL), image.permute(0, 2, 3, 1).contiguous()
    windows = {
        "nchw": image.unfold(2, _KERNEL, 1).unfold(3, _KERNEL, 1).permute(0, 1, 4, 5, 2, 3),
        "nhwc": pixels.unfold(1, _KERNEL, 1).unfold(2, _KERNEL, 1).permute(0, 1, 2, 4, 5, 3),
    }
    nbytes = image.nbytes + columns.nbytes
    for layout, source in (("nchw", image), ("nhwc", pixels)):
        cut = partial(hl.ops.im2col, hl.Matrix(source, device), _KERNEL, layout=layout)
        peers: list[Work] = [partial(functional.unfold, image, _KERNEL), windows[layout].contiguous]
        yield Row(f"im2col, {layout}", cut, peers, nbytes)
        join = partial(hl.ops.col2im, cut(), shape, _KERNEL, layout=layout)
        fold = partial(functional.fold, columns, shape, _KERNEL)
        yield Row(f"col2im, {layout}", join, [fold], nbytes)


def _matmul_rows(torch: Any, device: str) -> Iterator[Row]:
    side = _MATMUL_SIDE[device]
    for name in ("float32", "float64"):
        a, b = (torch.randn(side, side, device=device, dtype=getattr(torch, name)) for _ in "ab")
        x, y = hl.Matrix(a, device), hl.Matrix(b, device)
        forms = {"a @ b": (0, 0), "a.T @ b": (1, 0), "a @ b.T": (0, 1), "a.T @ b.T": (1, 1)}
        for title, (left, right) in forms.items():
            ours = partial(hl.ops.matmul, x.T if left else x, y.T if right else y)
            peer = partial(torch.matmul, a.T if left else a, b.T if right else b)
            yield Row(f"`{title}`, {name}", ours, [peer], flops=2 * side**3)


def _memory_rows(torch: Any, device: str, name: str) -> Iterator[Row]:
    side = _LARGE_SIDE[device]
    a, b, c = (torch.randn(side, side, device=device, dtype=getattr(torch, name)) for _ in "abc")
    x, y, z = map(hl.Matrix.from_dlpack, (a, b, c))
    operations: dict[str, tuple[Work, Work, int]] = {
        "copy": (lambda: z.copy_from(x), lambda: c.copy_(a), 2),
        "add": (lambda: hl.ops.add(x, y, z), lambda: torch.add(a, b, out=c), 3),
        "divide": (lambda: hl.ops.divide(x, y, z), lambda: torch.div(a, b, out=c), 3),
        "sigmoid": (lambda: hl.ops.sigmoid(x, z), lambda: torch.sigmoid(a, out=c), 2),
        "sum": (x.sum, a.sum, 1),
        "sum, axis 0": (lambda: x.sum(0), lambda: a.sum(0), 1),
        "sum, axis 1": (lambda: x.sum(1), lambda: a.sum(1), 1),
        "transpose": (lambda: hl.ops.transpose(x, z), lambda: c.copy_(a.T), 2),
    }
    for title, (ours, peer, passes) in operations.items():
        yield Row(f"{title}, {name}", ours, [peer], passes * a.nbytes)


def _timer(torch: Any, device: str, work: Work, is_ours: bool) -> Callable[[], float]:
    """Gives the seconds of one call: the difference between a long and a short run."""
    work()
    if device == "cuda" and is_ours:
        with hl.capture(device) as recording:
            work()
        work = recording.replay
    elif device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
        work = graph.replay

    def seconds(repeats: int) -> float:
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        getattr(torch, device).synchronize()
        return time.perf_counter() - began

    seconds(1)
    lengths = calibrate(seconds, _LEAST_DIFFERENCE_SECONDS[device])

    def each() -> float:
        seconds(lengths.short)  # until the other library's threads have stopped spinning
        return (seconds(lengths.long) - seconds(lengths.short)) / (lengths.long - lengths.short)

    return each


def _measure(torch: Any, device: str, row: Row, rounds: int) -> tuple[float, float]:
    timers = [_timer(torch, device, work, work is row.ours) for work in (row.ours, *row.peers)]
    samples = [[timer() for timer in timers] for _ in range(rounds)]
    ours, *peers = map(statistics.median, zip(*samples, strict=True))
    return ours, min(peers)


def table(device: str, rounds: int) -> str:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    groups = [_memory_rows(torch, device, name) for name in ("float32", "float64")]
    groups += [_column_rows(torch, device), _matmul_rows(torch, device)]
    lines = [
        "| microseconds | hotloop | PyTorch | PyTorch / hotloop | hotloop's rate | of a copy's |",
        "| --- | --: | --: | --: | --: | --: |",
    ]
    copy_rate = 0.0
    for row in (row for group in groups for row in group):
        ours, peer = _measure(torch, device, row, rounds)
        if row.title.startswith("copy"):
            copy_rate = max(copy_rate, row.nbytes / min(ours, peer))
        cells = [row.title, f"{1e6 * ours:,.1f}", f"{1e6 * peer:,.1f}", f"{peer / ours:.2f}x"]
        if row.flops:
            cells += [f"{row.flops / ours / 1e12:.3g} TFLOP/s", "-"]
        else:
            rate = row.nbytes / ours
            cells += [f"{rate / 1e9:,.0f} GB/s", percentage(rate / copy_rate)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, ""])
