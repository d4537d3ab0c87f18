"""The storage of the members that one program trains side by side.

A copy to or from a GPU is a wait, so each reaches the whole group.
"""

from collections.abc import Sequence
from dataclasses import replace

from hotloop._backends.interface import Backend
from hotloop._backends.memory import Buffer
from hotloop._model.arrays import Array
from hotloop._model.snapshot import state_names_for
from hotloop._model.state import Packed, State
from hotloop._sweep.members import Member
from hotloop._sweep.spec import SweepSpec


class GroupStorage:
    def __init__(self, backend: Backend, spec: SweepSpec, width: int) -> None:
        network, averages = spec.start.network, spec.splits[0].config.average is not None
        if spec.drawn:  # `load` fills these in
            given = next(iter(spec.drawn.values()))
            blank = {name: network.weights[name]._replace(initial=0.0) for name in given}
            network = replace(network, weights={**network.weights, **blank})
        names = state_names_for(network, spec.start.optimizer)
        self._states = State.allocate(network, backend, names, width, averages)
        self._backend, self._drawn, self.storage = backend, spec.drawn, self._states[0].storage
        # Where each average lies: in the array after its optimizer's state.
        self._averages = [
            (len(names[each.name]), slice(span.start, span.stop))
            for each in network.trained
            if averages and each.name not in spec.start.frozen
            for span in self.storage.layout.spans([each])
        ]

    def load(self, group: Sequence[Member]) -> None:
        first, count = self._states[0], len(group)
        first.load(group[0].state.learned, *(member.state.seed for member in group))
        if not (self._drawn or self._averages):
            return
        rows = first.parameter_rows(count)
        if self._drawn:
            for member, row in zip(group, rows, strict=True):
                self.storage.layout.pack(self._drawn[member.state.seed], row)
            self._backend.upload(_of_members(self.storage.parameters, count), rows)
        if self._averages:
            buffer = _of_members(self.storage.optimizer_state, count)
            optimizer_state = self._backend.download(buffer)
            for index, span in self._averages:
                optimizer_state[:, index, span] = rows[:, span]
            self._backend.upload(buffer, optimizer_state)

    def final_parameters(self, count: int) -> Sequence[Array] | Array:
        """Those that the first so many members would end with now."""
        if self._averages:
            return [each.parameters for each in self.final_states(0, count)]
        return self._states[0].parameter_rows(count)

    def final_states(self, first: int, count: int) -> list[Packed]:
        """With the averages in place of the weights, if there are any."""
        states = self._states[first].packed(count)
        for state in states:
            for index, span in self._averages:
                state.parameters[span] = state.optimizer_state[index, span]
        return states


def _of_members(first: Buffer, count: int) -> Buffer:
    return replace(first, shape=(count, *first.shape))
