"""The differential test's draws: a network, its data, how it is trained, and on what."""

import dataclasses
import math

import numpy as np
from cases import Case
from free_networks import Family, FreeDice, NetworkDice, SpatialDice
from image_cases import output_shape

from hotloop import losses, nn, optim
from hotloop._graph import ops
from hotloop._graph.values import Sample
from hotloop._model import steps
from hotloop._model.network import traced_network

TINY = Family(has_images=False, narrowest=1, widest=48, most_blocks=3)
SMALL = Family(has_images=False, narrowest=1, widest=130, most_blocks=3)
DENSE = Family(has_images=False, narrowest=1, widest=520, most_blocks=3)
WIDE_DENSE = Family(has_images=False, narrowest=64, widest=1100, most_blocks=2)
IMAGES = Family(has_images=True, narrowest=1, widest=70, most_blocks=2)
DEEP_IMAGES = Family(has_images=True, narrowest=1, widest=210, most_blocks=4)
WIDE_IMAGES = Family(has_images=True, narrowest=64, widest=330, most_blocks=2)
SPATIAL = Family(has_images=True, narrowest=1, widest=70, most_blocks=2, is_spatial=True)
# How often each is drawn. Deep networks are left to the CPU, since each layer costs a GPU kernels.
CPU_FAMILIES = {SMALL: 2, DENSE: 4, WIDE_DENSE: 1, IMAGES: 4, DEEP_IMAGES: 3, WIDE_IMAGES: 1}
GPU_FAMILIES = {
    "auto": {TINY: 1, SMALL: 1, DENSE: 2, WIDE_DENSE: 2, IMAGES: 4, WIDE_IMAGES: 4},
    "layered": {DENSE: 2, WIDE_DENSE: 3, IMAGES: 2, WIDE_IMAGES: 3},
    "fused": {TINY: 2, SMALL: 6, DENSE: 1, IMAGES: 1},
    "resident": {TINY: 5, SMALL: 1},
}
REFERENCE_SECONDS = 0.5
MOST_PARAMETERS = 2_000_000
MOST_BATCH_ROWS = 50_000


@dataclasses.dataclass
class Draw:
    case: Case
    options: dict  # of the model: the precision, and the plan or the threads
    hardware: str  # a CPU's vectors, or the GPU to emulate
    call: str  # "fit", "sweep", "train_step" or "backward"
    config: dict  # the arguments of `fit`, apart from arrays
    weights: dict
    sample_weight: np.ndarray | None
    held_out: tuple
    validates: bool
    evaluates: bool
    grid: dict

    def model(self, device, **replaced):
        options = {"precision": "auto"} if device == "reference" else self.options | replaced
        model = self.case.model(device, **options)
        model.set_weights(self.weights)
        return model

    def __str__(self):
        case = self.case
        return "\n".join(
            [
                f"seed {case.seed}: {self.call} with {self.options} on {self.hardware or 'any'}",
                f"x: {case.x.dtype} {case.x.shape}, and {len(self.held_out[0])} rows held out",
                *(f"  {index}: {layer}" for index, layer in enumerate(case.layers)),
                f"{case.loss}\n{case.optimizer}\n{self.config}",
                f"weighted={self.sample_weight is not None}, validates={self.validates}, "
                f"evaluates={self.evaluates}" + f", grid={self.grid}" * (self.call == "sweep"),
            ]
        )


def draw(seed, device, family=None):
    """For "cpu" or "cuda", and of any family by default. It does not depend on the machine."""
    dice = _dice(seed, device)
    drawn_family, options, hardware = (_gpu_setting if device == "cuda" else _cpu_setting)(dice)
    if family and "plan" in options:
        options["plan"] = "auto"
    family = family or drawn_family
    is_rounded = device == "cuda" and options["precision"] in ("tf32", "bfloat16")
    calls = {"fit": 14, "sweep": 2, "train_step": 2, "backward": 3}
    if options.get("plan") in ("fused", "resident"):
        calls = {"fit": 5, "sweep": 1}
    call = dice.weighted(calls)

    is_bytes = dice.chance(0.2)
    network, affordable = _network(dice, family, options, is_rounded, is_bytes)
    if call == "sweep":
        affordable //= 4
    rows, config = _config(dice, network, family, call, affordable, is_rounded)
    x, y = _examples(dice, network, rows, is_bytes)
    held_out = _examples(dice, network, dice.size(1, max(2, min(affordable, 20_000))), is_bytes)
    case = Case(
        seed,
        list(network.layers),
        network.input_shapes[0],
        network.loss.function,
        optim.SGD(),
        x,
        y,
    )
    sample_weight = None
    if call == "fit" and dice.chance(0.3):
        sample_weight = dice.generator.integers(dice.pick(0, 1), 9, rows) / 4
        sample_weight[dice.generator.integers(rows)] = dice.pick(1, math.isqrt(rows))

    weights = _weights(dice, network, seed)
    evaluates = dice.chance(0.35)
    validates = call == "fit" and evaluates and dice.chance(0.6)
    drawn = Draw(
        case, options, hardware, call, config, weights, sample_weight, held_out, validates,
        evaluates, grid={},
    )  # fmt: skip
    case.optimizer, drawn.grid = _optimizer(dice, drawn, is_rounded)
    return drawn


def gpu_precision(seed):
    """That of a GPU's draw, without the wait for the rest of it."""
    return _gpu_setting(_dice(seed, "cuda"))[1]["precision"]


def _dice(seed, device):
    return FreeDice(np.random.default_rng([seed, device == "cuda"]))


def _cpu_setting(dice):
    precision = dice.weighted({"float32": 12, "float64": 6, "auto": 1, "bfloat16": 1})
    options = {"precision": precision, "threads": dice.pick(1, 2, 3, 4)}
    return dice.weighted(CPU_FAMILIES), options, dice.pick("avx512", "avx2", "generic")


def _gpu_setting(dice):
    plan = dice.weighted({"auto": 8, "layered": 4, "fused": 5, "resident": 3})
    family = dice.weighted(GPU_FAMILIES[plan])
    few = dice.pick(1, 2, 3, dice.size(1, 24))
    gpus = {"": 10, "sm_89": 1, "sm_75": 1, f"sm_89:{few}": 2, f"sm_75:{few}": 1}
    # Only on few multiprocessors are the largest tiles chosen for sizes that NumPy can follow.
    hardware = dice.weighted(gpus | {f"sm_90:{few}": 15 if family.is_wide else 3})
    precisions = {"float64": 3, "float32": 3} | dict.fromkeys(
        ("tf32", "bfloat16"), 0 if "sm_75" in hardware else 12 if family.is_wide else 4
    )
    return family, {"precision": dice.weighted(precisions), "plan": plan}, hardware


def _network(dice, family, options, is_rounded, is_bytes):
    """And the rows that the reference can train on in its time."""
    plan = options.get("plan")
    has_kinks = dice.chance(0.5 if is_rounded else 0.85)
    has_norms = dice.chance({"resident": 0.03, "fused": 0.15}.get(plan, 0.4))
    kind = SpatialDice if family.is_spatial else NetworkDice
    dice = kind(dice.generator, family, has_kinks, has_norms)
    while True:
        input_shape = dice.input_shape()
        layers = [dice.normalize(input_shape, 128, 70)] * is_bytes
        layers += dice.layers(input_shape, most_outputs=70 if plan == "fused" else 2000)
        loss, last = dice.head(output_shape(layers, input_shape))
        network = traced_network([*layers, *last] or [nn.Tanh()], input_shape, loss)
        affordable = int(REFERENCE_SECONDS / _seconds_a_row(network))
        if 0 < network.parameter_count <= MOST_PARAMETERS and affordable >= 12:
            return network, affordable


def _seconds_a_row(network):
    """Roughly, for a training step of the reference backend."""
    objective = network.objective()
    step = steps.gradients(network, objective, steps.plain_variant(objective.shapes), ())
    graph = steps.single_stage(step.ops, keeps_gradients=False)
    nanoseconds = graph.flops(1) / 60
    for op in graph.ops:
        size = max((tensor.size for tensor in op.tensors), default=0)
        nanoseconds += 2 * size + 20 * size * any(isinstance(value, Sample) for value in op.reads)
        if isinstance(op, ops.Windowed):
            image = op.output if isinstance(op, ops.ConvolveInputGradient) else op.tensors[0]
            passes = 4 if isinstance(op, ops.MaxPool) else 1
            nanoseconds += 3 * passes * op.window.outputs * op.window.taps * image.width
        for step in op.formula.basic_steps if hasattr(op, "formula") else ():
            nanoseconds += size * (80 if step.operation == "erf" else 1)
    return nanoseconds * 1e-9


def _config(dice, network, family, call, affordable, is_rounded):
    """The rows, and the arguments of `fit`."""
    is_brief = is_rounded or family.is_wide or network.parameter_count > 300_000
    has_short_batch = dice.chance(0.65)
    whole_batches = 1 if is_brief else dice.pick(1, 1, 2, 3)
    epochs = 2 - has_short_batch if is_brief else dice.pick(1, 2, 2, 3)
    if call == "backward":
        has_short_batch, whole_batches, epochs = False, 1, 1
    most = min(max(2, affordable // (epochs * (whole_batches + has_short_batch))), MOST_BATCH_ROWS)
    most = min(most, 4500) if family == TINY and dice.chance(0.8) else most
    fewest = most // 3 if dice.chance(0.8 if family.is_wide else 0.15) else dice.pick(1, 4, 12)
    batch_size = dice.size(min(max(1, fewest), most), most)
    rest = 0
    if has_short_batch and batch_size > 1:
        rest = dice.pick(dice.size(1, batch_size - 1), batch_size - dice.size(1, batch_size - 1))
    config = {"epochs": epochs, "batch_size": batch_size, "shuffle": dice.chance(0.7)}
    if len(network.input_shapes[0]) == 3 and dice.chance(0.35):
        # A crop shifts by up to 4 pixels, which would leave little of a small image.
        crops = [("crop",), ("flip", "crop")] * (min(network.input_shapes[0][1:]) > 3)
        config["augment"] = dice.pick(("flip",), *crops)
    return whole_batches * batch_size + rest, config


def _examples(dice, network, rows, is_bytes):
    generator, shape = dice.generator, (rows, *network.input_shapes[0])
    if is_bytes:
        x = generator.integers(256, size=shape, dtype=np.uint8)
    else:
        x = generator.standard_normal(shape, np.float32)
    if isinstance(network.loss.function, losses.CrossEntropy):
        classes, *sides = network.output_shapes[0]
        return x, generator.integers(classes, size=(rows, *sides))
    y = generator.random((rows, *network.output_shapes[0]), np.float32)
    if isinstance(network.loss.function, losses.BinaryCrossEntropy):
        return x, dice.pick(y, y.round())
    return x, 3 * y - 1


def _weights(dice, network, seed):
    """Ones and zeros would hide faults, and so would a BatchNorm that never turns a sign."""
    weights = {}
    for name, values in network.initial_weights(seed).items():
        if values.ndim == 1 and name.endswith(("weight", "running_var")):
            values = dice.generator.uniform(0.6, 1.4, values.shape)
            values *= np.where(
                dice.generator.random(values.shape) < 0.2 * ("weight" in name), -1, 1
            )
        elif values.ndim == 1:
            values = dice.generator.uniform(-0.2, 0.2, values.shape)
        weights[name] = values.astype(np.float32)
    return weights


def _root_mean_square(values):
    return math.sqrt(np.mean(np.square(values, dtype=np.float64)))


def _gradient_sizes(drawn):
    """Of each parameter, in the first batch or the last: BatchNorm can make them very different."""
    case, batch_size = drawn.case, drawn.config["batch_size"]
    model, sizes = drawn.model("reference"), {}
    for rows in {batch_size, len(case.x) % batch_size} - {0}:
        model.train_step(case.x[:rows], case.y[:rows], lr=0)
        for name, gradient in model.gradients().items():
            sizes[name] = max(sizes.get(name, 1e-12), _root_mean_square(gradient))
    return sizes


def _optimizer(dice, drawn, is_rounded):
    """And a grid round it. A step moves the weights by a few hundredths, and decay is a part of it.

    Less would be lost in the weights' last bits, and more would make the run chaotic.
    """
    gradients = _gradient_sizes(drawn)
    weights = {name: max(_root_mean_square(drawn.weights[name]), 0.01) for name in gradients}
    ratios = sorted(gradients[name] / weights[name] for name in gradients)
    kind, fraction = (
        dice.pick(optim.SGD, optim.SGD, optim.Adam, optim.AdamW),
        dice.between(3e-3, 4e-2),
    )
    decay = dice.between(0.05, 0.5) * ratios[len(ratios) // 2]
    if kind is optim.SGD:
        lr, momentum = fraction / max(ratios[-1], 1e-4), dice.pick(0, 0.9, dice.between(0.2, 0.99))
        options = {"momentum": momentum, "nesterov": momentum > 0 and dice.chance(0.4)}
    else:
        lr = fraction * min(weights.values())
        # With a small eps, Adam keeps only a gradient's sign, which coarse rounding often turns.
        eps = dice.between(0.3, 3) * max(*gradients.values(), 1e-8)
        betas = (
            dice.pick(0, 0.9, dice.between(0.3, 0.99)),
            dice.pick(0.999, dice.between(0.5, 0.99)),
        )
        options = {"betas": betas, "eps": eps if is_rounded or dice.chance(0.5) else 1e-8}
        if kind is optim.AdamW:
            decay *= 1 / max(options["eps"], *gradients.values())

    schedules = [lr, lr, optim.Cosine(lr, steps=dice.size(4, 30), warmup=dice.pick(0, 1, 3))]
    if drawn.call in ("fit", "sweep"):
        schedules.append(optim.Cosine(lr, warmup=dice.pick(0, 2)))
        schedules.append(optim.Plateau(lr, 0.5, patience=0, threshold=0.5))
    options |= {"weight_decay": dice.pick(0, decay), "decay_biases": dice.chance(0.6)}
    grid = {"lr": [lr, lr / 2]}
    grid |= dice.pick({}, {"weight_decay": [0, decay]}, {"seed": [drawn.case.seed, 2**31 + 5]})
    return kind(dice.pick(*schedules), **options), grid
