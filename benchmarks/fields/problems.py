"""What is timed: two grids, and two equations."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from benchmarks.networks import mlp
from benchmarks.workloads import Array, Workload, for_device

LEVELS, FEATURES, BASE_RESOLUTION = 16, 2, 16
VISCOSITY = 0.01 / math.pi
OMEGA = 30
_RADIUS = 0.5  # of the sphere whose distance `eikonal` is told


@dataclass(unsafe_hash=True)
class Grid:
    """`levels` has each one's scale, resolution and entries.

    They are computed beforehand, since NumPy's scalars would break a graph of `torch.compile`.
    """

    dimensions: int
    table_size: int
    growth: float

    def __post_init__(self) -> None:
        scales = (BASE_RESOLUTION * self.growth ** np.arange(LEVELS) - 1).astype(np.float32)
        sides = [math.ceil(scale) + 1 for scale in scales]
        counts = [min(math.ceil(side**self.dimensions / 8) * 8, self.table_size) for side in sides]
        self.levels = list(zip(scales.tolist(), sides, counts, strict=True))


class Adam(NamedTuple):
    rate: float = 1e-3
    betas: tuple[float, float] = 0.9, 0.999
    eps: float = 1e-8


@dataclass(frozen=True)
class Field(Workload):
    """`network` is the MLP alone, and `loss` is "mse", "burgers" or "eikonal"."""

    runners: ClassVar[str] = "benchmarks.fields"
    grid: Grid | None = None

    @property
    def adam(self) -> Adam:
        return Adam(1e-2, (0.9, 0.99), 1e-15) if self.grid else Adam()

    @property
    def batches(self) -> int:
        return 4

    @property
    def side_rows(self) -> int:
        """Those of an equation that have values."""
        return self.batch_size // 8

    def arrays(self) -> list[Array]:
        """(batches, rows, width) each: points and values, after an equation's own points."""
        generator = np.random.default_rng(0)

        def uniform(rows: int, width: int) -> Array:
            return generator.random((self.batches, rows, width), np.float32)

        if self.grid:
            widths = self.grid.dimensions, self.network.outputs
            return [uniform(self.batch_size, width) for width in widths]
        width = self.network.input_shape[0]
        inside, drawn = (2 * uniform(n, width) - 1 for n in (self.batch_size, self.side_rows))
        if self.loss == "eikonal":
            return [inside, drawn, distance(drawn)]
        inside[..., 1] = abs(inside[..., 1])
        return [inside, *boundary(drawn)]

    def initial_weights(self) -> dict[str, Array]:
        """The MLP's, and a grid's as "table"."""
        weights = super().initial_weights()
        if self.grid:
            shape = sum(entries for *_, entries in self.grid.levels), FEATURES
            weights["table"] = (np.random.default_rng(0).random(shape, np.float32) - 0.5) * 2e-4
        for name, weight in weights.items():
            if self.loss == "eikonal" and weight.ndim == 2 and name != "0.weight":
                weight *= 6**0.5 / OMEGA  # as a SIREN's
        return weights


def distance(points: Any) -> Any:
    return np.sqrt((points**2).sum(axis=-1, keepdims=True)) - _RADIUS


def boundary(drawn: Any) -> tuple[Any, Any]:
    """Burgers' start and walls, and its values there, from points in [-1, 1]^2."""
    x, t = drawn[..., :1], drawn[..., 1:]
    points = np.concatenate([np.where(t < 0, x, np.sign(x)), np.maximum(t, 0)], axis=-1)
    return points, np.where(t < 0, -np.sin(math.pi * x), 0)


_PHOTO = Field("photo", mlp(32, 64, 64, 3), "mse", 2**18, "bfloat16", grid=Grid(2, 2**15, 1.5))
_BURGERS = Field("burgers", mlp(2, 64, 64, 64, 64, 1), "burgers", 8192, "tf32")
_FIELDS = [
    _PHOTO,
    Field("volume", mlp(32, 64, 64, 1), "mse", 2**18, "bfloat16", grid=Grid(3, 2**19, 1.3819)),
    _BURGERS,
    replace(_BURGERS, name="burgers-float32", precision="float32", gpu_only=True),
    Field("eikonal", mlp(3, 128, 128, 128, 1), "eikonal", 65_536, "tf32"),
]


def fields(device: str) -> dict[str, Field]:
    return for_device(_FIELDS, device)
