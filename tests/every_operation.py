"""A user's code that has every operation and every primitive, and all else that a file can hold."""

import numpy as np

import hotloop as hl
from hotloop import nn, optim


def numbers(*shape):
    """Exact in every float type, and the same with any NumPy: checkpoints hold the data's CRC."""
    count = np.arange(np.prod(shape)).reshape(shape)
    return ((7 * count**2 + 37 * count) % 101 - 50) / 32


X = numbers(12, 3), numbers(12, 1, 4, 4), np.arange(24).reshape(12, 2) % 5
Y = np.arange(12) % 3, numbers(12, 2) ** 2

_OF_ONE = (
    *(np.negative, abs, np.square, np.exp, np.expm1, np.log, np.log1p, np.sqrt, np.cbrt),
    *(np.log2, np.log10),
    *(np.sin, np.cos, np.tan, np.arcsin, np.arccos, np.arctan, np.sinh, np.cosh, np.tanh),
    *(np.arcsinh, np.arctanh, np.floor, np.rint, np.trunc, np.sign),
    *(nn.relu, nn.leaky_relu, nn.sigmoid, nn.softplus, nn.gelu, nn.silu, nn.erf, nn.stop_gradient),
)
_OF_TWO = (
    *(np.subtract, np.divide, np.power, np.copysign, np.arctan2, np.hypot, np.logaddexp),
    *(np.maximum, np.minimum, np.less, np.less_equal, np.equal, np.fmod, np.remainder),
    *(np.floor_divide, nn.binary_cross_entropy),
)


def every_primitive(x):
    """Of values that are far from each one's poles and steps."""
    small = 0.25 + np.tanh(x) / 8
    large = small + 1.25
    columns = [f(small) for f in _OF_ONE] + [f(large, 0.875) for f in _OF_TWO]
    columns += [np.arccosh(large), np.clip(large, 1, 2), np.where(small > 0, small, large)]
    return np.concatenate(columns, axis=1)


class Everything(nn.Module):
    def __init__(self):
        self.encoder = nn.Sequential(nn.Dense(3), lambda x: x + np.sin(x), nn.LayerNorm())
        self.decoder = nn.Sequential(nn.RMSNorm(), nn.Dense(3, init=nn.init.Uniform(0.5)))
        self.image = [nn.Conv2d(2, 2, padding=1), nn.BatchNorm(), nn.MaxPool2d(2), nn.Flatten()]
        self.items = nn.Embedding(5, 2, init=nn.init.Normal(0.5))
        self.heads = {
            0: nn.Dense(3, init=lambda shape, _: numbers(*shape) / 16),
            1: nn.Dropout(0.25),
        }
        self.scales = [nn.Parameter(0.5), nn.Parameter([1, 2, 3], trainable=False)]
        self.mix = self.same_mix = nn.Parameter(numbers(3, 2))

    def forward(self, rows, image, ids):
        h = self.encoder(rows) * self.scales[0] * self.scales[1]
        for layer in self.image:
            image = layer(image)
        items = self.items(ids).transpose(0, 2, 1).max(axis=1)
        centred = h - h.sum(axis=0) / h.shape[0]
        if self.training:
            centred = centred + hl.random.uniform_like(h) / 8
        length = np.linalg.norm(h, axis=1, keepdims=True)
        parts = [
            every_primitive(h[:, [1]]),
            nn.softmax(centred)[:, ::-1],
            np.broadcast_to(length, (h.shape[0], 2)),
            image[:, ::4],
            items,
        ]
        logits = self.heads[0](self.heads[1](np.concatenate(parts, axis=1)))
        return {"logits": logits, "values": h @ self.same_mix + numbers(2)}


def loss(output, y):
    error = np.maximum(0.9 * (y[1] - output["values"]), 0.1 * (output["values"] - y[1]))
    return {"class": nn.cross_entropy(output["logits"], y[0]), "quantile": error}


def autoencoder(net, rows):
    code = net.encoder(rows)
    noisy = code + hl.random.normal_like(code) / 8
    return {"error": (net.decoder(noisy) - rows) ** 2, "size": abs(code) / 16}


def model(device):
    groups = {
        "encoder.*": optim.Adam(lambda progress: (1 - progress) / 32, clip_norm=0.5),
        "*": optim.SGD(optim.Linear(0.02, 1), 0.9),
    }
    return hl.Model(
        Everything(),
        [each.shape[1:] for each in X],
        loss=loss,
        metrics={"worst": lambda output, y: abs(output["values"] - y[1]).max()},
        optimizer=optim.Groups(groups, clip_norm=2),
        device=device,
        precision="float64",
        seed=3,
    )


def trained(device):
    result = model(device).freeze("image.0.*")
    result.minimize(autoencoder, X[0], epochs=1, batch_size=6)
    result.fit(X, Y, epochs=2, batch_size=5)
    return result
