"""`predict` and `evaluate` with `Views`.

One program gathers the views that the host lists: first each image, then the others of those that
need them. So the images stay where they are, and only their outputs reach the host.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from hotloop import losses, nn
from hotloop._backends.interface import Feed
from hotloop._backends.memory import Buffer, require_host_memory
from hotloop._backends.selection import open_backend
from hotloop._errors import InputError
from hotloop._graph.random import VIEWS
from hotloop._model import arrays, device_arrays, examples, inference, steps
from hotloop._model.arrays import Array, Examples
from hotloop._model.classification import Classifier
from hotloop._model.engine import Compiled, Engine, bound
from hotloop._model.needs import needs_of
from hotloop._model.pacing import Pacer
from hotloop._model.results import checked_results
from hotloop._model.views import Views, checked_views, moves_of


def predict(engine: Engine, x: Any, out: Any, views: Any) -> Any:
    views = checked_views(views, engine.network)
    inputs = examples.checked_inputs(engine, [("x", x)])
    if out is None:
        return _averaged(engine, inputs, views)
    data = examples.examples_of(inputs)
    (result,) = checked_results(
        engine, [out], [(data.rows, *engine.network.output_shapes[0])], data
    )
    if isinstance(result, Buffer):
        engine.backend.upload(result, _averaged(engine, inputs, views))
    else:
        result[...] = _averaged(engine, inputs, views)
    return out


def evaluate(engine: Engine, x: Any, y: Any, views: Any) -> dict[str, float]:
    """The reference backend scores the averages, as the inputs of a network that passes them on."""
    network, views = engine.network, checked_views(views, engine.network)
    inputs = examples.checked_inputs(engine, [("x", x)], is_for_training=True)
    outputs = _averaged(engine, inputs, views).astype(np.float64)
    if engine.backend.scales_loss and not np.isfinite(outputs).all():  # `half_range` says why
        return dict.fromkeys(inference.evaluate(engine, x, y), math.nan)
    arrays.require_finite("the model's output", outputs)
    last: Any = np.positive
    if network.gives_probabilities:  # its loss starts from the logits
        logits = np.log(np.maximum(outputs, np.finfo(engine.backend.real).tiny))
        if isinstance(network.classifier, losses.CrossEntropy):
            last, outputs = nn.softmax, logits
        else:
            rest = np.maximum(1 - outputs, np.finfo(engine.backend.real).epsneg)
            last, outputs = nn.sigmoid, logits - np.log(rest)
    shapes = [(None, *network.output_shapes[0])]
    forward = {mode: network.scope(mode).trace("the views", last, shapes) for mode in (True, False)}
    host = open_backend("reference", "float64", None, "auto")
    learned = replace(engine.state.learned(), optimizer_state={})
    scorer = Engine(replace(network, forward=forward), host, engine.seed, {}, learned)
    return inference.evaluate(scorer, outputs, device_arrays.on_host(engine, "y", y))


def compiled_views(engine: Engine, variant: steps.Variant, rows: int) -> Compiled:
    function = engine.network.forward[False]
    variant = variant._replace(sources=(variant.sources[0]._replace(augment=(VIEWS,)),))
    return engine.compiled(
        ("outputs", function.digest, variant),
        engine.large_inference_capacity(rows),
        lambda: steps.prediction(engine.network, function, variant),
        counters="predict",
    )


def _averaged(engine: Engine, inputs: examples.Named, views: Views) -> Array:
    network, data = engine.network, examples.examples_of(inputs)
    if (needs := needs_of(network.forward[False])).mixes_rows or needs.ids.on_host:
        raise InputError("views is for a network that takes each image alone, and no ids from it")
    shape, moves, real = network.output_shapes[0], moves_of(views), engine.backend.real
    row_bytes = len(moves) * math.prod(shape) * real.itemsize
    require_host_memory(data.rows * row_bytes // len(moves), "the predictions")
    averages = np.empty((data.rows, *shape), real)
    if not data.rows:
        return averages
    compiled = compiled_views(engine, data.variant, data.rows)
    nbytes = data.nbytes + data.rows * row_bytes
    for start, stop in inference.parts(data.rows, compiled.program.capacity, nbytes):
        images = engine.place(compiled, data.between(start, stop))
        chosen, part = np.arange(stop - start), averages[start:stop]
        part[...] = _outputs(engine, compiled, images, chosen, moves[:1])[:, 0]
        if views.below is not None:
            with np.errstate(invalid="ignore"):  # NaN in x gives NaN, as without views
                probabilities = Classifier(network, "views").probabilities(part)
            chosen = chosen[probabilities.max(axis=1) < views.below]
        if len(chosen):
            others = _outputs(engine, compiled, images, chosen, moves[1:])
            part[chosen] = (part[chosen] + others.sum(axis=1)) / len(moves)
    return averages


def _outputs(
    engine: Engine, compiled: Compiled, images: dict[str, Buffer], chosen: Array, moves: Array
) -> Array:
    """(chosen, moves, *output)"""
    listed = np.empty((len(chosen), len(moves), 4), np.int32)
    listed[..., 0], listed[..., 1:] = chosen[:, None], moves
    rows, program = len(chosen) * len(moves), compiled.program
    shape, real = engine.network.output_shapes[0], engine.backend.real
    sources = images | engine.place(compiled, Examples(rows, {VIEWS: listed.reshape(rows, 4)}))
    sources["result0"] = engine.scratch(compiled, "result0", (rows, *shape), real)
    with bound(program, Feed(sources, rows, program.capacity, engine.seed)):
        Pacer(program).run_all(math.ceil(rows / program.capacity))
    if compiled.step.readout.id_slots:
        compiled.step.readout.check_ids(program.totals(range(1))[0])
    return engine.backend.download(sources["result0"]).reshape(*listed.shape[:2], *shape)
