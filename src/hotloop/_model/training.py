"""`fit`: the loop around a program that runs many steps, and many epochs, by itself."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from hotloop._backends.interface import Feed, Program
from hotloop._backends.memory import Buffer
from hotloop._backends.records import HISTORY_LENGTH
from hotloop._graph.ops import Update
from hotloop._graph.values import Source
from hotloop._model.arrays import Array, Examples
from hotloop._model.engine import Engine, bound
from hotloop._model.inference import Evaluator, accuracy_of, evaluating, loss_of
from hotloop._model.network import Variant
from hotloop._model.pacing import Pacer
from hotloop._model.progress import ProgressBar
from hotloop.losses._loss import ClassifierLoss

# The patience of a run that keeps its best epoch, and never stops early.
ENDLESS_PATIENCE = 2**31 - 1


@dataclass(kw_only=True)
class History:
    """Lists by epoch. Those that do not apply, without validation or classes, stay empty.

    `loss` and `accuracy` are gathered while the epoch trains, so with dropout on.
    """

    loss: list[float] = field(default_factory=list)
    accuracy: list[float] = field(default_factory=list)
    val_loss: list[float] = field(default_factory=list)
    val_accuracy: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class FitConfig:
    """What one `fit` call is to do, or one member of a sweep."""

    examples: Examples
    validation: Examples | None
    epochs: int
    batch_size: int  # at most the rows
    shuffle: bool
    augment: tuple[str, ...] = ()
    patience: int | None = None

    @property
    def variant(self) -> Variant:
        return replace(self.examples.variant, augment=self.augment)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.examples.rows / self.batch_size)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def feed(
        self, sources: Mapping[Source, Buffer], seed: int, settings: tuple[float, ...]
    ) -> Feed:
        """`sources` holds the examples on the device."""
        return Feed(sources, self.examples.rows, self.batch_size, seed, self.shuffle, settings)


@dataclass
class TrainState:
    """How far a run has come. With the model, it is all that the rest of the run depends on."""

    first_step: int  # the model's, when the run began
    steps: int = 0
    totals: tuple[float, ...] = (0.0, 0.0, 0.0)  # of the unfinished epoch
    history: History = field(default_factory=History)
    stale_epochs: int = 0  # since the best one, which is kept only with patience
    best_parameters: Array | None = None  # in the device's layout, so that keeping them is one copy


class Hooks(NamedTuple):
    settings: Callable[[], tuple[float, ...]]
    after_epoch: Callable[[History], bool] | None  # may change `settings`; returns True to stop
    wants_pause: Callable[[], bool]
    pause: Callable[[], None]  # between two steps, with the `TrainState` up to date


def fit(
    engine: Engine,
    config: FitConfig,
    update: Update,
    hooks: Hooks,
    train_state: TrainState,
    show_progress: bool,
) -> None:
    """Train from where `train_state` is, and advance it."""
    variant, rows, epoch_steps = config.variant, config.examples.rows, config.steps_per_epoch
    compiled = engine.compiled(
        ("fit", variant),
        config.batch_size,
        lambda: engine.network.training(variant, update, keeps_gradients=False),
    )
    program, sources = engine.supply(compiled, config.examples)
    feed, after_epoch = config.feed(sources, engine.seed, hooks.settings()), hooks.after_epoch
    position = train_state.steps % epoch_steps * config.batch_size
    with ExitStack() as stack:
        evaluator = None
        if config.validation:
            evaluator = stack.enter_context(evaluating(engine, config.validation, "validate"))
        stack.enter_context(
            bound(program, replace(feed, position=position, totals=train_state.totals))
        )
        bar = stack.enter_context(ProgressBar(config.epochs, rows, show_progress))
        log, pacer = _Log(engine, config, program, evaluator, bar, train_state), Pacer(program)
        while train_state.steps < config.steps:
            # The device records only so many epochs, and runs them without Python where it can.
            last_epoch = min(config.epochs, len(train_state.history.loss) + HISTORY_LENGTH)
            next_stop = (
                train_state.steps // epoch_steps + 1 if evaluator or after_epoch else last_epoch
            )
            train_state.steps += pacer.run_some(next_stop * epoch_steps - train_state.steps)
            epoch_ended = train_state.steps % epoch_steps == 0
            if epoch_ended and evaluator:
                evaluator.queue_pass()
            pauses, calls_back = hooks.wants_pause(), epoch_ended and after_epoch
            if (
                pacer.has_waited
                or train_state.steps == last_epoch * epoch_steps
                or pauses
                or calls_back
            ):
                log.catch_up()
            if epoch_ended and after_epoch:
                if after_epoch(train_state.history):
                    break
                program.bind(replace(feed, settings=hooks.settings()))
                log.restart()
            if pauses:
                hooks.pause()


class _Log:
    """Moves what the device has recorded into the train state and the progress bar."""

    def __init__(
        self,
        engine: Engine,
        config: FitConfig,
        program: Program,
        evaluator: Evaluator | None,
        bar: ProgressBar,
        train_state: TrainState,
    ) -> None:
        self._train_state = train_state
        self._earlier_epochs = len(train_state.history.loss)
        self._network = engine.network
        self._classifies = isinstance(engine.network.loss, ClassifierLoss)
        self._config = config
        self._program = program
        self._evaluator = evaluator
        self._bar = bar
        self._passes_read = 0
        self._epochs_read = 0

    def restart(self) -> None:
        """The training program has been bound again, so it counts its passes from zero."""
        self._passes_read = 0

    def catch_up(self) -> None:
        status = self._program.status()
        history, config, network = self._train_state.history, self._config, self._network
        passes = range(self._passes_read, int(status["passes"]))
        epochs = range(self._epochs_read, self._epochs_read + len(passes))
        finished = self._earlier_epochs + epochs.stop
        self._train_state.totals = tuple(
            float(status[name]) for name in ("loss", "weight_sum", "hits")
        )
        self._passes_read, self._epochs_read = passes.stop, epochs.stop
        if passes:
            totals = self._program.totals(passes)
            self._append(totals, config.examples.rows, history.loss, history.accuracy)
        if passes and self._evaluator and config.validation:
            totals = self._evaluator.program.totals(epochs)
            self._append(totals, config.validation.rows, history.val_loss, history.val_accuracy)
        check_finite(status)
        position = int(status["position"])
        metrics = {name: values[-1] for name, values in vars(history).items() if values}
        if position and (network.loss._is_mean or not metrics):
            metrics["loss"] = loss_of(status, network)
        if position and self._classifies:
            metrics["accuracy"] = accuracy_of(status, network, position)
        self._bar.show(finished * config.examples.rows + position, metrics)

    def _append(self, totals: Any, rows: int, losses: list[float], accuracies: list[float]) -> None:
        losses += [loss_of(entry, self._network) for entry in totals]
        if self._classifies:
            accuracies += [accuracy_of(entry, self._network, rows) for entry in totals]


class NotFiniteError(Exception):
    """What a step raises, for `divergence.FailedStep` to make a `DivergenceError` of."""

    def __init__(self, cause: str, is_counted: bool) -> None:
        super().__init__(cause)
        self.is_counted = is_counted  # whether the counters has moved past that step


def check_finite(status: Any) -> None:
    if status["overflowed"]:
        raise NotFiniteError("a weight's update overflowed", is_counted=True)
    if status["diverged"]:
        raise divergence("the loss became NaN or infinite")


def divergence(cause: str) -> NotFiniteError:
    return NotFiniteError(cause, is_counted=False)
