"""A hotloop model's twin in PyTorch, in float64. Only the random masks and order are ours."""

import dataclasses
import math

import numpy as np
import torch
from torch.nn import functional

from hotloop import losses, nn, optim
from hotloop._graph import random
from hotloop._graph.values import Sample
from hotloop._model import steps

torch.set_num_threads(1)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


class BatchNorm(torch.nn.BatchNorm1d):
    """For any dimensions, and with hotloop's rule where PyTorch refuses a single value."""

    def forward(self, x):
        flat = x.reshape(*x.shape[:2], -1)
        if self.training and flat[:, 0].numel() == 1:
            return (0 * flat[:, :, 0] * self.weight + self.bias).reshape(x.shape)
        return super().forward(flat).reshape(x.shape)


class Residual(torch.nn.Module):
    def __init__(self, body, shortcut):
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


class Twin:
    def __init__(self, model):
        self.model, self.draws, self.steps, self.training = model, 0, 0, False
        self._streams = 0
        network = model._learner.network
        objective = network.objective()
        step = steps.gradients(network, objective, steps.plain_variant(objective.shapes), ())
        masks = {value for op in step.ops for value in op.reads if isinstance(value, Sample)}
        self._masks = {mask.stream: mask for mask in masks}
        self._weights = {
            name: torch.tensor(w, dtype=torch.float64) for name, w in model.weights().items()
        }
        self.network = self._sequence(model.layers, "").double()
        self.network.load_state_dict(self._weights)
        self.optimizer = self._optimizer(model.optimizer) if self._weights else None

    def _sequence(self, layers, prefix):
        modules = [self._module(layer, f"{prefix}{i}.") for i, layer in enumerate(layers)]
        return torch.nn.Sequential(*modules)

    def _module(self, layer, name):
        weight = self._weights.get(f"{name}weight")
        options = {field.name: getattr(layer, field.name) for field in dataclasses.fields(layer)}
        match layer:
            case nn.Dense():
                return torch.nn.Linear(weight.shape[1], layer.units, bias=layer.bias)
            case nn.Conv1d() | nn.Conv2d():
                del options["init"]
                kind, inputs = (
                    getattr(torch.nn, type(layer).__name__),
                    weight.shape[1] * layer.groups,
                )
                return kind(inputs, options.pop("channels"), **options)
            case nn.ConvTranspose2d():
                del options["init"]
                return torch.nn.ConvTranspose2d(len(weight), options.pop("channels"), **options)
            case nn.Upsample():
                return torch.nn.Upsample(
                    None, layer.factor, layer.mode, layer.align_corners or None
                )
            case nn.GroupNorm():
                return torch.nn.GroupNorm(layer.groups, len(weight), layer.eps)
            case nn.GlobalMaxPool2d():
                return Function(lambda x: functional.adaptive_max_pool2d(x, 1).flatten(1))
            case nn.MaxPool2d() | nn.AvgPool2d():
                return getattr(torch.nn, type(layer).__name__)(**options)
            case nn.GlobalAvgPool2d():
                return Function(lambda x: x.mean(dim=(2, 3)))
            case nn.BatchNorm():
                return BatchNorm(len(weight), options["eps"], options["momentum"])
            case nn.Residual():
                return Residual(*(self._sequence(options[k], f"{name}{k}.") for k in options))
            case nn.LeakyReLU():
                return torch.nn.LeakyReLU(layer.slope)
            case nn.Softmax():
                return torch.nn.Softmax(dim=1)
            case nn.Normalize():
                mean, std = (torch.tensor(v, dtype=torch.float64) for v in (layer.mean, layer.std))
                return Function(lambda x: (x - _spread(mean, x)) / _spread(std, x))
            case nn.QuatNorm():
                return Function(_unit_quaternions)
            case nn.Dropout() if layer.p:
                self._streams += 1
                return Function(
                    lambda x, stream=self._streams - 1: self._dropout(x, layer.p, stream)
                )
        return getattr(torch.nn, type(layer).__name__)(**options)

    def _dropout(self, x, p, stream):
        if not self.training:
            return x
        mask = self._masks[stream]
        assert mask.threshold == round(p * 2**32)
        kept = random.sample_values(mask, self.model.seed, self.draws, len(x)) > 0
        kept = kept.reshape(len(x), mask.pixels, mask.width).transpose(0, 2, 1)
        return x * torch.tensor(kept).reshape(x.shape) / (1 - p)

    def _optimizer(self, ours):
        named = list(self.network.named_parameters())
        groups = [
            {"params": [p for name, p in named if name.endswith(kind)], "weight_decay": decay}
            for kind, decay in (
                ("weight", ours.weight_decay),
                ("bias", ours.weight_decay * ours.decay_biases),
            )
        ]
        if isinstance(ours, optim.SGD):
            return torch.optim.SGD(groups, momentum=ours.momentum, nesterov=ours.nesterov)
        return getattr(torch.optim, type(ours).__name__)(groups, betas=ours.betas, eps=ours.eps)

    def forward(self, x, training):
        self.training = training
        self.network.train(training)
        self.activations = [torch.tensor(np.asarray(x, np.float64), requires_grad=True)]
        for module in self.network:
            self.activations.append(module(self.activations[-1]).clone())
            self.activations[-1].retain_grad()
        self.draws += training
        return self.activations[-1].detach().numpy()

    def loss(self, y, sample_weight=None):
        output, loss = self.activations[-1], self.model.loss
        rows = (
            torch.ones(len(y)).double()
            if sample_weight is None
            else torch.tensor(sample_weight).double()
        )
        ends_in = type(self.model.layers[-1])
        if isinstance(loss, losses.CrossEntropy):
            labels, classes = (
                torch.tensor(y).long(),
                torch.tensor(loss.class_weights or [1] * output.shape[1], dtype=torch.float64),
            )
            # Through the probabilities, so that they get a gradient too.
            logs = output.log() if ends_in is nn.Softmax else output.log_softmax(1)
            each = functional.nll_loss(logs, labels, classes, reduction="none") * (
                1 - loss.label_smoothing
            )
            each -= loss.label_smoothing * (logs.movedim(1, -1) * classes).mean(-1)
            rows = rows.reshape(-1, *[1] * (labels.ndim - 1))
            if sample_weight is None:
                expected = functional.cross_entropy(
                    logs, labels, classes, label_smoothing=loss.label_smoothing
                )
                assert torch.isclose(each.sum() / classes[labels].sum(), expected, rtol=1e-12)
            return (each * rows).sum() / (rows * classes[labels]).sum()
        function = {
            losses.MSE: functional.mse_loss,
            losses.SumOfSquares: functional.mse_loss,
            losses.MAE: functional.l1_loss,
            losses.Huber: lambda *pair, **options: functional.huber_loss(
                *pair, **options, delta=loss.delta
            ),
            losses.BinaryCrossEntropy: functional.binary_cross_entropy
            if ends_in is nn.Sigmoid
            else functional.binary_cross_entropy_with_logits,
        }[type(loss)]
        each = (
            function(output, torch.tensor(y).double(), reduction="none").reshape(len(y), -1)
            * rows[:, None]
        )
        return each.sum() if isinstance(loss, losses.SumOfSquares) else each.mean() / rows.mean()

    def backward(self, y=None, grad=None, sample_weight=None):
        self.network.zero_grad()
        if grad is not None:
            return self.activations[-1].backward(torch.tensor(grad).double())
        loss = self.loss(y, sample_weight)
        loss.backward()
        return loss.item()

    def train_step(self, x, y, sample_weight=None):
        self.forward(x, training=True)
        loss = self.backward(y, sample_weight=sample_weight)
        for group in self.optimizer.param_groups:
            group["lr"] = self._rate()
        self.optimizer.step()
        self.steps += 1
        return loss

    def _rate(self):
        lr = self.model.optimizer.lr
        if not isinstance(lr, optim.Cosine):
            return lr
        if self.steps < lr.warmup:
            return lr.peak * (self.steps + 1) / lr.warmup
        return (
            lr.peak
            * (1 + math.cos(math.pi * min(1, (self.steps - lr.warmup) / (lr.steps - lr.warmup))))
            / 2
        )

    def fit(self, x, y, epochs, batch_size, sample_weight=None, augment=()):
        for epoch in range(epochs):
            order = random.shuffled(np.arange(len(x)), len(x), self.model.seed, epoch)
            for start in range(0, len(x), batch_size):
                rows = order[start : start + batch_size]
                batch = x[rows]
                if augment:
                    batch = random.augmented(
                        batch, augment, self.model.seed, self.draws, rows, epoch
                    )
                self.train_step(
                    batch, y[rows], None if sample_weight is None else sample_weight[rows]
                )

    def weights(self):
        return {name: self.network.state_dict()[name].numpy().copy() for name in self._weights}

    def gradients(self):
        return {name: p.grad.numpy() for name, p in self.network.named_parameters()}


def _spread(values, x):
    return values.repeat_interleave(x[0].numel() // len(values)).reshape(x.shape[1:])


def _unit_quaternions(x):
    quaternions = x.reshape(len(x), -1, 4)
    return (quaternions / (quaternions.norm(dim=2, keepdim=True) + 1e-8)).reshape(x.shape)
