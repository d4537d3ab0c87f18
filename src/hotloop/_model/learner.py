"""A network in training: its state on a device, its optimizer, and which weights that updates."""

import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from hotloop import _checks as checks
from hotloop import _hints as hints
from hotloop import optim
from hotloop._backends.interface import Rates, Settings
from hotloop._backends.records import MOST_SETTINGS
from hotloop._backends.selection import open_backend
from hotloop._errors import InputError
from hotloop._graph.formula import trace
from hotloop._graph.numpy_emitter import evaluate
from hotloop._graph.ops import Update
from hotloop._graph.values import Parameter
from hotloop._model import steps
from hotloop._model.batch_norms import frozen_statistics
from hotloop._model.engine import Compiled, Engine
from hotloop._model.network import Network
from hotloop._model.objective import Objective
from hotloop._model.quasi_newton import QuasiNewtonProgram
from hotloop._model.snapshot import Snapshot, state_names_for
from hotloop._model.state import Arrays, Learned, updates_in
from hotloop.optim import _update
from hotloop.optim._lbfgs import computing_precision
from hotloop.optim._schedules import Curve, Sampled, ScheduleState, curve_of, peak_of, rate
from hotloop.optim._update import Average, Cohort

_MOST_THREADS = 1024
_KEPT_DRAFTS = 16
_RATE = trace(rate, 1 + len(Curve._fields))


class Where(NamedTuple):
    device: str = "auto"
    threads: int | None = None
    plan: str = "auto"


class Updating(NamedTuple):
    """An update of some weights. It is its own key among compiled programs."""

    structure: Hashable
    cohorts: tuple[Cohort, ...]
    averages: bool = False

    @property
    def parameters(self) -> list[Parameter]:
        return [parameter for cohort in self.cohorts for parameter in cohort.parameters]


def settings_for(
    optimizer: optim.Optimizer,
    updating: Updating,
    schedule_states: Sequence[ScheduleState],
    missed_steps: Mapping[str, int],
    fit_steps: range | None,
    average: Average | None = None,
) -> Settings:
    """`fit_steps` holds the model's step numbers in the running `fit`, if there is one."""
    methods = [method for _, method in optimizer._groups]
    states = schedule_states or [ScheduleState()] * len(methods)
    curves = [curve_of(m.lr, fit_steps, state) for m, state in zip(methods, states, strict=True)]
    values = _update.settings_of(optimizer, updating.cohorts, curves, missed_steps, average)
    if len(values) > MOST_SETTINGS:
        raise InputError(
            f"the optimizer's groups take {len(values)} settings, of at most {MOST_SETTINGS}; "
            "give several patterns' weights one pattern"
        )
    table = None if fit_steps is None else _update.rate_table(optimizer, len(fit_steps))
    return Settings(
        values, Rates(*table, fit_steps.start) if table and fit_steps is not None else None
    )


def check_optimizer(network: Network, optimizer: Any) -> None:
    if not isinstance(optimizer, optim.Optimizer):
        several = "; optim.Groups joins several" * isinstance(optimizer, list | tuple | dict)
        hint = hints.SCHEDULE if isinstance(optimizer, optim.Schedule) else hints.OPTIMIZER
        raise InputError(
            f"optimizer must be an object such as optim.Adam(), not {optimizer!r:.60}{several}. "
            f"{hint}"
        )
    coming = (f"{path}.{name}" for path in network.uncalled_layers for name in ("weight", "bias"))
    names, taken = [*network.weights, *coming], set[str]()
    shapes = {name: weight.shape for name, weight in network.weights.items()}
    for pattern, method in optimizer._groups if isinstance(optimizer, optim.Groups) else ():
        if taken.issuperset(found := matching(pattern, names)) and pattern != "*":
            raise InputError(
                f"earlier groups take all the weights that {pattern!r} matches; put it before them"
            )
        taken.update(name for name in found if not method._passes_on(shapes.get(name, ())))


def observed(
    optimizer: optim.Optimizer, states: Sequence[ScheduleState], loss: float
) -> tuple[ScheduleState, ...]:
    """The schedules' states after an epoch with that loss."""
    return tuple(
        method.lr._observe(state, loss) if isinstance(method.lr, optim.Plateau) else state
        for (_, method), state in zip(optimizer._groups, states, strict=True)
    )


def matching(pattern: Any, names: Sequence[str]) -> list[str]:
    if not isinstance(pattern, str):
        raise InputError(f'a pattern of weights is a text such as "0.*", not {pattern!r}')
    if found := [name for name in names if fnmatchcase(name, pattern)]:
        return found
    some = ", ".join(names[:8]) + ", ..." * (len(names) > 8)
    hint = f'; did you mean "{pattern}.*"?' * any(name.startswith(f"{pattern}.") for name in names)
    raise InputError(f"the pattern {pattern!r} matches none of the weights ({some}){hint}")


class Learner:
    def __init__(self, state: Snapshot, where: Where, first_weights: Arrays | None = None) -> None:
        threads = where.threads
        if threads is not None:
            threads = checks.integer("threads", threads, high=_MOST_THREADS)
        precision = computing_precision(state.optimizer, state.precision)
        backend = open_backend(where.device, precision, threads, where.plan)
        self.where, self.wanted_precision = where._replace(threads=threads), state.precision
        names = state_names_for(state.network, state.optimizer)
        self.engine = Engine(
            state.network, backend, state.seed, names, state.learned, first_weights=first_weights
        )
        self.fit_steps: range | None = None
        self.average: Average | None = None  # of the running `fit`
        self.encoder: dict[str, Any] | None = (
            None  # for its checkpoints, while a pipeline trains it
        )
        self._drafts: dict[Hashable, Any] = {}
        self._take_settings(state)

    def _take_settings(self, state: Snapshot) -> None:
        self.optimizer, self.frozen = state.optimizer, state.frozen
        self.schedule_states = state.schedule_states or (ScheduleState(),) * len(
            state.optimizer._groups
        )
        self._missed = dict(state.missed_steps)
        # The weights that every update since that one has changed.
        self._updated: tuple[Parameter, ...] | None = None
        self._since = updates_in(state.learned.counters) if state.learned else 0
        self._skipped_before = state.learned.counters.get("skipped", 0) if state.learned else 0
        self._updating: Updating | None = None

    @property
    def network(self) -> Network:
        return self.engine.network

    @property
    def step(self) -> int:
        return self.engine.state.counters()["step"]

    def snapshot(self) -> Snapshot:
        learned = self.engine.state.learned()
        missed = tuple(self._missed_until(updates_in(learned.counters)).items())
        settings = self.optimizer, self.wanted_precision, self.engine.seed
        return Snapshot(self.network, *settings, learned, self.schedule_states, self.frozen, missed)

    def take_up(self, state: Snapshot) -> None:
        """Of the same network, and an optimizer of the same kind."""
        self.engine.state.load(state.learned, state.seed)
        self.engine.seed = state.seed
        self.engine.small_calls.clear()  # which hold the old one
        self._take_settings(state)

    def rebuild(self, network: Network, averages: bool = False) -> None:
        """With room for the weights that `network` adds, and for their averages."""
        if network is self.network and averages <= self.engine.averages:
            return
        old, state = self.engine, self.snapshot()
        assert state.learned
        added = [name for name in network.weights if name not in state.learned.weights]
        weights = state.learned.weights | network.initial_weights(old.seed, added)
        names = state_names_for(network, self.optimizer)
        optimizer_state = {
            name: dict(arrays) for name, arrays in state.learned.optimizer_state.items()
        }
        for weight in added:
            for name in names.get(weight, ()):
                optimizer_state.setdefault(name, {})[weight] = np.zeros(weights[weight].shape)
        learned = Learned(weights, optimizer_state, state.learned.counters)
        self.engine = Engine(
            network, old.backend, old.seed, names, learned, averages or old.averages
        )
        self._drafts.clear()
        late = ((name, updates_in(learned.counters)) for name in added if name in names)
        self._take_settings(replace(state, missed_steps=(*state.missed_steps, *late)))

    def with_optimizer(self, optimizer: optim.Optimizer) -> "Learner":
        """It starts anew, as if these were the initial weights."""
        check_optimizer(self.network, optimizer)
        state, zeros = self.snapshot(), dict[str, dict[str, Any]]()
        assert state.learned
        for weight, names in state_names_for(self.network, optimizer).items():
            for name in names:
                zeros.setdefault(name, {})[weight] = np.zeros_like(state.learned.weights[weight])
        counters = state.learned.counters | {"step": 0, "skipped": 0}
        learned = Learned(state.learned.weights, zeros, counters)
        anew = replace(
            state, optimizer=optimizer, learned=learned, schedule_states=(), missed_steps=()
        )
        return Learner(anew, self.where)

    def frozen_weights(self) -> Arrays:
        """With each frozen BatchNorm's running statistics."""
        names = self.frozen | frozen_statistics(self.network, self.frozen)
        weights = self.engine.state.weights() if names else {}
        return {name: values for name, values in weights.items() if name in names}

    def set_frozen(self, patterns: Sequence[str], is_frozen: bool) -> None:
        if is_frozen and not patterns:
            raise InputError('freeze needs a pattern of weights, such as "0.*", or "*" for all')
        if not patterns:
            self.frozen = frozenset()
        names = {
            name for pattern in patterns for name in matching(pattern, list(self.network.weights))
        }
        self.frozen = self.frozen | names if is_frozen else self.frozen - names

    @property
    def lr(self) -> float:
        """The next update's, in the first group."""
        step, lr = self.step, self.optimizer._groups[0][1].lr
        steps = self.fit_steps or range(step, sys.maxsize)
        if isinstance(lr, Sampled):
            return lr(min(step - steps.start, len(steps) - 1) / len(steps))
        curve = curve_of(lr, steps, self.schedule_states[0])
        return float(evaluate(_RATE, *np.array([step, *curve], np.float64))[0])

    def set_lr(self, lr: Any) -> None:
        optimizer = self.optimizer._with_lr(lr)
        old, new = (
            {peak_of(m.lr) for _, m in each._groups} for each in (self.optimizer, optimizer)
        )
        if new == {0} and len(old) > 1:
            raise InputError("a rate of 0 would lose the groups' ratios; use a tiny one, as 1e-30")
        self.optimizer, self._updating = optimizer, None
        self.schedule_states = (ScheduleState(origin=self.step),) * len(self.schedule_states)

    def _missed_until(self, step: int) -> dict[str, int]:
        updated = set(self.network.trained if self._updated is None else self._updated)
        missed = {
            each.name: self._missed.get(each.name, 0) + (step - self._since) * (each not in updated)
            for each in self.network.trained
        }
        return {name: count for name, count in missed.items() if count}

    def updating(self, parameters: tuple[Parameter, ...]) -> Updating:
        """For the steps that follow. As in PyTorch, a weight counts only its own updates."""
        if parameters != self._updated:
            steps.require_trained(self.network, parameters)
            if self._updated is not None or len(parameters) < len(self.network.trained):
                step = updates_in(self.engine.state.counters())
                self._missed, self._since = self._missed_until(step), step
            self._updated, self._updating = parameters, None
        if self._updating is None:
            cohorts = _update.cohorts_of(self.optimizer, parameters, self._missed)
            self._updating = Updating(_update.structure_of(self.optimizer), cohorts)
        return self._updating._replace(averages=self.average is not None)

    @property
    def update_state(self) -> tuple[Any, ...]:
        """While this stays equal, so do a step's program and its settings."""
        return (
            self._updating,
            self.frozen,
            self.optimizer,
            self.schedule_states,
            self._missed,
            self.fit_steps,
            self.average,
            self.engine.seed,
        )

    def settings(
        self, updating: Updating, lr: float | None = None, is_lone: bool = False
    ) -> Settings:
        """`lr` replaces the rate for one step. An update that `is_lone` computes no gradients."""
        optimizer = self.optimizer
        if lr is not None:
            optimizer = optimizer._with_lr(checks.number("lr", lr, low=0))
        states, missed = self.schedule_states, self._missed
        skipped = self._skipped_before
        if self.engine.backend.scales_loss:  # a step with a loss scale adds them on the device
            skipped = self.engine.state.counters().get("skipped", 0) if is_lone else 0
        if skipped:
            missed = {each.name: missed.get(each.name, 0) + skipped for each in updating.parameters}
        settings = settings_for(optimizer, updating, states, missed, self.fit_steps, self.average)
        if lr is None:
            return settings
        # The update still multiplies by each function's column of rates.
        columns = sum(isinstance(method.lr, Sampled) for _, method in self.optimizer._groups)
        return settings._replace(rates=Rates(np.ones((1, columns)), 0, 0) if columns else None)

    def update_op(self, updating: Updating) -> Update:
        return _update.update_op(self.optimizer, updating.cohorts, updating.averages)

    def gradients(self, objective: Objective, variant: steps.Variant) -> steps.Gradients:
        if (key := (objective.digest, variant, self.frozen)) not in self._drafts:
            if len(self._drafts) >= _KEPT_DRAFTS:
                self._drafts.clear()
            self._drafts[key] = steps.gradients(self.network, objective, variant, self.frozen)
        draft: steps.Gradients = self._drafts[key]
        return draft

    def compiled_step(
        self, objective: Objective, variant: steps.Variant, capacity: int, keeps_gradients: bool
    ) -> tuple[Compiled, Updating]:
        gradients = self.gradients(objective, variant)
        updating = self.updating(gradients.parameters)
        key = "train", objective.digest, variant, self.frozen, updating, keeps_gradients
        return self.engine.compiled(
            key, capacity, lambda: gradients.step(self.update_op(updating), keeps_gradients)
        ), updating

    def compiled_loop(
        self, objective: Objective, variant: steps.Variant, capacity: int
    ) -> tuple[Compiled, Updating]:
        """For `fit` and `minimize`."""
        searches = isinstance(self.optimizer, optim.LBFGS)
        compiled, updating = self.compiled_step(objective, variant, capacity, searches)
        if searches:
            program = QuasiNewtonProgram(compiled.program, compiled.step)
            compiled = replace(compiled, program=program)
        return compiled, updating

    def require_single_steps(self, call: str) -> None:
        if isinstance(self.optimizer, optim.LBFGS):
            raise InputError(
                f"LBFGS takes the whole data, so it has no {call}; use fit or minimize"
            )
