"""From process start to the first training step on a large CSV file: the time and the memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

COLUMNS = 50
_ROWS_AT_ONCE = 20_000
# `hl.train`, stopped once its first steps have run.
_START = """
import json, sys, time
import hotloop as hl
from hotloop._model import pacing

def run_some(self, most, original=pacing.Pacer.run_some):
    original(self, most)
    peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
    print(json.dumps([time.time(), 1024 * int(peak.split()[1])]), flush=True)
    sys.exit()

pacing.Pacer.run_some = run_some
hl.train(sys.argv[1], device=sys.argv[2])
"""


def write_table(path: Path, rows: int) -> None:
    """Numbers of seven digits, of which the last column is the target."""
    values = np.random.default_rng(0).normal(size=(min(rows, _ROWS_AT_ONCE), COLUMNS))
    lines = [",".join(f"{value:.7g}" for value in row) + "\n" for row in values.tolist()]
    with path.open("w") as file:
        file.write(",".join(f"x{place}" for place in range(COLUMNS)) + "\n")
        for start in range(0, rows, len(lines)):
            file.writelines(lines[: rows - start])


def start_up(path: Path, device: str, cache: str | None = None) -> tuple[float, int]:
    """Seconds, and the peak of the resident bytes."""
    # The other benchmarks tune malloc, which would change the memory.
    environment = {name: value for name, value in os.environ.items() if "MALLOC" not in name}
    environment |= {"HOTLOOP_CACHE_DIR": cache} if cache else {}
    began, command = time.time(), [sys.executable, "-c", _START, str(path), device]
    done = subprocess.run(command, env=environment, check=True, capture_output=True)
    started, peak = json.JSONDecoder().raw_decode(done.stdout.decode())[0]  # the first thread's
    return started - began, peak


def table(device: str) -> str:
    lines = [
        f"| rows of {COLUMNS} columns | kernel cache | seconds | peak MB | of the float32 array |",
        "| --- | --- | --: | --: | --: |",
    ]
    for rows in (100_000, 300_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            write_table(path := Path(folder, "table.csv"), rows)
            for state in ("empty", "warm"):
                seconds, peak = start_up(path, device, folder)
                figures = f"{seconds:.1f} | {peak / 1e6:,.0f} | {peak / (4 * rows * COLUMNS):.1f}x"
                lines.append(f"| {rows:,} | {state} | {figures} |")
    return "\n".join([*lines, ""])
