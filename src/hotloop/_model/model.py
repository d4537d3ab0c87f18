"""The public `Model`: checks each call, and keeps the state between calls."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, final

import numpy as np
from numpy.typing import ArrayLike

from hotloop import _checks as checks
from hotloop import losses, nn, optim
from hotloop._backends.locks import Lock
from hotloop._backends.memory import frees_on_failure
from hotloop._backends.selection import PLANS, PRECISIONS, open_backend
from hotloop._errors import InputError
from hotloop._extras import require_extra
from hotloop._files import PathLike
from hotloop._final import Final
from hotloop._graph.formula import trace
from hotloop._graph.numpy_emitter import evaluate
from hotloop._model import arrays, device_arrays, inference, report, snapshot, stepping
from hotloop._model.arrays import Array
from hotloop._model.checkpoint import checked_resume, make_usable
from hotloop._model.classification import Classifier
from hotloop._model.divergence import FailedStep, batch_on_host
from hotloop._model.engine import Engine
from hotloop._model.fitting import Callback, Fitting, checked_callbacks
from hotloop._model.network import Network, Variant
from hotloop._model.overwriting import check_onnx_target
from hotloop._model.progress import is_wanted
from hotloop._model.snapshot import Snapshot
from hotloop._model.stepping import Inspection, Stepper
from hotloop._model.training import FitConfig, History, NotFiniteError
from hotloop.optim._schedules import Curve, ScheduleState, curve_of, rate

_MOST_THREADS = 1024
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _reading(
    method: Callable[Concatenate["Model", _Arguments], _Result],
) -> Callable[Concatenate["Model", _Arguments], _Result]:
    """A model's calls share its buffers, so threads take turns. `fit` pauses for its callbacks."""
    freeing = frees_on_failure(method)

    @functools.wraps(method)
    def locked(self: "Model", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with self._lock:
            return freeing(self, *args, **kwargs)

    return locked


def _locked(
    method: Callable[Concatenate["Model", _Arguments], _Result],
) -> Callable[Concatenate["Model", _Arguments], _Result]:
    """A call that changes the model also waits for another thread's `fit` to end."""
    reading = _reading(method)

    @functools.wraps(method)
    def locked(self: "Model", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with self._write_lock:
            return reading(self, *args, **kwargs)

    return locked


@final
class Model(Final):
    """A network with its loss, its optimizer and its weights, on one device.

    `input_shape` is the shape of one row. `device` is "auto", "cpu", "cuda", "cuda:N" or
    "reference"; `precision` is "auto", "float64", "float32", "tf32" or "bfloat16". `seed` fixes
    the initial weights, the batch order, the dropout masks and the augmentations, the same on
    every device.
    """

    def __init__(
        self,
        layers: Iterable[nn.Layer],
        input_shape: int | Sequence[int],
        *,
        loss: str | losses.Loss = "mse",
        optimizer: optim.Optimizer | None = None,
        device: str = "auto",
        precision: str = "auto",
        seed: int = 0,
        plan: str = "auto",
        threads: int | None = None,
    ) -> None:
        optimizer = optim.Adam() if optimizer is None else optimizer
        if not isinstance(optimizer, optim.Optimizer):
            raise InputError(f"optimizer must be an object such as optim.Adam(), not {optimizer!r}")
        new = Snapshot(
            Network(layers, input_shape, loss),
            optimizer,
            checks.choice("precision", precision, PRECISIONS),
            checks.integer("seed", seed, 0, snapshot.LARGEST_SEED),
            ScheduleState(),
            learned=None,
        )
        self._start(new, device, threads, checks.choice("plan", plan, PLANS))

    def _start(self, state: Snapshot, device: str, threads: int | None, plan: str) -> None:
        if threads is not None:
            threads = checks.integer("threads", threads, high=_MOST_THREADS)
        backend = open_backend(device, state.precision, threads, plan)
        self._engine = Engine(
            state.network, backend, state.seed, state.optimizer._state_names, state.learned
        )
        self._optimizer = state.optimizer
        self._update = state.optimizer._emit()
        self._schedule_state = state.schedule_state
        self._wanted_device, self._wanted_precision = device, state.precision
        self._threads = threads
        self._plan = plan
        self._write_lock = Lock()
        self._lock = self._write_lock.inner()
        self._fit_steps: range | None = None
        self._stepper = Stepper(self._engine)
        # For its checkpoints, while a pipeline trains it.
        self._encoder: dict[str, Any] | None = None

    @classmethod
    def _restore(
        cls, state: Snapshot, device: str, threads: int | None = None, plan: str = "auto"
    ) -> Self:
        model = cls.__new__(cls)
        model._start(state, device, threads, plan)
        return model

    @_reading
    def _snapshot(self) -> Snapshot:
        engine = self._engine
        return Snapshot(
            engine.network,
            self._optimizer,
            self._wanted_precision,
            engine.seed,
            self._schedule_state,
            engine.state.learned(),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Model._restore, (self._snapshot(), self.device, self._threads, self._plan)

    def __repr__(self) -> str:
        count = self._engine.network.parameter_count
        shapes = f"{self.input_shape} to {self.output_shape}"
        return f"<Model {shapes}, {count:,} parameters, on {self.device} in {self.precision}>"

    @property
    def layers(self) -> tuple[nn.Layer, ...]:
        return self._engine.network.layers

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self._engine.network.input_shape

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self._engine.network.output_shape

    @property
    def loss(self) -> losses.Loss:
        return self._engine.network.loss

    @property
    def optimizer(self) -> optim.Optimizer:
        return self._optimizer

    @property
    def seed(self) -> int:
        return self._engine.seed

    @property
    def device(self) -> str:
        """Where the model is: "cpu", "cuda:N" or "reference"."""
        return self._engine.backend.name

    @property
    def precision(self) -> str:
        """What the device really computes in."""
        return self._engine.backend.precision

    @property
    def _real(self) -> np.dtype[Any]:
        return self._engine.backend.real

    @property
    def lr(self) -> float:
        """The next update's rate. Assign a number or a schedule to replace the optimizer's."""
        with self._lock:
            step = self._engine.state.counters()["step"]
            curve = self._curve(self._fit_steps or range(step, sys.maxsize))
        return float(evaluate(trace(rate, 5), *np.array([step, *curve], np.float64))[0])

    @lr.setter
    def lr(self, lr: float | optim.Schedule) -> None:
        with self._write_lock, self._lock:
            self._optimizer = dataclasses.replace(self._optimizer, lr=lr)  # type: ignore[type-var]
            self._schedule_state = ScheduleState(origin=self._engine.state.counters()["step"])

    def _curve(self, fit_steps: range | None) -> Curve:
        return curve_of(self._optimizer.lr, fit_steps, self._schedule_state)

    def _settings(self, lr: float | None = None) -> tuple[float, ...]:
        curve = (
            self._curve(self._fit_steps) if lr is None else Curve(checks.number("lr", lr, low=0))
        )
        return self._optimizer._settings(curve)

    @_locked
    def fit(
        self,
        x: ArrayLike,
        y: ArrayLike,
        *,
        epochs: int,
        batch_size: int,
        validation: tuple[ArrayLike, ArrayLike] | None = None,
        shuffle: bool = True,
        sample_weight: ArrayLike | None = None,
        augment: Iterable[str] = (),
        patience: int | None = None,
        checkpoint: PathLike | None = None,
        resume: bool = False,
        overwrite: bool = False,
        callbacks: Iterable[Callback] = (),
        progress: bool | None = None,
    ) -> History:
        """Train for `epochs` more epochs on every row, the short last batch too.

        `augment` may name "flip" (left to right, half of the time) and "crop" (pad by 4 zeros, then
        a random crop). `patience` stops after so many epochs without a better validation loss, and
        restores the best weights. The run is kept in the file `checkpoint`, and `resume` finishes
        that run, with `epochs` as its total. Only a finished run there is replaced, unless
        `overwrite` is set. A callback takes (model, history) after each epoch, and returns True to
        stop. `progress` shows a bar; by default it does so in a terminal.
        """
        self._refuse_inside_fit("fit")
        engine, callbacks = self._engine, checked_callbacks(callbacks)
        examples = device_arrays.examples(engine, x, y, sample_weight)
        held_out = None
        if validation is not None:
            pair = arrays.validation_pair(validation)
            held_out = device_arrays.examples(engine, *pair, prefix="validation ")
        if callbacks:  # they could change the caller's arrays, which are read in place
            examples = device_arrays.copied(engine, examples)
            held_out = held_out and device_arrays.copied(engine, held_out)
        config = FitConfig(
            examples,
            held_out,
            checks.integer("epochs", epochs, low=0),
            min(checks.integer("batch_size", batch_size), examples.rows),
            checks.flag("shuffle", shuffle),
            engine.network.checked_augmentations(augment),
            None if patience is None else checks.integer("patience", patience),
        )
        show_progress, resume = is_wanted(progress), checked_resume(resume, checkpoint)
        if checks.flag("overwrite", overwrite) and checkpoint is not None:
            make_usable(checkpoint, resume)
        return Fitting(self, config, callbacks, checkpoint, resume).run(show_progress)

    def _take_up(self, state: Snapshot) -> None:
        """Of the same network, and an optimizer of the same kind."""
        self._engine.state.load(state.learned, state.seed)
        self._engine.seed, self._optimizer = state.seed, state.optimizer
        self._schedule_state = state.schedule_state

    def _failed_step(self, fault: NotFiniteError, lr: float | None = None) -> FailedStep:
        learned = self._engine.state.learned()
        return FailedStep(fault, self._engine, learned, self._update, self._settings(lr))

    def _refuse_inside_fit(self, call: str) -> None:
        if self._fit_steps is not None:
            raise InputError(f"a callback cannot call {call} on the model that is being trained")

    @_reading
    def predict(self, x: ArrayLike, out: Any = None) -> Any:
        """The last layer's output in evaluation mode: a new NumPy array, or `out`.

        On a GPU, `x` and `out` may be arrays on that GPU, such as PyTorch's or CuPy's.
        """
        return inference.predict(self._engine, x, out)

    def predict_proba(self, x: ArrayLike) -> Array:
        """A probability for each output: by softmax, or by sigmoid for binary_cross_entropy."""
        return Classifier(self._engine.network, "predict_proba").probabilities(self.predict(x))

    def predict_classes(self, x: ArrayLike) -> Array:
        """The likeliest label of each row; for several binary outputs, 0 or 1 for each."""
        return Classifier(self._engine.network, "predict_classes").classes(self.predict(x))

    def _classify(self, x: ArrayLike) -> tuple[Array, Array]:
        """The classes and the probabilities, from one pass."""
        classifier, outputs = Classifier(self._engine.network, "predict_classes"), self.predict(x)
        return classifier.classes(outputs), classifier.probabilities(outputs)

    @_reading
    def evaluate(self, x: ArrayLike, y: ArrayLike) -> dict[str, float]:
        """`loss`, with `accuracy` for a classifier, or else with `rmse` and `r2`."""
        return inference.evaluate(self._engine, x, y)

    @_locked
    def train_step(self, x: ArrayLike, y: ArrayLike, lr: float | None = None) -> float:
        """One step on one batch. Returns the loss before the update."""
        try:
            return self._stepper.train_step(x, y, self._update, self._settings(lr))
        except NotFiniteError as fault:
            failed, examples = (
                self._failed_step(fault, lr),
                device_arrays.examples(self._engine, x, y),
            )
            batch = batch_on_host(examples, range(examples.rows), self._engine.backend)
            place = failed.replay(batch, failed.learned.counters["draws"] - fault.is_counted)
            raise failed.error(place) from None

    @_locked
    def forward(self, x: ArrayLike, *, training: bool) -> Array:
        """The output for one batch. It keeps what `backward` needs."""
        return self._stepper.forward(x, checks.flag("training", training))

    @_locked
    def backward(
        self, y: ArrayLike | None = None, *, grad: ArrayLike | None = None
    ) -> float | None:
        """Overwrite the gradients, from the last `forward` and the targets `y`. Returns the loss.

        With `grad`, the gradient by the output, it starts from that instead and returns None.
        """
        return self._stepper.backward(y, grad)

    @_locked
    def update(self, lr: float | None = None) -> None:
        """One optimizer step with the gradients of the last `backward`."""
        try:
            self._stepper.update(self._update, self._settings(lr))
        except NotFiniteError as fault:
            failed = self._failed_step(fault, lr)
            raise failed.error(failed.place_of_update(self._stepper.gradients())) from None

    @_reading
    def weights(self) -> dict[str, Array]:
        """Copies, named and shaped as in the `state_dict` of the same `torch.nn.Sequential`."""
        return self._engine.state.weights()

    @_locked
    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None:
        """Replace the named weights. The others and the optimizer's state stay."""
        engine = self._engine
        checked = arrays.named_weights(weights, engine.network, self._real)
        self._stepper.outdate()
        engine.state.write(engine.storage.parameters, checked)

    @_locked
    def gradients(self) -> dict[str, Array]:
        """The gradients of the last `backward` or `train_step`, named like the weights.

        They are read-only copies, since `update` would not see a change.
        """
        gradients = self._stepper.gradients()
        for gradient in gradients.values():
            gradient.flags.writeable = False
        return gradients

    @_locked
    def input_gradient(self) -> Array:
        """The last `backward`'s gradient by the input."""
        return self._stepper.input_gradient()

    @_reading
    def inspect(self, x: ArrayLike, y: ArrayLike) -> Inspection:
        """Each layer's output, and all the gradients, in evaluation mode. Changes nothing."""
        return stepping.inspect(self._engine, x, y)

    def summary(self) -> str:
        """A table of the layers, their output shapes and their parameters."""
        return report.summary(self._engine.network)

    def explain(self, batch_size: int = 128) -> str:
        """How a training step of `batch_size` rows runs: the plan, its kernels and its memory."""
        traced = self._engine.network.training(Variant(), self._update, keeps_gradients=False)
        return report.explanation(
            self._engine, traced.graph, checks.integer("batch_size", batch_size)
        )

    @_locked
    def to(self, device: str) -> Self:
        """Move the weights, the optimizer's state and the random state. Returns the model."""
        self._refuse_inside_fit("to")
        moved = Model._restore(self._snapshot(), device, self._threads, self._plan)._engine
        self._stepper.move_to(moved)
        self._engine, self._wanted_device = moved, device
        return self

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, atomically. `hotloop.load` opens it on any device."""
        snapshot.write(path, snapshot.Contents(self._snapshot()))

    def export_onnx(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write what `predict` computes as an ONNX file, in float32, for any number of rows."""
        require_extra("onnx")
        check_onnx_target(path, overwrite)
        from hotloop._exchange.onnx_file import OnnxFile

        OnnxFile(self.input_shape).through(self.layers, self.weights()).write(path, "output")

    def to_torch(self) -> Any:
        """A `torch.nn.Sequential` with a copy of the weights, on the CPU, in evaluation mode."""
        require_extra("torch")
        from hotloop._exchange.to_torch import sequential_of

        return sequential_of(self.layers, self.input_shape, self.weights(), self._real)
