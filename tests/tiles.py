"""Makes small matmuls run in the tiles that only large ones get."""

import dataclasses

import pytest

from hotloop._backends.cuda import halos, tiling

WARPGROUP_TILES = [
    (precision, tile)
    for precision, itemsize in (("tf32", 4), ("bfloat16", 2))
    for tile in tiling._WARPGROUP_SHAPES[itemsize]
]
every_warpgroup_tile = pytest.mark.parametrize(("precision", "tile"), WARPGROUP_TILES, ids=str)


def keep_to_warpgroups(tile, monkeypatch):
    from hotloop._backends.cuda.driver import Gpu

    if not Gpu(0).limits.has_warpgroups:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr(tiling, "_SHAPES", ())
    monkeypatch.setattr(tiling, "_WARPGROUP_SHAPES", {2: (tile,), 4: (tile,)})
    monkeypatch.setattr(halos.HaloPlan, "beats", lambda *arguments: False)


def keep_to_bands(monkeypatch):
    def choose(matmul, unit, limits, setting):
        (tile,) = tiling.fitting([tiling.TILES["128x128"]], matmul, unit, limits)
        return tiling.fastest([dataclasses.replace(tile, bands=2)], matmul, limits)

    monkeypatch.setattr(tiling, "choose", choose)
    monkeypatch.setattr(halos.HaloPlan, "beats", lambda *arguments: False)
