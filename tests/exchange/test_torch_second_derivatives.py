"""`create_graph=True` through `hotloop.torch.Module`, against the same network in PyTorch."""

import numpy as np
import pytest
import torch
from support import assert_close

import hotloop as hl
import hotloop.torch
from hotloop import nn

pytestmark = pytest.mark.variants("cpu", "cuda")


class TwoByTwo(nn.Module):
    def __init__(self):
        self.first, self.second = nn.Dense(5), nn.Dense(1)

    def forward(self, x, t, unused):
        hidden = np.tanh(self.first(np.concatenate([x, t], axis=1)))
        return self.second(hidden), hidden * t


def twins(network, shape, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    model = hl.Model(network, shape, device=device, precision="float64")
    ours = hotloop.torch.Module(model)
    return ours, model.to_torch().to(next(ours.parameters()).device)


def points(like, *shape):
    values = np.random.default_rng(len(shape) + shape[-1]).random(shape)
    return torch.tensor(values, device=next(like.parameters()).device, requires_grad=True)


def grad(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True, materialize_grads=True)


def check(modules, terms_of):
    found = []
    for module in modules:
        terms = terms_of(module)
        total = sum(term.square().sum() for term in terms)
        by_weights = torch.autograd.grad(total, list(module.parameters()), materialize_grads=True)
        found.append([each.detach().cpu() for each in (*terms, *by_weights)])
    for ours, expected in zip(*found, strict=True):
        assert_close(ours, expected, "float64", floor=1e-10)


@pytest.mark.parametrize(
    "first", [[], [nn.HashGrid(2, 2, 2**5, 2, 3.3, "smoothstep"), lambda y: 1000 * y]]
)
def test_an_equation_trains_as_in_pytorch(first, device):
    def terms_of(module):
        u = module(x := points(module, 9, 3))
        (slope,) = grad(u * u, x)
        return u, slope, *grad(slope[:, 0], x)

    check(twins([*first, nn.Dense(6), nn.Tanh(), nn.Dense(2)], 3, device), terms_of)


def test_several_inputs_and_outputs(device):
    def terms_of(module):
        inputs = [points(module, 9, width) for width in (2, 1, 1)]
        a, b = module(*inputs)
        return grad(a * b, inputs)

    check(twins(TwoByTwo(), [(2,), (1,), (1,)], device), terms_of)


def test_it_differentiates_the_weights_that_the_call_had():
    module, twin = twins([nn.Dense(4), nn.Tanh(), nn.Dense(1)], 2, "cpu")
    u = module(x := points(module, 3, 5, 2))
    with torch.no_grad():
        next(module.parameters()).zero_()
    assert_close(grad(u, x)[0].detach(), grad(twin(x), x)[0].detach(), "float64")


def test_a_gradient_by_the_weights_is_right_and_has_no_derivative():
    module, twin = twins([nn.Dense(4), nn.Tanh(), nn.Dense(1)], 2, "cpu")
    x = points(module, 5, 2)
    ours, expected = (grad(each(x), [*each.parameters(), x]) for each in (module, twin))
    for a, b in zip(ours, expected, strict=True):
        assert_close(a.detach(), b.detach(), "float64")
    with pytest.raises(hl.InputError, match="by its weights has no derivative"):
        grad(ours[0], x)


@pytest.mark.parametrize(
    ("layer", "message"), [(nn.Dropout(0.5), "random numbers"), (nn.BatchNorm(), "each other")]
)
def test_what_cannot_be_differentiated_again(layer, message):
    module, _ = twins([nn.Dense(4), layer, nn.Dense(1)], 2, "cpu")
    x = points(module, 5, 2)
    with pytest.raises(hl.InputError, match=f"create_graph=True cannot.*{message}"):
        grad(module(x), x)
    assert grad(module.eval()(x), x)[0].abs().min() > 0
