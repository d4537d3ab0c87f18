"""`predict` and `evaluate`: passes over any number of rows, in evaluation mode."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from hotloop._backends.host import shared_array
from hotloop._backends.interface import Feed, Program
from hotloop._backends.memory import Buffer, require_host_memory
from hotloop._backends.tasks import DLPACK_CPU
from hotloop._errors import InputError
from hotloop._graph.values import Source
from hotloop._model import arrays, device_arrays, rounding
from hotloop._model.arrays import Array, Examples
from hotloop._model.engine import Engine, bound
from hotloop._model.network import Network
from hotloop._model.pacing import Pacer
from hotloop.losses._loss import ClassifierLoss
from hotloop.losses._pointwise import PointwiseLoss

# Host data visits the device in parts of this size, so its length is not limited by the device.
_PART_BYTES = 256 << 20
# Within this, `evaluate` keeps the device's loss, which is `fit`'s validation loss to the bit.
_LOSS_TOLERANCE = 1e-5


def predict(engine: Engine, x: Any, out: Any) -> Any:
    network, backend = engine.network, engine.backend
    inputs = device_arrays.inputs(engine, "x", x) or arrays.inputs("x", x, network, backend.real)
    return _predict(engine, inputs, out)


def _predict(engine: Engine, inputs: Array | Buffer, out: Any) -> Any:
    network, backend = engine.network, engine.backend
    rows = inputs.shape[0]
    shape = (rows, *network.output_shape)
    if out is None:
        require_host_memory(math.prod(shape) * backend.real.itemsize, "the predictions")
        out = np.empty(shape, backend.real)
    results = device_arrays.results(engine, out) or _host_results(out)
    _check_results(results, inputs, shape, backend.real)
    if not rows:
        return out

    variant, capacity = arrays.variant_for(inputs), engine.inference_capacity(rows)
    compiled = engine.compiled(("predict", variant), capacity, lambda: network.prediction(variant))
    pacer = Pacer(compiled.program)
    host_bytes = sum(array.nbytes for array in (inputs, results) if isinstance(array, np.ndarray))
    for start, stop in _parts(rows, capacity, max(1, host_bytes)):
        if isinstance(inputs, Buffer):
            sources = {Source.INPUTS: inputs.rows(start, stop)}
        else:
            sources = engine.place(compiled, Examples({Source.INPUTS: inputs[start:stop]}))
        sources[Source.RESULTS] = (
            results.rows(start, stop)
            if isinstance(results, Buffer)
            else engine.scratch(compiled, Source.RESULTS, (stop - start, *shape[1:]), backend.real)
        )
        with bound(compiled.program, Feed(sources, stop - start, capacity, engine.seed)):
            pacer.run_all(math.ceil((stop - start) / capacity))
        if isinstance(results, np.ndarray):
            part = results[start:stop]
            if part.flags.c_contiguous:
                backend.download(sources[Source.RESULTS], into=part)
            else:
                part[...] = backend.download(sources[Source.RESULTS])
    return out


def _parts(rows: int, capacity: int, nbytes: int) -> list[tuple[int, int]]:
    length = capacity * max(1, _PART_BYTES * rows // (nbytes * capacity))
    return [(start, min(start + length, rows)) for start in range(0, rows, length)]


def _host_results(out: Any) -> Any:
    """A `Matrix` on the CPU, or the like, is written where it lies."""
    is_on_host = hasattr(out, "__dlpack_device__") and out.__dlpack_device__()[0] == DLPACK_CPU
    return shared_array(out) if is_on_host else out


def _check_results(results: Any, inputs: Any, shape: tuple[int, ...], real: np.dtype[Any]) -> None:
    if not isinstance(results, Buffer | np.ndarray):
        kind = type(results).__name__
        raise InputError(f"out must be a NumPy array or an array on the model's device, not {kind}")
    if results.shape != shape or results.dtype != real:
        raise InputError(
            f"out is {results.dtype} of shape {results.shape}, but must be {real} of shape {shape}"
        )
    if isinstance(results, np.ndarray):
        if not results.flags.writeable:
            raise InputError("out is read-only")
        overlaps = isinstance(inputs, np.ndarray) and np.may_share_memory(results, inputs)
    else:
        distance = results.address - inputs.address if isinstance(inputs, Buffer) else math.inf
        overlaps = -results.nbytes < distance < inputs.nbytes
    if overlaps:
        raise InputError("out overlaps x")


class Evaluator:
    """Passes over one data set."""

    def __init__(self, program: Program, examples: Examples) -> None:
        self.program = program
        self._pacer = Pacer(program)
        self._steps = math.ceil(examples.rows / program.capacity)

    def queue_pass(self) -> None:
        self._pacer.run_all(self._steps)


@contextmanager
def evaluating(engine: Engine, examples: Examples, purpose: str) -> Iterator[Evaluator]:
    """`purpose` keeps a fit's validation apart from an `evaluate` call in one of its callbacks."""
    variant, capacity = examples.variant, engine.inference_capacity(examples.rows)
    compiled = engine.compiled(
        (purpose, variant), capacity, lambda: engine.network.evaluation(variant)
    )
    program, sources = engine.supply(compiled, examples)
    with bound(program, Feed(sources, examples.rows, capacity, engine.seed)):
        yield Evaluator(program, examples)


def evaluate(engine: Engine, x: Any, y: Any) -> dict[str, float]:
    """A regression is scored against `y` as it was given, not as the device rounds it."""
    network = engine.network
    examples = device_arrays.examples(engine, x, y, allow_rounding=True)
    with evaluating(engine, examples, "evaluate") as evaluator:
        evaluator.queue_pass()
        totals = evaluator.program.totals(range(1))[0]
    metrics = {"loss": loss_of(totals, network)}
    if isinstance(network.loss, ClassifierLoss):
        return metrics | {"accuracy": accuracy_of(totals, network, examples.rows)}
    predictions = _predict(engine, examples.sources[Source.INPUTS], None)
    targets = arrays.numeric("y", device_arrays.on_host(engine, "y", y)).reshape(predictions.shape)
    if rounding.may_round(targets.dtype, predictions.dtype):
        assert isinstance(network.loss, PointwiseLoss)
        exact = rounding.exact(targets)
        loss = network.loss._on_host(predictions, exact)
        rounded = network.loss._on_host(predictions, exact.astype(predictions.dtype))
        if not math.isclose(loss, rounded, rel_tol=_LOSS_TOLERANCE):
            metrics["loss"] = loss
    return metrics | regression_scores(predictions, targets)


def loss_of(totals: Any, network: Network) -> float:
    if not network.loss._is_mean:
        return float(totals["loss"])
    divisor = float(totals["weight_sum"]) * math.prod(network.target_shape)
    return float(totals["loss"]) / divisor if divisor else 0.0


def accuracy_of(totals: Any, network: Network, rows: int) -> float:
    return float(totals["hits"]) / (rows * math.prod(network.target_shape))


def regression_scores(predictions: Array, targets: Array) -> dict[str, float]:
    """r2 is the mean over the outputs. A constant output scores 1 if it is met exactly, else 0."""
    targets = rounding.exact(targets.reshape(len(targets), -1))
    squared_errors = np.square(predictions.reshape(targets.shape) - targets).mean(axis=0)
    varies = targets.min(axis=0) < targets.max(axis=0)
    variances = (targets - targets[0]).var(axis=0)  # far from zero, a plain sum would drift
    unexplained = np.divide(squared_errors, variances, out=np.sign(squared_errors), where=varies)
    return {"rmse": math.sqrt(squared_errors.mean()), "r2": float(1 - unexplained.mean())}
