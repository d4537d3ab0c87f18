"""Turns a file of format version 1 into the present format. Nothing else knows that version."""

from typing import Any

from hotloop import _checks as checks
from hotloop._model.network import traced_network
from hotloop._model.state import Arrays
from hotloop._model.stored_network import describe_network, restore_loss
from hotloop.nn._description import restore_tree
from hotloop.nn._sequential import MOST_LAYERS

# A checkpoint's model had the last weights, and arrays of this prefix the best epoch's.
_BEST = "run.best."


def migrate_model(description: dict[str, Any], arrays: Arrays) -> dict[str, Any]:
    """It had only built-in layers, and no graph. The graph's constants are added to `arrays`."""
    checks.integer("the number of layers", len(description["layers"]), high=MOST_LAYERS)
    layers = restore_tree(list(description["layers"]), {True: [], False: []})
    network = traced_network(layers, description["input_shape"], restore_loss(description["loss"]))
    described, constants = describe_network(network)
    arrays.update(constants)
    return (
        description
        | described
        | {"schedules": [description["schedule"]], "frozen": [], "missed_steps": {}}
    )


def migrate_run(arrays: Arrays) -> None:
    for name in [name for name in arrays if name.startswith(_BEST)]:
        weight = name.removeprefix(_BEST)
        arrays[f"run.last.{weight}"], arrays[weight] = (
            arrays[weight],
            arrays.pop(name).reshape(arrays[weight].shape),
        )
    if "run.totals" in arrays:  # a sweep's member has none
        arrays["run.totals"] = arrays["run.totals"][[1, 0, 2]]  # the weight's sum came second


def has_finished(run: dict[str, Any], steps: int, patience: int | None) -> bool:
    """Its checkpoints have no status, so one counts as finished if such a run would end there."""
    return run.get("steps") == steps or (
        patience is not None and run.get("stale_epochs") == patience
    )
