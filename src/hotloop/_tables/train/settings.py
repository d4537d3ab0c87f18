"""The settings that the search tries, and how long each trains."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hotloop import _checks as checks
from hotloop import optim
from hotloop._errors import InputError
from hotloop._tables.train.features import Inputs
from hotloop._tables.train.outputs import Outputs

EMBEDDING_WIDTH = 8
MOST_EFFORT = 1000
_WIDEST, _DEEPEST = 4096, 16


class Architecture(NamedTuple):
    """Settings that share one share their kernels too."""

    width: int
    depth: int
    bins: int
    dropout: float = 0
    input_dropout: float = 0
    is_exponential: bool = False  # if the target is skewed
    smoothing: float = 0  # of labels. The ensemble's calibration makes up for it

    def __str__(self) -> str:
        parts = [f"{self.depth} layers of {self.width}"]
        parts += [f"{self.bins} bins"] * bool(self.bins)
        parts += [f"dropout {self.dropout}"] * bool(self.dropout)
        parts += [f"input dropout {self.input_dropout}"] * bool(self.input_dropout)
        parts += [f"label smoothing {self.smoothing}"] * bool(self.smoothing)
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


def restored_setting(stored: Any) -> Setting:
    """From the nested lists that JSON makes of one."""
    (width, depth, bins, *dropouts, is_exponential, smoothing), epochs, *rates, batch_size = stored
    dropout, input_dropout = (checks.fraction("a dropout", each) for each in dropouts)
    architecture = Architecture(
        checks.integer("a width", width, high=_WIDEST),
        checks.integer("a depth", depth, high=_DEEPEST),
        checks.integer("the bins", bins, low=0),
        dropout,
        input_dropout,
        checks.flag("is_exponential", is_exponential),
        checks.fraction("a smoothing", smoothing),
    )
    lr, decay, ramps, ramp_decay, scale, embedding = checks.vector("the rates", rates, low=0)
    if not (ramps and embedding):
        raise InputError("a setting has a rate of 0")
    epochs, batch_size = (checks.integer("a length", each) for each in (epochs, batch_size))
    return Setting(architecture, epochs, lr, decay, ramps, ramp_decay, scale, embedding, batch_size)


class Overrides(NamedTuple):
    """What the user has fixed for all settings."""

    epochs: int | None
    batch_size: int | None
    lr: float | None


_SHALLOW = Architecture(64, 2, 24, smoothing=0.02)
_MIDDLE = Architecture(96, 3, 24, is_exponential=True)
_WIDE = Architecture(256, 3, 24, is_exponential=True, smoothing=0.05)
_DEEP = Architecture(128, 4, 48, dropout=0.05)
_NOISY = Architecture(64, 3, 24, dropout=0.1, input_dropout=0.1, is_exponential=True)
# Drawn settings that did well together, the best alone first: see "Tables" in docs/benchmarks.md.
_ON_CPU = [
    Setting(_MIDDLE._replace(smoothing=0.05), 28, 0.01, 0.3, 0.08, 1.3, 3.7, 1.8),
    Setting(_MIDDLE, 28, 0.0087, 0.1, 0.57, 0.73, 2.7, 0.28),
    Setting(_SHALLOW, 24, 0.0092, 0.74, 0.25, 1.7, 3.0, 0.18),
]
_ON_GPU = [
    Setting(_WIDE, 60, 0.0052, 0.11, 0.35, 1.8, 5.5, 0.42),
    Setting(_SHALLOW, 24, 0.0092, 0.74, 0.25, 1.7, 3.0, 0.18),
    Setting(_SHALLOW, 24, 0.0095, 0.12, 0.076, 2.6, 4.7, 1.6),
    Setting(_SHALLOW, 60, 0.029, 0.81, 0.4, 0.74, 3.2, 0.26),
    Setting(_DEEP, 24, 0.0058, 0.74, 0.06, 0.74, 5.7, 0.44),
    Setting(_DEEP, 60, 0.008, 0.39, 0.18, 1.0, 2.4, 0.73),
    Setting(_WIDE, 24, 0.006, 0.14, 0.044, 0.74, 2.8, 0.54),
    Setting(_MIDDLE, 60, 0.024, 0.27, 0.087, 2.1, 3.2, 0.1),
    Setting(_MIDDLE, 60, 0.0089, 0.72, 0.11, 2.4, 2.0, 0.69),
    Setting(_DEEP, 24, 0.0052, 0.17, 0.53, 1.2, 4.1, 2.0),
    Setting(_NOISY, 14, 0.046, 0.52, 0.036, 0.62, 4.5, 1.2),
]
BINS = {each.architecture.bins for each in (*_ON_CPU, *_ON_GPU)}
_USUAL_ROWS = 20_000  # a longer table gets fewer epochs
_FEWEST_EPOCHS = 4
# A longer run shrinks its weights no more in all, since the decays were chosen on short tables.
_MOST_DECAYING_STEPS = 4000
_BATCH_SIZES = {1500: 32, 4000: 64, 50_000: 128, 200_000: 256, math.inf: 512}  # up to so many rows
_MOST_FLOPS = {"cpu": 4e12, "cuda": 2e14}  # that the default effort may take


def chosen_settings(
    inputs: Inputs, outputs: Outputs, rows: int, device: str, effort: int | None, fixed: Overrides
) -> list[Setting]:
    """By default the device's own, as far as the table's size allows. More are drawn at random."""
    kind = "cuda" if device.startswith("cuda") else "cpu"
    listed = _ON_GPU if kind == "cuda" else _ON_CPU
    width = len(outputs.baseline)
    drawn = (_drawn(listed, number) for number in range(len(listed), effort or 0))
    settings = [_for_table(each, inputs, outputs, rows, fixed) for each in (*listed, *drawn)]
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
    setting: Setting, inputs: Inputs, outputs: Outputs, rows: int, fixed: Overrides
) -> Setting:
    own = setting.architecture
    bins = own.bins if inputs.ramp_count(own.bins) else 0
    epochs = max(_FEWEST_EPOCHS, round(setting.epochs * min(1, _USUAL_ROWS / rows) ** 0.3))
    batch_size = next(size for most, size in _BATCH_SIZES.items() if rows <= most)
    epochs, batch_size = fixed.epochs or epochs, min(fixed.batch_size or batch_size, rows)
    relief = min(1, _MOST_DECAYING_STEPS / (epochs * rows / batch_size))
    return setting._replace(
        architecture=own._replace(
            bins=bins,
            is_exponential=own.is_exponential and outputs.floor is not None,
            smoothing=own.smoothing if outputs.are_classes else 0,
        ),
        lr=setting.lr if fixed.lr is None else fixed.lr,
        weight_decay=setting.weight_decay * relief,
        ramp_decay=setting.ramp_decay * relief,
        epochs=epochs,
        batch_size=batch_size,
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
