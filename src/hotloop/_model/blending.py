"""`set_weights`: replacing a model's weights, or moving them part of the way to others."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hotloop._backends import tasks
from hotloop._backends.view import View
from hotloop._errors import InputError
from hotloop._graph.expr import Expr, where
from hotloop._graph.formula import IDENTITY, trace
from hotloop._graph.numpy_emitter import evaluate
from hotloop._model import arrays
from hotloop._model.engine import Engine
from hotloop._model.learner import Learner
from hotloop._model.network import Network


def _blended(old: Expr, new: Expr, blend: Expr) -> Expr:
    """The first form leaves equal values alone, and the second cannot overflow."""
    moved = old + blend * (new - old)
    return where(abs(moved) < math.inf, moved, (1 - blend) * old + blend * new)


_BLENDED = trace(_blended, 3)


def from_model(learner: Learner, source: Engine, blend: float, outdate: Callable[[], None]) -> None:
    """`outdate` is called once all is checked, before any weight changes."""
    engine = learner.engine
    if steps := _on_device(learner, source, blend):
        outdate()
        source.backend.synchronize()
        engine.operations.run(steps)
        engine.backend.synchronize()
    else:
        _require_alike(learner.network, source.network)
        from_arrays(learner, source.state.weights(), blend, outdate)


def _require_alike(own: Network, other: Network) -> None:
    ours, theirs = ({name: p.shape for name, p in n.weights.items()} for n in (own, other))
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            here, there = (
                f"has shape {s[name]}" if name in s else "is missing" for s in (ours, theirs)
            )
            raise InputError(
                f"the two models differ: {name} {here} in this one, and {there} in the other. "
                "To take only some weights, pass a dict of them"
            )


def from_arrays(learner: Learner, given: Any, blend: float, outdate: Callable[[], None]) -> None:
    engine, real = learner.engine, learner.engine.backend.real
    weights = arrays.named_weights(given, learner.network, real)
    outdate()
    if blend < 1:
        old, share = engine.state.weights(), np.array(blend, real)
        with np.errstate(all="ignore"):
            weights = {n: evaluate(_BLENDED, old[n], new, share)[0] for n, new in weights.items()}
    engine.state.write(engine.storage.parameters, weights)
    if learner.average:
        engine.state.set_averages(weights)


def _on_device(learner: Learner, source: Engine, blend: float) -> list[tasks.Step] | None:
    """The steps that do it there, if the two models' weights lie alike on one device."""
    engine = learner.engine
    if learner.average:  # the averages follow, on the host
        return None
    known_blend, steps = engine.blends.get(source, (None, None))
    if known_blend != blend:
        if steps or _lie_alike(engine, source):
            own, other = (View.of_buffer(each.storage.parameters) for each in (engine, source))
            inputs = (other,) if blend == 1 else (own, other, blend)
            task = tasks.Map(IDENTITY if blend == 1 else _BLENDED, inputs, own)
            steps = engine.operations.prepare(task, _no_scratch, None)
        engine.blends[source] = blend, steps
    return steps


def _lie_alike(first: Engine, second: Engine) -> bool:
    first_place, second_place = (
        (each.backend.name, each.backend.real, each.storage.layout.placements)
        for each in (first, second)
    )
    return first is not second and first_place == second_place and first.storage.layout.size > 0


def _no_scratch(shape: tuple[int, ...]) -> View:
    raise AssertionError("a map needs none")
