"""Runs every GPU kernel family in every precision, for `make sanitize` to watch.

python tests/sanitize.py [PLAN [PRECISION]] runs only a part, so that several can run at once.
"""

import functools
import itertools
import sys

import cases
import fused_cases
import image_cases
import layered_cases
import numpy as np
import pytest
import tiles

import hotloop as hl
from hotloop import nn
from hotloop._backends.cuda import emulation
from hotloop._backends.cuda.cost import Costs
from hotloop._backends.cuda.driver import Gpu
from hotloop._backends.cuda.fused import search, team_layout
from hotloop._images.train.speedrun import Speedrun
from hotloop._inspection.network_json import SigmoidNetwork
from hotloop._inspection.one_pass import run_pass
from hotloop._matrix import queue

PRECISIONS = ("float64", "float32", "tf32", "bfloat16")
# Between them: every kind of job, short batches, and sums that are cut into parts.
SEEDS = (2, 4, 7)


def repeated(array, rows):
    return np.resize(array, (rows, *array.shape[1:]))


def train(model, x, y, batch_size, augment=()):
    x, y = (repeated(array, batch_size + 3) for array in (x, y))
    options = {"sample_weight": np.ones(len(x)), "validation": (x[:9], y[:9]), "augment": augment}
    history = model.fit(x, y, epochs=2, batch_size=batch_size, **options)
    assert np.isfinite(history.loss).all() and np.isfinite(model.predict(x[:131])).all()


def layered(precision):
    for seed, batch_size in zip(SEEDS, (1100, 1100, 40), strict=True):
        case = cases.draw(seed, widest=129)
        model = case.model("cuda", precision, plan="layered")
        train(model, case.x, case.y, batch_size)
        model.train_step(case.x[:77], case.y[:77])
    for run in layered_cases.CASES.values():
        run(device="cuda", precision=precision, plan="layered")


def grids(precision):
    x = np.random.default_rng(0).uniform(-0.5, 1.5, (100, 3))
    for features, interpolation in ((1, "linear"), (2, "smoothstep"), (3, "linear"), (4, "linear")):
        layers = [nn.HashGrid(5, features, 1000, 2, 1.9, interpolation), nn.Dense(3)]
        train(hl.Model(layers, 3, device="cuda", precision=precision), x, x, 700)
    for table_size in (1000, 2**17):  # enough rows to keep all or some levels in shared memory
        layers = [nn.HashGrid(3, 2, table_size, 8, 2.5), nn.Dense(3)]
        train(hl.Model(layers, 3, device="cuda", precision=precision), x, x, 33_001)


def teams(precision):
    for index, run in enumerate(fused_cases.WIDE_CASES.values()):
        shapes = search._TEAM_SHAPES
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(search, "_TEAM_SHAPES", (shapes[index % len(shapes)],))
            monkeypatch.setattr(team_layout, "QUICK_TO_COMPILE", 0)
            monkeypatch.setattr(Costs, "fused", lambda _, each: -len(each.ops) * each.flow.team)
            run(device="cuda", precision=precision, plan="fused")


def fused(precision):
    for seed, batch_size in zip(SEEDS, (5000, 700, 40), strict=True):
        case = cases.draw(seed, widest=33)
        train(case.model("cuda", precision, plan="fused"), case.x, case.y, batch_size)
    # Several iterations a block, with gradients on chip; a fused region after a layered matmul.
    for inputs, batch_size in ((20, 40_000), (700, 100)):
        layers = [nn.Dense(60), nn.ReLU(), nn.Dense(50), nn.ReLU(), nn.Dense(3)]
        model = hl.Model(layers, inputs, device="cuda", precision=precision, plan="fused")
        x = np.random.default_rng(0).normal(size=(100, inputs))
        train(model, x, x[:, :3], batch_size)
    # With an older GPU's shared memory, its gradients are summed during the pass.
    layers = [*[nn.Dense(64), nn.ReLU()] * 4, nn.Dense(3)]
    model = hl.Model(layers, 32, device="cuda", precision=precision, plan="fused")
    train(model, x[:, :32], x[:, :3], 40_000)


def resident(precision):
    for seed, batch_size in zip(SEEDS, (11, 64, 200), strict=True):
        case = cases.draw(seed, widest=24)
        model = case.model("cuda", precision, plan="resident")
        train(model, case.x, case.y, batch_size)
    x, y = (repeated(array, 17) for array in (case.x, case.y))
    result = hl.sweep(model, x, y, grid={"seed": range(3)}, epochs=3, batch_size=11, folds=2)
    assert not result.table[0]["diverged"]
    # So many members that they share multiprocessors, in half-size blocks.
    layers = [nn.Dense(64), nn.ReLU(), nn.Dense(64), nn.ReLU(), nn.Dense(1)]
    model = hl.Model(layers, 16, device="cuda", precision=precision)
    seeds = range(Gpu(0).limits.multiprocessors + 1)
    x = np.random.default_rng(0).normal(size=(70, 16))
    config = {"epochs": 1, "batch_size": 64, "validation": (x[:2], x[:2, 0])}
    assert not hl.sweep(model, x, x[:, 0], grid={"seed": seeds}, **config).table[0]["diverged"]


def images(precision):
    for seed in (1, 3, 5):
        case = image_cases.draw(seed)
        augment = ("flip", "crop") * (case.y.ndim == 1)  # not for targets that are images
        train(case.model("cuda", precision), case.x, case.y, 9, augment=augment)
    if precision in ("tf32", "bfloat16"):  # wide enough for halos, with ragged tiles and channels
        block = [nn.Conv2d(120, 3, padding=1), nn.BatchNorm(), nn.ReLU()]
        layers = [*block, *block, nn.MaxPool2d(2), *block, nn.Flatten(), nn.Dense(3)]
        model = hl.Model(layers, (3, 15, 14), device="cuda", precision=precision)
        x = np.random.default_rng(0).normal(size=(9, 3, 15, 14))
        train(model, x, x[:, :, 0, 0], 129)
        # Narrow enough to be direct, in several runs of pixels.
        layers = [nn.Conv2d(6, 5, padding=2), nn.MaxPool2d(2), nn.Conv2d(16, 5), nn.Flatten()]
        model = hl.Model([*layers, nn.Dense(3)], (1, 38, 35), device="cuda", precision=precision)
        x = np.random.default_rng(0).normal(size=(9, 1, 38, 35))
        train(model, x, x[:, 0, 0, :3], 129)


def speedrun(precision):
    """Muon and the augmentations; and in bfloat16 on Hopper, the persistent convolutions."""
    ways = [lambda monkeypatch: None]
    if precision == "bfloat16" and Gpu(0).limits.has_warpgroups:
        ways = [tiles.keep_to_few_channels, functools.partial(tiles.keep_to_batch_tiles, 4, 2)]
    x = np.random.default_rng(0).integers(256, size=(9, 3, 16, 14), dtype=np.uint8)
    for keep, own in zip(ways, (precision, "float16"), strict=False):
        with pytest.MonkeyPatch.context() as monkeypatch:
            keep(monkeypatch)
            settings = Speedrun(widths=(40, 200), precision=own)
            model = settings.model(x, 3, device="cuda")
            train(model, x, np.arange(9) % 3, 67, settings.augment)


def large_tiles(precision):
    ways = [tiles.keep_to_bands] * (precision != "float64")
    if Gpu(0).limits.has_warpgroups:
        ways += [
            functools.partial(tiles.keep_to_warpgroups, tile)
            for kind, tile in tiles.WARPGROUP_TILES
            if kind == precision
        ]
    for keep in ways:
        with pytest.MonkeyPatch.context() as monkeypatch:
            keep(monkeypatch)
            layers = [nn.Conv2d(24, 1), nn.Conv2d(20, 3, stride=2), nn.Flatten(), nn.Dense(3)]
            model = hl.Model(layers, (9, 9, 8), device="cuda", precision=precision, plan="layered")
            x = np.random.default_rng(0).normal(size=(9, 9, 9, 8))
            train(model, x, x[:, :3, 0, 0], 11)


def clusters(precision):
    if Gpu(0).limits.has_warpgroups:
        with pytest.MonkeyPatch.context() as monkeypatch:
            tiles.keep_to_clusters(2, monkeypatch)
            layers = [nn.Dense(333), nn.Dense(300), nn.Dense(3)]
            model = hl.Model(layers, 301, device="cuda", precision=precision, plan="layered")
            x = np.random.default_rng(0).normal(size=(9, 301))
            train(model, x, x[:, :3], 37)


def matrices(precision):
    if precision not in ("float32", "float64"):
        return
    queue.queue_for("cuda").pool._spare_bytes = 0  # each matrix is an allocation of its own size
    run_pass(
        SigmoidNetwork([np.ones((5, 19))], [np.ones(19)], np.ones((37, 5)), np.ones((37, 19))),
        "cuda",
    )
    for rows, depth, columns in ((5, 3001, 7), (1531, 67, 1409), (1540, 68, 1412), (300, 40, 280)):
        a, b = (
            hl.Matrix.uniform(shape, device="cuda", dtype=precision)
            for shape in ((rows, depth), (depth, columns))
        )
        for x, y in itertools.product((a, a.transpose().T), (b, b.transpose().T)):
            z = (x @ y)[::-1, 1:].sigmoid()
            assert z.sum(0).sum() + z.sum(1).sum() > 0
    for layout, side in itertools.product(("nchw", "nhwc"), (8, 9)):
        x = hl.Matrix.uniform((2, side, side, side), device="cuda", dtype=precision)
        options = {"stride": 2, "padding": 1, "layout": layout}
        columns = hl.ops.im2col(x, 3, **options)
        assert hl.ops.col2im(columns, side, 3, overlap="mean", **options).sum() == x.sum()
        w = np.ones((5, side, 3, 3), precision)
        dx, _, _ = hl.ops.conv2d_backward(x, w, hl.ops.conv2d(x, w, **options), **options)
        assert hl.ops.max_pool2d(dx, 2).sum() > 0


if __name__ == "__main__":
    # More would hide an overrun.
    emulation.shared_bytes_to_ask = lambda nbytes, emulated, own: nbytes
    runs = layered, grids, fused, teams, resident, images, speedrun, large_tiles, clusters
    runs += (matrices,)
    plans = {run.__name__: run for run in runs}
    for plan, precision in itertools.product(sys.argv[1:2] or plans, sys.argv[2:] or PRECISIONS):
        plans[plan](precision)
    print("done")
