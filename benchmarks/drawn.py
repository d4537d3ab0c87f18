"""The map's drawn MLPs: shape, batch, activation, loss, optimizer, dropout and normalisation."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from benchmarks import layers
from benchmarks.forms import AUTO
from benchmarks.networks import Network
from benchmarks.races import Race
from benchmarks.workloads import LOSSES, OPTIMIZERS, Workload

T = TypeVar("T")
_LARGEST_BATCH = {"cpu": 1 << 13, "cuda": 1 << 18}
_MOST_VALUES = 1 << 26  # in one layer's output


def draw(seed: int, device: str) -> Workload:
    generator = np.random.default_rng(seed)

    def pick(options: Sequence[T]) -> T:
        return options[int(generator.integers(len(options)))]

    def size(least: int, most: int) -> int:
        """Half are powers of two."""
        power = generator.uniform(math.log2(least), math.log2(most))
        return round(2 ** (round(power) if generator.random() < 0.5 else power))

    inputs, width, depth, outputs = size(2, 512), size(16, 1024), pick(range(1, 7)), size(2, 32)
    norm: layers.Layers = pick([(), (), (layers.LayerNorm(),), (layers.BatchNorm(),)])
    dropout: layers.Layers = pick([(), (), (layers.Dropout(0.2),)])
    name = pick(["relu", *layers.ACTIVATIONS])
    activation = layers.ReLU() if name == "relu" else layers.Activation(name)
    block = layers.Dense(width), *norm, activation, *dropout
    network = Network((inputs,), (*block * depth, layers.Dense(outputs)))
    loss, optimizer, precision = pick(LOSSES), pick(OPTIMIZERS), pick(["tf32", "bfloat16"])
    batch_size = min(size(16, 1 << 18), _LARGEST_BATCH[device], _MOST_VALUES // max(inputs, width))
    precision = precision if device == "cuda" else "float32"
    return Workload(f"draw {seed}", network, loss, batch_size, precision, optimizer=optimizer)


def description(workload: Workload) -> str:
    sequence = workload.network.sequence
    sizes = [each.layer.units for each in sequence if isinstance(each.layer, layers.Dense)]
    others = (each.layer for each in sequence if not isinstance(each.layer, layers.Dense))
    names = dict.fromkeys(getattr(each, "name", type(each).__name__) for each in others)
    shape = f"{workload.network.input_shape[0]}-{len(sizes) - 1}x{sizes[0]}-{sizes[-1]}"
    return ", ".join([shape, *names, workload.loss, workload.optimizer])


def table(races: Sequence[Race]) -> str:
    """The worst case first."""
    rows = []
    for race in races:
        workload, seconds = race.workload, race.step_seconds
        ours, theirs = seconds.get(AUTO), race.fastest_peer(seconds)
        lead = theirs / ours if ours and theirs else math.nan
        cells = [
            description(workload),
            f"{workload.batch_size:,}, {workload.precision}",
            race.chosen_plans.get(AUTO, "-"),
            *(f"{1e6 * each:,.1f}" if each else "-" for each in (ours, theirs)),
            "-" if math.isnan(lead) else f"{lead:.2f}x",
        ]
        rows.append((np.nan_to_num(lead), f"| {' | '.join(cells)} |"))
    head = "| microseconds a step | batch | plan | hotloop | fastest peer | ratio |"
    return "\n".join(
        [head, "| --- | --- | --- | --: | --: | --: |", *(r for _, r in sorted(rows)), ""]
    )
