"""The workloads' networks."""

from dataclasses import dataclass

from benchmarks.layers import (
    Activation,
    AvgPool,
    BatchNorm,
    Conv,
    Dense,
    Dropout,
    Flatten,
    GlobalAvgPool,
    GroupNorm,
    Layers,
    MaxPool,
    Placed,
    ReLU,
    Residual,
    Shape,
    Skip,
    UpConv,
    place,
)


@dataclass(frozen=True)
class Network:
    input_shape: Shape
    layers: Layers

    @property
    def sequence(self) -> list[Placed]:
        return place(self.layers, self.input_shape)

    @property
    def outputs(self) -> int:
        return self.sequence[-1].output_shape[0]

    @property
    def label_shape(self) -> Shape:
        """Of a row's labels, for a cross-entropy."""
        return self.sequence[-1].output_shape[1:]


def mlp(inputs: int, *widths: int) -> Network:
    return Network((inputs,), _dense(*widths))


def with_activation(network: Network, name: str) -> Network:
    """In place of its ReLUs."""
    swapped = (Activation(name) if each == ReLU() else each for each in network.layers)
    return Network(network.input_shape, tuple(swapped))


def _dense(*widths: int) -> Layers:
    return tuple(layer for units in widths for layer in (Dense(units), ReLU()))[:-1]


def _normalized(channels: int, kernel: int, stride: int = 1) -> Layers:
    return Conv(channels, kernel, stride, padding=kernel // 2, bias=False), BatchNorm()


def _blocks(*widths: int) -> Layers:
    return tuple(layer for channels in widths for layer in (*_normalized(channels, 3), ReLU()))


def _plain_blocks(*widths: int) -> Layers:
    return tuple(layer for channels in widths for layer in (Conv(channels, 3, padding=1), ReLU()))


def _basic_block(channels: int, stride: int) -> Layers:
    """ResNet-18's."""
    body = *_normalized(channels, 3, stride), ReLU(), *_normalized(channels, 3)
    return Residual(body, _normalized(channels, 1, stride) if stride > 1 else ()), ReLU()


def _u(width: int, *deeper: int) -> Layers:
    """A level of a U-Net, with those below it."""
    if not deeper:
        return _blocks(width, width)
    return (
        *_blocks(width, width),
        Skip((_POOL, *_u(*deeper), UpConv(width))),
        *_blocks(width, width),
    )


def _separable(before: int, channels: int, stride: int = 1) -> Layers:
    """MobileNet's block: a depthwise convolution, and then one across the channels."""
    depthwise = Conv(before, 3, stride, padding=1, bias=False, groups=before)
    return depthwise, BatchNorm(), ReLU(), *_normalized(channels, 1), ReLU()


def _speedrun_group(channels: int) -> Layers:
    convolution, rest = (
        Conv(channels, 3, padding=1, bias=False),
        (BatchNorm(False), Activation("silu")),
    )
    return convolution, _POOL, *rest, convolution, *rest


_POOL = MaxPool(2, 2)

LENET = Network(
    (1, 28, 28),
    (
        *(Conv(6, 5, padding=2), ReLU(), _POOL),
        *(Conv(16, 5), ReLU(), _POOL),
        *(Flatten(), *_dense(120, 84, 10)),
    ),
)
CIFAR = Network(
    (3, 32, 32),
    (
        *(*_blocks(32), _POOL),
        *(*_blocks(64), _POOL),
        *(*_blocks(128, 128), _POOL),
        *(*_blocks(256, 256), _POOL),
        *(Flatten(), *_dense(1000, 10)),
    ),
)
VGG = Network(
    (3, 32, 32),
    (
        *(*_blocks(64, 64), _POOL),
        *(*_blocks(128, 128), _POOL),
        *(*_blocks(256, 256), _POOL),
        *(Flatten(), Dense(10)),
    ),
)
RESNET9 = Network(
    (3, 32, 32),
    (
        *(*_blocks(64, 128), _POOL, Residual(_blocks(128, 128))),
        *(*_blocks(256), _POOL),
        *(*_blocks(512), _POOL, Residual(_blocks(512, 512))),
        *(MaxPool(4, 4), Flatten(), Dense(10)),
    ),
)
# hiverge's, as it is for all but the first steps of its run.
SPEEDRUN = Network(
    (3, 32, 32),
    (
        *(Conv(24, 2, frozen=True), Activation("gelu")),
        *(*_speedrun_group(64), *_speedrun_group(256), *_speedrun_group(256)),
        *(MaxPool(3, 3), Flatten(), Dense(10, bias=False)),
    ),
)
VGG16 = Network(
    (3, 256, 256),
    (
        *(*_plain_blocks(64, 64), _POOL),
        *(*_plain_blocks(128, 128), _POOL),
        *(*_plain_blocks(256, 256, 256), _POOL),
        *(*_plain_blocks(512, 512, 512), _POOL),
        *(*_plain_blocks(512, 512, 512), _POOL, Flatten()),
        *(Dense(4096), ReLU(), Dropout(0.5)),
        *(Dense(4096), ReLU(), Dropout(0.5)),
        Dense(1000),
    ),
)
RESNET18 = Network(
    (3, 224, 224),
    (
        *(*_normalized(64, 7, stride=2), ReLU(), MaxPool(3, 2, padding=1)),
        *(*_basic_block(64, stride=1), *_basic_block(64, stride=1)),
        *(*_basic_block(128, stride=2), *_basic_block(128, stride=1)),
        *(*_basic_block(256, stride=2), *_basic_block(256, stride=1)),
        *(*_basic_block(512, stride=2), *_basic_block(512, stride=1)),
        *(GlobalAvgPool(), Dense(1000)),
    ),
)
UNET = Network((3, 128, 128), (*_u(32, 64, 128, 256, 512), Conv(8, 1)))
MOBILE = Network(
    (3, 128, 128),
    (
        *(*_normalized(32, 3, stride=2), ReLU(), *_separable(32, 64)),
        *(*_separable(64, 128, stride=2), *_separable(128, 128)),
        *(*_separable(128, 256, stride=2), *_separable(256, 256)),
        *(*_separable(256, 512, stride=2), *_separable(512, 512)),
        *(GlobalAvgPool(), Dense(100)),
    ),
)
GROUP_NORMED = Network(
    VGG.input_shape, tuple(GroupNorm(8) if each == BatchNorm() else each for each in VGG.layers)
)
SPEECH = Network(
    (1, 40, 98),  # a second's spectrogram
    (
        *(Conv(20, 5, padding=2), ReLU(), _POOL),
        *(Conv(40, 3), ReLU(), MaxPool(3, 2)),
        *(Conv(56, 3, padding=1), ReLU(), AvgPool(2, 2)),
        *(Flatten(), *_dense(150, 12)),
    ),
)
STRIDED = Network(
    (3, 56, 56),
    (
        *(*_normalized(24, 5, stride=2), ReLU()),
        *_basic_block(24, stride=1),
        *_basic_block(48, stride=2),
        *_basic_block(96, stride=2),
        *(GlobalAvgPool(), Dense(37)),
    ),
)
