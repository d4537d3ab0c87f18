"""The scripts in examples/: shortened on the CPU, and as they stand on a GPU."""

import re
import runpy
import subprocess

import numpy as np
import pytest
import torch
from conftest import MNIST
from PIL import Image
from support import ROOT, python_command, run_python

pytestmark = pytest.mark.variants("cpu", "cuda")
EXAMPLES = ROOT / "examples"
PHOTOGRAPH = MNIST.parent / "astronaut.png"
SMALL_FIT = ("--size", 128, "--width", 64, "--batch-size", 512)


def run_example(name, device, *arguments, shortened):
    options = shortened if device == "cpu" else ()
    return run_python(EXAMPLES / name, *arguments, *options, "--device", device)


def figure(output, label):
    return float(re.search(rf"{label}: (\S+)", output)[1])


def test_fitting_a_photograph(device, tmp_path):
    if not PHOTOGRAPH.is_file():
        pytest.skip(f"needs the photograph {PHOTOGRAPH.name}, which is not in the repository")
    out = tmp_path / "fitted.png"
    output = run_example("fit_photograph.py", device, PHOTOGRAPH, "--out", out, shortened=SMALL_FIT)
    assert figure(output, "PSNR") > 29
    with Image.open(out) as fitted:
        assert fitted.size == ((128, 128) if device == "cpu" else (512, 512))


def test_the_psnr_is_that_of_the_written_picture(device, tmp_path):
    """Wider than it is high, with an edge, fine stripes and an alpha channel."""
    rows, columns = np.indices((80, 120))
    disc = np.hypot(rows - 30, columns - 45) < 22
    stripes = np.sin(columns * 0.7 + rows * 0.3) * (rows > 55)
    channels = [40 + 180 * disc, 128 + 100 * stripes, 2 * columns, np.full(disc.shape, 255)]
    picture = np.stack(channels, axis=-1).astype(np.uint8)
    Image.fromarray(picture).save(tmp_path / "drawn.png")
    files = (tmp_path / "drawn.png", "--out", tmp_path / "fitted.png")
    output = run_example("fit_photograph.py", device, *files, *SMALL_FIT, shortened=())
    with Image.open(tmp_path / "fitted.png") as fitted:
        errors = np.asarray(fitted, float) - picture[..., :3]
    psnr = 20 * np.log10(255 / np.sqrt(np.mean(errors**2)))
    assert psnr > 35 and figure(output, "PSNR") == pytest.approx(psnr, abs=0.01)


def test_a_file_that_is_no_picture():
    done = subprocess.run(**python_command(EXAMPLES / "fit_photograph.py", __file__))
    assert done.returncode and "cannot read the picture" in done.stderr
    assert "Traceback" not in done.stderr


def test_the_search_for_a_learning_rate(device):
    output = run_example("search_learning_rate.py", device, shortened=("--epochs", 10))
    assert f"Trained 256 networks on {device}" in output
    assert 0.01 < figure(output, "Best rate") < 0.3
    assert figure(output, "the best member") > 0.95 and figure(output, "the ensemble") > 0.97


def test_learning_quaternions(device):
    shortened = ("--rows", 32_768, "--epochs", 10)
    output = run_example("learn_quaternions.py", device, shortened=shortened)
    assert figure(output, "length from 1") < 1e-5
    assert figure(output, "new rotations") < (11 if device == "cpu" else 7)


def test_backpropagation_with_matrices(device):
    output = run_example("backpropagation.py", device, shortened=())
    assert f"Trained on {device}" in output and figure(output, "new digits") > 0.95


def drawn(name, device, folder, shortened=()):
    """What it prints, and its picture's pixels."""
    output = run_example(name, device, "--out", folder / "picture.png", shortened=shortened)
    with Image.open(folder / "picture.png") as picture:
        return output, np.asarray(picture, float)


def test_generating_digits(device, tmp_path):
    output, picture = drawn("generate_digits.py", device, tmp_path)
    assert figure(output, "new digits") < 18 and 5 < figure(output, "KL divergence") < 12
    real, decoded, new = np.hsplit(1 - picture / 255, 3)
    assert np.corrcoef(real.ravel(), decoded.ravel())[0, 1] > 0.9
    assert (new.mean(), new.std()) == pytest.approx((real.mean(), real.std()), rel=0.2)


def test_predicting_quantiles(device, tmp_path):
    output, picture = drawn("predict_quantiles.py", device, tmp_path)
    assert figure(output, "new points") == pytest.approx(0.9, abs=0.015)
    band = np.all(picture == [0xCF, 0xE0, 0xF5], axis=2)
    assert band[:, -100:].sum() > 3 * band[:, :100].sum() > 0


def test_recommending_films(device, tmp_path):
    output, picture = drawn("recommend_films.py", device, tmp_path)
    assert 0.49 < figure(output, "new ratings") < 0.53
    for colour in ([0xD5, 0x5E, 0], [0, 0x72, 0xB2], [0, 0x9E, 0x73]):  # a genre lies together
        assert np.argwhere(np.all(picture == colour, axis=2)).std(axis=0).max() < 40


def test_segmenting_shapes(device, tmp_path):
    shortened = ("--side", 16, "--width", 8, "--images", 1024, "--epochs", 4)
    output, picture = drawn("segment_shapes.py", device, tmp_path, shortened)
    assert figure(output, "over union") > 0.85
    _, true, found = np.vsplit(picture, 3)
    assert np.all(true == found, axis=2).mean() > 0.95


def test_solving_burgers(device, tmp_path):
    shortened = ("--points", 512, "--width", 16, "--adam-steps", 3000, "--lbfgs-steps", 300)
    output, picture = drawn("solve_burgers.py", device, tmp_path, shortened)
    assert figure(output, "after LBFGS") < (0.25 if device == "cpu" else 1.5e-3)
    upper, lower = picture[50, 400], picture[150, 400]
    assert upper[2] > upper[0] and lower[0] > lower[2]


def test_learning_a_diffusivity(device, tmp_path):
    output, _ = drawn("learn_diffusivity.py", device, tmp_path)
    assert figure(output, "Learned diffusivity") == pytest.approx(0.07, rel=0.05)


def test_fitting_a_distance(device, tmp_path):
    output, picture = drawn("fit_distance.py", device, tmp_path, ("--epochs", 20))
    assert figure(output, "of the distance") < 0.03
    is_covered = (picture < 255).any(axis=2)
    assert is_covered[200, 60] and not is_covered[200, 200] and not is_covered[:60].any()


def test_balancing_a_pole(device):
    output = run_example("balance_pole.py", device, shortened=())
    assert figure(output, "balanced in hotloop") > 100  # a random policy lasts about 22 steps


@pytest.mark.variants("cpu")
def test_the_poles_two_agents_learn_alike(device):
    example = runpy.run_path(str(EXAMPLES / "balance_pole.py"))
    threads, states = torch.get_num_threads(), np.eye(4, dtype=np.float32) / 10
    ours, theirs = example["HotloopAgent"](0, 50, device), example["TorchAgent"](0, 50)
    torch.set_num_threads(threads)
    for agent in (ours, theirs):
        example["train"](agent, 50, np.random.default_rng(0))
    expected = theirs.target(torch.from_numpy(states))
    np.testing.assert_allclose(ours.target.predict(states), expected, atol=1e-4)
