"""hotloop, through `fit` with shuffling, or `minimize` with new points at each step."""

import functools
from dataclasses import astuple
from typing import Any

import numpy as np

import hotloop as hl
from benchmarks.fields import problems
from benchmarks.fields.problems import Field
from benchmarks.runner import Runner
from benchmarks.with_hotloop import ModelRunner
from hotloop import nn

_ACTIVATIONS = {"mse": nn.ReLU(), "burgers": nn.Tanh(), "eikonal": nn.Sine(problems.OMEGA)}


def prepare(field: Field, device: str, form: str) -> Runner:
    return (_Fitting if field.grid else _Solving)(field, build_model(field, device, form))


def build_model(field: Field, device: str, plan: str, seed: int = 0) -> hl.Model:
    layers: list[Any] = [
        nn.Dense(each.output_shape[0]) if each.fan_in else _ACTIVATIONS[field.loss]
        for each in field.layers
    ]
    inputs = field.network.input_shape[0]
    if field.grid:
        inputs, table_size, growth = astuple(field.grid)
        sizes = problems.LEVELS, problems.FEATURES, table_size, problems.BASE_RESOLUTION
        layers.insert(0, nn.HashGrid(*sizes, growth))
    rate, betas, eps = field.adam
    optimizer = hl.optim.Adam(rate, betas=betas, eps=eps)
    model = hl.Model(
        layers,
        inputs,
        optimizer=optimizer,
        device=device,
        precision=field.precision,
        plan=plan,
        seed=seed,
    )
    if not field.grid:
        model.set_weights(field.initial_weights())
    return model


def terms(field: Field, u: Any, inside: Any, x: Any, y: Any) -> dict[str, Any]:
    value = u(inside)
    du = hl.grad(value, inside)
    if field.loss == "eikonal":
        residual = np.linalg.norm(du, axis=1) - 1
    else:
        u_x, u_t = du[:, :1], du[:, 1:]
        residual = u_t + value * u_x - problems.VISCOSITY * hl.grad(u_x, inside)[:, :1]
    return {"equation": residual**2, "values": (u(x) - y) ** 2}


def _on_new_points(field: Field, u: Any) -> dict[str, Any]:
    width, is_burgers = field.network.input_shape[0], field.loss == "burgers"
    inside = hl.random.uniform((field.batch_size, width), low=(-1, 0) if is_burgers else -1)
    drawn = hl.random.uniform((field.side_rows, width), low=-1)
    known = problems.boundary(drawn) if is_burgers else (drawn, problems.distance(drawn))
    return terms(field, u, inside, *known)


class _Fitting(ModelRunner):
    def __init__(self, field: Field, model: hl.Model) -> None:
        super().__init__(field, model)
        self.steps_a_repeat = field.batches
        self._x, self._y = (each.reshape(-1, each.shape[-1]) for each in field.arrays())

    def run(self, repeats: int) -> None:
        rows = self._workload.batch_size
        self._model.fit(self._x, self._y, epochs=repeats, batch_size=rows, progress=False)


class _Solving(ModelRunner):
    def __init__(self, field: Field, model: hl.Model) -> None:
        super().__init__(field, model)
        self._objective = functools.partial(_on_new_points, field)

    def run(self, repeats: int) -> None:
        self._model.minimize(self._objective, steps=repeats, progress=False)
