"""What is timed: a network with its loss, optimizer, batch and data."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from benchmarks import networks
from benchmarks.layers import Activation, BatchNorm, Conv, GroupNorm, LayerNorm, Placed, walk
from benchmarks.networks import Network, mlp

Array = NDArray[Any]
W = TypeVar("W", bound="Workload")

SWEEP_RATES = tuple(np.geomspace(1e-4, 3e-3, 16).tolist())
SWEEP_SEEDS = range(16)
UNROLLED_STEPS = 10
LOSSES = ("mse", "cross_entropy", "binary_cross_entropy", "huber", "quantile")
OPTIMIZERS = ("adam", "adamw", "sgd")
QUANTILE, MOMENTUM, WEIGHT_DECAY = 0.9, 0.9, 0.01  # of "quantile", "sgd" and "adamw"


@dataclass(frozen=True)
class Workload:
    runners: ClassVar[str] = "benchmarks"  # the package that has a `with_<library>` module for it

    name: str
    network: Network
    loss: str
    batch_size: int
    precision: str
    task: Literal["training", "sweep", "inference"] = "training"
    gpu_only: bool = False
    largest_cpu_batch: int = 16_384
    least_batches: int = 4
    optimizer: str = "adam"

    @property
    def layers(self) -> list[Placed]:
        return list(walk(self.network.sequence))

    @property
    def is_convolutional(self) -> bool:
        return any(isinstance(placed.layer, Conv) for placed in self.layers)

    @property
    def parameter_count(self) -> int:
        shapes = (shape for placed in self.layers for shape in placed.parameter_shapes.values())
        return sum(map(math.prod, shapes))

    @property
    def members(self) -> int:
        return len(SWEEP_RATES) * len(SWEEP_SEEDS) if self.task == "sweep" else 1

    @property
    def is_held_out(self) -> bool:
        return any(self.name == workload.name for workload in _HELD_OUT)

    @property
    def has_other_formulas(self) -> bool:
        has_some = any(isinstance(layer, Activation) for layer in self.network.layers)
        return has_some and not self.is_convolutional

    @property
    def flops(self) -> int:
        """Of a step. A trained layer has three matmuls, but the first has no input gradient."""
        sizes = {each: each.fan_in * math.prod(each.output_shape) for each in self.layers}
        trained = [size for each, size in sizes.items() if size and not each.is_frozen]
        multiplies = sum(sizes.values())
        multiplies += 0 if self.task == "inference" else 2 * sum(trained) - trained[0]
        return 2 * self.members * self.batch_size * multiplies

    @property
    def least_bytes(self) -> int:
        """What a step must move through memory, if the weights stay in a cache: its batch."""
        has_labels = self.loss == "cross_entropy" and self.task != "inference"
        targets = math.prod(self.network.label_shape) if has_labels else self.network.outputs
        return 4 * self.batch_size * (math.prod(self.network.input_shape) + targets)

    @property
    def rough_peak_bytes(self) -> int:
        """Every layer's output, and each parameter with its gradient and Adam state, in float32."""
        outputs = sum(math.prod(placed.output_shape) for placed in self.layers)
        return 4 * self.members * (self.batch_size * outputs + 4 * self.parameter_count)

    @property
    def batches(self) -> int:
        """In the data set. An unrolled loop with steps left over takes twice as long to compile."""
        count = max(self.least_batches, min(100, 15_000_000_000 // self.flops))
        return count if count < UNROLLED_STEPS else count - count % UNROLLED_STEPS

    def data(self) -> tuple[Array, Array]:
        generator, rows = np.random.default_rng(0), self.batches * self.batch_size
        x = generator.standard_normal((rows, *self.network.input_shape), np.float32)
        if self.loss == "cross_entropy":
            return x, generator.integers(
                self.network.outputs, size=(rows, *self.network.label_shape)
            )
        y = generator.standard_normal((rows, self.network.outputs), np.float32)
        return x, (y > 0).astype(np.float32) if self.loss == "binary_cross_entropy" else y

    def initial_weights(self) -> dict[str, Array]:
        """As PyTorch names, shapes and draws them. In a sweep, their first axis is the member."""
        generator = np.random.default_rng(0)
        stack = (self.members,) if self.task == "sweep" else ()
        weights = {}
        for placed in self.layers:
            for kind, shape in placed.parameter_shapes.items():
                if isinstance(placed.layer, BatchNorm | GroupNorm | LayerNorm):
                    array = np.full(stack + shape, kind == "weight", np.float32)
                else:
                    array = generator.random(stack + shape, np.float32)
                    array = (2 * array - 1) / placed.fan_in**0.5
                weights[f"{placed.name}.{kind}"] = array
        return weights


def member_rates() -> Array:
    return np.repeat(SWEEP_RATES, len(SWEEP_SEEDS)).astype(np.float32)


_TINY = Workload("tiny", mlp(16, 64, 64, 1), "mse", 64, "tf32")
_FIELD = Workload("field", mlp(32, 64, 64, 64, 64, 3), "mse", 262_144, "bfloat16")


def _with(workload: Workload, activation: str, loss: str = "mse") -> Workload:
    network = networks.with_activation(workload.network, activation)
    return replace(workload, name=f"{workload.name}-{activation}", network=network, loss=loss)


_TUNED_FOR = [
    _TINY,
    replace(_TINY, name="sweep", task="sweep"),
    Workload("mlp", mlp(784, 256, 128, 10), "cross_entropy", 128, "tf32"),
    _FIELD,
    Workload("field128", mlp(32, 128, 128, 128, 128, 3), "mse", 262_144, "bfloat16", gpu_only=True),
    Workload("odd", mlp(37, 100, 50, 7), "cross_entropy", 50, "tf32"),
    Workload("wide", mlp(512, 1024, 1024, 100), "cross_entropy", 512, "tf32"),
    *(_with(each, name) for each in (_TINY, _FIELD) for name in ("tanh", "silu", "gelu")),
    _with(_FIELD, "snake", "quantile"),
    replace(_FIELD, name="inference", task="inference", gpu_only=True),
    Workload("lenet", networks.LENET, "cross_entropy", 128, "tf32"),
    Workload("cifar", networks.CIFAR, "cross_entropy", 100, "tf32"),
    Workload("vgg", networks.VGG, "cross_entropy", 512, "bfloat16", largest_cpu_batch=64),
    Workload("resnet9", networks.RESNET9, "cross_entropy", 512, "bfloat16", gpu_only=True),
    Workload(
        "speedrun",
        networks.SPEEDRUN,
        "cross_entropy",
        1536,
        "float16",
        gpu_only=True,
        optimizer="sgd",
    ),
    Workload("vgg16", networks.VGG16, "cross_entropy", 32, "bfloat16", gpu_only=True),
    Workload("resnet18", networks.RESNET18, "cross_entropy", 64, "bfloat16", gpu_only=True),
    Workload("unet", networks.UNET, "cross_entropy", 32, "bfloat16", gpu_only=True),
    Workload("mobile", networks.MOBILE, "cross_entropy", 128, "bfloat16", largest_cpu_batch=16),
    Workload(
        "groupnorm", networks.GROUP_NORMED, "cross_entropy", 128, "bfloat16", largest_cpu_batch=32
    ),
    Workload("vgg-tf32", networks.VGG, "cross_entropy", 512, "tf32", gpu_only=True),
]
# Chosen before any timing. A shape that the planner is tuned for belongs in the list above.
_HELD_OUT = [
    Workload("linear", mlp(203, 11), "cross_entropy", 1_000, "tf32"),
    Workload("shallow", mlp(57, 299, 5), "cross_entropy", 300, "bfloat16"),
    Workload("table", mlp(13, 45, 21, 1), "mse", 50, "tf32"),
    Workload("points", mlp(5, 51, 93, 51, 7), "mse", 100_000, "bfloat16"),
    Workload("taper", mlp(187, 251, 131, 67, 35, 19), "cross_entropy", 6_000, "bfloat16"),
    Workload("deep", mlp(23, 75, 75, 75, 75, 75, 75, 75, 9), "mse", 2_500, "tf32"),
    Workload("speech", networks.SPEECH, "cross_entropy", 48, "tf32"),
    Workload("strided", networks.STRIDED, "cross_entropy", 96, "bfloat16"),
]


def workloads(device: str) -> dict[str, Workload]:
    return for_device(_TUNED_FOR + _HELD_OUT, device)


def for_device(some: list[W], device: str) -> dict[str, W]:
    if device == "cuda":
        return {workload.name: workload for workload in some}
    return {w.name: _on_cpu(w) for w in some if not w.gpu_only}


def _on_cpu(workload: W) -> W:
    return replace(
        workload,
        precision="float32",
        batch_size=min(workload.batch_size, workload.largest_cpu_batch),
        # No run is shorter than an epoch, and one of these steps can take half a second.
        least_batches=2 if workload.is_convolutional else workload.least_batches,
    )
