"""Predict an interval that holds nine targets in ten, by quantile regression.

    python examples/predict_quantiles.py --out quantiles.png

The loss and the metric are plain NumPy, and are compiled into the step with the network. The
picture shows new points, the predicted median, and the band from the 5% to the 95% quantile.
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

QUANTILES = np.array([0.05, 0.5, 0.95])
WIDTH, HEIGHT = 1600, 800
Array = NDArray[np.float64]


def make_data(rows: int, seed: int) -> tuple[Array, Array]:
    """A wave, with noise that is skewed and grows from left to right."""
    generator = np.random.default_rng(seed)
    x = generator.uniform(-3, 3, (rows, 1))
    return x, np.sin(2 * x) + (0.25 + 0.07 * x) * (generator.gamma(2, size=x.shape) - 2)


def pinball(output: hl.Tensor, y: hl.Tensor) -> Any:
    """It is least where each output is its quantile of `y`."""
    return np.maximum(QUANTILES * (y - output), (1 - QUANTILES) * (output - y))


def coverage(output: hl.Tensor, y: hl.Tensor) -> Any:
    return (output[:, :1] <= y) & (y <= output[:, 2:])


def draw(model: hl.Model, x: Array, y: Array) -> Image.Image:
    def pixels(x: Array, y: Array) -> list[tuple[float, float]]:
        return list(zip((x[:, 0] + 3) / 6 * WIDTH, (3 - y) / 5.2 * HEIGHT, strict=True))

    line = np.linspace(-3, 3, 400)[:, None]
    low, median, high = (pixels(line, each) for each in model.predict(line).T)
    picture = Image.new("RGB", (WIDTH, HEIGHT), "white")
    pen = ImageDraw.Draw(picture)
    pen.polygon(low + high[::-1], "#cfe0f5")
    for point in pixels(x, y[:, 0]):
        pen.circle(point, 3, "#555555")
    pen.line(median, "#1f5fbf", width=6, joint="curve")
    return picture.reduce(2)  # which smooths the edges


def main() -> None:
    parser = argparse.ArgumentParser(description="Predict quantiles with a loss of your own.")
    parser.add_argument("--out", type=Path, default=Path("quantiles.png"))
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()

    model = hl.Model(
        [nn.Dense(64), nn.SiLU(), nn.Dense(64), nn.SiLU(), nn.Dense(len(QUANTILES))],
        input_shape=(1,),
        loss=pinball,
        metrics={"coverage": coverage},
        optimizer=optim.Adam(optim.Cosine(1e-2)),
        device=options.device,
    )
    began = time.perf_counter()
    model.fit(*make_data(8192, seed=0), epochs=options.epochs, batch_size=128)
    print(f"Trained on {model.device} in {time.perf_counter() - began:.1f} s.")

    x, y = make_data(8192, seed=1)
    print(f"Coverage of new points: {model.evaluate(x, y)['coverage']:.3f}")
    draw(model, x[:1000], y[:1000]).save(options.out)
    print(f"Wrote {options.out}.")


if __name__ == "__main__":
    main()
