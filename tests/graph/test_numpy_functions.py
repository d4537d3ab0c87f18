"""All that a `Tensor` takes gives NumPy's result and PyTorch's gradient, or else an InputError.

A case is evaluated three times: on tensors, on NumPy's arrays, and on
PyTorch's tensors with its own implementation of NumPy.
"""

import linecache
import re

import numpy as np
import pytest
import torch
import torch._numpy as torch_numpy
from numpy_cases import (
    ARRAYS,
    BATCHES,
    CASES,
    CONSTANTS,
    MIXED_CASES,
    REFUSED,
    ROWS,
    VALUES_ONLY,
    WEIGHTS,
)
from scipy import special

import hotloop as hl
from hotloop import nn
from hotloop._graph.traced.array_functions import ARRAY_FUNCTIONS
from hotloop._graph.traced.ufuncs import UFUNCS


class Network(nn.Module):
    def __init__(self, expression):
        self.expression = expression
        for name in WEIGHTS:
            setattr(self, name, nn.Parameter(ARRAYS[name]))

    def results(self, *batches):
        weights = {name: getattr(self, name) for name in WEIGHTS}
        return results(self.expression, ARRAYS | weights | dict(zip(BATCHES, batches, strict=True)))


def flat(value):
    is_several = isinstance(value, tuple | list)
    return tuple(part for each in value for part in flat(each)) if is_several else (value,)


def results(expression, names):
    """The expression gets a file's name and a line, as a user's has."""
    linecache.cache["case.py"] = (0, None, [expression], "case.py")
    code = compile(expression, "case.py", "eval")
    return flat(eval(code, {"np": np, "special": special, "__name__": "case"} | names))


def model_of(expression, forward, device):
    network = type("Case", (Network,), {"forward": forward})(expression)
    return hl.Model(network, list(BATCHES.values()), device=device, precision="float64")


def applied(expression, device="reference"):
    model = model_of(expression, lambda self, *batches: batches[0] * self.s, device)
    return model.apply(Network.results, *(ARRAYS[name] for name in BATCHES))


def in_numpy(expression):
    with np.errstate(all="ignore"):
        return [np.asarray(each, float) for each in results(expression, ARRAYS)]


def assert_numpys(expression, device="reference"):
    pairs = zip(applied(expression, device), in_numpy(expression), strict=True)
    for index, (actual, wanted) in enumerate(pairs):
        np.testing.assert_allclose(actual, wanted, 1e-12, 1e-13, err_msg=f"#{index}", strict=True)


def pytorch_gradients(expression, spelling, factors):
    tensors = {name: torch.tensor(array, requires_grad=True) for name, array in ARRAYS.items()}
    if spelling:
        values = results(spelling, tensors | {"torch": torch, "pad": torch.nn.functional.pad})
    else:
        arrays = {name: torch_numpy.ndarray(tensor) for name, tensor in tensors.items()}
        values = [each.tensor for each in results(expression, arrays | {"np": torch_numpy})]
    total = sum(
        (value * torch.tensor(each)).sum() for value, each in zip(values, factors, strict=True)
    )
    leaves = list(tensors.values())
    gradients = torch.autograd.grad(total + 0 * tensors["s"], leaves, materialize_grads=True)
    return {name: each.numpy(force=True) for name, each in zip(tensors, gradients, strict=True)}


def assert_numpys_and_pytorchs(case, device):
    expression, _, spelling = case.partition(" :: ")
    assert_numpys(expression, device)

    rng = np.random.default_rng(1)
    factors = [rng.normal(size=each.shape) for each in in_numpy(expression)]
    is_batch = [each.shape[:1] == (ROWS,) for each in factors]

    def forward(self, *batches):
        """A model's outputs have the batch's rows, so other results are summed into one."""
        pairs = zip(self.results(*batches), factors, is_batch, strict=True)
        zeros = 0 * batches[0] * self.s
        return tuple(1.0 * x if has_rows else (x * f).sum() + zeros for x, f, has_rows in pairs)

    model = model_of(expression, forward, device)
    model.forward(tuple(ARRAYS[name] for name in BATCHES), training=True)
    seeds = (
        f if rows else np.full(ROWS, 1 / ROWS) for f, rows in zip(factors, is_batch, strict=True)
    )
    model.backward(grad=tuple(seeds))
    actual = model.gradients() | dict(zip(BATCHES, model.input_gradient(), strict=True))
    for name, wanted in pytorch_gradients(expression, spelling, factors).items():
        if name not in CONSTANTS:
            counts = np.isfinite(wanted)
            assert counts.mean() > 0.1
            gradient = np.where(counts, actual.get(name, 0), wanted)
            np.testing.assert_allclose(gradient, wanted, 1e-9, 1e-12, err_msg=name)


@pytest.mark.parametrize("case", CASES)
def test_it_gives_numpys_result_and_pytorchs_gradient(case):
    assert_numpys_and_pytorchs(case, "reference")


@pytest.mark.variants("cpu", "cuda")
@pytest.mark.parametrize(
    "case",
    [
        *MIXED_CASES[::4],  # since each compiles its own kernels
        # Fusion changes the order in which these read their constants.
        "np.triu(img, 1), x @ np.triu(sq)",
        "np.tanh(w) @ sq, w @ np.tanh(sq)",
    ],
)
def test_it_does_so_in_compiled_kernels(case, device):
    assert_numpys_and_pytorchs(case, device)


@pytest.mark.parametrize("expression", VALUES_ONLY)
def test_special_values_and_comparisons_give_numpys_result(expression):
    assert_numpys(expression)


def test_infinities_become_numbers_that_every_precision_holds():
    (result,) = applied("np.nan_to_num(odd)")
    largest = torch.finfo(torch.bfloat16).max
    assert np.array_equal(result, np.nan_to_num(ARRAYS["odd"], posinf=largest, neginf=-largest))


def test_every_function_has_a_case():
    text = " ".join(CASES)
    names = {
        f"{each.__module__.replace('numpy', 'np')}.{each.__name__}" for each in ARRAY_FUNCTIONS
    }
    names |= {f"{'np' if hasattr(np, name) else 'special'}.{name}" for name in UFUNCS}
    assert [name for name in names if f"{name}(" not in text] == []
    methods = [name for name in vars(hl.Tensor) if not name.startswith("_")]
    assert [name for name in methods if not re.search(rf"(?<!np)\.{name}\b", text)] == []


def test_an_einsum_by_a_weight_is_a_matmul():
    def steps(function):
        network = type("Case", (Network,), {"forward": function})("")
        return hl.Model(network, (4, 6), device="reference").explain()

    by_einsum = steps(lambda self, x: np.einsum("oi,bti->bto", self.w, x))
    assert by_einsum == steps(lambda self, x: x @ self.w.T)


@pytest.mark.parametrize("case", REFUSED)
def test_what_is_not_supported_is_an_input_error_with_the_users_line(case):
    expression, words = case.split(" :: ")
    with pytest.raises(hl.InputError, match=re.escape(words)) as caught:
        applied(expression)
    assert f"case.py, line 1: {expression}" in str(caught.value)


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_a_product_is_rounded_before_it_is_subtracted(device, precision):
    def layer(a, b):
        return np.sqrt(a**2 - b**2) + np.sign(3 * a - 3 * b)

    x = np.random.default_rng(0).normal(size=(50, 9))
    model = hl.Model([layer], [(9,), (9,)], device=device, precision=precision)
    assert not model.predict((x, x.copy())).any()
