"""Randomly drawn convolutional networks with their data, for every backend."""

import dataclasses

import numpy as np
from cases import Case

import hotloop as hl
from hotloop import losses, nn, optim
from hotloop._model.network import traced_network

ACTIVATIONS = [nn.ReLU(), nn.Tanh(), nn.GELU(), nn.LeakyReLU(-0.3), nn.SiLU()]
CHANNELS = [1, 2, 3, 4, 6, 9, 16, 24, 40]
ROWS = [2, 7, 13, 33]
# Not Adam: it would blow up the rounding in a gradient that is truly zero, as before BatchNorm.
OPTIMIZERS = [optim.SGD(3e-3), optim.SGD(1e-3, momentum=0.9, weight_decay=0.01)]
# Not "siren", whose outputs vary so little round their bias that BatchNorm blows up rounding.
INITS = ("uniform", "he", "glorot")
SEEDS = range(12)


def output_shape(layers, input_shape):
    return traced_network([nn.Tanh(), *layers], input_shape, "mse").output_shapes[0]


class Dice:
    """Draws single layers. A subclass may widen the choice of sizes."""

    def __init__(self, generator):
        self.generator = generator

    def pick(self, *choices):
        return choices[self.generator.integers(len(choices))]

    def pair(self, *choices):
        return self.pick(*choices), self.pick(*choices)

    def channels(self):
        return self.pick(*CHANNELS)

    def extent(self, *usual):
        """A window's size, stride, padding or dilation."""
        return self.pair(*usual)

    def convolution(self):
        return nn.Conv2d(
            self.channels(),
            self.extent(1, 2, 3, 3, 5),
            stride=self.extent(1, 1, 1, 2, 3),
            padding=self.extent(0, 1, 2, 3),
            dilation=self.extent(1, 1, 1, 2),
            bias=self.pick(True, False),
            init=self.pick(*INITS),
        )

    def same(self, channels):
        kernel = self.extent(1, 2, 3)
        return nn.Conv2d(channels, kernel, padding="same", dilation=self.extent(1, 1, 2))

    def pooling(self, kind, **options):
        kernel = self.extent(1, 2, 2, 3)
        padding = [self.pick(0, size // 2) for size in kernel]
        stride, ceil_mode = self.pick(None, self.extent(1, 2, 3)), self.pick(True, False)
        return kind(kernel, stride=stride, padding=padding, ceil_mode=ceil_mode, **options)

    def average(self):
        return self.pooling(nn.AvgPool2d, count_include_pad=self.pick(True, False))

    def norm(self):
        return nn.BatchNorm(eps=self.pick(1e-5, 1e-3), momentum=self.pick(0.1, 0.4))

    def groups(self, channels):
        divisors = [count for count in range(1, channels + 1) if channels % count == 0]
        return self.pick(channels, divisors[1 % len(divisors)], self.pick(*divisors))

    def grouped(self, channels):
        """A convolution of either direction, for so many channels."""
        groups, plain = self.groups(channels), self.convolution()
        share = self.pick(*[channels // groups] * 3, 1, 2, max(1, plain.channels // groups), 8)
        layer = dataclasses.replace(plain, channels=groups * share, groups=groups)
        if self.pick(True, True, False):
            return layer
        extra = [
            self.pick(0, max(pair) - 1) for pair in zip(plain.stride, plain.dilation, strict=True)
        ]
        return nn.ConvTranspose2d(**vars(layer), output_padding=extra)

    def upsampling(self):
        mode = self.pick("nearest", "bilinear")
        aligns = mode == "bilinear" and self.pick(True, False)
        return nn.Upsample(self.pair(1, 2, 2, 3), mode, align_corners=aligns)

    def group_norm(self, channels):
        return nn.GroupNorm(self.groups(channels), eps=self.pick(1e-3, 0.1))


def draw(seed):
    """The kinds of block and of head go round with the seed, so `SEEDS` covers them all."""
    generator = np.random.default_rng(seed)
    dice = Dice(generator)
    convolution, same, norm = dice.convolution, dice.same, dice.norm
    pooling, average = dice.pooling, dice.average

    def activation():
        return dice.pick(*ACTIVATIONS)

    blocks = [
        lambda channels: [convolution(), activation(), pooling(nn.MaxPool2d)],
        lambda channels: [convolution(), norm(), activation(), pooling(nn.MaxPool2d)],
        lambda channels: [nn.Residual([norm(), activation(), same(channels)])],
        lambda channels: [convolution(), norm(), activation(), average()],
        lambda channels: [convolution(), activation(), nn.Dropout(0.2), average()],
        lambda channels: [
            nn.Residual(
                [nn.Conv2d(12, 3, stride=2, padding=1), activation(), same(12), norm()],
                [nn.Conv2d(12, 1, stride=2, bias=False)],
            ),
            activation(),
        ],
        lambda channels: [convolution(), norm(), activation()],
    ]
    heads = [
        [nn.Flatten(), nn.Dense(20), activation(), nn.Dense(5)],
        [nn.GlobalAvgPool2d(), nn.Dense(5)],
        [nn.Flatten(), nn.Dropout(0.3), nn.Dense(17), norm(), activation(), nn.Dense(5)],
        [],
        [nn.Flatten(), norm(), nn.Dense(9), nn.Residual([nn.Dense(9), nn.Tanh()]), nn.Dense(5)],
    ]
    rows = ROWS[seed % len(ROWS)]
    input_shape = (dice.pick(1, 3, 3, 5, 10), *dice.pair(9, 12, 15, 16))
    x, layers = generator.normal(size=(rows, *input_shape)).astype(np.float32), []
    if seed % 3 == 2:
        x = generator.integers(256, size=x.shape, dtype=np.uint8)
        layers.append(nn.Normalize(*generator.uniform(60, 130, (2, input_shape[0]))))

    for depth in range(2):
        for _ in range(100):
            block = blocks[(seed + 3 * depth) % len(blocks)](output_shape(layers, input_shape)[0])
            try:
                if np.prod(output_shape(layers + block, input_shape)[1:]) > 3 * (1 - depth):
                    break
            except hl.InputError:
                continue  # the window is larger than the image
        layers += block
    layers += heads[seed % len(heads)]
    shape = output_shape(layers, input_shape)
    loss, y = losses.MSE(), generator.random((rows, *shape)).astype(np.float32)
    if len(shape) == 1:
        loss, y = losses.CrossEntropy(), generator.integers(shape[0], size=rows)
    return Case(seed, layers, input_shape, loss, OPTIMIZERS[seed % 2], x, y)
