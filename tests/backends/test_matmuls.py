"""Matmuls of small whole numbers, which every precision must get exactly."""

import numpy as np
import pytest
from tiles import every_warpgroup_tile, keep_to_bands, keep_to_clusters, keep_to_warpgroups

import hotloop as hl
from hotloop import nn, optim
from hotloop._backends.cuda import limits, tiling

PRECISIONS = ["float64", "float32", "tf32", "bfloat16"]


def whole_numbers(seed, *shape, most=3):
    return np.random.default_rng(seed).integers(-most, most + 1, shape).astype(np.float64)


def check_three_matmuls(device, precision, rows, inputs, outputs, **options):
    model = hl.Model([nn.Dense(outputs)], inputs, device=device, precision=precision, **options)
    weight, bias = whole_numbers(0, outputs, inputs), whole_numbers(1, outputs)
    x, dy = whole_numbers(2, rows, inputs), whole_numbers(3, rows, outputs)
    model.set_weights({"0.weight": weight, "0.bias": bias})
    np.testing.assert_array_equal(model.forward(x, training=True), x @ weight.T + bias)
    model.backward(grad=dy)
    np.testing.assert_array_equal(model.input_gradient(), dy @ weight)
    np.testing.assert_array_equal(model.gradients()["0.weight"], dy.T @ x)
    np.testing.assert_array_equal(model.gradients()["0.bias"], dy.sum(axis=0))
    return model


@pytest.mark.variants("cpu-avx512", "cpu-avx2", "cpu-generic")
@pytest.mark.parametrize("precision", PRECISIONS[:2])
def test_every_remainder_on_the_cpu(device, precision):
    sizes = [1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 15, 16, 17, 31, 32, 48, 64, 65, 127, 130, 300]
    generator = np.random.default_rng(0)
    for index, shape in enumerate(
        zip(*(generator.permutation(sizes) for _ in range(3)), strict=True)
    ):
        check_three_matmuls(device, precision, *map(int, shape), threads=1 + index % 4)


@pytest.mark.variants("cuda")
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("shape", tiling._SHAPES, ids=str)
def test_every_tile_on_the_gpu(device, precision, shape, monkeypatch):
    from hotloop._backends.cuda.driver import Gpu

    held, matmul = Gpu(0).limits, tiling.MatmulShape(523, 141, 601, (True, True))
    unit = tiling.unit_for(precision, held)
    if precision == "float64" and not tiling.fitting([shape], matmul, unit, held):
        pytest.skip("too many sums for the registers or the shared memory, so never chosen")
    monkeypatch.setattr(tiling, "_SHAPES", (shape,))
    monkeypatch.setattr(tiling, "_WARPGROUP_UNITS", {})
    check_three_matmuls(device, precision, 523, 601, 141)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS[1:])
def test_a_tile_stored_in_bands(precision, monkeypatch):
    keep_to_bands(monkeypatch)
    check_three_matmuls("cuda", precision, 523, 601, 141)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS)
def test_more_parts_than_run_at_once(precision, monkeypatch):
    monkeypatch.setattr(limits, "MOST_TERMS", 200)
    check_three_matmuls("cuda", precision, 70_001, 33, 70)


@pytest.mark.gpu
@every_warpgroup_tile
@pytest.mark.parametrize("sizes", [(523, 601, 141), (1300, 30, 300)], ids=str)
def test_every_tile_of_warpgroups(precision, tile, sizes, monkeypatch):
    keep_to_warpgroups(tile, monkeypatch)
    check_three_matmuls("cuda", precision, *sizes)


@pytest.mark.gpu
@every_warpgroup_tile
def test_warpgroups_sum_in_runs(precision, tile, monkeypatch):
    keep_to_warpgroups(tile, monkeypatch)
    monkeypatch.setattr(limits, "MOST_TERMS", 130)
    check_three_matmuls("cuda", precision, 523, 601, 141)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("cluster", "shape"), [(2, (16, 16, 16, 16)), (4, (64, 64, 32, 32))])
def test_a_cluster_shares_the_depth(precision, cluster, shape, monkeypatch):
    keep_to_clusters(cluster, monkeypatch)
    monkeypatch.setattr(tiling, "_SHAPES", (shape,))
    monkeypatch.setattr(tiling, "_WARPGROUP_UNITS", {})
    model = check_three_matmuls("cuda", precision, 13, 1001, 973)
    assert f"{cluster} blocks each" in model.explain(13)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS[2:])
def test_a_cluster_of_warpgroups(precision, monkeypatch):
    keep_to_clusters(4, monkeypatch)
    keep_to_warpgroups((128, 128), monkeypatch)
    model = check_three_matmuls("cuda", precision, 203, 1001, 973)
    assert "on warpgroups, 4 blocks each" in model.explain(203)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS)
def test_warps_sum_in_runs(precision, monkeypatch):
    monkeypatch.setattr(limits, "MOST_TERMS", 20)
    check_three_matmuls("cuda", precision, 523, 601, 141)


@pytest.mark.variants("cpu", "cuda", "cuda-sm75")
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("shape", [(1, 1, 1), (70_001, 33, 3), (5, 3000, 2100)], ids=str)
def test_extreme_shapes(device, precision, shape):
    check_three_matmuls(device, precision, *shape)


@pytest.mark.variants("cpu", "cuda")
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("rows", "batch_size"), [(20_001, 20_000), (301, 300), (65, 64)])
def test_a_short_batch_sees_nothing_of_the_long_one(device, precision, rows, batch_size):
    """The first batch has no gradient, and the second has one row."""
    options = {"loss": "sum_of_squares", "optimizer": optim.SGD(1), "threads": 3}
    model = hl.Model([nn.Dense(400)], 300, device=device, precision=precision, **options)
    model.set_weights({name: 0 * array for name, array in model.weights().items()})
    x, y = whole_numbers(0, rows, 300), whole_numbers(1, rows, 400)
    x[1:-1:2], y[1:-1:2] = x[:-1:2], -y[:-1:2]  # pairs whose gradients cancel
    model.fit(x, y, epochs=1, batch_size=batch_size, shuffle=False)
    np.testing.assert_array_equal(model.weights()["0.weight"], 2 * np.outer(y[-1], x[-1]))
    np.testing.assert_array_equal(model.weights()["0.bias"], 2 * y[-1])


@pytest.mark.variants("cuda")
@pytest.mark.parametrize(("precision", "last_bit"), [("tf32", 2**-10), ("bfloat16", 2**-7)])
def test_tensor_cores_get_rounded_operands(device, precision, last_bit):
    model = hl.Model([nn.Dense(1, bias=False)], 1, device=device, precision=precision)
    if model.precision != precision:
        pytest.skip("this GPU has no such tensor cores")
    model.set_weights({"0.weight": [[1]]})
    actual = model.predict([[1 + 0.75 * last_bit], [1 + 0.25 * last_bit], [np.nan]])
    np.testing.assert_array_equal(actual[:, 0], [1 + last_bit, 1, np.nan])
