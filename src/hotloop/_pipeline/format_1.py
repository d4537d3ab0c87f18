"""Pipelines and their runs as format version 1 stored them."""

import re
from typing import Any

from hotloop._data.tables.table import folded
from hotloop._files import PathLike
from hotloop._model import model_file
from hotloop._model.overwriting import FileStatus, identify, unfinished_beside
from hotloop._sweep.checkpoint import member_headers

# In the encoder of a run that began in version 1, once its checkpoint has been written again.
BEGUN_IN_FORMAT_1 = "begun_in_format_1"
_NUMBERED = re.compile(r"(.*) \(([0-9]+)\)")


def migrated(encoder: dict[str, Any]) -> dict[str, Any]:
    """With the keys of version 2, set so that every column keeps its meaning."""
    for name in ("input_scaling", "target_scaling"):
        encoder[name] = encoder[name] and {**encoder[name], "bounds": None}
    if encoder["type"] != "table":
        return encoder
    names: set[str] = set()
    for position, column in enumerate(encoder["columns"], 1):
        column |= {"bounds": None, "unit": None, "first_year": 1969}
        # Version 1 numbered a name that differed from an earlier one only in letter case.
        match = _NUMBERED.fullmatch(column["name"])
        is_numbered = match and match[2] == str(position) and match[1] not in names
        if match and is_numbered and folded(match[1]) in map(folded, names):
            column["name"] = match[1]
        names.add(column["name"])
    return encoder | {"encoding": None}


def began_in_format_1(checkpoint: PathLike) -> bool:
    """Such a run goes on with the split and the scaling that it began with."""
    beside = unfinished_beside(checkpoint)
    run = checkpoint if identify(beside) is FileStatus.NOTHING else beside
    return any(
        header and (header.format_version == 1 or BEGUN_IN_FORMAT_1 in (header.encoder or {}))
        for header in (
            model_file.read_header(run),
            *member_headers(checkpoint),
        )
    )
