"""Subclasses, hooks, masks and PyTorch's lazy bits are honoured or refused."""

import gc
import pickle
from collections import deque

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import hotloop as hl
from hotloop import losses, nn, optim
from hotloop.sklearn import MLPClassifier, MLPRegressor

X = np.random.default_rng(0).normal(size=(12, 2))
Y = X[:, 0].copy()
FIT = {"epochs": 1, "batch_size": 4}


def linear(device="reference"):
    return hl.Model([nn.Dense(1)], 2, device=device)


@pytest.mark.parametrize("base", [getattr(optim, name) for name in optim.__all__])
def test_a_subclass_of_what_is_not_traced_is_refused(base):
    class Mine(base):
        def forward(self, x):
            return x

    with pytest.raises(hl.InputError, match=f"Mine is a subclass of hotloop's {base.__name__},"):
        Mine()


@pytest.mark.parametrize(
    ("base", "arguments"), [(nn.Layer, ()), (nn.Tanh, ()), (nn.Dense, (2,)), (nn.Sequential, ())]
)
def test_a_subclass_of_a_layer_runs_its_own_forward(base, arguments):
    class Sine(base):
        def forward(self, x):
            return np.sin(x)

    model = hl.Model([Sine(*arguments)], 2, device="reference")
    for each in (model, pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(each.predict(X), np.sin(X))
        np.testing.assert_array_equal(each.apply(lambda net, x: net(x), X), np.sin(X))


def masked(array):
    result = np.ma.array(array, copy=True)
    result[(0,) * array.ndim] = np.ma.masked
    return result


class Variable:
    """As netCDF4's."""

    def __init__(self, array):
        self._array = masked(array)

    def __array__(self, dtype=None, copy=None):
        return self._array


def boxed(array):
    result = array.astype(object)
    result[(0,) * array.ndim] = masked(np.array(1.0))
    return result


MASKINGS = {
    "array": masked,
    "rows": lambda array: list(masked(array)),
    "deque": lambda array: deque(masked(array)),
    "cells": lambda array: [list(row) if np.ndim(row) else row for row in masked(array)],
    "variable": Variable,
    "objects": boxed,
}
TAKERS = {
    "fit x": lambda hide: linear().fit(hide(X), Y, **FIT),
    "fit y": lambda hide: linear().fit(X, hide(Y), **FIT),
    "weights of rows": lambda hide: linear().fit(X, Y, sample_weight=hide(Y * Y), **FIT),
    "validation": lambda hide: linear().fit(X, Y, validation=(X, hide(Y)), **FIT),
    "predict": lambda hide: linear().predict(hide(X)),
    "evaluate": lambda hide: linear().evaluate(X, hide(Y)),
    "set_weights": lambda hide: linear().set_weights({"0.weight": hide(X[:1])}),
    "sweep": lambda hide: hl.sweep(linear(), X, hide(Y), grid={}, folds=2, **FIT),
    "train x": lambda hide: hl.train((hide(X), Y), device="reference"),
    "train y": lambda hide: hl.train((X, hide(Y)), device="reference"),
    "train labels": lambda hide: hl.train((X, hide(np.where(Y > 0, "a", "b"))), device="reference"),
    "Normalize": lambda hide: nn.Normalize(hide(Y), 1),
    "class_weights": lambda hide: losses.CrossEntropy(class_weights=hide(Y * Y)),
    "Matrix": lambda hide: hl.Matrix(hide(X), "reference"),
    "ops": lambda hide: hl.ops.add(X, hide(X), device="reference"),
}


@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize("taker", TAKERS)
def test_masked_values_are_refused(taker, masking):
    with pytest.raises(hl.InputError, match="has masked values"):
        TAKERS[taker](MASKINGS[masking])


def test_masked_memory_is_not_shared_and_an_empty_mask_is_harmless():
    with pytest.raises(hl.InputError, match="has masked values"):
        hl.Matrix.from_dlpack(masked(X))
    with pytest.raises(hl.InputError, match="has masked values"):
        linear().predict(X, out=masked(np.zeros((12, 1))))
    np.testing.assert_array_equal(linear().predict(list(np.ma.array(X))), linear().predict(X))


def test_a_list_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(hl.InputError, match="not an array"):
        linear().predict(loop)


def tensor_for(device, array):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch's CUDA build")
    return torch.tensor(array, dtype=torch.float32, device="cuda" if device == "cuda" else "cpu")


def with_negative_bit(tensor):
    result = torch.complex(tensor, -tensor).conj().imag
    assert result.is_neg()
    return result


@pytest.mark.variants("cpu", "cuda")
def test_the_negative_bit_is_honoured(device):
    x, y = tensor_for(device, X), tensor_for(device, Y)
    lazy_x, lazy_y = with_negative_bit(x), with_negative_bit(y)
    expected = X.astype(np.float32)
    np.testing.assert_array_equal(hl.Matrix(lazy_x, device).numpy(), expected)
    np.testing.assert_array_equal(hl.ops.add(lazy_x, x, device=device), 2 * expected)
    assert linear(device).evaluate(lazy_x, lazy_y) == linear(device).evaluate(x, y)
    for share in (
        lambda: hl.Matrix.from_dlpack(lazy_x),
        lambda: hl.ops.add(x, x, out=lazy_x),
        lambda: linear(device).predict(x, out=lazy_y[:, None]),
    ):
        with pytest.raises(hl.InputError, match="negative or conjugate bit"):
            share()
    with pytest.raises(hl.InputError, match="real numbers"):
        hl.Matrix(torch.complex(x, x).conj(), device)


@pytest.mark.variants("cpu", "cuda")
@pytest.mark.parametrize("detach", [torch.Tensor.set_, lambda t: setattr(t, "data", t + 1)])
def test_a_borrowed_tensor_keeps_its_storage(device, detach):
    tensor = tensor_for(device, np.ones(1000))
    matrix, storage = hl.Matrix.from_dlpack(tensor), StorageWeakRef(tensor.untyped_storage())
    tensor[0] = 2
    detach(tensor)
    gc.collect()
    assert not storage.expired() and float(tensor.sum()) != 1001 and matrix.sum() == 1001
    del matrix
    gc.collect()
    assert storage.expired()


def test_a_borrowed_tensor_cannot_be_moved_by_resizing():
    tensor = torch.ones(10)
    matrix = hl.Matrix.from_dlpack(tensor)
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(10**6)
    assert matrix.sum() == 10


def test_a_subclass_of_model_is_refused():
    class Mine(hl.Model):
        def train_step(self, x, y, lr=None):
            return 0.0

    with pytest.raises(hl.InputError, match="Mine is a subclass of hotloop's Model,"):
        Mine([nn.Dense(1)], 2)


@pytest.mark.parametrize("hide", [masked, MASKINGS["rows"], Variable])
@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
def test_the_estimators_refuse_masked_values(kind, hide):
    y = np.arange(12) % 2
    fitted = kind(hidden_layer_sizes=(2,), max_iter=1, device="reference").fit(X, y)
    for call in (
        lambda: fitted.fit(hide(X), y),
        lambda: fitted.fit(X, hide(y)),
        lambda: fitted.fit(X, y, hide(Y * Y)),
        lambda: fitted.partial_fit(X, hide(y)),
        lambda: fitted.predict(hide(X)),
        lambda: fitted.score(X, hide(y)),
        lambda: fitted.score(X, y, hide(Y * Y)),
    ):
        with pytest.raises(hl.InputError, match="has masked values"):
            call()


def test_in_a_table_the_masked_cells_of_listed_rows_are_missing():
    options = {"numeric": [1], "validation": 0, "epochs": 1, "device": "reference"}
    listed, whole = (hl.train((x, Y), **options) for x in (list(masked(X)), masked(X)))
    assert listed.columns == whole.columns and "missing" in listed.columns["column 1"]
