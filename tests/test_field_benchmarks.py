"""The fields' benchmark gives hotloop and its peers the same work."""

import re
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.fields import photograph, with_hotloop, with_torch
from benchmarks.fields.problems import fields


@pytest.mark.parametrize("name", fields("cpu"))
def test_the_peers_have_the_same_loss(name):
    field = replace(fields("cpu")[name], batch_size=64, precision="float64")
    if field.grid:
        field = replace(field, grid=replace(field.grid, table_size=2**13))
    model, weights = with_hotloop.build_model(field, "reference", "auto"), field.initial_weights()
    batch = [each[0, :8].astype(float) for each in field.arrays()]
    if field.grid:
        weights["table"] *= 1e4
        in_order = sorted(weights.items(), key=lambda item: item[0] != "table")
        model.set_weights(dict(zip(model.weights(), dict(in_order).values(), strict=True)))
        ours = np.mean((model.predict(batch[0]) - batch[1]) ** 2)
    else:
        ours = sum(map(np.mean, model.apply(partial(with_hotloop.terms, field), *batch).values()))
    tensors = {key: torch.tensor(each).double() for key, each in weights.items()}
    theirs = with_torch.loss_of(field, tensors, *map(torch.tensor, batch))
    assert ours == pytest.approx(theirs.item(), rel=1e-9)
    with_hotloop.prepare(field, "reference", "auto").run(2)


def test_a_photograph_is_fitted_and_timed(tmp_path, monkeypatch):
    ramp = np.linspace(0, 255, 8 * 12 * 3).reshape(8, 12, 3)
    Image.fromarray(ramp.astype(np.uint8)).save(picture := tmp_path / "ramp.png")
    monkeypatch.setattr(photograph, "INFERENCE_CALLS", 1)
    text = photograph.summary("cpu", picture, steps=100, seeds=2)
    assert float(re.search(r"([\d.]+) dB after 100 steps", text)[1]) > 30
