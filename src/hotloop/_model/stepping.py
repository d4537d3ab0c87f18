"""One batch at a time: `train_step`, that step in three calls, and `inspect`."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from hotloop._errors import InputError
from hotloop._graph.ops import Update
from hotloop._graph.values import Source, Tensor
from hotloop._model import arrays, device_arrays
from hotloop._model.arrays import Array, Examples
from hotloop._model.engine import Engine
from hotloop._model.inference import loss_of
from hotloop._model.state import Arrays
from hotloop._model.step_owner import StepOwner
from hotloop._model.training import check_finite, divergence
from hotloop.losses._loss import ClassifierLoss


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """One pass, seen from inside. The two lists have an array for each layer."""

    loss: float
    activations: list[Array]
    errors: list[Array]
    gradients: Arrays


class Pass:
    """One forward pass. It holds the activations that its backward pass needs."""

    def __init__(
        self, engine: Engine, inputs: Array, training: bool, keeps_everything: bool = False
    ) -> None:
        network = engine.network
        self._engine = engine
        self._rows = len(inputs)
        examples = Examples({Source.INPUTS: inputs})
        variant = replace(examples.variant, weighted=network.loss._weighs_rows)
        self._compiled = engine.compiled(
            ("staged", variant, training, keeps_everything),
            engine.batch_capacity(self._rows),
            lambda: network.staged(variant, training, keeps_everything),
        )
        self.activations = self._compiled.traced.activations
        self.grads: dict[Tensor, Tensor] = {}
        self._is_outdated = False
        engine.run_once(self._compiled, "forward", examples)

    def outdate(self) -> None:
        """The weights are changing, so another backward pass would mix old and new."""
        self._is_outdated = True

    def read(self, tensor: Tensor, like: Tensor | None = None) -> Array:
        values = self._compiled.program.read(tensor, self._rows)
        return values.reshape(self._rows, *(like or tensor).shape)

    def grad_of(self, tensor: Tensor) -> Array:
        return self.read(self.grads[tensor], like=tensor)

    def checked(self, y: ArrayLike | None, grad: ArrayLike | None = None) -> Examples:
        """What `backward` starts from: the targets, or a gradient by the output."""
        if self._is_outdated:
            raise InputError("the weights have changed since forward; call forward again")
        network, real = self._engine.network, self._engine.backend.real
        if y is not None:
            return Examples(arrays.targets("y", y, self._rows, network, real))
        given = arrays.like_rows("grad", grad, self._rows, network.output_shape, real)
        return Examples({Source.TARGETS: given})

    def backward(self, given: Examples, is_gradient: bool = False) -> float | None:
        """Returns the loss, if there is one."""
        stage, self.grads = "from_gradient" if is_gradient else "from_targets", {}
        self._engine.run_once(self._compiled, stage, given)
        self.grads = (self._compiled.traced.grads or {})[stage]
        if is_gradient:
            return None
        return loss_of(self._compiled.program.totals(range(1))[0], self._engine.network)


class Stepper:
    """Keeps what each of a model's calls leaves for the next: a pass, and gradients."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._pass: Pass | None = None
        self._owner = StepOwner()
        # The loss that the stored gradients come from: 0 for a caller's gradient, None if none are.
        self._gradient_loss: float | None = None

    def forget(self) -> None:
        self._pass = self._gradient_loss = None

    def outdate(self) -> None:
        if self._pass is not None:
            self._pass.outdate()

    def move_to(self, engine: Engine) -> None:
        """The gradients go along, and the pass does not."""
        if self._gradient_loss is not None:
            engine.state.write(engine.storage.gradients, self._engine.state.gradients())
        self._engine, self._pass = engine, None

    def train_step(
        self, x: ArrayLike, y: ArrayLike, update: Update, settings: tuple[float, ...]
    ) -> float:
        engine = self._engine
        examples = device_arrays.examples(engine, x, y)
        compiled = engine.compiled(
            ("train_step", examples.variant),
            engine.batch_capacity(examples.rows),
            lambda: engine.network.training(examples.variant, update, keeps_gradients=True),
        )
        self.forget()
        self._owner.take()
        self._owner.finish()
        check_finite(engine.run_once(compiled, "step", examples, settings))
        self._gradient_loss = loss_of(compiled.program.totals(range(1))[0], engine.network)
        return self._gradient_loss

    def forward(self, x: ArrayLike, training: bool) -> Array:
        network, real = self._engine.network, self._engine.backend.real
        inputs = arrays.inputs("x", x, network, real)
        self._pass = None
        self._owner.take()
        if not len(inputs):
            return np.empty((0, *network.output_shape), real)
        self._pass = Pass(self._engine, inputs, training)
        return self._pass.read(self._pass.activations[-1])

    def backward(self, y: ArrayLike | None, grad: ArrayLike | None) -> float | None:
        self._owner.join()
        self._owner.require("backward")
        if self._pass is None:
            raise InputError("backward needs a forward call first, on at least one row")
        if (y is None) == (grad is None):
            raise InputError("backward takes either the targets y or grad=, and not both")
        given = self._pass.checked(y, grad)
        self._gradient_loss = None  # if this is interrupted, the gradients are half summed
        loss = self._pass.backward(given, is_gradient=y is None)
        self._gradient_loss = loss or 0.0
        return loss

    def update(self, update: Update, settings: tuple[float, ...]) -> None:
        engine = self._engine
        if not math.isfinite(self._require_gradients("update")):
            raise divergence("the loss is NaN or infinite")
        compiled = engine.compiled("update", 1, lambda: engine.network.update(update))
        self.outdate()
        self._owner.finish()
        check_finite(engine.run_once(compiled, "step", Examples({}), settings))

    def gradients(self) -> Arrays:
        self._require_gradients("gradients")
        return self._engine.state.gradients()

    def input_gradient(self) -> Array:
        self._owner.require("input_gradient")
        if self._pass is None or not self._pass.grads:
            raise InputError("input_gradient needs forward and backward first")
        return self._pass.grad_of(self._pass.activations[0])

    def _require_gradients(self, call: str) -> float:
        self._owner.require(call)
        if self._gradient_loss is None:
            raise InputError(f"{call} needs gradients: call forward and backward first")
        return self._gradient_loss


def inspect(engine: Engine, x: ArrayLike, y: ArrayLike) -> Inspection:
    network, backend, gradients = engine.network, engine.backend, engine.storage.gradients
    examples = arrays.examples(x, y, network, backend.real)
    previous_gradients = backend.download(gradients)
    try:
        current = Pass(
            engine, examples.arrays[Source.INPUTS], training=False, keeps_everything=True
        )
        loss = current.backward(current.checked(y))
        assert loss is not None
        parameter_gradients = engine.state.gradients()
    finally:
        backend.upload(gradients, previous_gradients)
    outputs = current.activations[1:]
    activations = [current.read(tensor) for tensor in outputs]
    grads = [current.grad_of(tensor) for tensor in outputs if tensor in current.grads]
    if network.folds_last_layer:
        assert isinstance(network.loss, ClassifierLoss)
        with np.errstate(all="ignore"):
            last = network.loss._probability_gradient(
                activations[-1], examples.arrays[Source.TARGETS]
            )
        grads.append(last.astype(backend.real))
    return Inspection(
        loss=loss, activations=activations, errors=grads, gradients=parameter_gradients
    )
