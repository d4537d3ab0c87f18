"""One of a sweep's workers on a device: a program that trains group after group of members."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hotloop import optim
from hotloop._backends.interface import Backend, Feed
from hotloop._graph.graph import Graph
from hotloop._model.arrays import Array
from hotloop._model.pacing import Pacer
from hotloop._model.snapshot import Snapshot
from hotloop._model.state import State
from hotloop._model.training import FitConfig
from hotloop._sweep.members import Member, Split
from hotloop._sweep.scoring import Metrics, Scorer, Sources
from hotloop.optim._schedules import curve_of


@dataclass(frozen=True)
class PlacedSplit:
    """A split's `FitConfig`, with its rows on the device."""

    config: FitConfig
    training: Sources
    validation: Sources


class DeviceWorker:
    """A group has up to `width` members, whose configs have the same number of steps."""

    def __init__(
        self,
        backend: Backend,
        sample: Snapshot,
        graph: Graph,
        capacity: int,
        width: int,
        splits: Mapping[Split, PlacedSplit],
    ) -> None:
        self.members_done = 0.0
        self._splits = splits
        self._states = State.allocate(sample.network, backend, sample.optimizer._state_names, width)
        self._program = backend.compile(graph, capacity, self._states[0].storage)
        self._pacer = Pacer(self._program)
        longest = max((split.validation for split in splits), key=lambda examples: examples.rows)
        self._scorer = Scorer(sample.network, backend, longest)

    def train(self, group: Sequence[Member]) -> Iterator[None]:
        """Fill in the members' results. It yields several times a second, and may be left there."""
        start, config = group[0].state, self._splits[group[0].split].config
        self._states[0].load(start.learned, *(member.state.seed for member in group))
        first_step = start.learned.counters["step"] if start.learned else 0
        fit_steps = range(first_step, first_step + config.steps)
        # Plateau decides between epochs. Otherwise the whole training is one segment.
        segments = config.epochs if isinstance(start.optimizer.lr, optim.Plateau) else 1
        done_at_end = self.members_done + len(group)
        alive = dict(enumerate(group))
        for segment in range(segments):
            self._program.bind(*(self._feed(member, fit_steps) for member in group))
            for steps in self._run(config.steps // segments, alive):
                self.members_done += len(group) * steps / config.steps
                yield
            if not alive:
                break
            if segment < segments - 1:
                self._score(alive, self._states[0].parameter_rows(len(group)), only_loss=True)
        self.members_done = done_at_end
        if alive:
            self._finish(alive, len(group))
        if len(alive) < len(group):
            # A diverged member's steps take no time, which says nothing of the next group's.
            self._pacer = Pacer(self._program)

    def _feed(self, member: Member, fit_steps: range) -> Feed:
        state, split = member.state, self._splits[member.split]
        curve = curve_of(state.optimizer.lr, fit_steps, state.schedule_state)
        return split.config.feed(split.training, state.seed, state.optimizer._settings(curve))

    def _run(self, remaining: int, alive: dict[int, Member]) -> Iterator[int]:
        """Yields the steps as they are queued. A member that diverges leaves `alive`."""
        while remaining and alive:
            steps = self._pacer.run_some(remaining)
            remaining -= steps
            if self._pacer.has_waited or not remaining:
                records = self._program.statuses()
                for index in (records["diverged"] | records["overflowed"]).nonzero()[0].tolist():
                    if index in alive:  # kept now, since the next `bind` sets it going again
                        alive.pop(index).trained = self._states[index].packed(1)[0]
            yield steps

    def _finish(self, alive: Mapping[int, Member], group_size: int) -> None:
        trained = self._states[0].packed(group_size)
        scores = self._score(alive, [each.parameters for each in trained], only_loss=False)
        for index, member in alive.items():
            member.trained = trained[index]
            if all(map(math.isfinite, scores[index].values())):
                member.metrics = scores[index]

    def _score(
        self, members: Mapping[int, Member], parameters: Sequence[Array] | Array, only_loss: bool
    ) -> dict[int, Metrics]:
        """A `Plateau` sees the loss."""
        by_split: dict[Split, list[int]] = {}
        for index, member in members.items():
            by_split.setdefault(member.split, []).append(index)
        scores: dict[int, Metrics] = {}
        for split, indices in by_split.items():
            rows, sources = [parameters[index] for index in indices], self._splits[split].validation
            metrics = self._scorer.score(rows, split.validation, sources, only_loss)
            scores.update(zip(indices, metrics, strict=True))
        for index, member in members.items():
            if isinstance(schedule := member.state.optimizer.lr, optim.Plateau):
                observed = schedule._observe(member.state.schedule_state, scores[index]["loss"])
                member.state = dataclasses.replace(member.state, schedule_state=observed)
        return scores
