"""Networks with branches, shared weights, drawn formulas and drawn losses, in hotloop and PyTorch.

A network is a list of steps, each written once for each library. `draw(seed)` gives one with its
data and its optimizer; `drawn.model(device)` is the hotloop side, and `Twin(drawn)` PyTorch's.
"""

import dataclasses
import math
from fnmatch import fnmatchcase

import numpy as np
import torch
from torch.nn import functional as F  # noqa: N812

import hotloop as hl
from hotloop import losses, nn, optim
from hotloop._graph import random
from hotloop._graph.values import Sample

WIDTHS = (1, 2, 3, 4, 5, 8, 12, 16, 17, 24, 32, 33, 48)
IDS = 11
# "rows" treats each row alone, so a GPU can fuse it. "batch" adds sums over the batch.
STYLES = ("rows", "rows", "batch", "positions", "images")
# Only on request, so that no seed's network changes: images, with the steps of `Drawer.spatial`.
SPATIAL = "spatial"

# Each keeps values of about 1 so, and has no pole. The first form is NumPy's, and then PyTorch's.
UNARY = {
    "relu": (nn.relu, F.relu),
    "leaky": (lambda x: nn.leaky_relu(x, 0.2), lambda x: F.leaky_relu(x, 0.2)),
    "sigmoid": (nn.sigmoid, torch.sigmoid),
    "tanh": (np.tanh, torch.tanh),
    "gelu": (nn.gelu, F.gelu),
    "silu": (nn.silu, F.silu),
    "softplus": (nn.softplus, lambda x: F.softplus(x, threshold=700)),
    "erf": (nn.erf, torch.erf),
    "snake": (lambda x: x + np.sin(x) ** 2, lambda x: x + x.sin() ** 2),
    "cos": (np.cos, torch.cos),
    "abs": (abs, abs),
    "bump": (lambda x: np.exp(-(x**2)), lambda x: (-(x**2)).exp()),
    "log": (lambda x: np.log(1.5 + x * x), lambda x: (1.5 + x * x).log()),
    "log1p": (lambda x: np.log1p(abs(x)), lambda x: x.abs().log1p()),
    "root": (lambda x: np.sqrt(1 + x * x) - 1, lambda x: (1 + x * x).sqrt() - 1),
    "power": (lambda x: (1 + x * x) ** 0.3, lambda x: (1 + x * x) ** 0.3),
    "softsign": (lambda x: x / (1 + abs(x)), lambda x: x / (1 + abs(x))),
    "clip": (lambda x: np.clip(x, -0.71, 0.93), lambda x: x.clamp(-0.71, 0.93)),
    "elu": (lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 1))), F.elu),
    "arctan": (np.arctan, torch.atan),
    "arcsinh": (np.arcsinh, torch.asinh),
    "affine": (lambda x: 0.3 - 1.2 * x, lambda x: 0.3 - 1.2 * x),
    "half": (lambda x: x + nn.stop_gradient(np.cos(x)), lambda x: x + x.cos().detach()),
}
BINARY = {
    "add": (lambda a, b: a + b,) * 2,
    "subtract": (lambda a, b: a - 0.5 * b,) * 2,
    "gate": (lambda a, b: a * np.tanh(b), lambda a, b: a * b.tanh()),
    "divide": (lambda a, b: a / (1 + b * b),) * 2,
    "maximum": (lambda a, b: np.maximum(a, b - 0.13), lambda a, b: torch.maximum(a, b - 0.13)),
    "logaddexp": (np.logaddexp, torch.logaddexp),
    "where": (lambda a, b: np.where(b > 0.11, a, b), lambda a, b: torch.where(b > 0.11, a, b)),
}
REDUCTIONS = {
    "sum": (lambda x, a: 0.3 * x.sum(a, keepdims=True), lambda x, a: 0.3 * x.sum(a, True)),
    "mean": (lambda x, a: np.mean(x, a, keepdims=True), lambda x, a: x.mean(a, True)),
    "max": (lambda x, a: x.max(a, keepdims=True), lambda x, a: x.amax(a, True)),
    "var": (
        lambda x, a: x.var(a, keepdims=True),
        lambda x, a: x.var(a, correction=0, keepdim=True),
    ),
}
POINTWISE_LOSSES = {
    "mse": (losses.MSE(), lambda o, y: (o - y) ** 2),
    "mae": (losses.MAE(), lambda o, y: (o - y).abs()),
    "huber": (losses.Huber(0.7), lambda o, y: F.huber_loss(o, y, reduction="none", delta=0.7)),
    "sum": (losses.SumOfSquares(), lambda o, y: ((o - y) ** 2).sum()),
    "quantile": (
        lambda o, y: np.maximum(0.9 * (y - o), 0.1 * (o - y)),
        lambda o, y: torch.maximum(0.9 * (y - o), 0.1 * (o - y)),
    ),
    "means": (
        lambda o, y: np.mean(np.log(np.cosh(o - y))) + 0.1 * abs(o).mean(),
        lambda o, y: (o - y).cosh().log().mean() + 0.1 * o.abs().mean(),
    ),
    "by row": (
        lambda o, y: np.sqrt(1 + ((o - y) ** 2).sum(axis=1)),
        lambda o, y: (1 + ((o - y) ** 2).sum(1)).sqrt(),
    ),
    "rmse": (
        lambda o, y: np.sqrt(np.mean((o - y) ** 2)),
        lambda o, y: ((o - y) ** 2).mean().sqrt(),
    ),
}
LABEL_LOSSES = {
    "cross_entropy": (
        losses.CrossEntropy(label_smoothing=0.1),
        lambda o, y: F.cross_entropy(o, y.long(), reduction="none", label_smoothing=0.1),
    ),
    "penalised": (
        lambda o, y: losses.CrossEntropy()(o, y) + 0.1 * (o**2).mean(axis=1),
        lambda o, y: F.cross_entropy(o, y.long(), reduction="none") + 0.1 * (o**2).mean(1),
    ),
    "focal": (
        lambda o, y: (1 - np.exp(-(ce := nn.cross_entropy(o, y)))) ** 2 * ce,
        lambda o, y: (
            (1 - (-(ce := F.cross_entropy(o, y.long(), reduction="none"))).exp()) ** 2 * ce
        ),
    ),
}


@dataclasses.dataclass
class Step:
    title: str
    operands: tuple[int, ...]
    ours: object  # of (the module, *operands)
    theirs: object  # of (the twin, *operands)


class Network(nn.Module):
    def __init__(self, drawn):
        self.steps, self.outputs = drawn.steps, drawn.outputs
        self.parts = dict(drawn.parts)

    def forward(self, *values):
        values = list(values)
        for step in self.steps:
            values.append(step.ours(self, *(values[index] for index in step.operands)))
        outputs = tuple(values[index] for index in self.outputs)
        return outputs if len(outputs) > 1 else outputs[0]


class Drawer:
    """Runs each step in PyTorch as it is drawn, for its shape."""

    def __init__(self, seed, style=None):
        self.rng = np.random.default_rng(seed)
        self.style = style or STYLES[seed % len(STYLES)]
        self.steps, self.parts, self.weights = [], {}, {}
        self.dense_layers, self.has_sample, self.unused = [], False, set()
        first = {
            "images": (self.pick((1, 3, 8)), *self.rng.integers(3, 8, 2).tolist()),
            "positions": (self.pick((2, 3, 5)), self.pick((2, 4, 9, 16))),
        }
        if style == SPATIAL:
            first[style] = self.pick((2, 4, 6, 16)), *self.rng.integers(2, 11, 2).tolist()
        self.input_shapes = [first.get(self.style) or (self.pick(WIDTHS),)]
        self.input_shapes += [(self.pick(WIDTHS),)] * self.chance(0.25)
        self.ids = len(self.input_shapes) if self.chance(0.4) else None
        self.input_shapes += [(3,)] * (self.ids is not None)  # two ids, and a number beside them
        self.shapes = list(self.input_shapes)
        self.usable = [index for index in range(len(self.shapes)) if index != self.ids]
        self.unused = set(self.usable)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def add(self, title, operands, ours, theirs):
        sample = Twin(self, training=False)
        result = theirs(sample, *(torch.zeros(2, *self.shapes[i]).double() for i in operands))
        self.steps.append(Step(title, tuple(operands), ours, theirs))
        self.shapes.append(tuple(result.shape[1:]))
        self.usable.append(new := len(self.shapes) - 1)
        self.unused = self.unused - set(operands) | {new}
        return new

    def plain(self, title, operands, ours, theirs=None):
        return self.add(title, operands, lambda _, *x: ours(*x), lambda _, *x: (theirs or ours)(*x))

    def part(self, value, **weights):
        """Its name in the network, and the prefix of its weights' names."""
        name = f"p{len(self.parts)}"
        self.parts[name] = value
        for key, array in weights.items():
            self.weights[f"parts.{name}.{key}"] = array.astype(np.float32)
        return name, f"parts.{name}"

    def normal(self, *shape, scale=1.0):
        return np.asarray(self.rng.normal(size=shape) * scale).astype(np.float32)

    def parameter(self, *shape, scale=0.5, mean=0.0):
        values = np.asarray(self.normal(*shape, scale=scale) + np.float32(mean))
        name, path = self.part(nn.Parameter(values))
        self.weights[path] = values
        return name, path

    def layer(self, title, x, name, theirs):
        return self.add(f"{title} {name}", [x], lambda net, x: net.parts[name](x), theirs)

    def dense(self, x, units=None):
        features = self.shapes[x][-1]
        shared = [each for each in self.dense_layers if each[2] == features and not units]
        if shared and self.chance(0.5):
            name, path, _ = self.pick(shared)
        else:
            units, has_bias = units or self.pick(WIDTHS), self.chance(0.8)
            weights = {"weight": self.normal(units, features, scale=features**-0.5)}
            weights |= {"bias": self.normal(units, scale=0.3)} if has_bias else {}
            name, path = self.part(nn.Dense(units, bias=has_bias), **weights)
            self.dense_layers.append((name, path, features))
        return self.layer(
            "dense", x, name, lambda t, x: F.linear(x, t[f"{path}.weight"], t.get(f"{path}.bias"))
        )

    def matmul(self, x):
        features, units = self.shapes[x][-1], self.pick(WIDTHS)
        tied = [
            each for each in self.dense_layers if len(self.weights[f"{each[1]}.weight"]) == features
        ]
        if tied and self.chance(0.6):
            name, path, _ = self.pick(tied)
            ours, theirs = (
                lambda n, x: x @ n.parts[name].weight,
                lambda t, x: x @ t[f"{path}.weight"],
            )
            return self.add(f"@ tied {name}", [x], ours, theirs)
        if self.chance(0.4):
            matrix = self.normal(features, units, scale=features**-0.5)
            return self.plain("@ constant", [x], lambda x: x @ matrix, lambda x: x @ tensor(matrix))
        name, path = self.parameter(features, units, scale=features**-0.5)
        return self.add(f"@ {name}", [x], lambda n, x: x @ n.parts[name], lambda t, x: x @ t[path])

    def formula(self, x):
        for _ in range(self.rng.integers(1, 4)):
            name = self.pick(list(UNARY))
            x = self.plain(name, [x], *UNARY[name])
        return x

    def binary(self, x, other=None):
        alike = [i for i in self.usable if self.shapes[i] == self.shapes[x]]
        name = self.pick(list(BINARY))
        return self.plain(name, [x, self.pick(alike) if other is None else other], *BINARY[name])

    def learned(self, x):
        """A scale or a shift: for each column, for each value of a row, or one for all."""
        shape = self.shapes[x]
        by_channel = (shape[0], 1, 1) if len(shape) == 3 else shape[-1:]
        simple = self.style == "rows" and self.chance(0.8)
        name, path = self.parameter(*(by_channel if simple else self.pick((by_channel, shape, ()))))
        kind = self.pick(("scale", "shift") if simple else ("scale", "shift", "exp"))
        ours, theirs = {
            "scale": (lambda x, p: x * (1 + p) if not simple else x * p,) * 2,
            "shift": (lambda x, p: x + p,) * 2,
            "exp": (lambda x, p: x * np.exp(p), lambda x, p: x * p.exp()),
        }[kind]
        return self.add(
            f"{kind} {name}",
            [x],
            lambda n, x: ours(x, n.parts[name]),
            lambda t, x: theirs(x, t[path]),
        )

    def slice(self, x):
        axis = int(self.rng.integers(len(self.shapes[x])))
        size = self.shapes[x][axis]
        start = self.pick([start for start in (0, 1, 4, 16) if start < size])
        part = slice(start, self.rng.integers(start, size) + 1, self.pick((1, 1, 1, 2)))
        if self.chance(0.2):
            part = self.rng.integers(size, size=self.pick((1, 3, 6))).tolist()
        key = (slice(None),) * (axis + 1) + (part,)
        return self.plain(f"slice {key}", [x], lambda x: x[key])

    def concat(self, x):
        shape = self.shapes[x]
        axis = self.pick((0, 0, len(shape) - 1))
        rest = lambda shape: (len(shape), shape[:axis], shape[axis + 1 :])  # noqa: E731
        others = [i for i in self.usable if rest(self.shapes[i]) == rest(shape)]
        return self.joined([x, *(self.pick(others) for _ in range(self.pick((1, 1, 2))))], axis + 1)

    def joined(self, operands, axis=1):
        ours, theirs = lambda *x: np.concatenate(x, axis), lambda *x: torch.cat(x, axis)
        return self.plain(f"concat {axis}", operands, ours, theirs)

    def reduce(self, x):
        rank = len(self.shapes[x])
        axes = tuple(axis for axis in range(1, rank + 1) if self.chance(0.5)) or (rank,)
        if self.style != "rows" and self.chance(0.4):
            axes = (0, *axes[1:]) if self.chance(0.7) else (0, *axes)
        name, mixing = self.pick(list(REDUCTIONS)), self.pick(list(BINARY))
        scale = 0.1 if name == "sum" and 0 in axes else 1
        ours, theirs = (
            lambda x, f=f, g=g: g(x, scale * f(x, axes))
            for f, g in zip(REDUCTIONS[name], BINARY[mixing], strict=True)
        )
        return self.plain(f"{mixing} with {name} {axes}", [x], ours, theirs)

    def softmax(self, x):
        axis = self.pick((-1, -1, 1))
        if self.chance(0.5):
            return self.plain(
                "softmax", [x], lambda x: nn.softmax(x, axis), lambda x: x.softmax(axis)
            )
        ours, theirs = lambda x: nn.log_softmax(x, axis), lambda x: x.log_softmax(axis)
        return self.plain("log_softmax", [x], ours, theirs)

    def norm(self, x):
        width = self.shapes[x][-1]
        weight, bias = 1 + self.normal(width, scale=0.2), self.normal(width, scale=0.2)
        if width % 4 == 0 and len(self.shapes[x]) == 1 and self.chance(0.2):
            name, _ = self.part(nn.QuatNorm())

            def unit(_, x):
                q = x.unflatten(1, (-1, 4))
                return (q / (q.norm(dim=2, keepdim=True) + 1e-8)).flatten(1)

            return self.layer("QuatNorm", self.dense(x, width), name, unit)
        if self.chance(0.5):
            name, path = self.part(nn.RMSNorm(eps=0.1), weight=weight)
            return self.layer(
                "RMSNorm", x, name, lambda t, x: F.rms_norm(x, [width], t[f"{path}.weight"], 0.1)
            )
        name, path = self.part(nn.LayerNorm(eps=0.1), weight=weight, bias=bias)
        return self.layer(
            "LayerNorm",
            x,
            name,
            lambda t, x: F.layer_norm(x, [width], t[f"{path}.weight"], t[f"{path}.bias"], 0.1),
        )

    def batch_norm(self, x):
        width = self.shapes[x][0]
        weights = {
            "running_mean": self.normal(width, scale=0.2),
            "running_var": 1 + abs(self.normal(width)),
            "weight": 1 + self.normal(width, scale=0.2),
            "bias": self.normal(width, scale=0.2),
        }
        name, path = self.part(nn.BatchNorm(eps=0.1), **weights)

        def theirs(twin, x):
            is_training = twin.training and f"{path}.running_mean" not in twin.frozen
            return F.batch_norm(
                x, *(twin[f"{path}.{key}"] for key in weights), is_training, 0.1, 0.1
            )

        return self.layer("BatchNorm", x, name, theirs)

    def sample(self, x):
        """At most one, of a flat tensor, so that its stream and its layout are known."""
        if self.has_sample:
            return self.formula(x)
        self.has_sample, x = True, self.dense(x)
        if self.chance(0.5):
            name, _ = self.part(nn.Dropout(0.25))
            return self.layer(
                "dropout",
                x,
                name,
                lambda t, x: x * t.sample(0, 2**30, x.shape) / 0.75 if t.training else x,
            )

        def theirs(twin, x):
            radius, angle = (twin.sample(stream, None, x.shape) for stream in (0, 1))
            noise = (-2 * radius.log()).sqrt() * (2 * math.pi * angle).cos()
            return x + x.tanh() * noise if twin.training else x

        ours = lambda net, x: x + np.tanh(x) * hl.random.normal_like(x) if net.training else x  # noqa: E731
        return self.add("noise", [x], ours, theirs)

    def embedding(self, _=None):
        width, columns = self.pick(WIDTHS), self.pick((0, 1, slice(0, 2)))
        if self.style == "rows" and columns not in (0, 1):
            columns = 0
        tables = [name for name, part in self.parts.items() if isinstance(part, nn.Embedding)]
        if tables and self.chance(0.5):
            name = self.pick(tables)
        else:
            name, _ = self.part(nn.Embedding(IDS, width), weight=self.normal(IDS, width))
        ours = lambda net, x: net.parts[name](x[:, columns])  # noqa: E731
        return self.add(
            f"embedding {name}",
            [self.ids],
            ours,
            lambda t, x: t[f"parts.{name}.weight"][x[:, columns].long()],
        )

    def attention(self, x):
        width = self.pick((2, 4, 8))
        operands = [self.dense(x, width) for _ in range(3)]
        return self.plain(
            "attention",
            operands,
            lambda q, k, v: nn.softmax(q @ k.transpose(0, 2, 1)) @ v,
            lambda q, k, v: (q @ k.mT).softmax(-1) @ v,
        )

    def transpose(self, x):
        axes = (0, *(1 + self.rng.permutation(len(self.shapes[x]))).tolist())
        return self.plain(
            f"transpose {axes}", [x], lambda x: x.transpose(axes), lambda x: x.permute(axes)
        )

    def convolve(self, x):
        channels, size, before = self.pick((2, 3, 8, 9)), self.pick((1, 3)), self.shapes[x][0]
        weight = self.normal(channels, before, size, size, scale=(before * size**2) ** -0.5)
        layer = nn.Conv2d(
            channels, size, padding=size // 2, stride=(stride := self.pick((1, 1, 2)))
        )
        name, path = self.part(layer, weight=weight, bias=self.normal(channels, scale=0.3))
        theirs = lambda t, x: F.conv2d(x, t[f"{path}.weight"], t[f"{path}.bias"], stride, size // 2)  # noqa: E731
        x = self.layer("conv", x, name, theirs)
        return self.layer("conv", self.formula(x), name, theirs) if channels == before else x

    def pool(self, x):
        if self.chance(0.5):  # of distinct values, since rounding may break a tie either way
            ours, theirs = (
                lambda x: nn.max_pool2d(x, 2, padding=1),
                lambda x: F.max_pool2d(x, 2, padding=1),
            )
            return self.plain(
                "max pool", [self.plain("relu", [self.convolve(x)], *UNARY["relu"])], ours, theirs
            )
        ours, theirs = (
            lambda x: nn.avg_pool2d(x, 3, stride=1, padding=1),
            lambda x: F.avg_pool2d(x, 3, 1, 1),
        )
        return self.plain("average pool", [x], ours, theirs)

    def spatial(self, x):
        choices = self.grouped, self.grouped, self.resize, self.group_norm, self.gate, self.skip
        return self.pick((*choices, self.pixel_losses, self.global_max))(x)

    def divisor(self, number):
        return self.pick([each for each in range(1, number + 1) if number % each == 0])

    def grouped(self, x):
        before, *sides = self.shapes[x]
        groups, size, share = self.divisor(before), self.pick((1, 2, 3)), self.pick((1, 2, 4, 8))
        options = {"stride": self.pick((1, 2)), "padding": size // 2, "groups": groups}
        shape = groups * share, before // groups, *[size] * len(sides)
        kind, theirs = (nn.Conv2d, F.conv2d) if sides[1:] else (nn.Conv1d, F.conv1d)
        if sides[1:] and self.chance(0.4):
            kind, theirs, shape = (
                nn.ConvTranspose2d,
                F.conv_transpose2d,
                (before, share, size, size),
            )
            options["padding"] = (size - 1) // 2
        weights = {
            "weight": self.normal(*shape, scale=(before // groups * size ** len(sides)) ** -0.5),
            "bias": self.normal(groups * share, scale=0.3),
        }
        name, path = self.part(layer := kind(groups * share, size, **options), **weights)
        return self.layer(
            repr(layer),
            x,
            name,
            lambda t, x: theirs(x, *(t[f"{path}.{k}"] for k in weights), **options),
        )

    def resize(self, x, size=None):
        if len(sides := self.shapes[x][1:]) == 1:
            return self.plain("upsample", [x], nn.Upsample(2), lambda x: F.interpolate(x, None, 2))
        options = {"mode": "bilinear", "align_corners": self.chance(0.5)}
        if not size and self.chance(0.4):
            size, options = (sides[0] * self.pick((1, 2)), sides[1] * self.pick((2, 3))), {}
        size = size or tuple(self.rng.integers(1, 13, 2).tolist())
        ours, theirs = (
            lambda x, f=f: f(x, size, **options) for f in (nn.interpolate, F.interpolate)
        )
        return self.plain(f"resize to {size} {options}", [x], ours, theirs)

    def group_norm(self, x):
        groups = self.divisor(width := self.shapes[x][0])
        weights = {
            "weight": 1 + self.normal(width, scale=0.2),
            "bias": self.normal(width, scale=0.2),
        }
        name, path = self.part(nn.GroupNorm(groups, eps=0.1), **weights)
        theirs = lambda t, x: F.group_norm(x, groups, *(t[f"{path}.{k}"] for k in weights), 0.1)  # noqa: E731
        return self.layer(f"GroupNorm({groups})", x, name, theirs)

    def gate(self, x):
        """By a value for each channel of an image, or one for all."""
        axes, name = tuple(range(2, len(self.shapes[x]) + 1)), self.pick(list(BINARY))
        squares = self.plain("square", [self.formula(x)], lambda x: 0.02 * x * x)
        sums = self.plain("sum pixels", [squares], lambda x: x.sum(axes, keepdims=True))
        if self.chance(0.3):
            sums = self.plain("first channel", [sums], lambda x: x[:, :1])
        gated = self.plain(name, [x, self.plain("tanh", [sums], *UNARY["tanh"])], *BINARY[name])
        self.usable = [each for each in self.usable if each not in (squares, sums)]
        return gated

    def skip(self, x):
        if len(self.shapes[x]) == 2:
            return self.joined([x, self.formula(x)])
        return self.joined([x, self.resize(self.grouped(x), self.shapes[x][1:])])

    def pixel_losses(self, x):
        classes, *sides = self.shapes[x]
        if classes == 1:
            return self.formula(x)
        labels, weights = self.rng.integers(classes, size=sides), 1 + abs(self.normal(classes))

        def ours(x):
            y = 0 * nn.stop_gradient(x[:, 0]) + labels
            return nn.cross_entropy(x, y, label_smoothing=0.1, class_weights=weights)

        def theirs(x):
            y = torch.tensor(labels).expand(len(x), *sides)
            return F.cross_entropy(x, y, tensor(weights), reduction="none", label_smoothing=0.1)

        return self.plain("pixel losses", [x], lambda x: ours(x) / 4, lambda x: theirs(x) / 4)

    def global_max(self, x):
        if len(self.shapes[x]) == 2:
            return self.grouped(x)
        theirs = lambda x: F.adaptive_max_pool2d(x, 1).flatten(1)  # noqa: E731
        return self.plain("global max", [self.convolve(x)], nn.GlobalMaxPool2d(), theirs)

    def flat(self, x):
        shape = self.shapes[x]
        if len(shape) == 1:
            return x
        if self.chance(0.5) and math.prod(shape) <= 400:
            return self.plain("flatten", [x], lambda x: x.reshape(x.shape[0], -1))
        axes = (2, 3) if len(shape) == 3 else self.pick((1, 2))
        return self.plain(f"mean {axes}", [x], lambda x: x.mean(axes))

    def grow(self):
        x = self.usable[-1] if self.chance(0.7) else self.pick(self.usable)
        rank = len(self.shapes[x])
        is_small = math.prod(self.shapes[x]) < 3000
        if self.style == SPATIAL and rank > 1 and is_small and self.chance(0.75):
            self.spatial(x)
            return
        common = [
            self.formula,
            self.formula,
            self.binary,
            self.learned,
            self.slice,
            self.concat,
            self.reduce,
        ]
        own = {
            1: [self.dense] * 3 + [self.matmul, self.softmax, self.norm, self.sample],
            2: [self.dense] * 2
            + [self.matmul, self.softmax, self.norm, self.attention, self.transpose, self.flat],
            3: [self.convolve] * 3
            + [self.pool, self.batch_norm, self.softmax, self.transpose, self.flat],
        }[rank]
        own += [self.batch_norm] * (self.style != "rows") + [self.embedding] * (
            self.ids is not None
        )
        (self.pick(common + own) if math.prod(self.shapes[x]) < 600 else self.flat)(x)

    def head(self, units):
        """All that nothing reads yet leads to it."""
        ends = [self.flat(index) for index in sorted(self.unused)]
        return self.dense(self.joined(ends) if len(ends) > 1 else ends[0], units)


def tensor(array):
    return torch.tensor(np.asarray(array, np.float64))


@dataclasses.dataclass
class Drawn:
    seed: int
    style: str
    steps: list
    parts: dict
    weights: dict
    input_shapes: list
    outputs: list
    loss_names: list
    x: tuple
    y: tuple
    batch_size: int
    sample_weight: object
    frozen: list
    optimizer: optim.Optimizer
    # For `minimize`: a weight to penalise, and (a dense layer, its path, its features, rows).
    penalised: str | None
    points: tuple | None

    def __str__(self):
        steps = [
            f"  {len(self.x) + i} = {s.title} of {s.operands}" for i, s in enumerate(self.steps)
        ]
        hidden = ("steps", "parts", "weights", "x", "y", "sample_weight")
        rest = {name: value for name, value in vars(self).items() if name not in hidden}
        return "\n".join([f"{rest}, {len(self.x[0])} rows", *steps])

    @property
    def losses(self):
        return [(POINTWISE_LOSSES | LABEL_LOSSES)[name] for name in self.loss_names]

    def loss(self, output, y):
        terms = zip(self.loss_names, self.losses, output, y, strict=True)
        return {f"{i} {name}": ours(a, b) for i, (name, (ours, _), a, b) in enumerate(terms)}

    def model(self, device, **options):
        loss = self.loss if len(self.outputs) > 1 else self.losses[0][0]
        shapes = self.input_shapes if len(self.x) > 1 else self.input_shapes[0]
        options = {
            "precision": "float64",
            "optimizer": self.optimizer,
            "seed": self.seed,
            **options,
        }
        model = hl.Model(Network(self), shapes, loss=loss, device=device, **options)
        model.set_weights(self.weights)
        return model.freeze(*self.frozen) if self.frozen else model

    def given(self, arrays, rows=slice(None)):
        """As a model takes them."""
        return tuple(each[rows] for each in arrays) if len(arrays) > 1 else arrays[0][rows]

    def objective(self, net, *arrays):
        output, y = net(*arrays[: len(self.x)]), arrays[len(self.x) :]
        terms = self.loss(output if len(y) > 1 else (output,), y)
        if self.penalised:
            _, name, *key = self.penalised.split(".")
            weight = getattr(net.parts[name], key[0]) if key else net.parts[name]
            terms["penalty"] = 0.3 * weight**2
        if self.points:
            name, _, features, rows = self.points
            points = hl.random.uniform((rows, features), low=-1)
            terms["points"] = (np.tanh(net.parts[name](points)) - points[:, :1]) ** 2
        return terms

    def train(self, model):
        """Two epochs, by `fit` or by `minimize`."""
        options = {"epochs": 2, "batch_size": self.batch_size, "sample_weight": self.sample_weight}
        if self.penalised or self.points:
            return model.minimize(self.objective, *self.x, *self.y, **options)
        return model.fit(self.given(self.x), self.given(self.y), **options)


def draw(seed, style=None):
    drawer = Drawer(seed, style)
    rng, pick, chance = drawer.rng, drawer.pick, drawer.chance
    if drawer.ids is not None:
        drawer.embedding()
        if chance(0.5):  # a matmul reads the ids too
            drawer.plain("tanh", [drawer.dense(drawer.ids, 4)], *UNARY["tanh"])
            del drawer.usable[-2]  # its values are large
    for _ in range(rng.integers(1, 6 if drawer.style == "rows" else 8)):
        drawer.grow()
    batch_size = pick((5, 16, 23, 64, 150))
    rows = batch_size * pick((1, 2)) + pick((0, 2, 7))
    names = [
        name
        for name in (*POINTWISE_LOSSES, *LABEL_LOSSES)
        if name != "rmse" or drawer.style != "rows"
    ]
    loss_names, outputs, y = [pick(names) for _ in range(pick((1, 1, 2)))], [], []
    for name in loss_names:
        units = pick((2, 3, 10, 20) if name in LABEL_LOSSES else (1, 1, 3, 18))
        outputs.append(
            drawer.dense(drawer.steps[outputs[0] - len(drawer.input_shapes)].operands[0], units)
            if outputs
            else drawer.head(units)
        )
        y.append(
            rng.integers(units, size=rows) if name in LABEL_LOSSES else drawer.normal(rows, units)
        )
    x = [drawer.normal(rows, *shape) for shape in drawer.input_shapes]
    if drawer.ids is not None:
        x[drawer.ids][:, :2] = rng.integers(IDS, size=(rows, 2))
    head = f"parts.{drawer.dense_layers[-1][0]}"
    paths = sorted({".".join(name.split(".")[:2]) for name in drawer.weights} - {head})
    frozen = [f"{path}{'.*' * (path not in drawer.weights)}" for path in paths if chance(0.15)]
    trained = [name for name in drawer.weights if name.endswith(".weight") or name.count(".") == 1]
    minimizes = chance(0.3)
    has_points = minimizes and not drawer.has_sample and chance(0.6)
    return Drawn(
        seed,
        drawer.style,
        drawer.steps,
        drawer.parts,
        drawer.weights,
        drawer.input_shapes,
        outputs,
        loss_names,
        tuple(x),
        tuple(y),
        batch_size,
        rng.uniform(0.2, 2, rows).astype(np.float32)
        if "rmse" not in loss_names and chance(0.2)
        else None,
        frozen,
        _optimizer(drawer, head, 0.1 / batch_size if "sum" in loss_names else 1),
        pick(trained) if minimizes and (not has_points or chance(0.3)) else None,
        (*pick(drawer.dense_layers), pick((1, 7, 40, 300))) if has_points else None,
    )


def _optimizer(drawer, head, scale):
    def method():
        options = {"weight_decay": drawer.pick((0, 0.1)), "decay_biases": drawer.chance(0.5)}
        options["clip_norm"] = 0.5 if drawer.chance(0.2) else None
        if drawer.chance(0.5):
            return optim.SGD(0.02 * scale, drawer.pick((0, 0.9)), **options)
        lr = (lambda progress: 0.01 / (1 + progress)) if drawer.chance(0.2) else 0.01
        # A large eps keeps the noise in a gradient that is truly zero from becoming a step.
        return drawer.pick((optim.Adam, optim.AdamW))(lr, eps=1e-2, **options)

    return optim.Groups({f"{head}.*": method(), "*": method()}) if drawer.chance(0.25) else method()


class Twin(dict):
    """PyTorch's side, in float64. It is also its weights, by name."""

    def __init__(self, drawn, training=True):
        patterns = getattr(drawn, "frozen", ())
        self.drawn, self.training, self.draws = drawn, training, 0
        self.frozen = {n for n in drawn.weights if any(fnmatchcase(n, p) for p in patterns)}
        for name, values in drawn.weights.items():
            self[name] = tensor(values).requires_grad_(
                name not in self.frozen and "running" not in name
            )

    def sample(self, stream, threshold, shape):
        if not self.training:
            return torch.ones(shape).double()
        sample = Sample(stream, threshold, shape[1])
        return tensor(random.sample_values(sample, self.drawn.seed, self.draws, shape[0]))

    def outputs(self, inputs, training):
        self.training, values = training, list(inputs)
        for step in self.drawn.steps:
            values.append(step.theirs(self, *(values[index] for index in step.operands)))
        return [values[index] for index in self.drawn.outputs]

    def loss(self, outputs, rows, weights=None):
        total = 0
        for (_, theirs), output, y in zip(self.drawn.losses, outputs, self.drawn.y, strict=True):
            if weights is None:
                total = total + theirs(output, tensor(y[rows])).mean()
                continue
            by_row = torch.stack(
                [
                    theirs(a[None], b[None]).mean()
                    for a, b in zip(output, tensor(y[rows]), strict=True)
                ]
            )
            total = total + (by_row * weights).sum() / (
                1 if theirs is POINTWISE_LOSSES["sum"][1] else weights.sum()
            )
        return total

    def extra_terms(self):
        drawn, total = self.drawn, 0
        if drawn.penalised:
            total = total + 0.3 * (self[drawn.penalised] ** 2).mean()
        if drawn.points:
            _, path, features, rows = drawn.points
            points = 2 * self.sample(0, None, (rows, features)) - 1
            values = F.linear(points, self[f"{path}.weight"], self.get(f"{path}.bias"))
            total = total + ((values.tanh() - points[:, :1]) ** 2).mean()
        return total

    def train(self):
        """As `Drawn.train`."""
        drawn, count = self.drawn, len(self.drawn.x[0])
        groups = (
            drawn.optimizer.groups
            if isinstance(drawn.optimizer, optim.Groups)
            else {"*": drawn.optimizer}
        )
        left, optimizers = {n: w for n, w in self.items() if w.requires_grad}, []
        for pattern, method in groups.items():
            own = {name: left.pop(name) for name in list(left) if fnmatchcase(name, pattern)}
            optimizers += [(method, own, _torch_optimizer(method, own))] if own else []
        starts = range(0, count, drawn.batch_size)
        for epoch in range(2):
            order = random.shuffled(np.arange(count), count, drawn.seed, epoch)
            for start in starts:
                rows = order[start : start + drawn.batch_size]
                weights = None if drawn.sample_weight is None else tensor(drawn.sample_weight[rows])
                outputs = self.outputs([tensor(x[rows]) for x in drawn.x], training=True)
                (self.loss(outputs, rows, weights) + self.extra_terms()).backward()
                for method, own, optimizer in optimizers:
                    if method.clip_norm:
                        torch.nn.utils.clip_grad_norm_(own.values(), method.clip_norm)
                    for group in optimizer.param_groups if callable(method.lr) else ():
                        group["lr"] = method.lr(self.draws / (2 * len(starts)))
                    optimizer.step()
                    optimizer.zero_grad()
                self.draws += 1

    def weights(self):
        return {name: weight.detach().numpy() for name, weight in self.items()}


def _torch_optimizer(method, weights):
    groups = [
        {
            "params": [w],
            "weight_decay": method.weight_decay
            * (method.decay_biases or not name.endswith(".bias")),
        }
        for name, w in weights.items()
    ]
    if isinstance(method, optim.SGD):
        return torch.optim.SGD(groups, method.lr, method.momentum)
    return getattr(torch.optim, type(method).__name__)(groups, 0.01, eps=method.eps)
