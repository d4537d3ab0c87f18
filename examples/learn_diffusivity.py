"""An inverse problem: learn a rod's diffusivity from a few noisy readings of its temperature.

    python examples/learn_diffusivity.py --out diffusivity.png

The network is the temperature, and the coefficient of u_t = D u_xx is one more weight. The picture
shows the readings at three times, and the temperature that was learned.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

import hotloop as hl
from hotloop import nn, optim

DIFFUSIVITY = 0.07
TIMES = {0.0: "#d55e00", 0.3: "#009e73", 1.0: "#0072b2"}
WIDTH, HEIGHT = 1600, 800
Array = NDArray[np.float64]


class Rod(nn.Module):
    def __init__(self) -> None:
        hidden = [nn.Dense(32, init="glorot"), nn.Tanh()]
        self.body = nn.Sequential(*hidden * 3, nn.Dense(1))
        self.log_diffusivity = nn.Parameter(np.log(0.3))

    def forward(self, p: hl.Tensor) -> Any:
        """Its ends are held at zero."""
        x = p[:, :1]
        return 4 * x * (1 - x) * self.body(4 * p - 2)


def readings(count: int) -> tuple[Array, Array]:
    """Places and times, and the temperatures there."""
    generator = np.random.default_rng(0)
    x, t = generator.random((count, 1)), generator.choice(list(TIMES), (count, 1))
    waves = np.pi * np.array([1, 3])
    modes = [1, 0.5] * np.sin(waves * x) * np.exp(-DIFFUSIVITY * waves**2 * t)
    return np.hstack([x, t]), modes.sum(axis=1, keepdims=True) + generator.normal(0, 0.02, x.shape)


def objective(rod: Rod, places: hl.Tensor, temperatures: hl.Tensor) -> dict[str, Any]:
    p = hl.random.uniform((512, 2))
    du = hl.grad(rod(p), p)
    u_t, u_xx = du[:, 1:], hl.grad(du[:, :1], p)[:, :1]
    return {
        "readings": (rod(places) - temperatures) ** 2,
        "equation": 0.1 * (u_t - np.exp(rod.log_diffusivity) * u_xx) ** 2,
    }


def draw(model: hl.Model, places: Array, temperatures: Array) -> Image.Image:
    def pixels(x: Array, u: Array) -> list[tuple[float, float]]:
        return list(zip(x * WIDTH, (1.2 - u[:, 0]) / 1.3 * HEIGHT, strict=True))

    picture, line = Image.new("RGB", (WIDTH, HEIGHT), "white"), np.linspace(0, 1, 300)
    pen = ImageDraw.Draw(picture)
    for t, colour in TIMES.items():
        learned = model.predict(np.stack([line, np.full_like(line, t)], axis=1))
        pen.line(pixels(line, learned), colour, width=5, joint="curve")
        for point in pixels(places[places[:, 1] == t, 0], temperatures[places[:, 1] == t]):
            pen.circle(point, 7, colour)
    return picture.reduce(2)  # which smooths the edges


def main() -> None:
    parser = argparse.ArgumentParser(description="Learn a coefficient of an equation.")
    parser.add_argument("--out", type=Path, default=Path("diffusivity.png"))
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()

    model = hl.Model(Rod(), 2, optimizer=optim.Adam(optim.Cosine(1e-2)), device=options.device)
    data, began = readings(120), time.perf_counter()
    model.minimize(objective, *data, epochs=options.steps, batch_size=120)
    print(f"Trained on {model.device} in {time.perf_counter() - began:.1f} s.")
    learned = np.exp(model.weights()["log_diffusivity"])
    print(f"Learned diffusivity: {learned:.4f} for a true one of {DIFFUSIVITY}")
    draw(model, *data).save(options.out)
    print(f"Wrote {options.out}.")


if __name__ == "__main__":
    main()
