"""A list of layers and a loss, and the graphs that each of a model's calls runs."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop import _checks as checks
from hotloop import losses, nn
from hotloop._errors import InputError
from hotloop._graph import ops, random
from hotloop._graph.backward import backward, prune
from hotloop._graph.builder import Builder
from hotloop._graph.values import Parameter, Role, Source, Tensor
from hotloop.losses._loss import ClassifierLoss
from hotloop.nn._dense import MOST_FEATURES

MOST_LAYERS = 1000
_MOST_DIMENSIONS = 8
_LOSSES: dict[str, Any] = {
    kind._name: kind for name in losses.__all__ if hasattr(kind := getattr(losses, name), "_name")
}


@dataclass(frozen=True)
class Variant:
    """What a graph depends on besides the network."""

    input_dtype: str = "real"  # or "uint8"
    weighted: bool = False
    is_aligned: bool = True  # a caller's array on the device may not be


@dataclass(frozen=True)
class Traced:
    """A graph with the tensors that its caller reads. `errors` is by stage, then by tensor."""

    graph: ops.Graph
    activations: tuple[Tensor, ...] = ()  # the input, then each layer's output
    errors: dict[str, dict[Tensor, Tensor]] | None = None


class Network:
    def __init__(
        self, layers: Iterable[nn.Layer], input_shape: Any, loss: str | losses.Loss
    ) -> None:
        self.layers = _checked_layers(layers)
        self.input_shape = _checked_shape(input_shape)
        self.loss: losses.Loss = (
            loss
            if isinstance(loss, losses.Loss)
            else _LOSSES[checks.choice("loss", loss, _LOSSES)]()
        )
        self.folds_last_layer = (
            isinstance(self.loss, ClassifierLoss)
            and type(self.layers[-1]).__name__ == self.loss._folded_layer
        )
        builder = Builder(training=True)
        activations = self._emit_forward(builder, Variant())
        self.shapes = [tensor.shape for tensor in activations[1:]]
        self.output_shape = self.shapes[-1]
        self.target_shape = self.loss._target_shape(self.output_shape)
        self._emit_loss(builder, activations, Variant(), with_gradient=False)
        self._initial = builder.parameters
        self.parameters = list(builder.parameters)
        self.trained = [p for p in self.parameters if p.role != Role.CONSTANT]
        self.parameter_count = sum(parameter.size for parameter in self.trained)
        self.widest = max(tensor.width for tensor in activations)

    def constants(self) -> dict[str, NDArray[Any]]:
        return {
            p.name: np.asarray(self._initial[p]) for p in self.parameters if p.role == Role.CONSTANT
        }

    def initial_weights(self, seed: int) -> dict[str, NDArray[Any]]:
        return {
            parameter.name: self._draw(parameter, seed, stream)
            for stream, parameter in enumerate(self.trained)
        }

    def _draw(self, parameter: Parameter, seed: int, stream: int) -> NDArray[Any]:
        initial = self._initial[parameter]
        if isinstance(initial, np.ndarray):
            return initial
        return random.uniform(parameter.shape, initial, seed, stream)

    def prediction(self, variant: Variant) -> Traced:
        builder = Builder(training=False)
        output = self._emit_forward(builder, variant)[-1]
        return _single_stage(
            [*builder.ops, ops.Scatter(output), ops.Advance()], keeps_gradients=False
        )

    def evaluation(self, variant: Variant) -> Traced:
        builder = Builder(training=False)
        activations = self._emit_forward(builder, variant)
        self._emit_loss(builder, activations, variant, with_gradient=False)
        return _single_stage([*builder.ops, ops.Advance()], keeps_gradients=False)

    def training(self, variant: Variant, update: ops.Update, keeps_gradients: bool) -> Traced:
        builder = Builder(training=True)
        activations = self._emit_forward(builder, variant)
        gradient_ops, _ = self._emit_loss_and_backward(builder, activations, variant)
        advance = ops.Advance(draws=True, steps=True)
        return _single_stage([*builder.ops, *gradient_ops, update, advance], keeps_gradients)

    def update(self, update: ops.Update) -> Traced:
        return _single_stage([update, ops.Advance(steps=True)], keeps_gradients=True)

    def staged(self, variant: Variant, training: bool, keeps_everything: bool) -> Traced:
        """A "forward" stage, then either "from_targets" or "from_gradient" as the backward pass."""
        builder = Builder(training)
        activations = self._emit_forward(builder, variant)
        forward_ops = tuple(builder.ops)
        stages = {"forward": (*forward_ops, ops.Advance(draws=training))}

        gradient_ops, from_targets = self._emit_loss_and_backward(builder, activations, variant)
        stages["from_targets"] = (*builder.ops[len(forward_ops) :], *gradient_ops, ops.Advance())
        errors = {"from_targets": from_targets}
        if keeps_everything:
            kept = {*activations, *(from_targets[t] for t in activations if t in from_targets)}
        else:
            given = builder.gather(Source.TARGETS, "real", self.output_shape)
            gradient_ops, errors["from_gradient"] = backward(forward_ops, activations[-1], given)
            stages["from_gradient"] = (builder.ops[-1], *gradient_ops, ops.Advance())
            kept = {activations[-1], *(stage[activations[0]] for stage in errors.values())}
        return Traced(prune(ops.Graph(stages, frozenset(kept))), tuple(activations), errors)

    def _emit_forward(self, builder: Builder, variant: Variant) -> list[Tensor]:
        activations = [
            builder.gather(Source.INPUTS, variant.input_dtype, self.input_shape, variant.is_aligned)
        ]
        for index, layer in enumerate(self.layers):
            builder.scope = str(index)
            try:
                activations.append(layer._emit(builder, activations[-1]))
            except InputError as error:
                raise InputError(
                    f"layer {index}, {type(layer).__name__}, does not fit its input of shape "
                    f"{activations[-1].shape}: {error}"
                ) from None
        return activations

    def _loss_input(self, activations: list[Tensor]) -> Tensor:
        return activations[-2 if self.folds_last_layer else -1]

    def _emit_loss(
        self, builder: Builder, activations: list[Tensor], variant: Variant, with_gradient: bool
    ) -> Tensor | None:
        builder.scope = "loss"
        prediction = self._loss_input(activations)
        target = builder.gather(Source.TARGETS, "real", self.target_shape)
        row_weights = None
        if variant.weighted:
            row_weights = builder.gather(Source.WEIGHTS, "real", (1,))
            builder.ops.append(ops.SumMasses())
        gradient = Tensor(prediction.shape) if with_gradient else None
        self.loss._emit(builder, prediction, target, row_weights, gradient)
        return gradient

    def _emit_loss_and_backward(
        self, builder: Builder, activations: list[Tensor], variant: Variant
    ) -> tuple[list[ops.Op], dict[Tensor, Tensor]]:
        forward_ops = list(builder.ops)
        gradient = self._emit_loss(builder, activations, variant, with_gradient=True)
        assert gradient is not None
        return backward(forward_ops, self._loss_input(activations), gradient)


def _single_stage(stage: list[ops.Op], keeps_gradients: bool) -> Traced:
    return Traced(prune(ops.Graph({"step": tuple(stage)}, keeps_gradients=keeps_gradients)))


def _checked_layers(layers: Iterable[nn.Layer]) -> tuple[nn.Layer, ...]:
    if not isinstance(layers, Iterable):
        raise InputError(f"layers must be a list such as [nn.Dense(10)], not {layers!r}")
    checked = tuple(layers)
    if not 1 <= len(checked) <= MOST_LAYERS:
        raise InputError(f"a model has 1 to {MOST_LAYERS:,} layers, not {len(checked):,}")
    for index, layer in enumerate(checked):
        if not isinstance(layer, nn.Layer):
            raise InputError(
                f"layer {index} is {layer!r}, not a layer of hotloop.nn such as nn.ReLU()"
            )
    return checked


def _checked_shape(shape: Any) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    checked = tuple(checks.integer("each size in input_shape", size) for size in sizes)
    if not 1 <= len(checked) <= _MOST_DIMENSIONS or math.prod(checked) > MOST_FEATURES:
        raise InputError(
            f"input_shape is one row's shape, of 1 to {_MOST_DIMENSIONS} sizes and at most "
            f"{MOST_FEATURES:,} values, not {checked}"
        )
    return checked
