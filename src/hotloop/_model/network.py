"""A list of layers and a loss, and the graphs that each of a model's calls runs."""

import math
from collections.abc import Iterable, Sequence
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
from hotloop._graph.formula import trace
from hotloop._graph.pooling import pool_before_maps
from hotloop._graph.values import Parameter, Role, Source, Tensor
from hotloop.losses._loss import ClassifierLoss
from hotloop.nn._dense import MOST_FEATURES
from hotloop.nn._layer import checked_layers, emit_layers

_MOST_DIMENSIONS = 8
_GIVEN_GRADIENT = trace(lambda _, gradient: (0, gradient, 0), 2)
_LOSSES: dict[str, Any] = {
    kind._name: kind for name in losses.__all__ if hasattr(kind := getattr(losses, name), "_name")
}


@dataclass(frozen=True)
class Variant:
    """What a graph depends on besides the network."""

    input_dtype: str = "real"  # or "uint8"
    weighted: bool = False
    is_aligned: bool = True  # a caller's array on the device may not be
    augment: tuple[str, ...] = ()


@dataclass(frozen=True)
class Traced:
    """A graph with the tensors that its caller reads. `grads[stage][x]` is the gradient by x."""

    graph: ops.Graph
    activations: tuple[Tensor, ...] = ()  # the input, then each layer's output
    grads: dict[str, dict[Tensor, Tensor]] | None = None


class Network:
    def __init__(
        self, layers: Iterable[nn.Layer], input_shape: Any, loss: str | losses.Loss
    ) -> None:
        self.layers = checked_layers("a model", layers)
        self.input_shape = checked_shape(input_shape)
        self.loss: losses.Loss = (
            loss
            if isinstance(loss, losses.Loss)
            else _LOSSES[checks.choice("loss", loss, _LOSSES)]()
        )
        self.folds_last_layer = (
            isinstance(self.loss, ClassifierLoss)
            and type(self.layers[-1]).__name__ == self.loss._folded_layer
        )
        self._input_pixels = _input_pixels(self.layers, self.input_shape)
        builder = Builder(training=True)
        activations = self._emit_forward(builder, Variant())
        self.shapes = [tensor.shape for tensor in activations[1:]]
        self.output_shape = self.shapes[-1]
        self.target_shape = self.loss._target_shape(self.output_shape)
        self._emit_loss(builder, self._loss_input(builder, activations), Variant())
        self._initial = builder.parameters
        self.parameters = list(builder.parameters)
        self.trained = [p for p in self.parameters if p.is_trained]
        self.saved = [p for p in self.parameters if p.role != Role.CONSTANT]
        self.parameter_count = sum(parameter.size for parameter in self.trained)
        self.widest = max(tensor.size for op in builder.ops for tensor in op.tensors)

    def checked_augmentations(self, augment: Any) -> tuple[str, ...]:
        names = [augment] if isinstance(augment, str) else augment
        if not isinstance(names, Iterable):
            raise InputError(f'augment must be a list such as ["flip", "crop"], not {augment!r}')
        wanted = {checks.choice("an augmentation", name, random.AUGMENTATIONS) for name in names}
        if wanted and len(self.input_shape) != 3:
            raise InputError(
                "augment is for images of shape (channels, height, width), "
                f"and the model's input has shape {self.input_shape}"
            )
        if wanted and self._has_spatial_targets():
            raise InputError(
                "augment moves the images but not their targets, and the model's output of shape "
                f"{self.output_shape} has values for each position in an image; leave augment "
                "out, and add flipped or cropped copies to both x and y"
            )
        return tuple(sorted(wanted))

    def _has_spatial_targets(self) -> bool:
        """An image, flattened or not; or a Dense layer's value for each of the input's pixels."""
        if self.target_shape != self.output_shape:  # a class's label
            return False
        if any(isinstance(layer, nn.GlobalAvgPool2d) for layer in self.layers):
            return False
        pixels = math.prod(self.input_shape[1:])
        if pixels > 1 and self.output_shape in ((pixels,), (math.prod(self.input_shape),)):
            return True
        shapes = [self.input_shape, *self.shapes]
        last_image = max(index for index, shape in enumerate(shapes) if len(shape) == 3)
        has_positions = math.prod(shapes[last_image][1:]) > 1
        return has_positions and not _mixes_positions(self.layers[last_image:])

    def constants(self) -> dict[str, NDArray[Any]]:
        return {
            p.name: np.asarray(self._initial[p]) for p in self.parameters if p.role == Role.CONSTANT
        }

    def initial_weights(self, seed: int) -> dict[str, NDArray[Any]]:
        return {
            parameter.name: self._draw(parameter, seed, stream)
            for stream, parameter in enumerate(self.saved)
        }

    def _draw(self, parameter: Parameter, seed: int, stream: int) -> NDArray[Any]:
        initial = self._initial[parameter]
        if isinstance(initial, np.ndarray):
            return initial
        return random.uniform(parameter.shape, initial, seed, stream)

    def prediction(self, variant: Variant) -> Traced:
        builder = Builder(training=False)
        output = builder.as_flat(self._emit_forward(builder, variant)[-1])
        return _single_stage(
            [*builder.ops, ops.Scatter(output), ops.Advance()], keeps_gradients=False
        )

    def evaluation(self, variant: Variant) -> Traced:
        builder = Builder(training=False)
        activations = self._emit_forward(builder, variant)
        self._emit_loss(builder, self._loss_input(builder, activations), variant)
        return _single_stage([*builder.ops, ops.Advance()], keeps_gradients=False)

    def training(self, variant: Variant, update: ops.Update, keeps_gradients: bool) -> Traced:
        builder = Builder(training=True)
        activations = self._emit_forward(builder, variant)
        builder.ops = pool_before_maps(builder.ops)
        gradient_ops, _ = self._emit_loss_and_backward(builder, activations, variant)
        advance = ops.Advance(draws=True, steps=True)
        return _single_stage(
            [*builder.ops, *gradient_ops, *builder.closing_ops, update, advance], keeps_gradients
        )

    def update(self, update: ops.Update) -> Traced:
        return _single_stage([update, ops.Advance(steps=True)], keeps_gradients=True)

    def staged(self, variant: Variant, training: bool, keeps_everything: bool) -> Traced:
        """A "forward" stage, then either "from_targets" or "from_gradient" as the backward pass."""
        builder = Builder(training)
        activations = self._emit_forward(builder, variant)
        forward_ops = tuple(builder.ops)
        stages = {"forward": (*forward_ops, *builder.closing_ops, ops.Advance(draws=training))}

        gradient_ops, from_targets = self._emit_loss_and_backward(builder, activations, variant)
        stages["from_targets"] = (*builder.ops[len(forward_ops) :], *gradient_ops, ops.Advance())
        grads = {"from_targets": from_targets}
        if keeps_everything:
            kept = {*activations, *(from_targets[t] for t in activations if t in from_targets)}
        else:
            given = builder.gather(Source.TARGETS, self.output_shape, activations[-1].pixels)
            gradient_ops, grads["from_gradient"] = backward(forward_ops, activations[-1], given)
            stages["from_gradient"] = (builder.ops[-1], *gradient_ops, ops.Advance())
            kept = {activations[-1], *(stage[activations[0]] for stage in grads.values())}
        return Traced(prune(ops.Graph(stages, frozenset(kept))), tuple(activations), grads)

    def lone_forward(self, training: bool) -> ops.Graph:
        """From the inputs to the results, keeping nothing: `lone_backward` goes forward again."""
        builder = Builder(training)
        output = builder.as_flat(self._emit_forward(builder, Variant())[-1])
        stage = [*builder.ops, ops.Scatter(output), *builder.closing_ops]
        return _single_stage(stage, keeps_gradients=False).graph

    def lone_backward(self, training: bool, reaches_inputs: bool) -> ops.Graph:
        """The targets are the gradient by the output, and the results that by the inputs."""
        builder = Builder(training)
        activations = self._emit_forward(builder, Variant())
        builder.ops = pool_before_maps(builder.ops)
        output = builder.as_flat(activations[-1])
        forward_ops, dy = list(builder.ops), output.like()
        given = builder.gather(Source.TARGETS, self.output_shape)
        # As a loss, so that the rows that pad a chain's batch get no gradient.
        builder.ops.append(ops.PointwiseLoss(_GIVEN_GRADIENT, output, given, None, False, dy))
        gradient_ops, grads = backward(forward_ops, output, dy)
        builder.ops += gradient_ops
        if reaches_inputs:
            by_inputs = builder.as_flat(grads[activations[0]])
            builder.ops.append(ops.Scatter(by_inputs))
        return _single_stage(builder.ops, keeps_gradients=True).graph

    def _emit_forward(self, builder: Builder, variant: Variant) -> list[Tensor]:
        """The input, and then each layer's output."""
        pixels = math.prod(self.input_shape[1:]) if variant.augment else self._input_pixels
        x = Tensor(self.input_shape, pixels)
        builder.ops.append(
            ops.Gather(Source.INPUTS, variant.input_dtype, x, variant.is_aligned, variant.augment)
        )
        return emit_layers(builder, self.layers, builder.with_pixels(x, self._input_pixels))

    def _loss_input(self, builder: Builder, activations: list[Tensor]) -> Tensor:
        return builder.as_flat(activations[-2 if self.folds_last_layer else -1])

    def _emit_loss(
        self, builder: Builder, prediction: Tensor, variant: Variant, gradient: Tensor | None = None
    ) -> None:
        builder.scope = "loss"
        target = builder.gather(Source.TARGETS, self.target_shape)
        row_weights = None
        if variant.weighted:
            row_weights = builder.gather(Source.WEIGHTS, (1,))
            builder.ops.append(ops.SumWeights())
        self.loss._emit(builder, prediction, target, row_weights, gradient)

    def _emit_loss_and_backward(
        self, builder: Builder, activations: list[Tensor], variant: Variant
    ) -> tuple[list[ops.Op], dict[Tensor, Tensor]]:
        prediction = self._loss_input(builder, activations)
        forward_ops, gradient = list(builder.ops), prediction.like()
        self._emit_loss(builder, prediction, variant, gradient)
        return backward(forward_ops, prediction, gradient)


def _mixes_positions(layers: Sequence[nn.Layer]) -> bool:
    """On every way through them."""
    return any(
        _mixes_positions(layer.body) and _mixes_positions(layer.shortcut)
        if isinstance(layer, nn.Residual)
        else isinstance(layer, nn.Dense | nn.GlobalAvgPool2d)
        for layer in layers
    )


def _input_pixels(layers: Sequence[nn.Layer], shape: tuple[int, ...]) -> int:
    """The input is gathered as an image if a layer would make it one."""
    builder = Builder(training=False)
    emit_layers(builder, layers, Tensor(shape))
    has_images = any(isinstance(op, ops.Reorder) for op in builder.ops)
    return math.prod(shape[1:]) if has_images else 1


def _single_stage(stage: list[ops.Op], keeps_gradients: bool) -> Traced:
    return Traced(prune(ops.Graph({"step": tuple(stage)}, keeps_gradients=keeps_gradients)))


def checked_shape(shape: Any) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    checked = tuple(checks.integer("each size in input_shape", size) for size in sizes)
    if not 1 <= len(checked) <= _MOST_DIMENSIONS or math.prod(checked) > MOST_FEATURES:
        raise InputError(
            f"input_shape is one row's shape, of 1 to {_MOST_DIMENSIONS} sizes and at most "
            f"{MOST_FEATURES:,} values, not {checked}"
        )
    return checked
