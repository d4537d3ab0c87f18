"""Learn 64 rotations at once: from 64 triples of Euler angles to their 64 unit quaternions.

    python examples/learn_quaternions.py

The network is 192-1000-256. Its last layer, `QuatNorm`, scales each run of four outputs to length
1, so every answer is a rotation, however early in the training. For comparison, a linear fit is off
by about 31 degrees.
"""

import argparse
import time

import numpy as np
from numpy.typing import NDArray

import hotloop as hl
from hotloop import nn, optim

ROTATIONS = 64
Array = NDArray[np.float64]


def quaternions(angles: Array) -> Array:
    """(..., 3) of roll, pitch and yaw in radians, to (..., 4) of w, x, y and z."""
    cos_roll, cos_pitch, cos_yaw = np.moveaxis(np.cos(angles / 2), -1, 0)
    sin_roll, sin_pitch, sin_yaw = np.moveaxis(np.sin(angles / 2), -1, 0)
    w = cos_roll * cos_pitch * cos_yaw + sin_roll * sin_pitch * sin_yaw
    x = sin_roll * cos_pitch * cos_yaw - cos_roll * sin_pitch * sin_yaw
    y = cos_roll * sin_pitch * cos_yaw + sin_roll * cos_pitch * sin_yaw
    z = cos_roll * cos_pitch * sin_yaw - sin_roll * sin_pitch * cos_yaw
    return np.stack([w, x, y, z], axis=-1)


def make_data(rows: int, seed: int) -> tuple[Array, Array]:
    """Each angle is within a quarter turn either way."""
    angles = np.random.default_rng(seed).uniform(-np.pi / 2, np.pi / 2, (rows, ROTATIONS, 3))
    return angles.reshape(rows, -1), quaternions(angles).reshape(rows, -1)


def degrees_between(predicted: Array, target: Array) -> Array:
    """The angle of the rotation from one to the other. q and -q are the same rotation."""
    cosines = np.abs(np.sum(predicted.reshape(-1, 4) * target.reshape(-1, 4), axis=1))
    return np.asarray(np.degrees(2 * np.arccos(cosines.clip(max=1))))


def main() -> None:
    parser = argparse.ArgumentParser(description="Learn quaternions from Euler angles.")
    parser.add_argument("--rows", type=int, default=65_536, help="how many to train on")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--lr", type=float, default=1e-2)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()

    model = hl.Model(
        [nn.Dense(1000), nn.SiLU(), nn.Dense(4 * ROTATIONS), nn.QuatNorm()],
        input_shape=(3 * ROTATIONS,),
        loss="sum_of_squares",
        optimizer=optim.AdamW(optim.Cosine(options.lr), weight_decay=0.1),
        device=options.device,
    )
    x, y = make_data(options.rows, seed=0)
    began = time.perf_counter()
    model.fit(x, y, epochs=options.epochs, batch_size=options.batch_size)
    print(f"Trained on {model.device} in {time.perf_counter() - began:.1f} s.")

    x, y = make_data(1024, seed=1)
    predicted = model.predict(x)
    lengths = np.linalg.norm(predicted.reshape(-1, 4), axis=1)
    print(f"Largest distance of a length from 1: {np.abs(lengths - 1).max():.1e}")
    print(f"Mean error on new rotations: {degrees_between(predicted, y).mean():.2f} degrees")


if __name__ == "__main__":
    main()
