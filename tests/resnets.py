"""ResNet checkpoints for the tests, and a ResNet in PyTorch's own functions to compare with."""

import functools
import os

import numpy as np
import pytest
import safetensors.numpy

import hotloop as hl
from hotloop._images.pretrained.resnet import LAYOUTS, ResNet


@functools.cache
def drawn_weights(name="resnet18", outputs=5):
    """They keep the activations' size, and no BatchNorm is the identity."""
    shapes = hl.Model(ResNet(LAYOUTS[name], outputs), (3, 32, 32), device="reference").weights()
    generator, weights = np.random.default_rng(0), {}
    for key, array in shapes.items():
        if array.ndim > 1:
            values = generator.standard_normal(array.shape, np.float32) * (2 / array[0].size) ** 0.5
        elif key.endswith(("weight", "running_var")):
            values = generator.uniform(0.6, 1, array.shape) / (1 + 2 * key.endswith("3.weight"))
        else:
            values = generator.normal(0, 0.1, array.shape)
        weights[key] = values.astype(np.float32)
    return weights


def write_checkpoint(path, weights=None):
    counter = {"bn1.num_batches_tracked": np.array(7)}
    safetensors.numpy.save_file((weights or drawn_weights()) | counter, path)
    return path


def skip_if_offline():
    if os.environ.get("HF_HUB_OFFLINE"):
        pytest.skip("downloads ResNet-18, and HF_HUB_OFFLINE is set")


def logits_by_pytorch(weights, x):
    import torch
    from torch.nn import functional as F  # noqa: N812

    w = {name: torch.tensor(array, dtype=torch.float64) for name, array in weights.items()}

    def layer(h, conv, norm, stride=1):
        h = F.conv2d(h, w[f"{conv}.weight"], None, stride, w[f"{conv}.weight"].shape[-1] // 2)
        keys = "running_mean", "running_var", "weight", "bias"
        return F.batch_norm(h, *(w[f"{norm}.{key}"] for key in keys))

    h = F.max_pool2d(layer(torch.tensor(x, dtype=torch.float64), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in sorted({name[:8] for name in w if name.startswith("layer")}):
        stride, depth = 1 + (block[5] > "1" and block[7] == "0"), 2 + (f"{block}.conv3.weight" in w)
        y = h
        for n in range(1, depth + 1):
            y = layer(y, f"{block}.conv{n}", f"{block}.bn{n}", stride if n == depth - 1 else 1)
            y = y.relu() if n < depth else y
        if f"{block}.downsample.0.weight" in w:
            h = layer(h, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        h = (y + h).relu()
    return F.linear(h.mean((2, 3)), w["fc.weight"], w["fc.bias"]).numpy()
