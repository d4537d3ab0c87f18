"""A model apart from its device, and its safetensors file. docs/file-format.md has the format."""

import dataclasses
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from hotloop import _checks as checks
from hotloop import losses, nn, optim
from hotloop._backends.memory import require_host_memory
from hotloop._backends.records import COUNTERS
from hotloop._backends.selection import PRECISIONS
from hotloop._errors import FileError, InputError
from hotloop._files import PathLike, accessing, require_known_version, write_atomically
from hotloop._graph.values import Parameter
from hotloop._model.arrays import require_valid_weight
from hotloop._model.network import Network
from hotloop._model.state import Arrays, Learned
from hotloop._version import __version__
from hotloop.nn._layer import MOST_LAYERS
from hotloop.optim._schedules import ScheduleState

FORMAT_VERSION = 2
LARGEST_SEED = 2**64 - 1
# safetensors refuses a header above 100 MB.
_LARGEST_DESCRIPTION = 90_000_000
_LARGEST_FILE = 64 << 30
_RUN = "run."


@dataclass(frozen=True)
class Snapshot:
    network: Network
    optimizer: optim.Optimizer
    precision: str
    seed: int
    schedule_state: ScheduleState
    learned: Learned | None  # None for a new model


@dataclass(frozen=True)
class Contents:
    """A pipeline's file describes its encoder too, and a checkpoint its run.

    `command` is what the command line needs to know its own finished run again.
    """

    snapshot: Snapshot
    encoder: dict[str, Any] | None = None
    run: dict[str, Any] | None = None
    run_arrays: Arrays = dataclasses.field(default_factory=dict)
    format_version: int = FORMAT_VERSION  # that the file was written in; `write` uses the newest
    command: dict[str, Any] | None = None


class Header(NamedTuple):
    format_version: int
    run: dict[str, Any] | None
    command: dict[str, Any] | None
    encoder: dict[str, Any] | None


def describe(snapshot: Snapshot) -> dict[str, Any]:
    assert snapshot.learned is not None
    return {
        "layers": [_describe(layer) for layer in snapshot.network.layers],
        "input_shape": snapshot.network.input_shape,
        "loss": _describe(snapshot.network.loss),
        "optimizer": _describe(snapshot.optimizer),
        "precision": snapshot.precision,
        "seed": snapshot.seed,
        "clock": snapshot.learned.counters,
        "schedule": dataclasses.asdict(snapshot.schedule_state),
    }


def write(path: PathLike, contents: Contents, durable: bool = True) -> None:
    learned = contents.snapshot.learned
    assert learned is not None
    metadata = {
        "format": "hotloop",
        "format_version": str(FORMAT_VERSION),
        "written_by": __version__,
        "model": json.dumps(describe(contents.snapshot)),
    }
    parts = {"encoder": contents.encoder, "run": contents.run, "command": contents.command}
    metadata |= {name: json.dumps(part) for name, part in parts.items() if part is not None}
    if sum(map(len, metadata.values())) > _LARGEST_DESCRIPTION:
        raise FileError(f"cannot write {path}: the model's options and labels take over 90 MB")
    tensors = learned.weights | {_RUN + name: each for name, each in contents.run_arrays.items()}
    for key, arrays in learned.optimizer_state.items():
        tensors |= {f"optimizer.{key}.{name}": array for name, array in arrays.items()}
    metadata["checksum"] = checksum(metadata, tensors)
    # Only a sweep's members are not durable, and it would take long to list their folder for each.
    stored = safetensors.numpy.save(tensors, metadata)
    write_atomically(path, stored, durable=durable, removes_partials=durable)


def checksum(metadata: dict[str, str], tensors: Arrays) -> str:
    """A CRC-32 of the other metadata, and of each array's name, type, shape and bytes."""
    names = sorted(tensors)
    header = [
        sorted(item for item in metadata.items() if item[0] != "checksum"),
        [(name, tensors[name].dtype.name, tensors[name].shape) for name in names],
    ]
    crc = zlib.crc32(json.dumps(header).encode())
    for name in names:
        crc = zlib.crc32(np.ascontiguousarray(tensors[name]).data, crc)
    return f"{crc:08x}"


def read(path: PathLike) -> Contents:
    with accessing(path, "read") as location:
        if not location.is_file():
            fault = "is a folder, not a model file" if location.is_dir() else "does not exist"
            raise FileError(f"{path} {fault}")
        if (size := location.stat().st_size) > _LARGEST_FILE:
            raise FileError(
                f"{path} is larger than {_LARGEST_FILE >> 30} GiB, the limit for a model"
            )
        require_host_memory(size, str(path))  # no array can claim more than the file has
        try:
            with safetensors.safe_open(location, "numpy") as file:
                metadata = file.metadata() or {}
                version = _format_version(path, metadata)
                with damage_reported(path):
                    tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                    # Version 1 has none, unless the version itself is what was damaged.
                    is_checked = version > 1 or "checksum" in metadata
                    if is_checked and metadata["checksum"] != checksum(metadata, tensors):
                        raise InputError("its contents do not match its checksum")
                    encoder, run = (json.loads(metadata.get(k, "null")) for k in ("encoder", "run"))
                    names = [name for name in tensors if name.startswith(_RUN) and run]
                    of_run = {name.removeprefix(_RUN): tensors.pop(name) for name in names}
                    snapshot = _restore(json.loads(metadata["model"]), tensors)
                    return Contents(snapshot, encoder, run, of_run, version)
        except safetensors.SafetensorError as error:
            raise FileError(
                f"{path} is truncated, or is not a safetensors file ({error})"
            ) from None  # Python would print its message, with the file's bytes, unescaped


def read_header(path: PathLike) -> Header | None:
    """None unless it is a model file. Its arrays are not read, so neither is its checksum."""
    with accessing(path, "read") as location:
        if not location.is_file():
            return None
        try:
            with safetensors.safe_open(location, "numpy") as file:
                metadata = file.metadata() or {}
            parts = [json.loads(metadata.get(key, "null")) for key in ("run", "command", "encoder")]
            header = Header(int(metadata["format_version"]), *parts)
        except (safetensors.SafetensorError, KeyError, ValueError, RecursionError):
            return None
    is_sound = all(isinstance(part, dict | None) for part in parts)
    return header if metadata.get("format") == "hotloop" and is_sound else None


@contextmanager
def damage_reported(path: PathLike) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise FileError(f"{path} is damaged: {error} is missing") from error
    except (
        TypeError,
        ValueError,
        AttributeError,
        IndexError,
        RecursionError,
        OverflowError,
    ) as error:
        raise FileError(f"{path} is damaged: {error}") from None


def _format_version(path: PathLike, metadata: dict[str, str]) -> int:
    if metadata.get("format") != "hotloop":
        raise FileError(
            f"{path} is a safetensors file, but not a hotloop model; "
            "to use its arrays, build a Model and call set_weights"
        )
    with damage_reported(path):
        version = checks.integer("its format version", int(metadata["format_version"]))
    require_known_version(path, version, FORMAT_VERSION)
    return version


def _restore(description: dict[str, Any], tensors: Arrays) -> Snapshot:
    checks.integer("the number of layers", len(description["layers"]), high=MOST_LAYERS)
    layers = [_build(nn, layer) for layer in description["layers"]]
    network = Network(layers, description["input_shape"], _build(losses, description["loss"]))
    optimizer = _build(optim, description["optimizer"])

    def take(prefix: str, parameters: list[Parameter]) -> Arrays:
        arrays = {}
        for parameter in parameters:
            name = prefix + parameter.name
            arrays[parameter.name] = array = tensors.pop(name)
            if array.shape != parameter.shape or array.dtype.kind != "f":
                raise InputError(
                    f"{name} is {array.dtype} of shape {array.shape}, "
                    f"not floats of shape {parameter.shape}"
                )
            require_valid_weight(name, array)
        return arrays

    learned = Learned(
        take("", network.saved),
        {key: take(f"optimizer.{key}.", network.trained) for key in optimizer._state_names},
        {
            name: checks.integer(name, description["clock"][name], 0, 2**48)
            for name in COUNTERS.names or ()
        },
    )
    if tensors:
        raise InputError(f"the array {next(iter(tensors))} belongs to no layer")
    schedule_state = description["schedule"]
    return Snapshot(
        network,
        optimizer,
        checks.choice("precision", description["precision"], PRECISIONS),
        checks.integer("seed", description["seed"], 0, LARGEST_SEED),
        ScheduleState(
            checks.integer("origin", schedule_state["origin"], 0, 2**48),
            None
            if schedule_state["best"] is None
            else checks.number("best", schedule_state["best"]),
            checks.integer("stale_epochs", schedule_state["stale_epochs"], low=0),
            checks.integer("reductions", schedule_state["reductions"], low=0),
        ),
        learned,
    )


def _describe(item: Any) -> Any:
    """A layer, loss, optimizer or schedule as its class's name and its arguments."""
    if isinstance(item, tuple):
        return list(map(_describe, item))
    if not dataclasses.is_dataclass(item):
        return item
    options = {
        field.name: _describe(getattr(item, field.name)) for field in dataclasses.fields(item)
    }
    return {"type": type(item).__name__, **options}


def _build(module: ModuleType, description: dict[str, Any]) -> Any:
    name = description["type"]
    if name not in module.__all__:
        raise InputError(f"{module.__name__} has no {name!r}; a newer hotloop may have it")

    def built(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(built, value))
        return _build(module, value) if isinstance(value, dict) else value

    options = {key: built(value) for key, value in description.items() if key != "type"}
    return getattr(module, name)(**options)
