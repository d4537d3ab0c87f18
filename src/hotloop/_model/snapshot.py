"""A model apart from its device, and as plain data. docs/file-format.md has the form."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hotloop import _checks as checks
from hotloop import optim
from hotloop._backends.records import COUNTERS
from hotloop._backends.selection import PRECISIONS
from hotloop._errors import InputError
from hotloop._model.arrays import require_valid_weight
from hotloop._model.network import Network
from hotloop._model.state import Arrays, Learned, StateNames
from hotloop._model.stored_network import describe_network, restore_network
from hotloop.optim._schedules import Sampled, ScheduleState
from hotloop.optim._update import state_names

LARGEST_SEED = 2**64 - 1
_MOST_STEPS = 2**48
_OPTIMIZERS: dict[str, Any] = {name: getattr(optim, name) for name in optim.__all__} | {
    "Sampled": Sampled
}


@dataclass(frozen=True)
class Snapshot:
    network: Network
    optimizer: optim.Optimizer
    precision: str
    seed: int
    learned: Learned | None = None  # None for a new model
    schedule_states: tuple[ScheduleState, ...] = ()  # of the optimizer's groups, unless all are new
    frozen: frozenset[str] = frozenset()
    missed_steps: tuple[tuple[str, int], ...] = ()  # in which a weight was not updated, by name


def state_names_for(network: Network, optimizer: optim.Optimizer) -> StateNames:
    return {each.name: state_names(optimizer, each.name) for each in network.trained}


def describe(snapshot: Snapshot) -> tuple[dict[str, Any], Arrays]:
    """JSON's values, and arrays by name."""
    learned, groups = snapshot.learned, len(snapshot.optimizer._groups)
    assert learned is not None
    network, arrays = describe_network(snapshot.network)
    for kind, of_weights in learned.optimizer_state.items():
        arrays |= {f"optimizer.{kind}.{name}": array for name, array in of_weights.items()}
    description = network | {
        "optimizer": describe_optimizer(snapshot.optimizer),
        "precision": snapshot.precision,
        "seed": snapshot.seed,
        "clock": learned.counters,
        "schedules": list(map(vars, snapshot.schedule_states or [ScheduleState()] * groups)),
        "frozen": sorted(snapshot.frozen),
        "missed_steps": dict(snapshot.missed_steps),
    }
    return description, joined_arrays(learned.weights, arrays)


def joined_arrays(weights: Arrays, others: Arrays) -> Arrays:
    if taken := weights.keys() & {*others, "__metadata__"}:
        raise InputError(f"a model file needs the name {min(taken)} for itself; rename that weight")
    return weights | others


def restore(description: dict[str, Any], arrays: Arrays) -> Snapshot:
    """It takes what it uses out of `arrays`."""
    network = restore_network(description, arrays)
    optimizer = _restore_optimizer(description["optimizer"])
    if not isinstance(optimizer, optim.Optimizer):
        raise InputError("its optimizer is none")

    def take(prefix: str, name: str) -> Any:
        array, shape = arrays.pop(prefix + name), network.weights[name].shape
        if array.shape != shape or array.dtype.kind != "f":
            raise InputError(
                f"{prefix}{name} is {array.dtype} of shape {array.shape}, not floats of shape {shape}"
            )
        require_valid_weight(prefix + name, array)
        return array

    weights = {name: take("", name) for name in network.weights}
    optimizer_state: dict[str, Arrays] = {}
    for name, kinds in state_names_for(network, optimizer).items():
        for kind in kinds:
            optimizer_state.setdefault(kind, {})[name] = take(f"optimizer.{kind}.", name)
    clock = description["clock"]
    counters = {
        name: checks.integer(name, clock[name], 0, _MOST_STEPS) for name in COUNTERS.names or ()
    }
    if len(description["schedules"]) != len(optimizer._groups):
        raise InputError("its schedules do not fit its optimizer")
    missed = description["missed_steps"].items()
    return Snapshot(
        network,
        optimizer,
        checks.choice("precision", description["precision"], PRECISIONS),
        checks.integer("seed", description["seed"], 0, LARGEST_SEED),
        Learned(weights, optimizer_state, counters),
        tuple(map(_schedule_state, description["schedules"])),
        frozenset(
            checks.choice("a frozen weight", name, weights) for name in description["frozen"]
        ),
        tuple(
            (name, checks.integer("missed_steps", count, 0, counters["step"]))
            for name, count in missed
        ),
    )


def _schedule_state(stored: Mapping[str, Any]) -> ScheduleState:
    return ScheduleState(
        checks.integer("origin", stored["origin"], 0, _MOST_STEPS),
        None if stored["best"] is None else checks.number("best", stored["best"]),
        checks.integer("stale_epochs", stored["stale_epochs"], low=0),
        checks.integer("reductions", stored["reductions"], low=0),
    )


def describe_optimizer(item: Any) -> Any:
    """An optimizer or a schedule as its class's name and its arguments."""
    if isinstance(item, Mapping):  # as pairs, since their order counts
        return [[pattern, describe_optimizer(each)] for pattern, each in item.items()]
    if not dataclasses.is_dataclass(item):
        return list(item) if isinstance(item, tuple) else item
    options = {
        f.name: describe_optimizer(getattr(item, f.name))
        for f in dataclasses.fields(item)
        if f.compare
    }
    if options.get("clip_norm", 0) is None:
        del options["clip_norm"]
    return {"type": type(item).__name__, **options}


def _restore_optimizer(description: Mapping[str, Any], depth: int = 0) -> Any:
    options = dict(description)
    if (name := options.pop("type")) not in _OPTIMIZERS or depth > 2:
        raise InputError(f"hotloop.optim has no {name!r}; a newer hotloop may have it")
    if isinstance(options.get("lr"), dict):
        options["lr"] = _restore_optimizer(options["lr"], depth + 1)
    if "groups" in options:
        options["groups"] = {
            p: _restore_optimizer(each, depth + 1) for p, each in options["groups"]
        }
    if options.keys() & {"function", "tables"}:
        raise InputError("a schedule has options that no file has")
    return _OPTIMIZERS[name](**options)
