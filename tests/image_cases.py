"""Randomly drawn convolutional networks with their data, for every backend."""

import numpy as np
from cases import Case

import hotloop as hl
from hotloop import losses, nn, optim
from hotloop._model.network import Network

ACTIVATIONS = [nn.ReLU(), nn.Tanh(), nn.GELU(), nn.LeakyReLU(-0.3), nn.SiLU()]
CHANNELS = [1, 2, 3, 4, 6, 9, 16, 24, 40]
ROWS = [2, 7, 13, 33]
# Not Adam: it would blow up the rounding in a gradient that is truly zero, as before BatchNorm.
OPTIMIZERS = [optim.SGD(3e-3), optim.SGD(1e-3, momentum=0.9, weight_decay=0.01)]
SEEDS = range(12)


def draw(seed):
    """The kinds of block and of head go round with the seed, so `SEEDS` covers them all."""
    generator = np.random.default_rng(seed)

    def pick(*choices):
        return choices[generator.integers(len(choices))]

    def pair(*choices):
        return pick(*choices), pick(*choices)

    def convolution():
        return nn.Conv2d(
            pick(*CHANNELS),
            pair(1, 2, 3, 3, 5),
            stride=pair(1, 1, 1, 2, 3),
            padding=pair(0, 1, 2, 3),
            dilation=pair(1, 1, 1, 2),
            bias=pick(True, False),
            init=pick("uniform", "he", "glorot"),
        )

    def pooling(kind, **options):
        kernel = pair(1, 2, 2, 3)
        padding = [pick(0, size // 2) for size in kernel]
        stride, ceil_mode = pick(None, pair(1, 2, 3)), pick(True, False)
        return kind(kernel, stride=stride, padding=padding, ceil_mode=ceil_mode, **options)

    def average():
        return pooling(nn.AvgPool2d, count_include_pad=pick(True, False))

    def same(channels):
        return nn.Conv2d(channels, pair(1, 2, 3), padding="same", dilation=pair(1, 1, 2))

    def activation():
        return pick(*ACTIVATIONS)

    def norm():
        return nn.BatchNorm(eps=pick(1e-5, 1e-3), momentum=pick(0.1, 0.4))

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
    rows, input_shape = ROWS[seed % len(ROWS)], (pick(1, 3, 3, 5, 10), *pair(9, 12, 15, 16))
    x, layers = generator.normal(size=(rows, *input_shape)).astype(np.float32), []
    if seed % 3 == 2:
        x = generator.integers(256, size=x.shape, dtype=np.uint8)
        layers.append(nn.Normalize(*generator.uniform(60, 130, (2, input_shape[0]))))

    def output_shape(layers):
        return Network([nn.Tanh(), *layers], input_shape, "mse").output_shape

    for depth in range(2):
        for _ in range(100):
            block = blocks[(seed + 3 * depth) % len(blocks)](output_shape(layers)[0])
            try:
                if np.prod(output_shape(layers + block)[1:]) > 3 * (1 - depth):
                    break
            except hl.InputError:
                continue  # the window is larger than the image
        layers += block
    layers += heads[seed % len(heads)]
    shape = output_shape(layers)
    loss, y = losses.MSE(), generator.random((rows, *shape)).astype(np.float32)
    if len(shape) == 1:
        loss, y = losses.CrossEntropy(), generator.integers(shape[0], size=rows)
    return Case(seed, layers, input_shape, loss, OPTIMIZERS[seed % 2], x, y)
