"""What an executor's worker does for a sweep. It keeps the data and the programs between groups."""

import dataclasses
import os
import pickle
import threading
from collections.abc import Sequence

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


# How many members fill the device, and the outcomes; or None, from a worker that lacks the spec.
Reply = tuple[int, list[Outcome]] | None


class _LoadedSweep:
    def __init__(self, spec: SweepSpec) -> None:
        device, threads, plan = spec.where
        self._members = make_members(spec.start, spec.grid, spec.splits)
        precision = computing_precision(spec.start.optimizer, spec.start.precision)
        backend = open_backend(own_device(device), precision, threads, plan)
        self.trainer = Trainer(backend, spec)

    def train(self, numbers: Sequence[int]) -> list[Outcome]:
        group = [dataclasses.replace(self._members[number]) for number in numbers]
        self.trainer.train(group)
        return [member.outcome() for member in group]


class _Process:
    """A group fills the device, so a worker's threads take turns."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.sweeps: dict[str, tuple[_LoadedSweep, threading.Timer]] = {}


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
            sweep = _LoadedSweep(pickle.loads(pickled))
        else:
            return None
        outcomes = sweep.train(numbers)
        timer = threading.Timer(_IDLE_SECONDS, forget, [path])
        timer.daemon, process.sweeps[path] = True, (sweep, timer)
        timer.start()
        return sweep.trainer.at_once, outcomes


def forget(path: str) -> None:
    if entry := _own_process().sweeps.pop(path, None):
        entry[1].cancel()
