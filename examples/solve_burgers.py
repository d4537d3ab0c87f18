"""Solve Burgers' equation with a physics-informed network, by Adam and then L-BFGS.

    python examples/solve_burgers.py --out burgers.png

u_t + u u_x = nu u_xx on [-1, 1] x [0, 1], from u = -sin(pi x), with u = 0 at the walls, as in
Raissi, Perdikaris and Karniadakis (2019). The picture has time to the right. The solution is
above, and its error, a hundred times enlarged, below.
"""

import argparse
import functools
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import hotloop as hl
from hotloop import nn, optim

VISCOSITY = 0.01 / np.pi
CONDITIONS = 4  # how much more they weigh than the equation
Array = NDArray[np.float64]


def burgers(u: Any, points: int) -> dict[str, Any]:
    p = hl.random.uniform((points, 2), low=(-1, 0), high=(1, 1))
    value = u(p)
    du = hl.grad(value, p)
    u_x, u_t, u_xx = du[:, :1], du[:, 1:], hl.grad(du[:, :1], p)[:, :1]
    start = hl.random.uniform((points // 16, 2), low=(-1, 0), high=(1, 0))
    edge = hl.random.uniform((points // 16, 2), low=(-1, 0), high=(1, 1))
    walls = np.where([True, False], np.sign(edge), edge)
    return {
        "equation": (u_t + value * u_x - VISCOSITY * u_xx) ** 2,
        "start": CONDITIONS * (u(start) + np.sin(np.pi * start[:, :1])) ** 2,
        "walls": CONDITIONS * u(walls) ** 2,
    }


def exact(x: Array, t: Array) -> Array:
    """By the Cole-Hopf transformation, with Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(100)
    y = np.pi * (x[..., None] - np.sqrt(4 * VISCOSITY * t[..., None]) * nodes)
    terms = weights * np.exp(-np.cos(y) / (2 * np.pi * VISCOSITY))
    return np.asarray(-(terms * np.sin(y)).sum(axis=-1) / terms.sum(axis=-1))


def compared(model: hl.Model) -> tuple[Array, Array]:
    """The network's solution and the exact one, by x and t."""
    x, t = np.meshgrid(np.linspace(-1, 1, 256), np.arange(100) / 100, indexing="ij")
    return model.predict(np.stack([x.ravel(), t.ravel()], axis=1)).reshape(x.shape), exact(x, t)


def draw(found: Array, true: Array) -> Image.Image:
    """From blue at -1, through white, to red at 1."""
    values = np.concatenate([found[::-1], 100 * (found - true)[::-1]])
    channels = [
        np.interp(values, [-1, 0, 1], c) for c in ([0, 255, 213], [114, 255, 94], [178, 255, 0])
    ]
    picture = Image.fromarray(np.stack(channels, axis=-1).astype(np.uint8))
    return picture.resize((800, 400), Image.Resampling.BILINEAR)


def main() -> None:
    parser = argparse.ArgumentParser(description="Solve Burgers' equation.")
    parser.add_argument("--out", type=Path, default=Path("burgers.png"))
    parser.add_argument("--points", type=int, default=8192)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--adam-steps", type=int, default=14_000)
    parser.add_argument("--lbfgs-steps", type=int, default=1000)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()

    hidden = [nn.Dense(options.width, init="glorot"), nn.Tanh()]
    model = hl.Model([*hidden * 4, nn.Dense(1, init="glorot")], 2, device=options.device)
    for optimizer, steps, points in (
        (optim.Adam(optim.Cosine(1e-2), betas=(0.95, 0.99)), options.adam_steps, options.points),
        (optim.LBFGS(), options.lbfgs_steps, 8 * options.points),  # it keeps the same points
    ):
        began, model.optimizer = time.perf_counter(), optimizer
        model.minimize(functools.partial(burgers, points=points), steps=steps)
        seconds, (found, true) = time.perf_counter() - began, compared(model)
        error = np.linalg.norm(found - true) / np.linalg.norm(true)
        print(f"Error after {type(optimizer).__name__}: {error:.2e} in {seconds:.1f} s")
    draw(found, true).save(options.out)
    print(f"Wrote {options.out}.")


if __name__ == "__main__":
    main()
