"""Which of Hopper's persistent convolutions a step gets, and what they take in. It needs no GPU."""

from collections import Counter

import numpy as np
import pytest
from conftest import GPUS
from cuda_planning import assert_compile, assert_in_order, plan
from tiles import keep_to_batch_tiles, keep_to_few_channels

from hotloop import nn
from hotloop._backends.cuda import batch_tiles
from hotloop._graph.window import slide
from hotloop._model.network import traced_network

HOPPER = GPUS["sm90"]


def conv(channels, **options):
    return nn.Conv2d(channels, 3, padding=1, bias=False, **options)


def planned(layers, shape, precision="bfloat16"):
    network = traced_network([*layers, nn.Flatten(), nn.Dense(3)], shape, "mse")
    made = plan(network, 1024, precision, HOPPER)
    return network, made, "\n".join(job.title for each in made.launches for job in each.jobs)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_small_images_get_each_kernel_and_it_compiles(precision):
    group = [nn.MaxPool2d(2), nn.BatchNorm(), nn.SiLU()]
    layers = [conv(64), *group, conv(256), *group, conv(256), *group[1:]]
    network, made, titles = planned(layers, (24, 31, 31), precision)
    assert_in_order(made, network.trained)
    for joint in ("(0.weight)+MaxPool", "(4.weight)+MaxPool", "Map+MaxPoolGradient"):
        assert joint in titles
    assert "MaxPoolGradient+ConvolveWeightGradient(0.weight)" in titles
    headers = "batch_tiles", "batch_tiles_gradient", "stationary_halos", "narrow_gradient"
    by_header = [[each for each in made.sources if f'"{name}.cuh"' in each] for name in headers]
    assert all(by_header)
    assert_compile([source for sources in by_header for source in sources], HOPPER)


class BesideAPooling(nn.Module):
    def __init__(self):
        self.strided = conv(64, stride=2)

    def forward(self, x):
        return self.strided(x) + nn.max_pool2d(x, 2)


@pytest.mark.parametrize("in_batch_tiles", [False, True])
@pytest.mark.parametrize(
    "layers",
    [
        [conv(64), nn.BatchNorm(), BesideAPooling()],
        [conv(64), lambda x: x.reshape(-1, 64, 8, 32), nn.MaxPool2d(2)],
        [conv(1), nn.MaxPool2d(2)],  # whose pooled image is stored in float32
    ],
    ids=["added to it", "reshaped", "one channel"],
)
def test_other_poolings_stay_apart_from_a_convolution(layers, in_batch_tiles, monkeypatch):
    keep_to_batch_tiles(2, 1, monkeypatch) if in_batch_tiles else keep_to_few_channels(monkeypatch)
    *_, titles = planned(layers, (16, 16, 16))
    assert "weight)+MaxPool" not in titles
    assert "MaxPoolGradient+Convolve" not in titles


def test_a_pooling_after_a_decreasing_map_compares_that_maps_results():
    assert "weight)+MaxPool" in planned([conv(64), nn.ReLU(), nn.MaxPool2d(2)], (16, 16, 16))[2]
    assert (
        "weight)+MaxPool" not in planned([conv(64), lambda x: -x, nn.MaxPool2d(2)], (16, 16, 16))[2]
    )


@pytest.mark.parametrize(("side", "cluster", "most"), [(1, 1, None), (2, 2, None), (1, 2, 2)])
def test_a_schedule_has_each_tile_once(side, cluster, most):
    matmul = batch_tiles.Matmul(slide((9, 7), 3, 1, 1), False, side, 64, 256)
    table = matmul.schedule(batch_tiles.Pipeline(4, 3, cluster), 1000, most, HOPPER)
    tiles = Counter(map(tuple, table[table[..., 1] < 1000][:, :2].tolist()))
    pixels = (9 // side) * (7 // side)
    assert tiles == Counter((pixel, i) for pixel in range(pixels) for i in range(0, 1000, 64))
    together = table.reshape(len(table), -1, 2 * cluster, 4)
    assert (together[..., 2:] == together[:, :, :1, 2:]).all()
    np.testing.assert_array_equal(together[:, :, 0, 2], together[..., 1].min(axis=2))
    assert (table[-1, :, :, 2] >= 1000).all()
