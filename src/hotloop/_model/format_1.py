"""Turns the contents of a file of format version 1 into the present format's.

Nothing else knows that version's form. Its rules for training stay with the code that follows
them, under the name `as_format_1`.
"""

import re
from typing import Any

import numpy as np

from hotloop import _checks as checks
from hotloop._model.network import traced_network
from hotloop._model.state import Arrays
from hotloop._model.stored_network import describe_network, restore_loss
from hotloop.nn._description import restore_tree
from hotloop.nn._sequential import MOST_LAYERS

Description = dict[str, Any]

# In the encoder of a run that began in version 1, once its checkpoint has been written again.
BEGUN_IN_FORMAT_1 = "begun_in_format_1"
# A checkpoint's model had the last weights, and arrays of this prefix the best epoch's.
_BEST = "run.best."
_NUMBERED = re.compile(r"(.*) \(([0-9]+)\)")
_WHITE = 255


def migrated(
    model: Description, encoder: Description | None, arrays: Arrays
) -> tuple[Description, Description | None]:
    """`arrays` is changed in place."""
    _migrate_run(arrays)
    model = _model(model, arrays)
    return model, None if encoder is None else _encoder(encoder, model)


def has_begun(version: int, encoder: Description | None) -> bool:
    """Whether a file's run goes on with the split and the scaling of version 1."""
    return version == 1 or BEGUN_IN_FORMAT_1 in (encoder or {})


def has_finished(run: Description, steps: int, patience: int | None) -> bool:
    """Its checkpoints have no status, so one counts as finished if such a run would end there."""
    return run.get("steps") == steps or (
        patience is not None and run.get("stale_epochs") == patience
    )


def _model(model: Description, arrays: Arrays) -> Description:
    """It had only built-in layers, and no graph. The graph's constants are added to `arrays`."""
    checks.integer("the number of layers", len(model["layers"]), high=MOST_LAYERS)
    layers = restore_tree(list(model["layers"]), {True: [], False: []}, {})
    network = traced_network(layers, model["input_shape"], restore_loss(model["loss"]))
    described, constants = describe_network(network)
    arrays.update(constants)
    kept = {key: model[key] for key in ("optimizer", "precision", "seed", "clock")}
    return described | kept | {"schedules": [model["schedule"]], "frozen": [], "missed_steps": {}}


def _migrate_run(arrays: Arrays) -> None:
    for name in [name for name in arrays if name.startswith(_BEST)]:
        weight = name.removeprefix(_BEST)
        arrays[f"run.last.{weight}"] = last = arrays[weight]
        arrays[weight] = arrays.pop(name).reshape(last.shape)
    if "run.totals" in arrays:  # a sweep's member has none
        arrays["run.totals"] = arrays["run.totals"][[1, 0, 2]]  # the weight's sum came second


def _encoder(encoder: Description, model: Description) -> Description:
    """With the new keys set so that every input keeps its meaning."""
    for name in ("input_scaling", "target_scaling"):
        encoder[name] = encoder[name] and {**encoder[name], "bounds": None}
    encoder["pixels"] = _pixels(model)
    if encoder["type"] != "table":
        return encoder
    names, folded_names = set[str](), set[str]()
    for position, column in enumerate(encoder["columns"], 1):
        column |= {"bounds": None, "unit": None, "first_year": 1969}
        # A name that differed from an earlier one only in letter case was numbered.
        match = _NUMBERED.fullmatch(column["name"])
        is_numbered = match and match[2] == str(position) and match[1] not in names
        if match and is_numbered and _folded(match[1]) in folded_names:
            column["name"] = match[1]
        names.add(column["name"])
        folded_names.add(_folded(column["name"]))
    return encoder | {"encoding": None}


def _folded(name: str) -> str:
    return " ".join(name.casefold().split())


def _pixels(model: Description) -> Description | None:
    """Only the first layer tells of them."""
    first = model["layers"][0]
    if len(model["input_shape"]) == 1 or first["type"] != "Normalize":
        return None
    low, high = min(first["mean"]), float(np.add(first["mean"], first["std"]).max())
    # Arrays of pixels need not reach white, but values up to 1, or 16, are something else.
    are_pixels = low >= 0 and _WHITE / 2 < high <= _WHITE
    format = {
        "white": _WHITE,
        "background": [_WHITE] * 3,
        "is_float": False,
        "is_version_1": True,
        "crop": None,
    }
    return {
        "format": format if are_pixels else None,
        "low": low,
        "high": high,
        "peak": float(are_pixels),  # its faintest image may have been as faint as can be
        "median": [],
        "span": [],
    }
