"""The networks that are timed. All use ReLU, biases and Adam."""

import itertools
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

SWEEP_RATES = tuple(np.geomspace(1e-4, 3e-3, 16).tolist())
SWEEP_SEEDS = range(16)
UNROLLED_STEPS = 10


@dataclass(frozen=True)
class Workload:
    name: str
    widths: tuple[int, ...]
    loss: str
    batch_size: int
    precision: str
    task: Literal["training", "sweep", "inference"] = "training"
    gpu_only: bool = False

    @property
    def layers(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise(self.widths))

    @property
    def members(self) -> int:
        return len(SWEEP_RATES) * len(SWEEP_SEEDS) if self.task == "sweep" else 1

    @property
    def is_held_out(self) -> bool:
        return any(self.name == workload.name for workload in _HELD_OUT)

    @property
    def flops(self) -> int:
        """Of a step. Training has three products a layer, but no input gradient for the first."""
        sizes = [inputs * outputs for inputs, outputs in self.layers]
        products = sum(sizes) if self.task == "inference" else 3 * sum(sizes) - sizes[0]
        return 2 * self.members * self.batch_size * products

    @property
    def least_bytes(self) -> int:
        """What a step must move through memory, if the weights stay in a cache: its batch."""
        has_labels = self.loss == "cross_entropy" and self.task != "inference"
        return 4 * self.batch_size * (self.widths[0] + (1 if has_labels else self.widths[-1]))

    @property
    def batches(self) -> int:
        """In the data set. An unrolled loop with steps left over takes twice as long to compile."""
        count = max(4, min(100, 15_000_000_000 // self.flops))
        return count if count < UNROLLED_STEPS else count - count % UNROLLED_STEPS

    def data(self) -> tuple[Array, Array]:
        generator, rows = np.random.default_rng(0), self.batches * self.batch_size
        x = generator.standard_normal((rows, self.widths[0]), np.float32)
        if self.loss == "cross_entropy":
            return x, generator.integers(self.widths[-1], size=rows)
        return x, generator.standard_normal((rows, self.widths[-1]), np.float32)

    def initial_weights(self) -> list[list[Array]]:
        """A weight and a bias for each layer. In a sweep, their first axis is the member."""
        generator = np.random.default_rng(0)
        stack = (self.members,) if self.task == "sweep" else ()
        return [
            [
                (generator.uniform(-1, 1, stack + shape) / inputs**0.5).astype(np.float32)
                for shape in ((inputs, outputs), (outputs,))
            ]
            for inputs, outputs in self.layers
        ]


def member_rates() -> Array:
    return np.repeat(SWEEP_RATES, len(SWEEP_SEEDS)).astype(np.float32)


_TINY = Workload("tiny", (16, 64, 64, 1), "mse", 64, "tf32")
_FIELD = Workload("field", (32, 64, 64, 64, 64, 3), "mse", 262_144, "bfloat16")
_TUNED_FOR = [
    _TINY,
    replace(_TINY, name="sweep", task="sweep"),
    Workload("mlp", (784, 256, 128, 10), "cross_entropy", 128, "tf32"),
    _FIELD,
    Workload("field128", (32, 128, 128, 128, 128, 3), "mse", 262_144, "bfloat16", gpu_only=True),
    Workload("odd", (37, 100, 50, 7), "cross_entropy", 50, "tf32"),
    Workload("wide", (512, 1024, 1024, 100), "cross_entropy", 512, "tf32"),
    replace(_FIELD, name="inference", task="inference", gpu_only=True),
]
# Chosen before any timing. A shape that the planner is tuned for belongs in the list above.
_HELD_OUT = [
    Workload("linear", (203, 11), "cross_entropy", 1_000, "tf32"),
    Workload("shallow", (57, 299, 5), "cross_entropy", 300, "bfloat16"),
    Workload("table", (13, 45, 21, 1), "mse", 50, "tf32"),
    Workload("points", (5, 51, 93, 51, 7), "mse", 100_000, "bfloat16"),
    Workload("taper", (187, 251, 131, 67, 35, 19), "cross_entropy", 6_000, "bfloat16"),
    Workload("deep", (23, 75, 75, 75, 75, 75, 75, 75, 9), "mse", 2_500, "tf32"),
]
_LARGEST_CPU_BATCH = 16_384


def workloads(device: str) -> dict[str, Workload]:
    if device == "cuda":
        return {workload.name: workload for workload in _TUNED_FOR + _HELD_OUT}
    return {
        w.name: replace(w, precision="float32", batch_size=min(w.batch_size, _LARGEST_CPU_BATCH))
        for w in _TUNED_FOR + _HELD_OUT
        if not w.gpu_only
    }
