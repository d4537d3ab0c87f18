"""Says where a step diverged. Kernels only set a flag, so the step is run again on the host."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from hotloop._backends.interface import Backend, Settings
from hotloop._backends.memory import Buffer
from hotloop._backends.selection import open_backend
from hotloop._errors import DivergenceError, OutOfMemoryError
from hotloop._graph.numpy_emitter import evaluate
from hotloop._graph.ops import Update
from hotloop._graph.traced.nodes import Function
from hotloop._graph.updating import apply_rule
from hotloop._model import half_range
from hotloop._model.arrays import Array, Examples
from hotloop._model.engine import Engine
from hotloop._model.examples import Data
from hotloop._model.learner import Learner, Updating
from hotloop._model.passes import Pass
from hotloop._model.scores import History
from hotloop._model.snapshot import Snapshot, state_names_for
from hotloop._model.state import Arrays, Learned
from hotloop._model.steps import Staging, Variant, top_calls
from hotloop.optim import LBFGS


class NotFiniteError(Exception):
    """What a step raises, for `FailedStep` to make a `DivergenceError` of."""

    def __init__(self, cause: str, is_counted: bool) -> None:
        super().__init__(cause)
        self.is_counted = is_counted  # whether the counters have moved past that step


def overflow() -> NotFiniteError:
    return NotFiniteError("a weight's update overflowed", is_counted=True)


def check_finite(status: Any) -> None:
    if status["overflowed"]:
        raise overflow()
    if status["diverged"]:
        raise NotFiniteError("the loss became NaN or infinite", is_counted=False)


@dataclass(frozen=True)
class Place:
    layer: int | None
    description: str
    way_out: str | None = None  # unless it is the usual one


_NONE = Place(None, "No layer's gradient or update was found not to be finite")


@dataclass(frozen=True)
class FailedStep:
    """A step that raised `fault`, with the model's state after it."""

    fault: NotFiniteError
    state: Snapshot
    real: str
    update: Update
    settings: Settings
    is_float16: bool

    @classmethod
    def of(
        cls, fault: NotFiniteError, learner: Learner, updating: Updating, settings: Settings
    ) -> Self:
        backend, state, update = (
            learner.engine.backend,
            learner.snapshot(),
            learner.update_op(updating),
        )
        assert state.learned
        was_skipped = backend.scales_loss and state.learned.counters.get("scale_streak", 0) < 0
        if fault.is_counted and was_skipped:
            fault = NotFiniteError(
                "the gradients were not finite even at the least loss scale", True
            )
        return cls(fault, state, backend.real.name, update, settings, backend.scales_loss)

    @property
    def learned(self) -> Learned:
        assert self.state.learned
        return self.state.learned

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
        has_rate = not isinstance(self.state.optimizer, LBFGS)
        parts += [
            f"The weights are those of epoch {best_epoch:,}, the best"
            if best_epoch
            else "The weights keep their last finite values",
            place.way_out
            or f"{'Lower the learning rate, or scale' if has_rate else 'Scale'} the inputs and "
            "targets to about 1. A root or a logarithm of 0 also does this.",
        ]
        error = DivergenceError(". ".join(parts))
        error.history, error.step, error.layer = history, self.number, place.layer
        return error

    def replay(self, batch: Data, variant: Variant | None = None) -> Place:
        """Raises `InputError` if an id was the cause."""
        try:
            return self._replay(batch, variant)
        except (OutOfMemoryError, MemoryError):
            return Place(None, "The host has too little memory to find the layer")

    def _replay(self, batch: Data, variant: Variant | None) -> Place:
        state, counters = self.state, self.learned.counters
        # In the same float type, which overflows at the same values, and with the same draws.
        host = open_backend("cpu", self.real, None, "auto")
        draws = counters["draws"] - self.fault.is_counted
        learned = replace(self.learned, counters=counters | {"draws": draws})
        engine = Engine(
            state.network,
            host,
            state.seed,
            state_names_for(state.network, state.optimizer),
            learned,
        )
        current = Pass(
            engine, *batch, state.frozen, Staging(True, True, has_effects=False), variant
        )
        loss, function = current.backward(batch.examples), batch.objective.functions[True]
        largest = 0.0
        for layer, call in enumerate(current.layers):
            largest = np.max([np.abs(current.values(node)).max() for node in call.outputs])
            if not math.isfinite(largest):
                return self._place(function, layer, "output")
        if not math.isfinite(loss or 0):
            where = "The loss was the first value that was not finite"
            if current.layers:
                last = self._name(function, len(current.layers) - 1)
                where += f": the output of layer {last}, reached {largest:.3g}"
            return Place(None, where)
        place = self.place_of_update(engine.state.gradients(current.with_gradients), function)
        return (
            self._beyond_float16(current, function) if self.is_float16 and place is _NONE else place
        )

    def _beyond_float16(self, current: Pass, function: Function) -> Place:
        """Of a step that is finite in float32."""
        candidates: list[tuple[str, int | None, Iterable[Array]]] = []
        for index, call in enumerate(current.layers):
            what = f"The output of layer {self._name(function, index)},"
            candidates.append((what, index, map(current.values, call.outputs)))
        candidates.append(("An input", None, map(current.values, current.inputs)))
        candidates += [(f"The weight {n}", None, [w]) for n, w in self.learned.weights.items()]
        way_out = f"{half_range.WAY_OUT}. A rate that is too high also does this."
        for what, layer, arrays in candidates:
            if (
                largest := max((np.abs(each).max() for each in arrays), default=0)
            ) > half_range.LARGEST:
                return Place(
                    layer, f"{what} reached {largest:.3g}, beyond {half_range.RANGE}", way_out
                )
        return Place(
            None, f"That step is finite in float32, but not in {half_range.RANGE}", way_out
        )

    def place_of_update(self, gradients: Arrays, function: Function) -> Place:
        update, (settings, rates), step = self.update, self.settings, self.number - 1
        row = rates.row(step) if rates else ()
        coefficients = evaluate(update.coefficients, *np.array([step, *row, *settings], np.float64))
        with np.errstate(all="ignore"):
            norms = [sum(np.square(gradients[p.name]).sum() for p in some) for some in update.norms]
        names = state_names_for(self.state.network, self.state.optimizer)
        updated = [each for each in self.state.network.trained if each in update.rule_of]
        for parameter in updated:
            if not np.isfinite(gradients[parameter.name]).all():
                return self._place_of_weight(function, parameter.name, "gradient")
        for parameter in updated:
            name, rule = parameter.name, update.rule_of[parameter]
            weight = self.learned.weights[name]
            state = [self.learned.optimizer_state[each][name] for each in names[name]]
            state = [*state, weight][: rule.state_size]  # the weight stands for any average
            with np.errstate(all="ignore"):
                own = weight, gradients[name], *state
                overflowed, *new = apply_rule(rule, parameter, own, [*norms, *coefficients])
            if overflowed.any() or any(
                np.abs(each).max() > np.finfo(weight.dtype).max for each in new
            ):
                return self._place_of_weight(function, name, "update")
        return _NONE

    def _place_of_weight(self, function: Function, name: str, what: str) -> Place:
        for layer, call in enumerate(top_calls(function)):
            if name.startswith(f"{call.path}."):
                return self._place(function, layer, what)
        return Place(None, f"The first weight whose {what} was not finite is {name}")

    def _place(self, function: Function, layer: int, what: str) -> Place:
        name = self._name(function, layer)
        return Place(layer, f"The first layer whose {what} was not finite is layer {name}")

    def _name(self, function: Function, layer: int) -> str:
        call = top_calls(function)[layer]
        return f"{call.path or layer}, {self.state.network.layer_name(call)}"


def batch_on_host(examples: Examples, rows: Iterable[int], backend: Backend) -> Examples:
    indices = [int(row) for row in rows]

    def taken(array: Array | Buffer) -> Array:
        if isinstance(array, Buffer):
            return np.stack([backend.download(array.rows(i, i + 1)).ravel() for i in indices])
        return array[indices]

    return Examples(
        len(indices), {source: taken(each) for source, each in examples.sources.items()}
    )
