"""`hotloop inspect`."""

import itertools
import json

import numpy as np
import pytest
import torch
from conftest import GPUS, MNIST
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, refusal, run_python

import hotloop as hl
from hotloop._backends.cuda.choice import planned
from hotloop._backends.cuda.lowering.context import make_context
from hotloop._backends.cuda.rows import arrange
from hotloop._backends.layout import Layout
from hotloop._inspection import network_json
from hotloop._inspection.network_json import read_network
from hotloop._inspection.one_pass import network_of, run_pass, trace_pass

SAMPLE = MNIST.parent / "network.json"
SMALL = {"shape": [2, 1], "weights": [0, 0], "biases": [0], "input": [1, 2], "output": [1]}


def written(folder, document):
    path = folder / "network.json"
    path.write_text(document if isinstance(document, str) else json.dumps(document))
    return path


@pytest.mark.variants("cpu", "cuda")
def test_the_sample_network(device):
    if not SAMPLE.is_file():
        pytest.skip(f"needs {SAMPLE.name}, which is not in the repository")
    actual = json.loads(
        run_python("-m", "hotloop", "inspect", SAMPLE, "--json", "--device", device)
    )
    assert list(actual) == ["activations", "errors", "weight_gradients", "bias_gradients"]
    expected = [[0.956333, 0.922289, 0.794227], [0.951101, 0.917815, 0.781531]]
    np.testing.assert_allclose(actual["activations"][-1], expected, rtol=0, atol=1e-6)
    assert [np.shape(each) for each in actual["weight_gradients"]] == [(5, 4), (4, 3)]


def test_it_prints_as_numpy_would(tmp_path):
    assert run_python("-m", "hotloop", "inspect", written(tmp_path, SMALL)) == (
        "Layer 1: 2 -> 1\nactivations:\n[[0.5]]\nerrors:\n[[-0.5]]\n"
        "weight gradients:\n[[-0.5]\n [-1. ]]\nbias gradients:\n[-0.5]\n"
    )


@pytest.mark.variants("reference", "cpu", "cuda", "cuda-sm75")
@pytest.mark.parametrize(
    ("widths", "rows"),
    [
        ([1, 1], 1),
        ([2, 3, 7, 20], 3),
        ([17, 40, 3, 33], 131),
        ([3, 4, 5], 5000),
        ([300, 700, 1100], 9),
        ([3] * 20, 2),
    ],
)
def test_the_gradients_are_pytorchs(device, widths, rows, tmp_path):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(*sizes).double() for sizes in itertools.pairwise(widths)]
    x, y = torch.randn(rows, widths[0]).double(), torch.rand(rows, widths[-1]).double()
    sums = []
    for layer in layers:
        sums.append(layer(sums[-1].sigmoid() if sums else x))
        sums[-1].retain_grad()
    torch.nn.functional.binary_cross_entropy_with_logits(sums[-1], y, reduction="sum").backward()
    flat = {"weights": [each.weight.T for each in layers], "biases": [each.bias for each in layers]}
    flat |= {"input": [x], "output": [y]}
    document = {key: [v for t in some for v in t.ravel().tolist()] for key, some in flat.items()}
    actual = run_pass(read_network(written(tmp_path, document | {"shape": widths})), device)
    expected = {
        "activations": [each.sigmoid() for each in sums],
        "errors": [each.grad for each in sums],
        "weight_gradients": [each.weight.grad.T for each in layers],
        "bias_gradients": [each.bias.grad for each in layers],
    }
    for name, tensors in expected.items():
        for array, tensor in zip(getattr(actual, name), tensors, strict=True):
            assert_close(array, tensor.detach(), "float32", name, {"float32": 1e-5})


@pytest.mark.parametrize("gpu", GPUS)
def test_a_network_that_fits_is_one_launch(gpu):
    compiler = pytest.importorskip("hotloop._backends.cuda.compiler", reason="needs the GPU extra")

    def launches(widths, rows):
        network = network_of(widths)
        layout = Layout(network.parameters.values(), arrange)
        context = make_context(trace_pass(network).graph, rows, layout, "float32", GPUS[gpu])
        return planned("auto", context)[1].launches

    (launch,) = launches([5, 4, 3], 2)
    assert (
        compiler.compile_soon(launch.source, GPUS[gpu].capability).result().startswith(b"\x7fELF")
    )
    assert len(launches([1, 1], 1)) == len(launches([17, 40, 3, 33], 1000)) == 1
    assert len(launches([784, 100, 10], 2)) > 1 and len(launches([5, 4, 3], 100_000)) > 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": [0] * 3}, r'"weights" has the wrong length: expected 2 .*, found 3'),
        ({"biases": []}, r'"biases" has the wrong length: expected 1 .*, found 0'),
        ({"input": [1, 2, 3]}, r"expected 2 for each sample \(such as 2 or 4\), found 3"),
        ({"input": []}, "expected 2 for each sample .*, found 0"),
        ({"input": [1, 2, 3, 4]}, r'"output" has the wrong length: expected 2 .*, found 1'),
        ({"shape": [2]}, "2 to 501 widths"),
        ({"shape": [2, 0]}, "between 1 and"),
        ({"shape": [2, 1.5]}, "whole number"),
        ({"shape": [2, 2**24, 2**24]}, "expected 281475010265088"),
        ({"weights": [[0], [0]]}, "flat list of numbers, but has a list at index 0"),
        ({"weights": [0, True]}, "has true at index 1"),
        ({"weights": [0, "1"]}, "has text at index 1"),
        ({"biases": 0}, "flat list"),
        ({"input": [1, float("nan")]}, "nan at index 1"),
        ({"input": [1, 1e39]}, "no finite float32"),
        ({"Shape": [2, 1]}, '"shape" is given twice'),
        ('{"shape": [1, 1]}', '"weights" is missing'),
        ("[1]", "must be an object"),
        ('{"shape": [1, 1],}', "is not JSON: .* line 1"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_wrong_file(change, message, tmp_path):
    with pytest.raises(hl.FileError, match=message):
        read_network(written(tmp_path, change if isinstance(change, str) else SMALL | change))


def test_a_missing_and_a_huge_file(tmp_path, monkeypatch):
    assert "cannot read" in refusal("inspect", tmp_path / "none.json")
    monkeypatch.setattr(network_json, "MOST_BYTES", 10)
    with pytest.raises(hl.FileError, match="the limit for a network"):
        read_network(written(tmp_path, SMALL))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_letter_case_other_keys_and_a_byte_order_mark(encoding, tmp_path):
    document = {
        "Note": {"input": "é", "Input": 1},
        **{key.title(): value for key, value in SMALL.items()},
    }
    (tmp_path / "a").write_text(json.dumps(document, ensure_ascii=False, indent=1), encoding)
    assert read_network(tmp_path / "a").inputs.tolist() == [[1, 2]]


@given(st.data())
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, data):
    path, contents = tmp_path_factory.mktemp("damaged") / "a", bytearray(json.dumps(SMALL), "ascii")
    place = data.draw(st.integers(0, len(contents) - 1))
    contents[place : place + 1] = data.draw(st.binary(max_size=3) | st.sampled_from([b"9", b"-1"]))
    path.write_bytes(contents)
    try:
        network = read_network(path)
    except hl.FileError as error:
        assert str(path) in str(error)
    else:
        assert network.inputs.shape[1] == len(network.weights[0])
