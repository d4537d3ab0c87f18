"""Label every pixel of noisy pictures of discs, squares and crosses, with a U-Net.

    python examples/segment_shapes.py --out shapes.png

The colours say nothing of the shapes, so a pixel's class follows only from what lies round it. The
picture has new images at the top, their true masks in the middle, and the network's at the bottom.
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

# Of the background, a disc, a square and a cross.
PALETTE = np.array([[255, 255, 255], [213, 94, 0], [0, 114, 178], [0, 158, 115]], np.uint8)
RADII = 4, 7
SHOWN = 8


def block(channels: int) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(channels, 3, padding=1, bias=False), nn.BatchNorm(), nn.ReLU()),
        *(nn.Conv2d(channels, 3, padding=1, bias=False), nn.BatchNorm(), nn.ReLU()),
    )


class UNet(nn.Module):
    """Ronneberger, Fischer and Brox, 2015. Each width after the first halves the image."""

    def __init__(self, *widths: int) -> None:
        self.down = [block(width) for width in widths]
        self.enlarge = [nn.ConvTranspose2d(width, 2, stride=2) for width in widths[:-1]]
        self.up = [block(width) for width in widths[:-1]]
        self.head = nn.Conv2d(len(PALETTE), 1)

    def forward(self, x: hl.Tensor) -> Any:
        levels = [self.down[0](x / 128 - 1)]
        for down in self.down[1:]:
            levels.append(down(nn.max_pool2d(levels[-1], 2)))
        y = levels.pop()
        for enlarge, up in zip(self.enlarge[::-1], self.up[::-1], strict=True):
            y = up(np.concatenate([levels.pop(), enlarge(y)], axis=1))
        return self.head(y)


def pictures(count: int, side: int, seed: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Images of (3, side, side) and masks of (side, side), both as bytes."""
    generator = np.random.default_rng(seed)
    images = np.broadcast_to(generator.uniform(20, 90, (count, 3, 1, 1)), (count, 3, side, side))
    masks = np.zeros((count, side, side), np.uint8)
    for _ in range(max(1, side**2 // 400)):
        centres = generator.uniform(RADII[0], side - RADII[0], (2, count, 1, 1))
        radii = generator.uniform(*RADII, (count, 1, 1))
        down, across = abs(np.indices((side, side))[:, None] - centres) / radii
        is_square = np.maximum(down, across) < 1
        shapes = (
            np.hypot(down, across) < 1,
            is_square,
            is_square & (np.minimum(down, across) < 0.35),
        )
        kinds = generator.integers(len(shapes), size=(count, 1, 1), dtype=np.uint8)
        is_inside = np.choose(kinds, shapes)
        masks = np.where(is_inside, kinds + 1, masks)
        images = np.where(is_inside[:, None], generator.uniform(110, 230, (count, 3, 1, 1)), images)
    return generator.normal(images, 20).clip(0, 255).astype(np.uint8), masks


def main() -> None:
    parser = argparse.ArgumentParser(description="Segment pictures of shapes with a U-Net.")
    parser.add_argument("--out", type=Path, default=Path("shapes.png"))
    parser.add_argument("--images", type=int, default=2048)
    parser.add_argument("--side", type=int, default=32, help="a multiple of 4")
    parser.add_argument("--width", type=int, default=16, help="the first level's channels")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()

    x, y = pictures(options.images, options.side, seed=0)
    new_x, new_y = pictures(256, options.side, seed=1)
    model = hl.Model(
        UNet(options.width, 2 * options.width, 4 * options.width),
        x.shape[1:],
        loss="cross_entropy",
        optimizer=optim.AdamW(optim.Cosine(1e-2, warmup=20)),
        device=options.device,
    )
    began = time.perf_counter()
    model.fit(x, y, epochs=options.epochs, batch_size=16)
    print(f"Trained on {model.device} in {time.perf_counter() - began:.1f} s.")

    found = model.predict_classes(new_x)
    pairs = ((found == label, new_y == label) for label in range(len(PALETTE)))
    overlap = np.mean([(ours & true).sum() / (ours | true).sum() for ours, true in pairs])
    print(f"Share of new pixels that are right: {model.evaluate(new_x, new_y)['accuracy']:.3f}")
    print(f"Mean intersection over union: {overlap:.3f}")

    rows = new_x[:SHOWN].transpose(0, 2, 3, 1), PALETTE[new_y[:SHOWN]], PALETTE[found[:SHOWN]]
    framed = np.pad(rows, [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], constant_values=200)
    picture = np.vstack([np.hstack(row) for row in framed])
    Image.fromarray(picture.repeat(3, axis=0).repeat(3, axis=1)).save(options.out)
    print(f"Wrote {options.out}.")


if __name__ == "__main__":
    main()
