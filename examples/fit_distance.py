"""Fit a signed distance function to points on a surface, with the eikonal term.

    python examples/fit_distance.py --out distance.png

A SIREN is told only the points of a torus and their normals. That its gradient has length 1
everywhere makes it a distance. The picture is rendered by sphere tracing, and lit by that gradient.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import hotloop as hl
from hotloop import nn, optim

RING, TUBE = 0.55, 0.22
SIDE = 400
Array = NDArray[np.float64]


class Distance(nn.Module):
    """It starts as a bowl, or else other surfaces would appear far from the points."""

    def __init__(self) -> None:
        hidden = [nn.Dense(64, init="siren"), nn.Sine()]
        self.siren = nn.Sequential(*hidden * 3, nn.Dense(1, init="siren"))

    def forward(self, p: hl.Tensor) -> Any:
        slowed = p / 10  # a smooth shape needs no short waves
        return (p**2).sum(axis=1, keepdims=True) / 2 + self.siren(slowed)


def surface(count: int) -> tuple[Array, Array]:
    """Points, and their normals."""
    around, across = np.random.default_rng(0).uniform(0, 2 * np.pi, (2, count, 1))
    outwards = np.hstack([np.cos(around), np.sin(around), 0 * around])
    normals = np.cos(across) * outwards + np.sin(across) * [0, 0, 1]
    return RING * outwards + TUBE * normals, normals


def true_distance(p: Array) -> Array:
    return np.asarray(np.hypot(np.hypot(p[:, 0], p[:, 1]) - RING, p[:, 2]) - TUBE)


def objective(distance: Any, points: hl.Tensor, normals: hl.Tensor) -> dict[str, Any]:
    value, anywhere = distance(points), hl.random.uniform((2048, 3), low=-1)
    slope = np.linalg.norm(hl.grad(distance(anywhere), anywhere), axis=1)
    return {
        "surface": abs(value),
        "normals": (hl.grad(value, points) - normals) ** 2,
        "eikonal": 0.1 * (slope - 1) ** 2,
    }


def render(model: hl.Model) -> Image.Image:
    right, up, ahead = np.array([[1, 0, 0], [0, 0.6, 0.8], [0, 0.8, -0.6]])
    down, across = np.mgrid[-0.85 : 0.85 : SIDE * 1j, -0.85 : 0.85 : SIDE * 1j].reshape(2, -1, 1)
    p = across * right - down * up - 0.8 * ahead
    for _ in range(40):
        p = np.where(p @ ahead[:, None] < 0.8, p + model.predict(p) * ahead, p)
    normals = model.apply(lambda distance, p: hl.grad(distance(p), p), p)
    light = 0.25 + 0.75 * np.clip(normals @ [[-0.48], [-0.36], [0.8]], 0, 1)
    colours = np.where(abs(model.predict(p)) < 0.004, light * [110, 180, 255], 255)
    return Image.fromarray(colours.reshape(SIDE, SIDE, 3).astype(np.uint8))


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit a signed distance function.")
    parser.add_argument("--out", type=Path, default=Path("distance.png"))
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()

    optimizer = optim.Adam(optim.Cosine(3e-4))
    model = hl.Model(Distance(), 3, optimizer=optimizer, device=options.device)
    began = time.perf_counter()
    model.minimize(objective, *surface(20_480), epochs=options.epochs, batch_size=1024)
    print(f"Trained on {model.device} in {time.perf_counter() - began:.1f} s.")
    p = np.random.default_rng(1).uniform(-0.9, 0.9, (10_000, 3))
    print(
        f"Mean error of the distance: {abs(model.predict(p)[:, 0] - true_distance(p)).mean():.4f}"
    )
    render(model).save(options.out)
    print(f"Wrote {options.out}.")


if __name__ == "__main__":
    main()
