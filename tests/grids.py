"""Lets the reference backend train a sweep's members in groups."""

import copy
from dataclasses import replace

import numpy as np
import pytest

from hotloop._backends.interface import Program, Storage
from hotloop._backends.records import HISTORY_LENGTH
from hotloop._backends.reference import ReferenceBackend
from hotloop._backends.reference.interpreter import Interpreter


class GridProgram(Program):
    """Members side by side in one `Storage`, as in a GPU's resident plan."""

    def __init__(self, backend, graph, capacity, storage):
        super().__init__(backend, graph, capacity, storage)
        self.graph, self.interpreters = graph, []
        buffers = storage.parameters, storage.gradients, storage.optimizer_state, storage.counters
        for index in range(storage.members):
            own = (replace(each, address=each.address + index * each.nbytes) for each in buffers)
            member = copy.copy(self)
            parameters, gradients, *state = own
            member.storage = Storage(storage.layout, 1, parameters, lambda g=gradients: g, *state)
            member.record = self.record.rows(index, index + 1)
            member.history = self.history.rows(index * HISTORY_LENGTH, (index + 1) * HISTORY_LENGTH)
            self.interpreters.append(Interpreter(member))

    def run(self, stage, steps):
        with np.errstate(all="ignore"):
            for interpreter, feed in zip(self.interpreters, self.feeds, strict=False):
                for _ in range(steps):
                    interpreter.run_batch(self.graph.stages[stage], feed)

    def read(self, tensor, rows):
        raise NotImplementedError


@pytest.fixture(autouse=True)
def grid_on_the_reference(monkeypatch):
    """The CPU takes one member at a time, so this tests groups where there is no GPU."""

    def sweep_workers(backend, graph, capacity, layout, members):
        return [backend], min(members, 5)

    monkeypatch.setattr(ReferenceBackend, "sweep_workers", sweep_workers)
    monkeypatch.setattr(ReferenceBackend, "compile", lambda *arguments: GridProgram(*arguments))
