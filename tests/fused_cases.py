"""Short trainings of users' networks that are wholly on chip. Each returns named results."""

import numpy as np
from layered_cases import BATCH_SIZE, ROWS, Mixed, fitted, normal, results, whole

import hotloop as hl
from hotloop import nn, optim

CASES = {}


def case(function):
    CASES[function.__name__.replace("_", " ")] = function
    return function


def minimized(network, shape, objective, *arrays, **options):
    model = hl.Model(network, shape, optimizer=optim.SGD(0.05, momentum=0.5), **options)
    length = {"epochs": 2, "batch_size": BATCH_SIZE} if arrays else {"steps": 5}
    return results(model, lambda: model.minimize(objective, *arrays, **length))


class Gated(nn.Module):
    def __init__(self):
        self.value, self.gate, self.out = nn.Dense(64), nn.Dense(64), nn.Dense(1)
        self.scale = nn.Parameter(np.ones(64))

    def forward(self, x):
        h = self.scale * self.value(x) * nn.sigmoid(self.gate(x))
        return self.out(np.concatenate([h, x[:, :4]], axis=1))


@case
def gated(**options):
    def quantile(output, y):
        return np.maximum(0.9 * (y - output), 0.1 * (output - y))

    options |= {"loss": quantile, "optimizer": optim.AdamW(0.01, eps=1e-3, clip_norm=0.1)}
    return fitted(Gated(), normal(ROWS, 16), normal(ROWS, seed=1), **options)


@case
def snake(**options):
    layers = [nn.Dense(20), lambda x: x + np.sin(x) ** 2, nn.Dense(1)]
    metrics = {"root": lambda output, y: np.sqrt(np.mean((output - y) ** 2))}
    return fitted(layers, normal(ROWS, 16), normal(ROWS, seed=1), metrics=metrics, **options)


class Autoencoder(nn.Module):
    def __init__(self):
        self.encoder = nn.Sequential(nn.Dense(12), np.tanh, nn.Dense(6))
        self.decoder = nn.Sequential(nn.Dense(12), np.tanh, nn.Dense(5))

    def forward(self, x):
        return self.decoder(self.encoder(x)[:, :3])


@case
def variational_autoencoder(**options):
    def objective(net, x):
        mean, log_variance = np.split(net.encoder(x), 2, axis=1)
        z = mean + np.exp(log_variance / 2) * hl.random.normal_like(mean)
        divergence = mean**2 + np.exp(log_variance) - log_variance
        return {"error": (net.decoder(z) - x) ** 2, "kl": 0.01 * divergence}

    return minimized(Autoencoder(), 5, objective, normal(ROWS, 5), **options)


class Shifted(nn.Module):
    """Vectors and scalars after an activation, and a bias that a formula reads too."""

    def __init__(self):
        self.first, self.last = nn.Dense(19), nn.Dense(2)
        self.shift, self.log_scale = nn.Parameter(normal(19)), nn.Parameter(normal(19) / 4)
        self.gain, self.log_sigma = nn.Parameter(0.5), nn.Parameter(0.1)

    def forward(self, x):
        h = (np.tanh(self.first(x)) + self.shift) * np.exp(self.log_scale) * self.gain
        return self.last(h + self.first.bias * self.shift.mean())


@case
def learned_vectors(**options):
    def objective(net, x, y):
        error = (net(x) - y) * np.exp(-net.log_sigma)
        return {"error": error**2 / 2, "sigma": net.log_sigma, "penalty": net.shift**2}

    return minimized(Shifted(), 6, objective, normal(ROWS, 6), normal(ROWS, 2, seed=1), **options)


class Shared(nn.Module):
    """One layer twice and then transposed, a constant, and a frozen layer."""

    def __init__(self):
        self.frozen, self.mix, self.last = nn.Dense(18), nn.Dense(18), nn.Dense(3)

    def forward(self, x):
        h = np.tanh(self.mix(np.tanh(self.mix(np.tanh(self.frozen(x))))))
        return self.last(np.tanh(h @ self.mix.weight) @ (normal(18, 7) / 4))


@case
def shared_frozen_and_constant_weights(**options):
    options["loss"] = "cross_entropy"
    return fitted(Shared(), normal(ROWS, 6), whole(3, ROWS), ["frozen.*"], **options)


@case
def groups_and_an_average(**options):
    groups = {
        "0.*": optim.Adam(lambda progress: 0.01 * (1 - progress), eps=1e-3, clip_norm=0.05),
        "*.bias": optim.SGD(0.1),
        "*": optim.SGD(0.1, momentum=0.9, weight_decay=0.1),
    }
    layers = [nn.Dense(21), nn.LayerNorm(), nn.Softmax(), nn.Dense(2)]
    fit = {"sample_weight": 1 + whole(3, ROWS), "average": 0.5}
    options["optimizer"] = optim.Groups(groups, clip_norm=0.2)
    return fitted(layers, normal(ROWS, 7), normal(ROWS, 2, seed=1), fit=fit, **options)


class Shuffled(nn.Module):
    def __init__(self):
        self.first, self.last = nn.Dense(24), nn.Dense(2)

    def forward(self, x, z):
        h = self.first(x)
        parts = h[:, 16:], z, h[:, [7, 7, 2, 21, 0]], h.reshape(-1, 8, 3).sum(axis=2), h[:, 3:9]
        return self.last(np.tanh(np.concatenate(parts, axis=1)))


@case
def slices_and_joins(**options):
    x = normal(ROWS, 6), normal(ROWS, 3, seed=2)
    return fitted(Shuffled(), x, normal(ROWS, 2, seed=1), **options)


@case
def maxima(**options):
    def summary(x):
        return np.column_stack([x.max(axis=1), x.reshape(-1, 2, 9).max(axis=2)])

    x = 3 * np.random.default_rng(0).permuted(np.tile(np.arange(-9.0, 9), (ROWS, 1)), axis=1)
    layers = [nn.RMSNorm(), summary, nn.Dense(2)]
    return fitted(layers, x + normal(ROWS, 18) / 4, normal(ROWS, 2, seed=1), **options)


@case
def ids_beside_numbers(**options):
    x = np.column_stack([4001 + 2 * whole(9, ROWS), normal(ROWS, 2)])
    return fitted(Mixed(), x, normal(ROWS, 5), ["table.*"], **options)


@case
def random_points(**options):
    def objective(net):
        points = hl.random.uniform((150, 2), low=-1)
        return (net(points) - np.sin(points[:, 1:]) * hl.random.uniform((150, 1))) ** 2

    return minimized([nn.Dense(10), nn.Tanh(), nn.Dense(1)], 2, objective, **options)


class Wave(nn.Module):
    def __init__(self):
        self.height, self.phase = nn.Parameter(1.5), nn.Parameter(np.zeros(3))

    def forward(self, x):
        return (self.height * np.sin(x + self.phase)).sum(axis=1)


@case
def no_matmul(**options):
    return fitted(Wave(), normal(ROWS, 3), normal(ROWS, seed=1), **options)


def burgers(**options):
    def objective(net):
        inside, edge = hl.random.uniform((150, 2), low=-1), hl.random.uniform((64, 2))
        u = net(inside)
        u_x, u_t = np.split(hl.grad(u, inside), 2, axis=1)
        residual = u_t + u * u_x - 0.1 * hl.grad(u_x, inside)[:, :1]
        return {"equation": residual**2, "edge": (net(edge) - edge[:, :1]) ** 2}

    layers = [*[nn.Dense(40), nn.Tanh()] * 3, nn.Dense(1)]
    return minimized(layers, 2, objective, **options)


def eikonal(**options):
    def objective(net, x):
        return (np.linalg.norm(hl.grad(net(x), x), axis=1) - 1) ** 2

    layers = [nn.Frequencies(3), nn.Dense(48), np.sin, nn.Dense(36), np.sin, nn.Dense(1)]
    return minimized(layers, 3, objective, normal(ROWS, 3) / 4, **options)


def wide_outputs(**options):
    def objective(net, x, y, label):
        output = net(x)
        return {"error": (output - y) ** 2, "label": hl.losses.CrossEntropy()(output, label)}

    layers = [nn.Dense(50), nn.LayerNorm(), nn.Tanh(), nn.Dropout(0.2), nn.Dense(37)]
    arrays = normal(ROWS, 35), normal(ROWS, 37, seed=1), whole(37, ROWS)
    return minimized(layers, 35, objective, *arrays, **options)


def grid(**options):
    layers = [nn.HashGrid(17, 2, 200, 2, 1.3), lambda h: 3 * h, nn.Dense(40), np.tanh]
    x, y = abs(normal(ROWS, 2)) / 3, normal(ROWS, 2, seed=1)
    return fitted([*layers, nn.Dense(2)], x, y, **options)


# With rows that a team of warps can share.
WIDE_CASES = {each.__name__: each for each in (burgers, eikonal, wide_outputs, grid, gated)}
