"""The fastest known way to classify small images from scratch, in hotloop's public names alone.

The recipe is Keller Jordan's airbench, as hiverge tuned it.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from hotloop import losses, nn, optim
from hotloop._errors import InputError
from hotloop._model.model import Model
from hotloop._model.views import Views

# The data that the settings are for: CIFAR-10.
_ROWS, _SIDE, _CLASSES = 50_000, 32, 10
_FEWEST_BATCHES, _SMALLEST_BATCH = 16, 32
_WHITENED_SIDE, _WIDTH = 2, 256
_SHORTEST_POOLED_SIDE = 6


@dataclass(frozen=True)
class Speedrun:
    """The settings. All rates fall to zero in a straight line."""

    name: ClassVar[str] = "speedrun"

    widths: tuple[int, ...] = (64, 256, 256)
    steps: int = 280
    batch_size: int = 1536
    # Lowers the batch size until an epoch's last batch is about as full as the others.
    evens_batches: bool = True
    precision: str = "float16"
    label_smoothing: float = 0.09
    norm_momentum: float = 0.4434
    whitening_images: int = 960
    whitening_eps: float = 5e-4
    # Muon, for the filters.
    lr: float = 0.205
    momentum: float = 0.655
    ns_steps: int = 3
    ns_coefficients: tuple[float, float, float] = (3.4576, -4.7391, 2.0843)
    # SGD, for the biases and the head. These are for a loss that is summed over the batch.
    bias_lr: float = 0.0573
    head_lr: float = 0.5415
    sgd_momentum: float = 0.825
    weight_decay: float = 1.0418e-6  # for each image of a batch
    average: float | None = None
    # Augmentation, in training and at prediction.
    flip: bool = True
    shift: int = 2
    brightness: float = 0.14
    contrast: float = 0.13
    view_shift: int = 1
    views_below: float | None = 0.8

    def suited_to(
        self, shape: tuple[int, ...], classes: int, batch_size: int | None = None
    ) -> Self:
        """For data of shape (N, C, H, W). Few rows get small batches, and so more epochs."""
        rows, _, *sides = shape
        if min(sides) < _WHITENED_SIDE:
            raise InputError(
                f"{self.name} needs images of 2x2 pixels or more, not {sides[0]}x{sides[1]}"
            )
        evens = self.evens_batches and batch_size is None
        if batch_size is None:
            fitting = self.batch_size * _SIDE**2 // max(math.prod(sides), _SIDE**2)
            batch_size = min(fitting, rows // _FEWEST_BATCHES)
            batch_size = max(batch_size, min(_SMALLEST_BATCH, self.batch_size))
        steps = self.steps * max(1, rows / _ROWS * self.batch_size / batch_size)
        batch_size = (
            math.ceil(rows / math.ceil(rows / batch_size)) if evens else min(batch_size, rows)
        )
        # So that the rates for the mean loss go with the root of the batch size.
        gain, shift = math.sqrt(self.batch_size / batch_size), self.shift * min(sides) / _SIDE
        return replace(
            self,
            steps=round(steps * max(1, math.log(classes, _CLASSES))),
            batch_size=batch_size,
            bias_lr=self.bias_lr * gain,
            # With fewer classes, the loss curves more sharply along the logits.
            head_lr=self.head_lr * gain * min(1, classes / _CLASSES),
            shift=round(shift),
            view_shift=self.view_shift * bool(round(shift)),
        )

    @property
    def augment(self) -> list[str]:
        amounts = {"shift": self.shift, "brightness": self.brightness, "contrast": self.contrast}
        named = [f"{name}:{amount}" for name, amount in amounts.items() if amount]
        return ["alternating_flip"] * self.flip + named

    @property
    def views(self) -> Views | None:
        if not (self.flip or self.view_shift):
            return None
        return Views(flip=self.flip, shift=self.view_shift, below=self.views_below)

    def sample(self, x: Any) -> Any:
        """From all over the data, which may be sorted by class."""
        return x[:: max(1, len(x) // self.whitening_images)][: self.whitening_images]

    def model(self, sample: np.ndarray[Any, Any], classes: int, **options: Any) -> Model:
        """`whiten` comes next. `options` are `Model`'s."""
        mean, std = (each(sample, (0, 2, 3), np.float64) for each in (np.mean, np.std))
        normalize = nn.Normalize(mean, np.where(std > 0, std, 1))
        layers = [normalize, *self._layers(sample.shape[1:], classes)]
        model = Model(
            layers,
            sample.shape[1:],
            loss=losses.CrossEntropy(label_smoothing=self.label_smoothing),
            optimizer=self._optimizer(head=len(layers) - 1),
            precision=self.precision,
            **options,
        )
        return model.freeze("1.*")

    def whiten(self, model: Model, sample: Any) -> None:
        scaling = {"mean": model.layers[0].mean, "std": model.layers[0].std}
        filters = nn.init.whitening(sample, _WHITENED_SIDE, eps=self.whitening_eps, **scaling)
        model.set_weights({"1.weight": filters})

    @property
    def fit_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("steps", "batch_size", "augment", "average")}

    @property
    def _head_scale(self) -> float:
        """The recipe divides its logits by 256. Here the head's start and rate do that.

        At another width, the logits start as large and move as fast.
        """
        return 1 / math.sqrt(_WIDTH * self.widths[-1])

    def _layers(self, shape: tuple[int, ...], classes: int) -> list[nn.Layer]:
        def convolution(width: int) -> nn.Layer:
            return nn.Conv2d(width, 3, padding=1, bias=False, init=nn.init.Identity())

        def activation() -> list[nn.Layer]:
            return [nn.BatchNorm(momentum=self.norm_momentum, scale=False), nn.SiLU()]

        layers = [nn.Conv2d(2 * shape[0] * _WHITENED_SIDE**2, _WHITENED_SIDE), nn.GELU()]
        side = min(shape[1:]) - _WHITENED_SIDE + 1
        for width in self.widths:
            layers.append(convolution(width))
            if side >= _SHORTEST_POOLED_SIDE:
                layers.append(nn.MaxPool2d(2))
                side //= 2
            layers += [*activation(), convolution(width), *activation()]
        start = nn.init.Uniform(math.sqrt(3) * self._head_scale)
        return [*layers, nn.GlobalMaxPool2d(), nn.Dense(classes, bias=False, init=start)]

    def _optimizer(self, head: int) -> optim.Optimizer:
        decay = self.weight_decay * self.batch_size

        def sgd(lr_of_sum: float) -> optim.Optimizer:
            lr = lr_of_sum * self.batch_size
            weight_decay = decay / lr if lr else 0
            return optim.SGD(optim.Linear(lr), self.sgd_momentum, True, weight_decay)

        muon = optim.Muon(
            optim.Linear(self.lr),
            self.momentum,
            self.ns_steps,
            weight_decay=decay,
            ns_coefficients=self.ns_coefficients,
            adjust_lr="none",
            rescale=True,
        )
        of_head = sgd(self.head_lr * self._head_scale**2)
        others = {f"{head}.*": of_head, "*.bias": sgd(self.bias_lr)}
        return optim.Groups({"3.weight": muon, **others, "*": muon})  # `model.lr` is the first's
