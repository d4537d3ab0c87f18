"""`predict`, `apply` and `evaluate`: passes over any number of rows, in evaluation mode."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from hotloop import _checks as checks
from hotloop._backends.interface import Feed, Program
from hotloop._backends.memory import Buffer, require_host_memory
from hotloop._errors import InputError
from hotloop._graph.traced.nodes import Function, packed
from hotloop._model import arrays, device_arrays, examples, rounding, small_prediction, steps
from hotloop._model.arrays import Array, Examples
from hotloop._model.comparison import squeezed
from hotloop._model.engine import Compiled, Engine, bound
from hotloop._model.examples import Data, Named
from hotloop._model.needs import needs_of
from hotloop._model.network import MOST_ARRAYS
from hotloop._model.pacing import Pacer
from hotloop._model.results import checked_results
from hotloop._model.scores import Scores
from hotloop._model.small_calls import as_given

# Host data visits the device in parts of this size, so its length is not limited by the device.
_PART_BYTES = 256 << 20
# Within this, `evaluate` keeps the device's loss, which is `fit`'s validation loss to the bit.
_LOSS_TOLERANCE = 1e-5


def predict(engine: Engine, x: Any, out: Any) -> Any:
    network = engine.network
    if network.has_several_inputs:
        named = [(n, as_given(engine, n, each)) for n, each in arrays.named_inputs("x", x, network)]
    else:
        named = [("x", as_given(engine, "x", x))]
    outs = () if out is None else [a for _, a in arrays.named_like_outputs("out", out, network)]
    if (result := small_prediction.predict(engine, named, outs)) is not None:
        return result
    return outputs_of(engine, network.forward[False], examples.checked_inputs(engine, named), outs)


def apply(engine: Engine, function: Any, given: Sequence[Any]) -> Any:
    named = examples.named_arrays(given)
    shapes = examples.row_shapes(named)
    functions, network = engine.network.trace("the function", function, shapes, (False,))
    if added := [name for name in network.weights if name not in engine.network.weights]:
        raise InputError(
            f"the function needs a weight {added[0]}, but neither the network nor an objective has "
            "called that layer, so it would be untrained"
        )
    checks.integer("the number of outputs", len(functions[False].outputs), high=MOST_ARRAYS)
    inputs = examples.checked_inputs(engine, named, functions[False])
    if network.parameters != engine.network.parameters:  # it needs a weight in another layout
        engine = engine.copy_for(network)
    return outputs_of(engine, functions[False], inputs)


def outputs_of(engine: Engine, function: Function, inputs: Named, outs: Sequence[Any] = ()) -> Any:
    """As `function` packs them: new arrays, or `outs`."""
    needs, real = needs_of(function), engine.backend.real
    data = examples.examples_of(inputs) if inputs else Examples(1, {})
    arrays.check_ids_in(needs.ids, inputs, engine.backend)
    shapes = [tuple(data.rows if n is None else n for n in node.shape) for node in function.outputs]
    if outs:
        results = checked_results(engine, outs, shapes, data)
    else:
        require_host_memory(sum(map(math.prod, shapes)) * real.itemsize, "the predictions")
        outs = results = [np.empty(shape, real) for shape in shapes]
    if data.rows:
        variant = data.variant
        compiled = engine.compiled(
            ("outputs", function.digest, variant),
            engine.inference_capacity(data.rows, needs.widest, needs.mixes_rows),
            lambda: steps.prediction(engine.network, function, variant),
            counters="predict",
        )
        _run(engine, compiled, data, results)
    elif not all(node.has_batch for node in function.outputs):
        raise InputError(f"{inputs[0][0]} is empty: it has no rows")
    return packed(outs, function.packing)


def _run(engine: Engine, compiled: Compiled, data: Examples, results: Sequence[Any]) -> None:
    step, program, backend = compiled.step, compiled.program, engine.backend
    assert step.function
    outputs = list(zip(step.function.outputs, results, strict=True))
    by_row = {f"result{i}": array for i, (node, array) in enumerate(outputs) if node.has_batch}
    pacer, capacity = Pacer(program), program.capacity
    host_bytes = data.nbytes + sum(a.nbytes for a in by_row.values() if isinstance(a, np.ndarray))
    for start, stop in parts(data.rows, capacity, max(1, host_bytes)):
        sources = engine.place(compiled, data.between(start, stop))
        for name, array in by_row.items():
            sources[name] = (
                array.rows(start, stop)
                if isinstance(array, Buffer)
                else engine.scratch(compiled, name, (stop - start, *array.shape[1:]), backend.real)
            )
        with bound(program, Feed(sources, stop - start, capacity, engine.seed)):
            pacer.run_all(math.ceil((stop - start) / capacity))
        if step.readout.id_slots:
            step.readout.check_ids(program.totals(range(1))[0])
        for name, array in by_row.items():
            if isinstance(array, np.ndarray) and (part := array[start:stop]).flags.c_contiguous:
                backend.download(sources[name], into=part)
            elif isinstance(array, np.ndarray):
                part[...] = backend.download(sources[name])
    for node, array in outputs:
        if held := step.tensors.get(node):
            array[...] = held.values(program.read(held.tensor, held.tensor.rows or 1))


def parts(rows: int, capacity: int, nbytes: int) -> list[tuple[int, int]]:
    """In whole batches. All the rows take `nbytes` on the host."""
    length = capacity * max(1, _PART_BYTES * rows // (nbytes * capacity))
    return [(start, min(start + length, rows)) for start in range(0, rows, length)]


class Evaluator:
    """Passes over one data set."""

    def __init__(self, compiled: Compiled, program: Program, rows: int) -> None:
        self._step, self._program, self._rows = compiled.step, program, rows
        self._pacer = Pacer(program)
        self._draws = compiled.step.draws

    def queue_pass(self) -> None:
        if self._draws:  # the same ones in every pass, so that scores can be compared
            self._program.backend.fill(self._program.storage.counters, 0)
        self._pacer.run_all(math.ceil(self._rows / self._program.capacity))

    def scores(self, passes: range) -> list[Scores]:
        readout, capacity = self._step.readout, self._program.capacity
        return [readout.scores(each, self._rows, capacity) for each in self._program.totals(passes)]


def compiled_evaluation(engine: Engine, data: Data, purpose: str) -> Compiled:
    objective, variant = data.objective, data.examples.variant
    return engine.compiled(
        (purpose, objective.digest, variant),
        engine.inference_capacity(data.examples.rows, objective.widest, objective.mixes_rows),
        lambda: steps.evaluation(engine.network, objective, variant),
        counters="evaluate",
    )


@contextmanager
def evaluating(engine: Engine, data: Data, purpose: str) -> Iterator[Evaluator]:
    """`purpose` keeps a fit's validation apart from an `evaluate` call in one of its callbacks."""
    compiled, rows = compiled_evaluation(engine, data, purpose), data.examples.rows
    program, sources = engine.supply(compiled, data.examples)
    with bound(program, Feed(sources, rows, program.capacity, engine.seed)):
        yield Evaluator(compiled, program, rows)


def evaluate(engine: Engine, x: Any, y: Any) -> dict[str, float]:
    """A regression is scored against `y` as it was given, not as the device rounds it."""
    network, data = engine.network, examples.supervised(engine, x, y, allow_rounding=True)
    with evaluating(engine, data, "evaluate") as evaluator:
        evaluator.queue_pass()
        (scores,) = evaluator.scores(range(1))
    own = {"loss": scores.loss}
    if scores.accuracy is not None:
        own["accuracy"] = scores.accuracy
    elif is_regression(engine, data):
        sources = data.examples.sources
        inputs = [("x", sources[f"x{index}"]) for index in range(len(network.input_shapes))]
        predictions = outputs_of(engine, network.forward[False], inputs)
        targets = arrays.numeric("y", device_arrays.on_host(engine, "y", y)).reshape(
            predictions.shape
        )
        if (loss := network.loss.built_in) and rounding.may_round(targets.dtype, predictions.dtype):
            exact, outputs = rounding.exact(targets), predictions.astype(float)
            rounded = exact.astype(predictions.dtype)
            with np.errstate(all="ignore"):
                true, near = (float(np.mean(loss(outputs, each))) for each in (exact, rounded))
            own["loss"] = scores.loss if math.isclose(true, near, rel_tol=_LOSS_TOLERANCE) else true
        own |= regression_scores(predictions, targets)
    return own | scores.terms | scores.metrics


def is_regression(engine: Engine, data: Data) -> bool:
    """Whether one array of targets is like the one output, and is no labels."""
    network, objective = engine.network, data.objective
    if network.classifier or network.packing is not None or objective.target_count != 1:
        return False
    return not objective.takes_labels and squeezed(objective.shapes["y0"]) == squeezed(
        network.output_shapes[0]
    )


def regression_scores(predictions: Array, targets: Array) -> dict[str, float]:
    """r2 is the mean over the outputs. A constant output scores 1 if it is met exactly, else 0."""
    targets = rounding.exact(targets.reshape(len(targets), -1))
    with np.errstate(over="ignore", invalid="ignore"):
        squared_errors = np.square(predictions.reshape(targets.shape) - targets).mean(axis=0)
    varies = targets.min(axis=0) < targets.max(axis=0)
    variances = (targets - targets[0]).var(axis=0)  # far from zero, a plain sum would drift
    unexplained = np.divide(squared_errors, variances, out=np.sign(squared_errors), where=varies)
    return {"rmse": math.sqrt(squared_errors.mean()), "r2": float(1 - unexplained.mean())}
