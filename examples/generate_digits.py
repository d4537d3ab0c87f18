"""Draw new handwritten digits with a variational autoencoder (Kingma and Welling, 2013).

    python examples/generate_digits.py --out digits.png

The objective is no function of an output and a target, so it goes to `minimize`. The picture has
real digits on the left, what the network makes of them in the middle, and new ones on the right.
"""

import argparse
import time
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import hotloop as hl
from hotloop import nn, optim

SIDE, LATENTS = 8, 4
GRID = 6  # digits on each side of a panel
TRAINING_ROWS = 1500


class Autoencoder(nn.Module):
    def __init__(self) -> None:
        self.encoder = nn.Sequential(nn.Dense(128), nn.SiLU(), nn.Dense(2 * LATENTS))
        self.decoder = nn.Sequential(
            nn.Dense(128), nn.SiLU(), nn.Dense(128), nn.SiLU(), nn.Dense(SIDE**2), nn.Sigmoid()
        )

    def forward(self, x: hl.Tensor) -> Any:
        """The image that is decoded from the likeliest code of `x`."""
        return self.decoder(self.encoder(x)[:, :LATENTS])


def negative_elbo(net: Any, x: Any) -> dict[str, Any]:
    """In nats for each image, up to a constant, if a pixel's noise has a deviation of 0.2."""
    mean, log_variance = np.split(net.encoder(x), 2, axis=1)
    code = mean + np.exp(log_variance / 2) * hl.random.normal_like(mean)
    return {
        "error": np.sum(((net.decoder(code) - x) / 0.2) ** 2, axis=1) / 2,
        "kl": np.sum(mean**2 + np.exp(log_variance) - log_variance - 1, axis=1) / 2,
    }


def panel(images: NDArray[Any]) -> NDArray[Any]:
    """A grid of them, with a margin round each and a wider one round all."""
    tiles = np.pad(images.reshape(GRID, GRID, SIDE, SIDE), [(0, 0), (0, 0), (1, 1), (1, 1)])
    return np.pad(np.block([list(row) for row in tiles]), [(1, 1), (4, 4)])


def main() -> None:
    parser = argparse.ArgumentParser(description="Generate digits with a VAE.")
    parser.add_argument("--out", type=Path, default=Path("digits.png"))
    parser.add_argument("--epochs", type=int, default=300)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()

    with (files("hotloop") / "_data" / "digits.npz").open("rb") as file, np.load(file) as digits:
        pixels = np.random.default_rng(0).permutation(digits["x"]).reshape(-1, SIDE**2) / 16
    x, held_out = pixels[:TRAINING_ROWS], pixels[TRAINING_ROWS:]

    optimizer = optim.Adam(optim.Cosine(5e-3))
    model = hl.Model(Autoencoder(), (SIDE**2,), optimizer=optimizer, device=options.device)
    began = time.perf_counter()
    history = model.minimize(
        negative_elbo, x, epochs=options.epochs, batch_size=50, validation=held_out
    )
    print(f"Trained on {model.device} in {time.perf_counter() - began:.1f} s.")
    print(f"Error on new digits: {history.terms['val_error'][-1]:.1f} nats")
    print(f"KL divergence: {history.terms['val_kl'][-1]:.1f} nats")

    real = held_out[: GRID**2]
    new = model.apply(lambda net: net.decoder(hl.random.normal((GRID**2, LATENTS))))
    ink = np.hstack([panel(real), panel(model.predict(real)), panel(new)])
    Image.fromarray(np.kron(255 * (1 - ink), np.ones((4, 4))).astype(np.uint8)).save(options.out)
    print(f"Wrote {options.out}.")


if __name__ == "__main__":
    main()
