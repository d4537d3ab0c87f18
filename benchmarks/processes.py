"""Timings of whole processes: the start-up, and two trainings that share the cores."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.contender import started
from benchmarks.forms import AUTO
from benchmarks.timing import calibrate
from benchmarks.workloads import Workload

_REPEATS = 3
_SHARED_RUN_SECONDS = 1.0


def startup_seconds(mnist: Path, device: str) -> tuple[float, float]:
    """From process start to exit, for five epochs of `mlp`: with empty caches, and after."""
    options = "--model", "mlp", "--epochs", "5", "--device", device
    command = [sys.executable, "-m", "hotloop", "train", str(mnist), *options]

    def run(folder: str) -> float:
        caches = {"HOTLOOP_CACHE_DIR": folder, "CUDA_CACHE_PATH": folder}
        began = time.perf_counter()
        subprocess.run(command, env=os.environ | caches, check=True, capture_output=True)
        return time.perf_counter() - began

    cold, warm = [], []
    for _ in range(_REPEATS):
        with tempfile.TemporaryDirectory() as folder:
            cold.append(run(folder))
            warm.append(run(folder))
    return statistics.median(cold), statistics.median(warm)


def sharing_slowdown(workload: Workload) -> float:
    """How many times longer the slower of two trainings at once takes than one alone."""
    ratios = []
    with started([(AUTO, workload)] * 2, "cpu") as pair, ThreadPoolExecutor(2) as pool:
        for contender in pair:
            contender.wait_until_ready()
        epochs = calibrate(pair[0].seconds, _SHARED_RUN_SECONDS).long
        for _ in range(_REPEATS):
            alone = pair[0].seconds(epochs)
            ratios.append(max(pool.map(lambda one: one.seconds(epochs), pair)) / alone)
    return float(statistics.median(ratios))
