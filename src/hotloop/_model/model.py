"""The public `Model`: checks each call, and keeps the state between calls."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, Self, TypeVar, final

from numpy.typing import ArrayLike

from hotloop import _checks as checks
from hotloop import _hints as hints
from hotloop import losses, nn, optim
from hotloop._backends.locks import Lock
from hotloop._backends.memory import frees_on_failure
from hotloop._errors import InputError
from hotloop._extras import require_extra
from hotloop._files import PathLike, refuse_to_replace_data
from hotloop._final import Final
from hotloop._graph.traced.nodes import packed
from hotloop._mistakes import check_call, explained, missing_attribute
from hotloop._model import (
    blending,
    exporting,
    half_range,
    inference,
    model_file,
    report,
    stepping,
    viewing,
)
from hotloop._model.arrays import Array
from hotloop._model.classification import Classifier
from hotloop._model.learner import Learner, Where
from hotloop._model.model_file import Contents
from hotloop._model.new_state import new_state
from hotloop._model.options import Options
from hotloop._model.pitfalls import pitfalls_of
from hotloop._model.running import Run, checked_callbacks, data_to_fit, data_to_minimize
from hotloop._model.scores import History
from hotloop._model.snapshot import LARGEST_SEED, Snapshot
from hotloop._model.state import Arrays
from hotloop._model.stepping import Inspection, Stepper
from hotloop._model.views import Views
from hotloop._terminal import warn
from hotloop.nn._scope import current_scope

Callback = Callable[["Model", History], bool | None]
# Where a model's weights came from, before its present optimizer's first step.
_Origin = Literal["drawn", "trained", "given"]
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _reading(
    method: Callable[Concatenate["Model", _Arguments], _Result],
) -> Callable[Concatenate["Model", _Arguments], _Result]:
    """A model's calls share its buffers, so threads take turns. `fit` pauses for its callbacks."""
    freeing = frees_on_failure(method)

    @functools.wraps(method)
    def locked(self: "Model", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            with self._lock:
                return freeing(self, *args, **kwargs)
        except TypeError:  # as `explained` does, whose extra call `predict` is spared
            check_call(f"model.{method.__name__}", method, (self, *args), kwargs)
            raise

    return locked


def _locked(
    method: Callable[Concatenate["Model", _Arguments], _Result],
) -> Callable[Concatenate["Model", _Arguments], _Result]:
    """A call that changes the model also waits for another thread's `fit` to end."""
    freeing = frees_on_failure(method)  # not by way of `_reading`, to spare `train_step` a call

    @functools.wraps(method)
    def locked(self: "Model", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            with self._write_lock, self._lock:
                return freeing(self, *args, **kwargs)
        except TypeError:
            check_call(f"model.{method.__name__}", method, (self, *args), kwargs)
            raise

    return locked


@final
class Model(Final):
    """A network with its loss, its optimizer and its weights, on one device.

    ```python
    model = hl.Model([nn.Dense(64), nn.ReLU(), nn.Dense(3)], (20,), loss="cross_entropy")
    model.fit(x, y, epochs=30, batch_size=32)
    classes = model.predict_classes(x)
    ```

    A run repeats bit for bit for the same seed, version, hardware, plan, precision and threads.
    Threads may share a model, and their calls take turns. `copy.deepcopy` and `pickle` work.

    Args:
        layers: A list of layers and functions, or an `nn.Module`.
        input_shape: The shape of one row, without the batch axis, or a list of shapes for several
            inputs. An image is (channels, height, width).
        loss: `"cross_entropy"`, `"binary_cross_entropy"`, `"mse"`, `"mae"`, `"huber"` or
            `"sum_of_squares"`; an object of `hotloop.losses`; or a function of `(output, y)`.
        optimizer: By default `optim.Adam()`.
        metrics: Functions of `(output, y)` by name, whose means `fit` and `evaluate` report.
        device: `"cpu"`, `"cuda"`, `"cuda:N"`, or `"reference"` (float64 NumPy). `"auto"` takes a
            GPU if one can be used, and warns once if there is one that cannot.
        precision: `"float64"`, `"float32"` (true float32), `"tf32"`, `"bfloat16"` or `"float16"`.
            The last three keep float32 weights and sums, and compute the activations between layers
            by the GPU's approximate functions. `"auto"` is tf32 on a GPU that has it. A device that
            lacks a precision, as the CPU lacks those three, computes in float32.
        seed: Fixes the initial weights, the batch order, the dropout masks, the augmentations and
            all other samples, the same on every device.
        plan: How `fit` runs: `"layered"`, or on a GPU `"fused"` or `"resident"`. `"auto"` picks the
            one that it expects to be fastest, and `explain` says why. The fused plan takes a part
            of the network that treats each row alone, so neither images nor `BatchNorm`, and the
            resident plan only a network that is all such. `predict`, `evaluate` and `train_step`
            may be fused, unless the plan is `"layered"`. It is not saved.
        threads: CPU threads. By default as many as the work is worth, within the affinity mask and
            the quota of a container or a job.

    Raises:
        InputError: If a layer does not fit its input, a function cannot be traced, or the plan does
            not fit the network. Also for a subclass of `Model`.
        DeviceError: If the GPU that `device` names cannot be used.

    Warns:
        UserWarning: If the network is valid but probably not what was meant, as with images whose
            channels are last, or a `Sigmoid` before `"cross_entropy"`.
    """

    @explained("hl.Model")
    def __init__(
        self,
        layers: nn.Module | Iterable[Callable[..., Any]],
        input_shape: int | Sequence[int] | Sequence[Sequence[int]],
        *,
        loss: str | Callable[[Any, Any], Any] = "mse",
        optimizer: optim.Optimizer | None = None,
        metrics: Mapping[str, Callable[[Any, Any], Any]] | None = None,
        device: str = "auto",
        precision: str = "auto",
        seed: int = 0,
        plan: str = "auto",
        threads: int | None = None,
    ) -> None:
        options = loss, optimizer, metrics, device, precision, seed, plan, threads
        self._start(*new_state(layers, input_shape, *options))
        for message in pitfalls_of(self._learner.network):
            warn(message, stacklevel=3)

    @classmethod
    def _of(cls, state: Snapshot, where: Where, first_weights: Arrays | None = None) -> Self:
        model = cls.__new__(cls)
        model._start(state, where, first_weights)
        return model

    def _start(self, state: Snapshot, where: Where, first_weights: Arrays | None = None) -> None:
        self._learner = Learner(state, where, first_weights)
        self._stepper = Stepper(self._learner)
        self._origin: _Origin = "given" if state.learned or first_weights else "drawn"
        self._write_lock = Lock()
        self._lock = self._write_lock.inner()

    @_reading
    def _snapshot(self) -> Snapshot:
        return self._learner.snapshot()

    def _is_trained_from_scratch(self) -> bool:
        return self._origin == "trained" or (self._origin == "drawn" and self._learner.step > 0)

    def _where(self) -> Where:
        """With the device that it has, in place of the one that was asked for."""
        return self._learner.where._replace(device=self.device)

    def __getstate__(self) -> dict[str, Any]:
        """The bytes of its file, so that a pickle opens in later releases too."""
        stored = model_file.to_bytes(Contents(self._snapshot()))
        return {"file": stored, **self._where()._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        where = Where(state["device"], state["threads"], state["plan"])
        self._start(model_file.from_bytes(state["file"]).snapshot, where)

    def __deepcopy__(self, memo: Any) -> "Model":
        """Unlike a pickle, it keeps the user's code."""
        copy = Model._of(self._snapshot(), self._where())
        copy._origin = self._origin
        return copy

    def __copy__(self) -> "Model":
        return self.__deepcopy__({})

    def __repr__(self) -> str:
        count, shapes = (
            self._learner.network.parameter_count,
            f"{self.input_shape} to {self.output_shape}",
        )
        return f"<Model {shapes}, {count:,} parameters, on {self.device} in {self.precision}>"

    if not TYPE_CHECKING:  # so that type checkers still report these mistakes

        def __call__(self, *args, **kwargs):
            hint = hints.CALLED_MODEL_IN_TRACE if current_scope() else hints.CALLED_MODEL
            raise TypeError(f"a Model is not callable. {hint}")

        def __getattr__(self, name):
            message = f"'Model' object has no attribute {name!r}"
            for weight in () if name.startswith("_") else self._learner.network.weights:
                if weight.partition(".")[0] == name:
                    message += f". For a weight's values, write `model.weights()[{weight!r}]`"
                    raise AttributeError(message, name=name)
            raise missing_attribute("Model", name, message)

        def __setattr__(self, name, value):
            if name in hints.SETTINGS:
                raise AttributeError(f"a Model has no {name} to set. {hints.SETTINGS[name]}")
            if isinstance(value, nn.Parameter | nn.Module):
                raise AttributeError(
                    f"a Model's network is fixed, so {name} would never train. "
                    f"{hints.PART_OF_NETWORK}"
                )
            object.__setattr__(self, name, value)

    @property
    def layers(self) -> tuple[Any, ...]:
        """The layers of its list, or the modules that are attributes of its `Module`."""
        return self._learner.network.layers

    @property
    def input_shape(self) -> Any:
        """The shape of one input row: a tuple, or for several inputs a list of them."""
        network = self._learner.network
        return list(network.input_shapes) if network.has_several_inputs else network.input_shapes[0]

    @property
    def output_shape(self) -> Any:
        """The shape of one output row: a tuple, or for several outputs a list or a dict of them."""
        network = self._learner.network
        shapes = packed(network.output_shapes, network.packing)
        return list(shapes) if isinstance(network.packing, int) else shapes

    @property
    def loss(self) -> losses.Loss | Any:
        """The loss. A function that was loaded from a file is a stand-in, and cannot be called."""
        loss = self._learner.network.loss
        return loss.function or loss

    @property
    def optimizer(self) -> optim.Optimizer:
        """The optimizer. Assign another, as for fine-tuning, and that one starts anew."""
        return self._learner.optimizer

    @optimizer.setter
    @_locked
    def optimizer(self, optimizer: optim.Optimizer) -> None:
        self._refuse_inside_fit("the optimizer's setter")
        if self._is_trained_from_scratch():  # the new optimizer counts its steps from 0
            self._origin = "trained"
        self._learner = self._learner.with_optimizer(optimizer)
        self._stepper = Stepper(self._learner)

    @property
    def seed(self) -> int:
        """The seed of its initial weights and of all that it draws."""
        return self._learner.engine.seed

    @property
    def device(self) -> str:
        """Where the model is: `"cpu"`, `"cuda:N"` or `"reference"`."""
        return self._learner.engine.backend.name

    @property
    def precision(self) -> str:
        """What the device really computes in, which may be wider than what was asked for."""
        return self._learner.engine.backend.precision

    @property
    def lr(self) -> float:
        """The next update's learning rate. Assign a number or a schedule, in a callback too."""
        with self._lock:
            return self._learner.lr

    @lr.setter
    def lr(self, lr: float | optim.Schedule | Callable[[float], float]) -> None:
        with self._write_lock, self._lock:
            self._learner.set_lr(lr)

    @property
    def frozen(self) -> list[str]:
        """The names of the weights that `freeze` has stopped."""
        return [name for name in self._learner.network.weights if name in self._learner.frozen]

    @_locked
    def freeze(self, *patterns: str) -> Self:
        """Stop training some weights, and return the model. A callback may call it.

        A frozen `BatchNorm` normalises by its running statistics, and keeps them.

        Args:
            *patterns: Shell-style patterns of the weights' names, such as `"0.*"`.

        Raises:
            InputError: If a pattern matches nothing.
        """
        self._learner.set_frozen(patterns, True)
        return self

    @_locked
    def unfreeze(self, *patterns: str) -> Self:
        """Train the matching weights again, or without patterns all. Returns the model."""
        self._learner.set_frozen(patterns, False)
        return self

    @_locked
    def reset(self, seed: int | None = None) -> Self:
        """Start anew, as a new model with that seed, or with its own. Returns the model.

        Frozen weights keep their values. The optimizer and the compiled programs stay too.
        """
        self._refuse_inside_fit("reset")
        learner = self._learner
        seed = self.seed if seed is None else checks.integer("seed", seed, 0, LARGEST_SEED)
        settings = learner.optimizer, learner.wanted_precision, seed
        kept = learner.frozen_weights()
        learner.take_up(Snapshot(learner.network, *settings, frozen=learner.frozen))
        learner.engine.restart_draws()
        self._stepper = Stepper(learner)
        if kept:
            self.set_weights(kept)
        self._origin = "drawn"
        return self

    @_locked
    def fit(
        self,
        x: Any,
        y: Any,
        *,
        epochs: int | None = None,
        batch_size: int,
        steps: int | None = None,
        validation: tuple[Any, Any] | tuple[Any, Any, Any] | None = None,
        shuffle: bool = True,
        sample_weight: ArrayLike | None = None,
        augment: Iterable[str] = (),
        patience: int | None = None,
        monitor: str = "loss",
        maximize: bool | None = None,
        average: float | None = None,
        checkpoint: PathLike | None = None,
        resume: bool = False,
        overwrite: bool = False,
        callbacks: Iterable[Callback] = (),
        progress: bool | None = None,
    ) -> History:
        """Train on every row, the short last batch too, going on from the present weights.

        Ctrl-C raises `KeyboardInterrupt` within a second, or after a GPU's step that takes longer,
        and leaves the model at the end of a whole step.

        Args:
            x: The inputs, of shape `(rows, *input_shape)`; a tuple for several. They are never
                scaled.
            y: The targets, as the loss takes them.
            epochs: How many more passes to make over the data. Give this or `steps`.
            batch_size: The rows of one step.
            steps: How many updates to make. An epoch that they cut short is recorded and validated,
                calls no callback, and cannot go with `patience`.
            validation: `(x, y)` or `(x, y, sample_weight)`, which is scored after each epoch.
            shuffle: Whether each epoch takes the rows in a new order.
            sample_weight: A weight for each row, which turns each batch's mean into a weighted
                mean. A batch without any weight has a gradient of zero. `BatchNorm`'s statistics
                count every row alike.
            augment: Random changes of each image: `"flip"` (left to right, half of the time) or
                `"alternating_flip"` (each image in every second epoch); `"crop"` (pad by 4 zeros,
                then crop), `"shift"` (by up to 2 pixels, with a reflected border) or
                `"resized_crop"` (a part, enlarged to the whole size); `"brightness"` and
                `"contrast"`. An amount follows a colon, as in `"shift:4"`. Flips, crops and shifts
                move only `x`, so a target that is an image is an error; coordinates, such as a
                box's, cannot be told from other numbers.
            patience: Stop after so many epochs in a row without a better validation score, or
                without validation, training score. However `fit` ends, with Ctrl-C or an exception
                too, the model then has the best epoch's weights.
            monitor: The score that `patience` watches: `"loss"`, `"accuracy"`, a term or a metric.
            maximize: Whether a higher score is better. By default it is only for `"accuracy"`.
            average: The decay of a moving average of the weights, such as 0.999. That is what is
                validated, and what the run ends with.
            checkpoint: A file to keep the run in, which `hotloop.load` opens too. It is written at
                the start, about every second, at the end and on Ctrl-C.
            resume: Finish the run in `checkpoint`, with `epochs` as its total, to the same bits as
                an unbroken run. The weights, the optimizer's state and the seed come from the file.
            overwrite: Let `checkpoint` replace an unfinished run, or a file that is no run.
            callbacks: Functions of `(model, history)`, called after each epoch. One that returns
                True, in any array library, stops the run.
            progress: Whether to show a progress bar. By default it shows in a terminal or a
                notebook.

        Returns:
            The scores of each epoch; with `resume`, those of the whole run.

        Raises:
            InputError: If the data has a wrong shape, or a value that is not finite or out of
                range; or if the run to resume had another network, optimizer, data set or argument.
            DivergenceError: If the loss or an update is not finite.
            FileError: If `checkpoint` cannot be written, or holds something that would be lost.
        """
        self._refuse_inside_fit("fit")
        options = Options(
            epochs=epochs, steps=steps, batch_size=batch_size, shuffle=shuffle, augment=augment,
            patience=patience, monitor=monitor, maximize=maximize, average=average,
        )  # fmt: skip
        run = Run(options, self._calling_back(callbacks), checkpoint, resume, overwrite, progress)
        prepared = data_to_fit(self._learner, x, y, sample_weight, validation)
        return run.train(self._learner, prepared, self._stepper.forget)

    @_locked
    def minimize(
        self,
        objective: Callable[..., Any],
        *arrays: Any,
        epochs: int | None = None,
        batch_size: int | None = None,
        steps: int | None = None,
        validation: Any = None,
        shuffle: bool = True,
        sample_weight: ArrayLike | None = None,
        augment: Iterable[str] = (),
        patience: int | None = None,
        monitor: str = "loss",
        maximize: bool | None = None,
        average: float | None = None,
        checkpoint: PathLike | None = None,
        resume: bool = False,
        overwrite: bool = False,
        callbacks: Iterable[Callback] = (),
        progress: bool | None = None,
    ) -> History:
        """Train on any objective, such as a VAE's or a differential equation's.

        The options are those of `fit`. Only the weights that the objective depends on are updated.

        Args:
            objective: A function of `(net, *batch)`. It returns a tensor, or a dict of terms whose
                means are added.
            *arrays: The data, all with the same rows. Without any, pass `steps` in place of
                `epochs` and `batch_size`; each 100 steps then count as an epoch.
            validation: A tuple like `arrays`.

        Returns:
            The scores of each epoch, with each term's in `terms`.
        """
        self._refuse_inside_fit("minimize")
        options = Options(
            epochs=epochs, steps=steps, batch_size=batch_size, shuffle=shuffle, augment=augment,
            patience=patience, monitor=monitor, maximize=maximize, average=average,
        )  # fmt: skip
        run = Run(options, self._calling_back(callbacks), checkpoint, resume, overwrite, progress)
        prepared = data_to_minimize(self._learner, objective, arrays, sample_weight, validation)
        return run.train(self._learner, prepared, self._stepper.forget)

    def _calling_back(
        self, callbacks: Iterable[Callback]
    ) -> Callable[[History], list[object]] | None:
        checked = checked_callbacks(callbacks)

        def call_back(history: History) -> list[object]:
            try:
                with self._lock.released():  # a callback may wait for a thread that predicts
                    return [callback(self, history) for callback in checked]
            finally:
                self._stepper.forget()

        return call_back if checked else None

    def _refuse_inside_fit(self, call: str) -> None:
        if self._learner.fit_steps is not None:
            raise InputError(f"a callback cannot call {call} on the model that is being trained")

    @_reading
    def predict(self, x: Any, out: Any = None, *, views: Views | None = None) -> Any:
        """Compute the network's output in evaluation mode, for any number of rows.

        It lets NaN through, and is quick in a loop of your own.

        Args:
            x: The inputs; a tuple for several. On a GPU they may be arrays on that GPU, such as
                PyTorch's or CuPy's.
            out: An array to write the result to. On a GPU it may be a contiguous array on that GPU,
                such as a `Matrix`.
            views: Average the outputs for mirrored and shifted copies of each image.

        Returns:
            A new NumPy array, or `out`; for several outputs, a tuple or a dict of arrays.
        """
        engine = self._learner.engine
        predict = (
            inference.predict if views is None else functools.partial(viewing.predict, views=views)
        )
        result = predict(engine, x, out)
        if engine.backend.scales_loss:  # not by `computed`, whose second pass would overwrite `out`
            half_range.check(engine, result, lambda wider: predict(wider, x, None))
        return result

    @_reading
    def apply(self, function: Callable[..., Any], *arrays: Any) -> Any:
        """Evaluate any function of the network, in evaluation mode. It is traced at each call.

        Args:
            function: A function of `(net, *arrays)`, such as `lambda net, x: net.encoder(x)`.
            *arrays: Its data, all with the same rows.

        Returns:
            What the function returns, as NumPy arrays: one, a tuple or a dict.
        """
        apply = functools.partial(inference.apply, function=function, given=arrays)
        return half_range.computed(self._learner.engine, apply)

    def predict_proba(self, x: Any, *, views: Views | None = None) -> Array:
        """Compute a classifier's probabilities: by softmax, or for a binary loss by sigmoid.

        `x` and `views` are as for `predict`.

        Returns:
            A probability for each output, so shape (rows, 1) for one binary output.

        Raises:
            InputError: If the loss is neither of the two cross-entropies.
        """
        classifier = Classifier(self._learner.network, "predict_proba")
        return classifier.probabilities(self.predict(x, views=views))

    def predict_classes(self, x: Any, *, views: Views | None = None) -> Array:
        """Compute a classifier's likeliest labels.

        `x` and `views` are as for `predict`.

        Returns:
            A label for each row or pixel; for several binary outputs, 0 or 1 for each.

        Raises:
            InputError: If the loss is neither of the two cross-entropies, or an output is NaN.
        """
        classifier = Classifier(self._learner.network, "predict_classes")
        return classifier.classes(self.predict(x, views=views))

    @_reading
    def evaluate(self, x: Any, y: Any, *, views: Views | None = None) -> dict[str, float]:
        """Score the model in evaluation mode. Targets count as they were given, unrounded.

        `x` and `views` are as for `predict`.

        Returns:
            A dict with `loss`, any terms and metrics, and `accuracy` for a classifier. Otherwise,
                if the targets are like the output, it has `rmse` and `r2` (the mean over the
                outputs).
        """
        evaluate: Callable[..., dict[str, float]] = inference.evaluate
        if views is not None:
            evaluate = functools.partial(viewing.evaluate, views=views)
        return half_range.computed(self._learner.engine, lambda engine: evaluate(engine, x, y))

    @_locked
    def train_step(self, x: Any, y: Any, lr: float | None = None) -> float:
        """Take one optimizer step on one batch. It is quick in a loop of your own.

        Args:
            x: The batch's inputs.
            y: Its targets.
            lr: The rate of this step, in place of the optimizer's.

        Returns:
            The loss before the update.
        """
        return self._stepper.train_step(x, y, lr)

    @_locked
    def forward(self, x: Any, *, training: bool) -> Any:
        """Compute the output for one batch, and keep what `backward` needs.

        Args:
            x: The batch's inputs.
            training: Whether `Dropout` and `BatchNorm` act as in training.
        """
        return self._stepper.forward(x, checks.flag("training", training))

    @_locked
    def backward(self, y: Any = None, *, grad: Any = None) -> float | None:
        """Compute the gradients of the last `forward`. They overwrite the earlier ones.

        Args:
            y: The targets, to start from the loss.
            grad: Or else a gradient by the output, to start from that.

        Returns:
            The loss, or with `grad` None.
        """
        return self._stepper.backward(y, grad)

    @_locked
    def update(self, lr: float | None = None) -> None:
        """Take one optimizer step with the last `backward`'s gradients, at its own rate or `lr`."""
        self._stepper.update(lr)

    @_reading
    def weights(self) -> dict[str, Array]:
        """Copy the weights to NumPy arrays.

        Returns:
            A dict, named and shaped as the `state_dict` of the same PyTorch module: `"0.weight"`,
                `"1.running_var"`. PyTorch's `num_batches_tracked` is not kept.
        """
        return self._learner.engine.state.weights()

    @frees_on_failure
    def set_weights(self, weights: "Mapping[str, ArrayLike] | Model", *, blend: float = 1) -> None:
        """Replace some or all of the weights. The others and the optimizer's state stay.

        Args:
            weights: Arrays by name, as from `weights` or a `state_dict`, whose
                `num_batches_tracked` is passed over. Or a model with the same names and shapes:
                between models of one precision and device, nothing passes through the host.
            blend: Move each weight only this part of the way, as a target network's do. Frozen
                weights and running statistics move too.

        Raises:
            InputError: If a name or a shape is wrong, or a value is not finite.
        """
        blend = checks.number("blend", blend, 0, 1)
        source = weights if isinstance(weights, Model) else self
        # In one order, so that two threads that copy opposite ways never wait for each other.
        first, second = (self, source) if id(self) < id(source) else (source, self)
        with self._write_lock, first._lock, second._lock:
            learner, outdate = self._learner, self._stepper.outdate
            if source is weights:
                blending.from_model(learner, source._learner.engine, blend, outdate)
            else:
                blending.from_arrays(learner, weights, blend, outdate)
            self._origin = "given"

    @_locked
    def gradients(self) -> dict[str, Array]:
        """Copy the gradients of the last `backward` or `train_step`, before any clipping.

        `fit` keeps none, nor on a GPU does a `train_step` that raises.

        Returns:
            An array for each weight that is not frozen and that the loss depends on, named as in
                `weights`. They are read-only, since `update` would not see a change.
        """
        gradients = self._stepper.gradients()
        for gradient in gradients.values():
            gradient.flags.writeable = False
        return gradients

    @_locked
    def input_gradient(self) -> Any:
        """Copy the last `backward`'s gradient by the input; a tuple for several inputs."""
        return self._stepper.input_gradient()

    @_reading
    def inspect(self, x: Any, y: Any) -> Inspection:
        """Look inside one pass in evaluation mode. It changes nothing.

        Returns:
            The loss, each layer's output and the loss's gradient by it, and the weights' gradients.
                A module's layers are those that its `forward` calls.
        """
        return stepping.inspect(self._learner, x, y)

    def summary(self) -> str:
        """Return a table of the layers, their output shapes and their parameters, to print."""
        return report.summary(self._learner.network)

    def to_frame(self) -> Any:
        """The layers of `summary`, as a pandas DataFrame.

        Returns:
            A row for each layer, with the columns `name` (the prefix of its weights' names),
            `layer`, `output` (its shape, as text), `parameters`, and `trainable` (the parameters
            that are not frozen).

        Raises:
            MissingExtraError: If pandas is not installed.
        """
        return report.layers_frame(self._learner)

    def _repr_html_(self) -> str:
        return report.model_html(self._learner)

    @_reading
    def explain(
        self,
        batch_size: int = 128,
        *,
        objective: Callable[..., Any] | None = None,
        arrays: Sequence[Any] = (),
    ) -> str:
        """Return a text on how a training step runs: the plan, its kernels and its memory.

        Args:
            batch_size: The rows of the step.
            objective: Explain a step of `minimize(objective, *arrays)`, in place of `fit`'s.
            arrays: That objective's data.
        """
        return report.explanation(
            self._learner, checks.integer("batch_size", batch_size), objective, arrays
        )

    @_locked
    def to(self, device: str) -> Self:
        """Move the model to another device, in place, and return it.

        The weights, the optimizer's state and the random state all move.
        """
        self._refuse_inside_fit("to")
        moved = Learner(self._learner.snapshot(), self._learner.where._replace(device=device))
        self._stepper.move_to(moved)
        self._learner = moved
        return self

    def save(self, path: PathLike) -> None:
        """Write the network, the weights, the optimizer's state and the random state to one file.

        It is a safetensors file, which replaces a file at `path` atomically. `hotloop.load` opens
        it on any device, without your code.

        Raises:
            FileError: If it cannot be written, or `path` holds a table, an array, an archive or an
                image. An earlier file then stays whole.
        """
        refuse_to_replace_data(path)
        model_file.write(path, Contents(self._snapshot()))
        if Path(path).suffix in hints.FILES:
            warn(
                f"{path} is a safetensors file, despite its name. {hints.SAVED_FORMAT}",
                stacklevel=2,
            )

    def export_onnx(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write what `predict` computes as an ONNX file, in float32, for any number of rows.

        Raises:
            FileError: If a file of another kind is at `path`, and `overwrite` is not set.
            MissingExtraError: If the extra `onnx` is not installed.
        """
        require_extra("onnx")
        exporting.write_onnx(path, self._snapshot(), overwrite)

    def to_torch(self) -> Any:
        """Make a PyTorch module with a copy of the weights, on the CPU, in evaluation mode.

        Returns:
            A `torch.nn.Module`, which is a `Sequential` if the network is a list.

        Raises:
            MissingExtraError: If the extra `torch` is not installed.
        """
        require_extra("torch")
        return exporting.torch_module(self._snapshot())


# A pickle names only what is public.
Model.__module__ = "hotloop"
