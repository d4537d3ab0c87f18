"""How a network is written does not change the code that runs it."""

import numpy as np
import pytest
from conftest import GPUS
from cuda_planning import plan

import hotloop as hl
from hotloop import nn
from hotloop._backends.cpu import jit
from hotloop._model.network import traced_network


class Perceptron(nn.Module):
    def __init__(self):
        self.hidden, self.head = [nn.Dense(64), nn.Dense(32)], nn.Dense(3)

    def forward(self, x):
        return self.head(np.tanh(self.hidden[1](nn.relu(self.hidden[0](x)))))


class Convolutional(nn.Module):
    def __init__(self):
        self.stem, self.norm = nn.Conv2d(8, 3, bias=False), nn.BatchNorm()
        self.branch, self.head = nn.Conv2d(8, 3, padding=1), nn.Dense(3)

    def forward(self, x):
        h = nn.max_pool2d(nn.relu(self.norm(self.stem(x))), 2)
        h = self.branch(h) + h
        return self.head(h.reshape(h.shape[0], -1))


PERCEPTRON = [nn.Dense(64), nn.ReLU(), nn.Dense(32), nn.Tanh(), nn.Dense(3)], Perceptron(), (16,)
CONVOLUTIONAL = (
    [
        *(nn.Conv2d(8, 3, bias=False), nn.BatchNorm(), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Residual([nn.Conv2d(8, 3, padding=1)]), nn.Flatten(), nn.Dense(3)),
    ],
    Convolutional(),
    (3, 10, 10),
)


@pytest.mark.parametrize(
    ("case", "wanted"),
    [*((PERCEPTRON, each) for each in ("layered", "fused", "resident")), (CONVOLUTIONAL, "auto")],
)
def test_a_list_and_a_module_have_the_same_cuda_source(case, wanted):
    *networks, shape = case
    listed, written = (
        list(plan(traced_network(each, shape, "mse"), 64, "tf32", GPUS["sm90"], wanted).sources)
        for each in networks
    )
    assert listed == written != []


@pytest.mark.parametrize("case", [PERCEPTRON, CONVOLUTIONAL])
def test_a_list_and_a_module_call_the_same_cpu_kernels(case, monkeypatch):
    *networks, shape = case
    address = jit.kernel_address

    def kernels(network):
        found = []
        monkeypatch.setattr(
            jit,
            "kernel_address",
            lambda *kernel: found.append(kernel) or address(*kernel),
        )
        model = hl.Model(network, shape, device="cpu")
        model.fit(np.ones((4, *shape)), np.ones((4, 3)), epochs=1, batch_size=4)
        return found

    assert kernels(networks[0]) == kernels(networks[1]) != []
