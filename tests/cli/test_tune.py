"""`hotloop tune`."""

import csv

import numpy as np
import pytest
from PIL import Image
from support import refusal, run_python

from hotloop._matrix.queue import queue_for
from hotloop._tuning import cases, trials

pytestmark = pytest.mark.variants("cpu", "cuda")


@pytest.mark.parametrize(
    "arguments",
    [
        ("im2col", "--shape", "5,33,47"),
        ("col2im", "--shape", "8x40x9", "--layout", "NHWC", "--dtype", "float64"),
        ("matmul", "--shape", "259,300,141"),
        ("conv2d", "--shape", "9,5,11,12,20"),
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_sweep_of_launches(device, arguments, tmp_path):
    output = run_python("-m", "hotloop", "tune", *arguments, "--device", device, cwd=tmp_path)
    assert all(f"\n{label}: " in output for label in ("best", "default", "limit"))
    with (tmp_path / "perflog.csv").open() as file:
        rows = list(csv.DictReader(file))
    titles = ["block", "grid"] if "col" in arguments[0] else ["tile", "depth"]
    assert list(rows[0])[:2] == (titles if device == "cuda" else ["threads", "chunk"])
    assert [row["status"] for row in rows if row["default"] == "1"] == ["ok"]
    assert {row["status"] for row in rows} == ({"ok", "invalid"} if device == "cuda" else {"ok"})
    for row in rows:
        assert bool(row["microseconds"]) == (row["status"] == "ok") != bool(row["reason"])
    shown = float(output.split("best:")[1].split(": ")[1].split()[0].replace(",", ""))
    times = [float(row["microseconds"]) for row in rows if row["status"] == "ok"]
    assert shown == pytest.approx(min(times), abs=0.06) and shown > 0
    with Image.open(tmp_path / "perflog.png") as picture:
        assert (np.asarray(picture) == (255, 0, 0)).all(axis=-1).any()


def test_a_launch_that_leaves_a_wrong_result_is_not_timed(device, monkeypatch):
    case = cases.Im2col(cases.Problem(queue_for(device), (2, 9, 9), 3, "nchw", np.dtype("float32")))
    lazy = [each for each in trials.settings_of(case) if each != case.variants.default][1]
    launch = case.launch
    monkeypatch.setattr(
        case, "launch", lambda each: (list, launch(each)[1]) if each == lazy else launch(each)
    )
    (wrong,) = [trial for trial in trials.run_trials(case) if trial.status == "wrong"]
    assert (wrong.setting, wrong.seconds) == (lazy, np.inf) and "882 values" in wrong.reason


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["matmull"], "Did you mean 'matmul'"),
        (["matmul", "--shape", "3,4"], "M,K,N"),
        (["im2col", "--shape", "1,2,2"], "larger than the padded image"),
        (["matmul", "--shape", "9999999,9999999,1"], "not enough memory"),
        (["matmul", "--shape", "9,9,9", "--device", "reference"], "no kernels to tune"),
        (["im2col", "--out", "missing/a.csv"], "does not exist"),
        (["conv2d", "--layout", "nhwc"], "conv2d takes no --layout"),
        (["im2col", "--out", "a.png"], "names the CSV file"),
    ],
)
def test_mistakes(arguments, message, tmp_path):
    assert message in refusal("tune", *arguments, cwd=tmp_path)
    assert not list(tmp_path.iterdir())
