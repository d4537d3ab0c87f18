"""The convolutional networks that train from scratch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hotloop import nn
from hotloop._model.comparison import RowShape


class Preset(NamedTuple):
    layers: Callable[[RowShape, int], list[nn.Layer]]  # from a row's shape and the outputs
    shortest_side: int


def dense_head(widths: Sequence[int], outputs: int) -> list[nn.Layer]:
    hidden = [layer for width in widths for layer in (nn.Dense(width), nn.ReLU())]
    return [nn.Flatten(), *hidden, nn.Dense(outputs)]


def _blocks(*widths: int) -> list[nn.Layer]:
    return [
        layer
        for channels in widths
        for layer in (nn.Conv2d(channels, 3, padding=1, bias=False), nn.BatchNorm(), nn.ReLU())
    ]


def _pooled(*widths: int) -> list[nn.Layer]:
    return [*_blocks(*widths), nn.MaxPool2d(2)]


def _lenet(shape: RowShape, outputs: int) -> list[nn.Layer]:
    return [
        *(nn.Conv2d(6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *dense_head((120, 84), outputs),
    ]


def _cifar(shape: RowShape, outputs: int) -> list[nn.Layer]:
    body = [*_pooled(32), *_pooled(64), *_pooled(128, 128), *_pooled(256, 256)]
    return [*body, *dense_head((1000,), outputs)]


def _vgg(shape: RowShape, outputs: int) -> list[nn.Layer]:
    return [*_pooled(64, 64), *_pooled(128, 128), *_pooled(256, 256), *dense_head((), outputs)]


def _resnet9(shape: RowShape, outputs: int) -> list[nn.Layer]:
    return [
        *_blocks(64),
        *_pooled(128),
        nn.Residual(_blocks(128, 128)),
        *_pooled(256),
        *_pooled(512),
        nn.Residual(_blocks(512, 512)),
        nn.MaxPool2d((shape[1] // 8, shape[2] // 8)),  # all that is left: 4x4 of 32x32
        *dense_head((), outputs),
    ]


CONVOLUTIONAL = {
    "lenet": Preset(_lenet, 12),
    "cifar": Preset(_cifar, 16),
    "vgg": Preset(_vgg, 8),
    "resnet9": Preset(_resnet9, 8),
}
