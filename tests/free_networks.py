"""Networks of any layers, in any order, and of any sizes."""

import contextlib
import dataclasses
import math

import cases
from image_cases import Dice, output_shape

import hotloop as hl
from hotloop import losses, nn
from hotloop.nn._dense import INITS

KINKED = nn.ReLU | nn.LeakyReLU
ROWWISE = nn.Softmax | nn.QuatNorm


@dataclasses.dataclass(frozen=True)
class Family:
    has_images: bool
    narrowest: int
    widest: int
    most_blocks: int
    is_spatial: bool = False  # with the layers of `SpatialDice`

    @property
    def is_wide(self):
        return self.narrowest > 1


class FreeDice(Dice):
    def chance(self, probability):
        return bool(self.generator.random() < probability)

    def weighted(self, counts):
        """One of the keys, each as often as its value says."""
        return self.pick(*(key for key, count in counts.items() for _ in range(count)))

    def between(self, low, high):
        """Evenly on a logarithmic scale, and to three digits, so that it prints exactly."""
        return float(f"{math.exp(self.generator.uniform(math.log(low), math.log(high))):.3g}")

    def size(self, low, high):
        """Often at the edge of a vector or of a tile."""
        size = int(low * ((high + 1) / low) ** self.generator.random())
        grain = self.pick(8, 16, 32, 64, 128)
        if self.chance(0.5) and size > grain / 3:
            size = max(1, round(size / grain)) * grain + self.pick(-1, 0, 0, 1)
        return min(max(size, low), high)

    def extent(self, *usual):
        if self.chance(0.08):
            return self.pair(*range(min(usual), 2 * max(usual) + 3))
        return self.pair(*usual) if self.chance(0.5) else (self.pick(*usual),) * 2


class NetworkDice(FreeDice):
    """Without `has_kinks`, no derivative jumps, so rounding moves the gradients far less."""

    def __init__(self, generator, family, has_kinks, has_norms):
        super().__init__(generator)
        self.family, self.has_kinks, self.has_norms = family, has_kinks, has_norms

    def channels(self):
        family = self.family
        if self.chance(0.04) and family.widest > 200:
            return self.size(1000, 1600)
        # Every size occurs, but a network of ones and twos says little.
        narrowest = max(family.narrowest, self.pick(1, 4, 12))
        return self.size(narrowest, family.widest)

    def input_shape(self):
        if not self.family.has_images:
            if self.chance(0.1):
                return tuple(self.size(1, 6) for _ in range(self.pick(2, 3, 3, 4)))
            return (self.channels(),)
        channels = self.pick(1, 2, 3, 3, 4, *[self.channels()] * (4 + 12 * self.family.is_wide))
        shortest = self.pick(4, 8, 12) if self.family.is_wide else self.pick(1, 5, 8)
        height, width = (self.size(shortest, self.pick(20, 36, 70)) for _ in range(2))
        return channels, height, self.pick(height, width)

    def linear(self, shape, width=None):
        width = width or self.channels()
        options = {"bias": self.chance(0.7), "init": self.pick("he", *INITS)}
        if len(shape) == 1:
            return nn.Dense(width, **options)
        if self.chance(0.8 if self.family.is_wide else 0.3):
            kernel, stride = self.pick(1, 2, *[3] * 8, 4, 5), self.pick(1, 1, 2)
            padding = self.pick("valid", *[kernel // 2] * 3)
            return nn.Conv2d(width, kernel, stride=stride, padding=padding, **options)
        layer = self.same(width) if self.chance(0.2) else self.convolution()
        return dataclasses.replace(layer, channels=width, **options)

    def activation(self, shape):
        slope = self.pick(0, 0.01, self.between(0.05, 2), -self.between(0.05, 1))
        choices = [*cases.ACTIVATIONS, nn.LeakyReLU(slope), *[nn.ReLU()] * 4, nn.Tanh()]
        if len(shape) > 1 or self.chance(0.4):
            choices = [each for each in choices if not isinstance(each, ROWWISE)]
        return self.pick(*(c for c in choices if self.has_kinks or not isinstance(c, KINKED)))

    def norm(self):
        momentum = self.pick(0.1, 1, self.between(0.05, 1))
        return nn.BatchNorm(eps=self.pick(1e-5, self.between(1e-5, 0.1)), momentum=momentum)

    def normalize(self, shape, mean=0.3, deviation=1):
        count = self.pick(1, shape[0]) if shape[0] <= 40 else 1
        means = [mean * self.between(0.5, 1.5) for _ in range(count)]
        return nn.Normalize(means, [deviation * self.between(0.6, 1.6) for _ in range(count)])

    def any_pooling(self, shape):
        is_max = self.has_kinks and self.chance(0.7)
        if self.chance(0.3):
            return (nn.MaxPool2d if is_max else nn.AvgPool2d)(2)
        return self.pooling(nn.MaxPool2d) if is_max else self.average()

    def trimmings(self, pools):
        """What follows a dense layer or convolution: each is a function from a shape to a layer.

        `pools` scales the chance of a pooling.
        """
        chances = [
            (lambda shape: self.norm(), 0.5 * self.has_norms),
            (self.activation, 0.85),
            (self.activation, 0.1),
            (self.normalize, 0.05),
            (lambda shape: nn.Dropout(self.pick(0, *[self.between(0.03, 0.6)] * 9)), 0.15),
            (self.any_pooling, 0.4 * pools),
            (self.any_pooling, 0.04 * pools),
        ]
        makers = [maker for maker, probability in chances if self.chance(probability)]
        if self.chance(0.25):
            self.generator.shuffle(makers)
        return makers

    def residual(self, shape):
        first = self.linear(shape, self.pick(None, shape[0]))
        makers = [lambda shape: first, *self.trimmings(pools=0)]
        if self.chance(0.25):
            makers.reverse()
        if self.chance(0.12):
            makers.append(self.residual)
        body = self.stack(makers, shape)
        wanted = output_shape(body, shape)
        shortcuts = [[], [self.activation(shape)]] if self.chance(0.8) else []
        if len(shape) == 1:
            shortcuts.append([self.linear(shape, wanted[0])])
        else:
            shortcuts.append([nn.Conv2d(wanted[0], 1, stride=first.stride, bias=False)])
            shortcuts.append([dataclasses.replace(first, channels=wanted[0])])
        fitting = [each for each in shortcuts if output_shape(each, shape) == wanted] or [body]
        return nn.Residual(body, self.pick(fitting[0], fitting[0], fitting[-1]))

    def stack(self, makers, shape):
        """A layer that does not suit its input, such as too large a window, is drawn again."""
        layers = []
        for maker in makers:
            for _ in range(20):
                with contextlib.suppress(hl.InputError):
                    layer = maker(shape)
                    shape = output_shape([layer], shape)
                    layers.append(layer)
                    break
        return layers

    def blocks(self, count, pools):
        makers = []
        for _ in range(count):
            is_residual = self.chance(0.15)
            makers.append(self.residual if is_residual else self.linear)
            makers += self.trimmings(pools)[: 1 if is_residual else None]
        return makers

    def layers(self, input_shape, most_outputs):
        has_images, most_blocks = self.family.has_images, self.family.most_blocks
        makers = self.trimmings(pools=int(len(input_shape) == 3)) if self.chance(0.15) else []
        if has_images:
            # The first layer has no input gradient in `fit`.
            count = 2 if self.family.is_wide else self.pick(*range(1, most_blocks + 1), 2)
            makers += self.blocks(count, pools=0.4 if self.family.is_wide else 1)
            if self.chance(0.25):
                return self.stack(makers, input_shape)
            ending = self.pick(nn.Flatten(), nn.Flatten(), nn.GlobalAvgPool2d())
            makers.append(lambda shape: ending)
            makers += self.trimmings(pools=0) if self.chance(0.15) else []
            if self.chance(0.1):
                return self.stack(makers, input_shape)
            makers += self.blocks(self.chance(0.2), pools=0)
        else:
            makers += [lambda shape: nn.Flatten()] * (len(input_shape) > 1)
            makers += self.blocks(self.pick(*range(most_blocks + 1), 1, 2), pools=0)
        outputs = min(self.size(1, 12) if self.chance(0.4) else self.channels(), most_outputs)
        makers.append(lambda shape: self.linear(shape, outputs))
        makers += self.trimmings(pools=0) if self.chance(0.2) else []
        return self.stack(makers, input_shape)

    def head(self, shape):
        """The loss, and any last layer that is folded into it."""
        if len(shape) == 1 and shape[0] > 1 and self.chance(0.4):
            weights = [self.between(0.2, 2) for _ in range(shape[0])]
            loss = losses.CrossEntropy(
                label_smoothing=self.pick(0, self.between(0.01, 0.5)),
                class_weights=weights if self.chance(0.3) else None,
            )
            return loss, [nn.Softmax()] * self.chance(0.25)
        if self.chance(0.25):
            return losses.BinaryCrossEntropy(), [nn.Sigmoid()] * self.chance(0.4)
        smooth = losses.MSE(), losses.SumOfSquares(), losses.Huber(self.between(0.1, 2))
        return self.pick(*smooth, *[losses.MAE()] * self.has_kinks), []


class SpatialDice(NetworkDice):
    """Also groups, transposed convolutions, upsampling, and a label for each pixel."""

    def channels(self):
        return self.pick(super().channels(), self.pick(4, 8, 16) * self.pick(1, 2, 3, 4))

    def linear(self, shape, width=None):
        if len(shape) == 1 or width or self.chance(0.2):
            return super().linear(shape, width)
        return self.grouped(shape[0])

    def trimmings(self, pools):
        makers = super().trimmings(pools)
        if self.chance(0.4):
            makers.insert(0, self.normalize_groups)
        return makers + [lambda shape: self.upsampling()] * self.chance(0.25 * pools)

    def normalize_groups(self, shape):
        """Of a few values, the variance is often so small that it blows up rounding."""
        return self.group_norm(shape[0]) if math.prod(shape[1:]) > 8 else nn.Tanh()

    def layers(self, input_shape, most_outputs):
        if self.chance(0.3):
            return super().layers(input_shape, most_outputs)
        makers = self.blocks(2, pools=1)
        makers += [lambda shape: nn.GlobalMaxPool2d()] * self.chance(0.3 * self.has_kinks)
        return self.stack(
            [*makers, lambda shape: self.linear(shape, self.size(2, 24))], input_shape
        )

    def head(self, shape):
        if len(shape) == 1 or shape[0] == 1 or self.chance(0.3):
            return super().head(shape)
        weights = [self.between(0.2, 2) for _ in range(shape[0])] if self.chance(0.4) else None
        return losses.CrossEntropy(label_smoothing=self.pick(0, 0.1), class_weights=weights), []
