"""The training step that all of a sweep's members share, and each one's run-time values."""

from dataclasses import replace
from typing import Any

from hotloop._backends.interface import Backend, Program, Rates, Settings, Storage
from hotloop._model import steps
from hotloop._model.learner import Updating, settings_for
from hotloop._model.quasi_newton import QuasiNewtonProgram
from hotloop._model.snapshot import Snapshot
from hotloop._model.state import updates_in
from hotloop._sweep.members import Member, common_start
from hotloop._sweep.spec import SweepSpec
from hotloop.optim import LBFGS, _update
from hotloop.optim._schedules import curve_of
from hotloop.optim._update import Average


class SharedStep:
    """Only run-time values differ between members."""

    def __init__(self, spec: SweepSpec) -> None:
        sample = common_start(spec.start, spec.grid)
        network, optimizer, config = sample.network, sample.optimizer, spec.splits[0].config
        gradients = steps.gradients(network, config.objective, config.variant, sample.frozen)
        steps.require_trained(network, gradients.parameters)
        self._first_step = sample.learned.counters["step"] if sample.learned else 0
        self._first_updates = updates_in(sample.learned.counters) if sample.learned else 0
        self._missed = dict(sample.missed_steps)
        self._cohorts = _update.cohorts_of(optimizer, gradients.parameters, self._missed)
        self._average = (
            None if config.average is None else Average(config.average, self._first_step)
        )
        updating = Updating(_update.structure_of(optimizer), self._cohorts)
        # It refuses more settings than a program has room for.
        settings_for(optimizer, updating, (), self._missed, range(1), self._average)
        update = _update.update_op(optimizer, self._cohorts, self._average is not None)
        self._searches = isinstance(optimizer, LBFGS)
        self._step = gradients.step(update, keeps_gradients=self._searches)
        self.graph = self._step.graph
        self.readout = gradients.readout
        self.capacity = max(split.config.batch_size for split in spec.splits)
        self._rates = {
            count: table and Rates(*table, self._first_step)
            for count, table in spec.rate_tables.items()
        }
        self._names = [each.name for each in network.trained]
        self._left_alone = set(self._names) - {each.name for each in gradients.parameters}

    def compile(self, backend: Backend, storage: Storage) -> Program:
        program = backend.compile(self.graph, self.capacity, storage)
        return QuasiNewtonProgram(program, self._step) if self._searches else program

    def settings(self, member: Member) -> Settings:
        """As `settings_for`, but members share one table of rates."""
        optimizer, count = member.state.optimizer, member.split.config.steps
        fit_steps = range(self._first_step, self._first_step + count)
        curves = [
            curve_of(method.lr, fit_steps, state)
            for (_, method), state in zip(
                optimizer._groups, member.state.schedule_states, strict=True
            )
        ]
        values = _update.settings_of(optimizer, self._cohorts, curves, self._missed, self._average)
        return Settings(values, self._rates[count])

    def state_at(self, state: Snapshot, counters: Any) -> Snapshot:
        """With the updates since its start that have left some weights alone."""
        if not self._left_alone:
            return state
        since = int(counters["step"] - counters["skipped"]) - self._first_updates
        counts = (
            (name, self._missed.get(name, 0) + since * (name in self._left_alone))
            for name in self._names
        )
        return replace(state, missed_steps=tuple(each for each in counts if each[1]))
