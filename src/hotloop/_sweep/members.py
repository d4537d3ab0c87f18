"""A sweep's members: what each is to be, and what became of it."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hotloop import _checks as checks
from hotloop import optim
from hotloop._errors import InputError
from hotloop._model.arrays import Examples
from hotloop._model.snapshot import LARGEST_SEED, Snapshot
from hotloop._model.state import Learned, Packed
from hotloop._model.training import FitConfig
from hotloop.optim._schedules import ScheduleState

MOST_MEMBERS = 100_000
_KEYS = ("lr", "weight_decay", "seed")


@dataclass(frozen=True, eq=False)
class Split:
    """The rows that a member trains on, and those that score it."""

    training: Examples
    validation: Examples
    fold: int | None = None


@dataclass
class Member:
    number: int
    setting: dict[str, float]
    split: Split
    state: Snapshot  # its `learned` stays what it starts from
    trained: Packed | Learned | None = None
    metrics: dict[str, float] | None = None  # stays None if it diverged

    def learned(self) -> Learned:
        assert self.trained is not None
        return self.trained.unpack()


def make_members(start: Snapshot, grid: Any, splits: list[Split]) -> list[Member]:
    """Setting by setting, then seed by seed, then fold by fold."""
    values = checked_grid(grid)
    seeds = values.pop("seed", None)
    if math.prod(map(len, values.values())) * len(seeds or [0]) * len(splits) > MOST_MEMBERS:
        raise InputError(f"a sweep has at most {MOST_MEMBERS:,} members")
    members: list[Member] = []
    for combination in itertools.product(*values.values()):
        setting = dict(zip(values, combination, strict=True))
        state = dataclasses.replace(start, optimizer=_optimizer(start.optimizer, setting))
        if "lr" in setting and start.learned:
            origin = start.learned.counters["step"]
            state = dataclasses.replace(state, schedule_state=ScheduleState(origin))
        states = [
            dataclasses.replace(state, seed=seed, learned=None, schedule_state=ScheduleState())
            for seed in seeds or ()
        ]
        for each, split in itertools.product(states or [state], splits):
            members.append(Member(len(members), setting, split, each))
    return members


def grouped(
    members: Sequence[Member], configs: Mapping[Split, FitConfig], size: int
) -> Iterator[list[Member]]:
    """A group's members take the same number of steps."""
    for steps in dict.fromkeys(config.steps for config in configs.values()):
        alike = [member for member in members if configs[member.split].steps == steps]
        for start in range(0, len(alike), size):
            yield alike[start : start + size]


def checked_grid(grid: Any) -> dict[str, list[Any]]:
    if not isinstance(grid, Mapping):
        raise InputError(f'grid must be a dict such as {{"lr": [1e-3, 3e-3]}}, not {grid!r}')
    checked = {}
    for key, values in grid.items():
        checks.choice("a key of grid", key, _KEYS)
        is_list = np.iterable(values) and not isinstance(values, str | bytes)
        listed = itertools.islice(values, MOST_MEMBERS + 1) if is_list else [values]
        checked[key] = [
            checks.integer(key, value, 0, LARGEST_SEED)
            if key == "seed"
            else checks.number(key, value, low=0)
            for value in listed
        ]
        if not checked[key]:
            raise InputError(f"grid needs at least one value for {key}")
        ((commonest, count),) = Counter(checked[key]).most_common(1)
        if count > 1:
            raise InputError(f"{key} has the value {commonest} more than once")
    return checked


def _optimizer(optimizer: Any, setting: Mapping[str, float]) -> optim.Optimizer:
    """`lr` sets a schedule's peak."""
    changes: dict[str, Any] = dict(setting)
    if "lr" in setting and isinstance(optimizer.lr, optim.Schedule):
        changes["lr"] = optimizer.lr._with_peak(setting["lr"])
    changed: optim.Optimizer = dataclasses.replace(optimizer, **changes)
    return changed
