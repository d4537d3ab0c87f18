"""Predict ratings from two embeddings: one for each viewer, and one for each film.

    python examples/recommend_films.py --out films.png

The ratings are made up, from tastes and genres that the network is never told. The picture shows
each film's learned embedding, along the two directions in which those differ most. The colours are
the genres.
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

VIEWERS, FILMS, RATINGS, HELD_OUT = 2000, 500, 200_000, 20_000
NOISE = 0.5
# Each genre's colour, and how tense, funny and romantic its films are.
GENRES = {
    "action": ("#d55e00", (1.2, 0.3, -0.8)),
    "horror": ("#333333", (1.0, -1.3, -0.4)),
    "drama": ("#0072b2", (-0.6, -1.1, 0.3)),
    "romance": ("#cc79a7", (-1.1, 0.3, 1.0)),
    "comedy": ("#009e73", (-0.2, 1.5, -0.1)),
}
GENRE_OF_FILM = np.arange(FILMS) % len(GENRES)
WIDTH, HEIGHT = 1200, 800
Array = NDArray[Any]


class Recommender(nn.Module):
    def __init__(self) -> None:
        self.viewers = nn.Embedding(VIEWERS, 8, init=nn.init.Normal(0.1))
        self.films = nn.Embedding(FILMS, 8, init=nn.init.Normal(0.1))
        self.bias = nn.Parameter(3.0)

    def forward(self, viewer: hl.Tensor, film: hl.Tensor) -> Any:
        return self.bias + np.sum(self.viewers(viewer) * self.films(film), axis=1)


def make_ratings() -> tuple[Array, Array, Array]:
    """Who rated what, and how. No viewer rates a film twice."""
    generator = np.random.default_rng(0)
    traits = np.array([traits for _, traits in GENRES.values()])[GENRE_OF_FILM]
    traits += generator.normal(0, 0.2, traits.shape)
    tastes = generator.normal(0, 0.6, (VIEWERS, 3))
    viewer, film = np.divmod(generator.choice(VIEWERS * FILMS, RATINGS, replace=False), FILMS)
    stars = 3 + np.sum(tastes[viewer] * traits[film], axis=1) + generator.normal(0, NOISE, RATINGS)
    return viewer, film, stars


def draw(embeddings: Array) -> Image.Image:
    points = np.linalg.svd(embeddings - embeddings.mean(axis=0), full_matrices=False).U[:, :2]
    points = (0.1 + 0.8 * (points - points.min(axis=0)) / np.ptp(points, axis=0)) * (WIDTH, HEIGHT)
    picture = Image.new("RGB", (WIDTH, HEIGHT), "white")
    pen = ImageDraw.Draw(picture)
    for index, (genre, (colour, _)) in enumerate(GENRES.items()):
        films = points[index == GENRE_OF_FILM]
        for point in films:
            pen.circle(tuple(point), 5, colour)
        above = films[:, 0].mean(), films[:, 1].min() - 15
        pen.text(above, genre, colour, anchor="ms", font_size=32)
    return picture.reduce(2)  # which smooths the edges


def main() -> None:
    parser = argparse.ArgumentParser(description="Recommend films with two embeddings.")
    parser.add_argument("--out", type=Path, default=Path("films.png"))
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()

    viewer, film, stars = make_ratings()
    old, new = slice(HELD_OUT, None), slice(HELD_OUT)
    model = hl.Model(
        Recommender(),
        input_shape=[(), ()],  # two inputs, each with one id in a row
        optimizer=optim.Adam(optim.Cosine(1e-2), weight_decay=5e-5, decay_biases=False),
        device=options.device,
    )
    began = time.perf_counter()
    model.fit((viewer[old], film[old]), stars[old], epochs=options.epochs, batch_size=512)
    print(f"Trained on {model.device} in {time.perf_counter() - began:.1f} s.")

    rmse = model.evaluate((viewer[new], film[new]), stars[new])["rmse"]
    print(
        f"RMSE of new ratings: {rmse:.3f} (the noise is {NOISE}, and all vary by {stars.std():.2f})"
    )
    unseen = np.setdiff1d(np.arange(FILMS), film[viewer == 0])
    best = unseen[np.argsort(-model.predict((np.zeros_like(unseen), unseen)))[:5]]
    print("For viewer 0:", ", ".join(f"{i} ({list(GENRES)[GENRE_OF_FILM[i]]})" for i in best))
    draw(model.weights()["films.weight"]).save(options.out)
    print(f"Wrote {options.out}.")


if __name__ == "__main__":
    main()
