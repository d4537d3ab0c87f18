"""`train_step` on a small batch: see `small_calls.py`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hotloop._backends.view import View
from hotloop._model import arrays, examples, rounding, small_calls
from hotloop._model.engine import Engine
from hotloop._model.ids import counts_by_column
from hotloop._model.learner import Learner
from hotloop._model.objective import Objective
from hotloop._model.small_calls import Given, Intake, SmallCall, as_given


class SmallStep:
    def __init__(
        self,
        learner: Learner,
        objective: Objective,
        rows: range,
        given: Sequence[Given],
        intakes: Sequence[Intake],
    ) -> None:
        self.rows, self._objective, self._intakes = rows, objective, intakes
        self._variant = small_calls.variant_of([each.port for each in intakes])
        self._capacity = learner.engine.batch_capacity(rows[-1], objective.widest)
        self._targets = learner.network.loss.last_targets
        self._compile(learner, given, None)

    def _compile(self, learner: Learner, given: Sequence[Given], call: SmallCall | None) -> None:
        objective, variant = self._objective, self._variant
        compiled, self.updating = learner.compiled_step(objective, variant, self._capacity, True)
        self.with_gradients = learner.gradients(objective, variant).parameters
        if call is None or call.program is not compiled.program:
            self.call = SmallCall(learner.engine, compiled, self.rows, given, self._intakes)
        self._has_own_rate = False
        self._compiled_for = learner.update_state

    def follow(self, learner: Learner, given: Sequence[Given], lr: float | None) -> None:
        """Catches up with the model, whose optimizer or frozen weights may have changed."""
        learner.network.loss.last_targets = self._targets
        if self._compiled_for != learner.update_state:
            self._compile(learner, given, self.call)
        if lr is not None or not self._has_own_rate:
            self._has_own_rate, self.settings = False, learner.settings(self.updating, lr)
            self.call.configure(learner.engine.seed, self.settings)
            self._has_own_rate = lr is None


def find(learner: Learner, x: Any, y: Any) -> tuple[SmallStep | None, list[Given]]:
    """With the arrays to run it on."""
    engine, network, purpose = learner.engine, learner.network, "step"
    values = [as_given(engine, *each) for each in arrays.named_inputs("x", x, network)]
    if type(y) is np.ndarray:
        values.append(as_given(engine, "y", y))
    elif values[0].shape:
        named, is_several = arrays.named_targets("y", y, values[0].shape[0], network)
        values += [as_given(engine, *each) for each in named]
        purpose += " with several targets" * is_several
    return small_calls.planned(engine, purpose, values, _plan, learner, x, y)


def _plan(
    engine: Engine, given: Sequence[Given], learner: Learner, x: Any, y: Any
) -> SmallStep | None:
    objective, batch = examples.supervised(engine, x, y)
    counts, inputs = (
        counts_by_column(objective.distinct_id_checks),
        len(engine.network.input_shapes),
    )
    if counts is None or batch.variant.weighted:
        return None
    if small_calls.may_lose_inputs(engine, given[:inputs]):
        return None
    intakes = []
    for index, (source, array) in enumerate(zip(objective.shapes, given, strict=True)):
        largest, is_sound = float(np.finfo(real := engine.backend.real).max), None
        low, high, is_whole = -largest, largest, False
        if index >= inputs:
            loss, outputs = objective.built_in_loss, engine.network.output_shapes
            if loss and (rule := loss._target_rule):
                count = loss._class_count(outputs[index - inputs])
                low, high, is_whole = 0, rule.largest(count), rule.is_whole
                if small_calls.is_narrowed(array.dtype, real):
                    is_sound = functools.partial(rule.is_met, outputs=count)
            elif rounding.may_round(array.dtype, real):
                is_sound = functools.partial(rounding.surely_keeps_targets, real=real)
                if isinstance(array, View):
                    high = float(np.nextafter(real.type(rounding.FAR_FROM_ZERO), 0))
                    low = -high
        bounds = small_calls.new_bounds(math.prod(array.shape[1:]), low, high, is_whole, real)
        port = small_calls.port_for(
            source, array, real, small_calls.with_ids(bounds, counts.get(index))
        )
        if port is None:
            return None
        intakes.append(Intake(port, is_sound))
    capacity_for = functools.partial(engine.batch_capacity, widest=objective.widest)
    rows = small_calls.shared_rows(batch.rows, capacity_for)
    if not small_calls.are_small(rows, [each.port for each in intakes]):
        return None
    return SmallStep(learner, objective, rows, given, intakes)
