"""The settings that the search tries, and how long each trains."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hotloop import optim
from hotloop._tables.train.features import Inputs
from hotloop._tables.train.outputs import Outputs

EMBEDDING_WIDTH = 8
MOST_EFFORT = 1000


class Architecture(NamedTuple):
    """Settings that share one share their kernels too."""

    width: int
    depth: int
    bins: int
    activation: str = "relu"
    dropout: float = 0
    input_dropout: float = 0
    is_exponential: bool = False  # if the target is skewed

    def __str__(self) -> str:
        parts = [f"{self.depth} layers of {self.width} with {self.activation}"]
        parts += [f"{self.bins} bins"] * bool(self.bins)
        parts += [f"dropout {self.dropout}"] * bool(self.dropout)
        parts += [f"input dropout {self.input_dropout}"] * bool(self.input_dropout)
        return ", ".join(parts + ["Poisson loss"] * self.is_exponential)


class Setting(NamedTuple):
    """The other rates are multiples of `lr`. A low one for the ramps keeps a network smooth."""

    architecture: Architecture
    epochs: int
    lr: float
    weight_decay: float
    ramp_rate: float
    ramp_decay: float  # as `weight_decay`, at the rate `lr`
    scale_rate: float
    embedding_rate: float
    batch_size: int = 0

    def __str__(self) -> str:
        rates = f"rate {self.lr:.2g}, decay {self.weight_decay:.2g}"
        return f"{self.architecture}, {rates}, {self.epochs:,} epochs"


class Overrides(NamedTuple):
    """What the user has fixed for all settings."""

    epochs: int | None
    batch_size: int | None
    lr: float | None


_ON_CPU = [
    Setting(Architecture(64, 2, 24), 16, 0.024, 0.03, 0.23, 0.12, 4, 1),
    Setting(Architecture(64, 3, 8), 32, 0.01, 0.2, 0.04, 0.8, 2, 1),
    Setting(Architecture(64, 3, 24, "relu", 0.1, 0.1), 32, 0.03, 0.22, 0.07, 0.9, 2, 1),
]
_ON_GPU = _ON_CPU
BINS = {each.architecture.bins for each in (*_ON_CPU, *_ON_GPU)}
_USUAL_ROWS = 20_000  # a longer table gets fewer epochs
_FEWEST_EPOCHS = 4
_BATCH_SIZES = {1500: 32, 4000: 64, 50_000: 128, 200_000: 256, math.inf: 512}  # up to so many rows
_MOST_FLOPS = {"cpu": 4e12, "cuda": 2e14}  # that the default effort may take


def chosen_settings(
    inputs: Inputs, outputs: Outputs, rows: int, device: str, effort: int | None, fixed: Overrides
) -> list[Setting]:
    """By default the device's own, as far as the table's size allows. More are drawn at random."""
    kind = "cuda" if device.startswith("cuda") else "cpu"
    listed = _ON_GPU if kind == "cuda" else _ON_CPU
    is_skewed, width = outputs.floor is not None, len(outputs.baseline)
    drawn = (_drawn(listed, number) for number in range(len(listed), effort or 0))
    settings = [_for_table(each, inputs, is_skewed, rows, fixed) for each in (*listed, *drawn)]
    if effort is None:
        totals = itertools.accumulate(_flops(each, inputs, width, rows) for each in settings)
        effort = max(1, sum(total <= _MOST_FLOPS[kind] for total in totals))
    return settings[:effort]


def _drawn(listed: Sequence[Setting], number: int) -> Setting:
    """Near one of those listed, with its architecture."""
    near = listed[number % len(listed)]
    lr, decay, ramps, scale = np.exp(np.random.default_rng(number).normal(0, [0.5, 1, 1, 0.5]))
    return near._replace(
        lr=float(near.lr * lr),
        weight_decay=float(near.weight_decay * decay),
        ramp_rate=float(near.ramp_rate * ramps),
        scale_rate=float(near.scale_rate * scale),
    )


def _for_table(
    setting: Setting, inputs: Inputs, is_skewed: bool, rows: int, fixed: Overrides
) -> Setting:
    own = setting.architecture
    bins = own.bins if inputs.ramp_count(own.bins) else 0
    epochs = max(_FEWEST_EPOCHS, round(setting.epochs * min(1, _USUAL_ROWS / rows) ** 0.3))
    batch_size = next(size for most, size in _BATCH_SIZES.items() if rows <= most)
    return setting._replace(
        architecture=own._replace(bins=bins, is_exponential=own.is_exponential and is_skewed),
        lr=setting.lr if fixed.lr is None else fixed.lr,
        epochs=fixed.epochs or epochs,
        batch_size=min(fixed.batch_size or batch_size, rows),
    )


def weight_count(setting: Setting, inputs: Inputs, outputs: int) -> int:
    width, depth, bins, *_ = setting.architecture
    first = len(inputs.values) + inputs.ramp_count(bins) + EMBEDDING_WIDTH * len(inputs.ids)
    return width * (first + (depth - 1) * width + outputs) + EMBEDDING_WIDTH * sum(inputs.id_counts)


def _flops(setting: Setting, inputs: Inputs, outputs: int, rows: int) -> float:
    """Roughly, of five folds. An update costs about 40 a weight."""
    weights = weight_count(setting, inputs, outputs)
    multiplied = weights - EMBEDDING_WIDTH * sum(inputs.id_counts)
    return 4 * rows * setting.epochs * (6 * multiplied + 40 * weights / setting.batch_size)


def optimizer_for(setting: Setting, schedule: str | None, steps_per_epoch: int) -> optim.Optimizer:
    warmup = steps_per_epoch * (setting.epochs > 1)

    def adam(factor: float, decay: float) -> optim.Optimizer:
        peak = setting.lr * factor
        rates: dict[str | None, float | optim.Schedule] = {
            None: optim.Linear(peak, warmup),
            "cosine": optim.Cosine(peak, warmup=warmup),
            "constant": peak,
            "plateau": optim.Plateau(peak, 0.5, patience=2),
        }
        return optim.AdamW(rates[schedule], (0.9, 0.95), weight_decay=decay, decay_biases=False)

    decay = setting.weight_decay
    groups = {
        "*.ramps.weight": adam(setting.ramp_rate, setting.ramp_decay / setting.ramp_rate),
        "*.categories.weight": adam(setting.embedding_rate, decay / setting.embedding_rate),
        "*.scale": adam(setting.scale_rate, decay),
        "*": adam(1, decay),
    }
    return optim.Groups(groups)
