"""What a call must know of a traced function before it runs, found once."""

from functools import lru_cache
from typing import NamedTuple

from hotloop._graph.traced.evaluation import mixes_rows
from hotloop._graph.traced.nodes import Function, reachable
from hotloop._model.ids import IdChecks, id_checks
from hotloop._model.objective import widest_row


class Needs(NamedTuple):
    shapes: list[tuple[int, ...]]  # of a row of each input
    first_layers: list[list[str]]  # for each input, the paths of the modules that take it as it is
    widest: int
    mixes_rows: bool
    ids: IdChecks


@lru_cache(maxsize=16)
def needs_of(function: Function) -> Needs:
    return Needs(
        [node.sizes for node in function.inputs],
        [[call.path for call in function.calls if call.inputs == (x,)] for x in function.inputs],
        widest_row(function),
        any(map(mixes_rows, reachable(function.outputs))),
        id_checks(function.inputs, function.outputs),
    )
