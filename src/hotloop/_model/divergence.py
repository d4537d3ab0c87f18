"""Says where a step diverged. Kernels only set a flag, so the step is run again on the host."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from hotloop._backends.interface import Backend
from hotloop._backends.memory import Buffer
from hotloop._backends.selection import open_backend
from hotloop._errors import DivergenceError, OutOfMemoryError
from hotloop._graph.numpy_emitter import evaluate
from hotloop._graph.ops import Update
from hotloop._graph.values import Role
from hotloop._model.arrays import Array, Examples
from hotloop._model.engine import Engine
from hotloop._model.inference import loss_of
from hotloop._model.state import Arrays, Learned
from hotloop._model.training import History, NotFiniteError


@dataclass(frozen=True)
class Place:
    layer: int | None
    description: str


@dataclass(frozen=True)
class FailedStep:
    """A step that raised `fault`, with the model's state after it."""

    fault: NotFiniteError
    engine: Engine
    learned: Learned
    update: Update
    settings: tuple[float, ...]

    @property
    def number(self) -> int:
        """Among all of the model's steps, from 1."""
        return self.learned.counters["step"] + (not self.fault.is_counted)

    def error(
        self,
        place: Place,
        history: History | None = None,
        epoch: int | None = None,
        best_epoch: int | None = None,
    ) -> DivergenceError:
        when = f"in epoch {epoch:,}, at" if epoch else "at"
        parts = [f"training diverged: {self.fault} {when} step {self.number:,}", place.description]
        if history and history.loss:
            losses = ", ".join(f"{loss:.3g}" for loss in history.loss[-3:])
            parts.append(f"The last finished epochs had a loss of {losses}")
        parts += [
            f"The weights are those of epoch {best_epoch:,}, the best"
            if best_epoch
            else "The weights keep their last finite values",
            "Lower the learning rate, or scale the inputs and targets to about 1.",
        ]
        error = DivergenceError(". ".join(parts))
        error.history, error.step, error.layer = history, self.number, place.layer
        return error

    def replay(self, batch: Examples, draws: int, augment: tuple[str, ...] = ()) -> Place:
        """`draws` is the counters's count before the batch, which fixes masks and augmentations."""
        try:
            return self._replay(batch, draws, augment)
        except (OutOfMemoryError, MemoryError):
            return Place(None, "The host has too little memory to find the layer")

    def _replay(self, batch: Examples, draws: int, augment: tuple[str, ...]) -> Place:
        network = self.engine.network
        # In the same float type, which overflows at the same values.
        host = open_backend("cpu", self.engine.backend.real.name, None, "auto")
        learned = replace(self.learned, counters=self.learned.counters | {"draws": draws})
        engine = Engine(network, host, self.engine.seed, tuple(learned.optimizer_state), learned)
        variant = replace(batch.variant, augment=augment)
        compiled = engine.compiled(
            "replay",
            engine.batch_capacity(batch.rows),
            lambda: network.staged(variant, training=True, keeps_everything=True),
        )
        engine.run_once(compiled, "forward", batch)
        for layer, tensor in enumerate(compiled.traced.activations[1:]):
            largest = np.abs(compiled.program.read(tensor, batch.rows)).max()
            if not math.isfinite(largest):
                return self._place(layer, "output")
        engine.run_once(compiled, "from_targets", batch)
        if not math.isfinite(loss_of(compiled.program.totals(range(1))[0], network)):
            last = (
                f"the output of layer {self._name(len(network.layers) - 1)}, reached {largest:.3g}"
            )
            return Place(None, f"The loss was the first value that was not finite: {last}")
        return self.place_of_update(engine.state.gradients())

    def place_of_update(self, gradients: Arrays) -> Place:
        step = np.array([self.number - 1, *self.settings], np.float64)
        coefficients = evaluate(self.update.coefficients, *step)
        for parameter in self.engine.network.trained:
            name, layer = parameter.name, int(parameter.name.partition(".")[0])
            if not np.isfinite(gradients[name]).all():
                return self._place(layer, "gradient")
            weight, is_bias = self.learned.weights[name], parameter.role == Role.BIAS
            state = [each[name] for each in self.learned.optimizer_state.values()]
            arguments = weight, gradients[name], is_bias, *state, *coefficients
            overflowed, *new = evaluate(self.update.rule, *arguments)
            limit = np.finfo(weight.dtype).max
            if overflowed.any() or any(np.abs(each).max() > limit for each in new):
                return self._place(layer, "update")
        return Place(None, "No layer's gradient or update was found not to be finite")

    def _place(self, layer: int, what: str) -> Place:
        name = self._name(layer)
        return Place(layer, f"The first layer whose {what} was not finite is layer {name}")

    def _name(self, layer: int) -> str:
        return f"{layer}, {type(self.engine.network.layers[layer]).__name__}"


def batch_on_host(examples: Examples, rows: Iterable[int], backend: Backend) -> Examples:
    indices = [int(row) for row in rows]

    def taken(array: Array | Buffer) -> Array:
        if isinstance(array, Buffer):
            return np.stack([backend.download(array.rows(i, i + 1)).ravel() for i in indices])
        return array[indices]

    return Examples({source: taken(each) for source, each in examples.sources.items()})
