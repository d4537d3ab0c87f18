"""What an executor's worker does for a sweep. It keeps the data and the programs between groups."""

import dataclasses
import os
import pickle
import threading
from collections.abc import Sequence
from typing import Any, Protocol

from hotloop._backends.selection import open_backend
from hotloop._backends.sharing import own_device
from hotloop._errors import DeviceError
from hotloop._sweep.members import Outcome, make_members
from hotloop._sweep.running import Trainer
from hotloop._sweep.spec import SweepSpec
from hotloop._version import __version__
from hotloop.optim._lbfgs import computing_precision

# A worker is never told that its sweep is over, so it lets go of the memory after a while.
_IDLE_SECONDS = 60
_MOST_JOBS = 3


# How many members fill the device, and the outcomes; or None, from a worker that lacks the job.
Reply = tuple[int, list[Any]] | None


class LoadedJob(Protocol):
    @property
    def at_once(self) -> int:
        """How many members fill the device."""

    def train(self, numbers: Sequence[int]) -> list[Any]:
        """Those members' outcomes."""


class Job(Protocol):
    """Numbered members to train, as data that travels through `pickling`."""

    def load(self) -> LoadedJob:
        """Onto the worker's own device."""


@dataclasses.dataclass(frozen=True)
class SweepJob:
    spec: SweepSpec

    def load(self) -> LoadedJob:
        return _LoadedSweep(self.spec)


class _LoadedSweep:
    def __init__(self, spec: SweepSpec) -> None:
        device, threads, plan = spec.where
        self._members = make_members(spec.start, spec.grid, spec.splits)
        precision = computing_precision(spec.start.optimizer, spec.start.precision)
        backend = open_backend(own_device(device), precision, threads, plan)
        self._trainer = Trainer(backend, spec)
        self.at_once = self._trainer.at_once

    def train(self, numbers: Sequence[int]) -> list[Outcome]:
        group = [dataclasses.replace(self._members[number]) for number in numbers]
        self._trainer.train(group)
        return [member.outcome() for member in group]


class _Process:
    """A group fills the device, so a worker's threads take turns."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.sweeps: dict[str, tuple[LoadedJob, threading.Timer]] = {}


_processes: dict[int, _Process] = {}  # since a forked child must not inherit a lock that is held


def _own_process() -> _Process:
    return _processes.setdefault(os.getpid(), _Process())


def work(version: str, path: str, pickled: bytes | None, numbers: Sequence[int]) -> Reply:
    """`path` names the sweep."""
    if version != __version__:
        raise DeviceError(f"a worker has hotloop {__version__}, and the caller {version}")
    process = _own_process()
    with process.lock:
        if entry := process.sweeps.pop(path, None):
            sweep, timer = entry
            timer.cancel()
        elif pickled is not None:
            for earlier in list(process.sweeps)[: 1 - _MOST_JOBS]:
                forget(earlier)
            sweep = pickle.loads(pickled).load()
        else:
            return None
        outcomes = sweep.train(numbers)
        timer = threading.Timer(_IDLE_SECONDS, forget, [path])
        timer.daemon, process.sweeps[path] = True, (sweep, timer)
        timer.start()
        return sweep.at_once, outcomes


def forget(path: str) -> None:
    if entry := _own_process().sweeps.pop(path, None):
        entry[1].cancel()
