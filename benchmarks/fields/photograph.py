"""`photo` on a real picture: how well it fits, and how fast it then predicts."""

import statistics
import time
from pathlib import Path

import numpy as np
from PIL import Image

import hotloop as hl
from benchmarks.fields.problems import fields
from benchmarks.fields.with_hotloop import build_model
from benchmarks.timing import INFERENCE_BATCHES, INFERENCE_CALLS
from benchmarks.workloads import Array


def summary(device: str, picture: Path, steps: int = 1000, seeds: int = 16) -> str:
    """At a constant rate the error swings from step to step, so one seed says little."""
    with Image.open(picture) as file:
        pixels = np.asarray(file.convert("RGB"), np.float32) / 255
    height, width, _ = pixels.shape
    x = (np.indices((height, width), np.float32).reshape(2, -1).T[:, ::-1] + 0.5) / (width, height)
    y, field = pixels.reshape(-1, 3), fields(device)["photo"]
    rows, ratios = min(len(x), field.batch_size), []
    for seed in range(seeds):
        model = build_model(field, device, "auto", seed)
        model.fit(x, y, epochs=max(1, steps * rows // len(x)), batch_size=rows, progress=False)
        ratios.append(-10 * np.log10(np.mean(np.square(model.predict(x) - y, dtype=np.float64))))
    seconds = _batch_seconds(model, np.resize(x, (field.batch_size, 2)).astype(np.float32))
    return (
        f"`photo` on {picture.name}: {np.mean(ratios):.1f} dB after {steps:,} steps, from "
        f"{min(ratios):.1f} to {max(ratios):.1f} over {seeds} seeds. It then predicts a batch "
        f"among many in {1e6 * seconds:,.1f} microseconds.\n"
    )


def _batch_seconds(model: hl.Model, batch: Array) -> float:
    """On shuffled pixels that are already on the device."""
    import torch

    shuffled = torch.from_numpy(np.random.default_rng(0).permutation(batch)).to(model.device)

    def seconds(batches: int) -> float:
        x, times = shuffled.repeat(batches, 1), []
        out = x.new_empty(len(x), 3)
        for _ in range(INFERENCE_CALLS):
            began = time.perf_counter()
            model.predict(x, out=out if out.is_cuda else out.numpy())
            out[0, 0].item()  # waits for it
            times.append(time.perf_counter() - began)
        return statistics.median(times)

    few, many = INFERENCE_BATCHES
    return (seconds(many) - seconds(few)) / (many - few)
