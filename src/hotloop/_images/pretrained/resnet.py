"""ResNet (He and others, 2016), with the names that timm and torchvision give its weights."""

from typing import Any, NamedTuple

import numpy as np

from hotloop import nn

HEAD = "fc"
_STEM_WIDTH, _EXPANSION = 64, 4


class Layout(NamedTuple):
    blocks: tuple[int, ...]  # in each stage
    has_bottlenecks: bool


LAYOUTS = {
    "resnet18": Layout((2, 2, 2, 2), False),
    "resnet34": Layout((3, 4, 6, 3), False),
    "resnet50": Layout((3, 4, 6, 3), True),
    "resnet101": Layout((3, 4, 23, 3), True),
    "resnet152": Layout((3, 8, 36, 3), True),
}


def _convolution(channels: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(channels, size, stride=stride, padding=size // 2, bias=False)


def _shortcut(channels: int, stride: int, projects: bool) -> Any:
    return nn.Sequential(_convolution(channels, 1, stride), nn.BatchNorm()) if projects else None


class BasicBlock(nn.Module):
    def __init__(self, width: int, stride: int, is_first: bool) -> None:
        self.conv1, self.bn1 = _convolution(width, 3, stride), nn.BatchNorm()
        self.conv2, self.bn2 = _convolution(width, 3), nn.BatchNorm()
        self.downsample = _shortcut(width, stride, is_first and stride > 1)

    def forward(self, x: Any) -> Any:
        h = self.bn2(self.conv2(nn.relu(self.bn1(self.conv1(x)))))
        return nn.relu(h + (self.downsample(x) if self.downsample else x))


class Bottleneck(nn.Module):
    def __init__(self, width: int, stride: int, is_first: bool) -> None:
        self.conv1, self.bn1 = _convolution(width, 1), nn.BatchNorm()
        self.conv2, self.bn2 = _convolution(width, 3, stride), nn.BatchNorm()
        self.conv3, self.bn3 = _convolution(_EXPANSION * width, 1), nn.BatchNorm()
        self.downsample = _shortcut(_EXPANSION * width, stride, is_first)

    def forward(self, x: Any) -> Any:
        h = nn.relu(self.bn2(self.conv2(nn.relu(self.bn1(self.conv1(x))))))
        return nn.relu(self.bn3(self.conv3(h)) + (self.downsample(x) if self.downsample else x))


class ResNet(nn.Module):
    """It takes normalised images in colour or grey; or with `normalize`, pixels."""

    preparation: Any  # of the images, if `hotloop.pretrained` has made it

    def __init__(self, layout: Layout, outputs: int, normalize: nn.Normalize | None = None) -> None:
        self.normalize = normalize
        self.conv1, self.bn1 = _convolution(_STEM_WIDTH, 7, stride=2), nn.BatchNorm()
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            _stage(layout, index) for index in range(4)
        )
        self.global_pool = nn.GlobalAvgPool2d()
        self.fc = nn.Dense(outputs)

    def features(self, x: Any) -> Any:
        """What the head takes: 512 values an image, or 2,048 with bottlenecks."""
        x = np.concatenate([x] * 3, axis=1) if x.shape[1:2] == (1,) else x
        x = self.normalize(x) if self.normalize else x
        h = self.maxpool(nn.relu(self.bn1(self.conv1(x))))
        return self.global_pool(self.layer4(self.layer3(self.layer2(self.layer1(h)))))

    def forward(self, x: Any) -> Any:
        return self.fc(self.features(x))


def _stage(layout: Layout, index: int) -> nn.Sequential:
    block, width = Bottleneck if layout.has_bottlenecks else BasicBlock, _STEM_WIDTH << index
    others = (block(width, 1, is_first=False) for _ in range(layout.blocks[index] - 1))
    return nn.Sequential(block(width, 2 if index else 1, is_first=True), *others)
