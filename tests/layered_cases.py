"""Short trainings that reach the corners of the GPU's layered plan. Each returns named results."""

import numpy as np

import hotloop as hl
from hotloop import nn, optim

ROWS, BATCH_SIZE = 45, 19
CASES = {}


def case(function):
    CASES[function.__name__.replace("_", " ")] = function
    return function


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def whole(count, *shape):
    return np.random.default_rng(1).integers(count, size=shape)


def results(model, train):
    before, history = model.weights(), train()
    changes = {name: values - before[name] for name, values in model.weights().items()}
    return changes | {"loss": np.array(history.loss)}


def fitted(network, x, y, frozen=(), fit=None, **options):
    shape = [each.shape[1:] for each in x] if isinstance(x, tuple) else x.shape[1:]
    model = hl.Model(network, shape, **{"optimizer": optim.SGD(0.05, momentum=0.5), **options})
    model = model.freeze(*frozen) if frozen else model
    return results(model, lambda: model.fit(x, y, epochs=2, batch_size=BATCH_SIZE, **fit or {}))


class Scaled(nn.Module):
    def __init__(self, width):
        self.scale = nn.Parameter(np.linspace(1, 2, width))

    def forward(self, x):
        return x * self.scale


class Tied(nn.Module):
    """A table that is looked up, multiplied and sliced, and a layer that is used twice."""

    def __init__(self):
        self.table, self.mix = nn.Embedding(11, 3), nn.Dense(3)
        self.positions = nn.Parameter(normal(4, 3))

    def forward(self, ids):
        h = self.mix(np.tanh(self.mix(self.table(ids) + self.positions)))
        return (h.mean(axis=1) + self.table.weight[2]) @ self.table.weight.T


@case
def tied_table(**options):
    return fitted(Tied(), whole(11, ROWS, 4), whole(11, ROWS), loss="cross_entropy", **options)


class Mixed(nn.Module):
    """Its first column is an id that neither bfloat16 nor tf32 can hold."""

    def __init__(self):
        self.table, self.dense = nn.Embedding(5000, 5), nn.Dense(5)

    def forward(self, x):
        return self.table(x[:, 0]) + self.dense(x) / 5000


@case
def mixed_ids(**options):
    x = np.column_stack([4001 + 2 * whole(9, ROWS), normal(ROWS, 2)])
    return fitted(Mixed(), x, normal(ROWS, 5), **options)


class Reductions(nn.Module):
    def __init__(self):
        self.first, self.second, self.gain = nn.Dense(13), nn.Dense(2), nn.Parameter(0.5)

    def forward(self, x):
        h = self.first(x)
        largest = self.second(h.max(axis=1, keepdims=True))
        return largest * self.gain + h.max(axis=0)[:2] + np.tanh(h.sum(axis=1)).mean()


@case
def maxima_and_sums(**options):
    return fitted(Reductions(), normal(ROWS, 6), normal(ROWS, 2, seed=1), **options)


@case
def wide_rows(**options):
    def summary(x):
        sums = x.reshape(-1, 3001, 3).mean(axis=1)
        return np.column_stack([x.mean(axis=1), x.max(axis=1) / 8, sums[:, 0], sums[:, 2]])

    return fitted([Scaled(9003), summary], normal(ROWS, 9003), normal(ROWS, 4, seed=1), **options)


@case
def frozen_and_constant_matrices(**options):
    projection = normal(9, 7, seed=2) / 3
    layers = [nn.Dense(9), lambda h: np.tanh(h @ projection), nn.Dense(7), nn.Dense(2)]
    return fitted(layers, normal(ROWS, 6), normal(ROWS, 2, seed=1), ["2.weight"], **options)


@case
def clipped_groups(**options):
    groups = {
        "0.*": optim.Adam(lambda progress: 0.01 * (1 - progress), eps=1e-3, clip_norm=0.05),
        "*.bias": optim.SGD(0.1),
        "*": optim.SGD(0.1, momentum=0.9, weight_decay=0.1),
    }
    layers = [nn.Dense(70), nn.BatchNorm(), nn.Tanh(), nn.Dense(9), nn.LayerNorm(), nn.Dense(2)]
    fit = {"sample_weight": 1 + whole(3, ROWS), "average": 0.5}
    options["optimizer"] = optim.Groups(groups, clip_norm=0.2)
    return fitted(layers, normal(ROWS, 70), normal(ROWS, 2, seed=1), fit=fit, **options)


@case
def points_and_a_penalty(**options):
    model = hl.Model(
        [nn.Dense(10), nn.Tanh(), nn.Dense(1)], 2, optimizer=optim.SGD(0.05), **options
    )

    def objective(net, x):
        points = hl.random.uniform((37, 2))
        return {
            "data": (net(x + 0.1 * hl.random.normal_like(x)) - x[:, :1]) ** 2,
            "points": (net(points) - np.sin(points[:, 1:])) ** 2,
            "edge": net(normal(5, 2)) ** 2,
            "penalty": net[0].weight ** 2,
        }

    return results(
        model, lambda: model.minimize(objective, normal(ROWS, 2), epochs=2, batch_size=BATCH_SIZE)
    )


class Gated(nn.Module):
    def __init__(self):
        self.first, self.gate, self.last = nn.Conv2d(3, 3, padding=1), nn.Dense(3), nn.Conv2d(2, 1)

    def forward(self, x):
        h = self.first(x)
        h = h * nn.sigmoid(self.gate(h.mean(axis=(2, 3))))[:, :, None, None]
        h = np.concatenate([h, x], axis=1)
        return self.last(h / (1 + np.linalg.norm(h, axis=1, keepdims=True)))[:, :, ::2, ::-1]


@case
def joined_images(**options):
    return fitted(Gated(), normal(ROWS, 2, 4, 5), normal(ROWS, 2, 2, 5, seed=1), **options)


@case
def normalised_rows(**options):
    """Rows that several warps share, that one warp holds, and that a few of its lanes do."""
    layers = [nn.Dense(1101), nn.LayerNorm(), nn.SiLU(), nn.Dense(130), nn.RMSNorm(), nn.Dropout()]
    layers += [nn.Dense(11), nn.Softmax(), nn.Dense(2)]
    return fitted(layers, normal(ROWS, 6), normal(ROWS, 2, seed=1), **options)


@case
def normalised_positions(**options):
    layers = [nn.Dense(10), nn.Residual([nn.LayerNorm(), nn.Dense(10), nn.GELU()]), nn.LayerNorm()]
    layers += [nn.Flatten(), nn.Dense(2)]
    return fitted(layers, normal(ROWS, 3, 6), normal(ROWS, 2, seed=1), **options)
