"""The loop round a program that runs many steps, and many epochs, by itself."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hotloop._backends.interface import Feed, Program, Settings
from hotloop._backends.memory import Buffer
from hotloop._backends.records import HISTORY_LENGTH
from hotloop._graph.random import Levels
from hotloop._model.arrays import Array, Examples
from hotloop._model.augmentation import augmented_sources
from hotloop._model.divergence import check_finite
from hotloop._model.engine import bound
from hotloop._model.examples import Data
from hotloop._model.half_range import check_validation
from hotloop._model.inference import Evaluator, evaluating
from hotloop._model.learner import Learner
from hotloop._model.objective import Objective
from hotloop._model.pacing import Pacer
from hotloop._model.progress import ProgressBar
from hotloop._model.scores import History, Readout, record, series_of
from hotloop._model.steps import Variant

# The patience of a run that keeps its best epoch, and never stops early.
ENDLESS_PATIENCE = 2**31 - 1
# Of an objective without data.
STEPS_PER_EPOCH = 100


@dataclass(frozen=True)
class FitConfig:
    """What one call of `fit` or `minimize` is to do, or one member of a sweep."""

    objective: Objective
    examples: Examples
    validation: Data | None
    steps: int
    batch_size: int  # at most the rows
    shuffle: bool
    augment: tuple[str, ...] = ()
    patience: int | None = None
    monitor: str = "loss"
    maximize: bool = False
    average: float | None = None
    levels: Mapping[str, Levels] = field(default_factory=dict)  # for brightness and contrast

    def variant_of(self, examples: Examples) -> Variant:
        """Of its examples, or of some of their rows."""
        variant, augmented = (
            examples.variant,
            augmented_sources(self.objective) if self.augment else (),
        )
        sources = (
            s._replace(augment=self.augment, levels=self.levels.get(s.name, ()))
            if s.name in augmented
            else s
            for s in variant.sources
        )
        return variant._replace(sources=tuple(sources))

    @property
    def variant(self) -> Variant:
        return self.variant_of(self.examples)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.examples.rows / self.batch_size)

    @property
    def epochs(self) -> int:
        """With the last, if the run ends inside it."""
        return math.ceil(self.steps / self.steps_per_epoch)

    def feed(self, sources: Mapping[str, Buffer], seed: int, settings: Settings) -> Feed:
        """`sources` holds the examples on the device."""
        return Feed(sources, self.examples.rows, self.batch_size, seed, self.shuffle, settings)


def steps_for(epochs: int, rows: int, batch_size: int) -> int:
    return epochs * math.ceil(rows / batch_size)


@dataclass
class TrainState:
    """How far a run has come. With the model, it is all that the rest of the run depends on."""

    first_step: int  # the model's, when the run began
    steps: int = 0
    totals: tuple[float, ...] = ()  # of the unfinished epoch
    history: History = field(default_factory=History)
    stale_epochs: int = 0  # since the best one, which is kept only with patience
    best_parameters: Array | None = None  # in the device's layout, so that keeping them is one copy


class Hooks(NamedTuple):
    after_epoch: Callable[[], bool] | None  # may change the learner; returns True to stop
    wants_pause: Callable[[], bool]
    pause: Callable[[], None]  # between two steps, with the `TrainState` up to date


def averaged_parameters(learner: Learner) -> Array:
    """As the storage would hold the weights' averages. Running statistics are the present ones."""
    state = learner.engine.state
    flat = state.backend.download(state.storage.parameters)
    averaged = [each for each in learner.network.trained if each.name not in learner.frozen]
    state.storage.layout.pack(state.averages(averaged), flat, averaged)
    return flat


@contextmanager
def _using_averages(learner: Learner) -> Iterator[None]:
    backend, parameters = learner.engine.backend, learner.engine.storage.parameters
    present = backend.download(parameters)
    backend.upload(parameters, averaged_parameters(learner))
    try:
        yield
    finally:
        backend.synchronize()
        backend.upload(parameters, present)


def validated_weights(learner: Learner) -> AbstractContextManager[None]:
    """Meanwhile, the model has the weights that the run would end with."""
    return _using_averages(learner) if learner.average else nullcontext()


def train(
    learner: Learner, config: FitConfig, hooks: Hooks, train_state: TrainState, show_progress: bool
) -> None:
    """Train from where `train_state` is, and advance it."""
    with ProgressBar(config.epochs, config.examples.rows, show_progress) as bar:
        while _train_with_one_program(learner, config, hooks, train_state, bar):
            pass


def _train_with_one_program(
    learner: Learner, config: FitConfig, hooks: Hooks, train_state: TrainState, bar: ProgressBar
) -> bool:
    """Returns True if a callback has made the rest need another, as by freezing a weight."""
    engine, epoch_steps, variant = learner.engine, config.steps_per_epoch, config.variant
    step_for = config.objective, variant, config.batch_size
    compiled, updating = learner.compiled_loop(*step_for)
    program, sources = engine.supply(compiled, config.examples)
    feed = config.feed(sources, engine.seed, learner.settings(updating))
    position = train_state.steps % epoch_steps * config.batch_size
    with ExitStack() as stack:
        evaluator = None
        if config.validation:
            evaluator = stack.enter_context(evaluating(engine, config.validation, "validate"))
        stack.enter_context(
            bound(program, replace(feed, position=position, totals=train_state.totals))
        )
        log = _Log(config, compiled.step.readout, program, evaluator, bar, train_state)
        pacer, frozen = Pacer(program), learner.frozen
        while train_state.steps < config.steps:
            # The device records only so many epochs, and runs them without Python where it can.
            last_step = min(
                config.steps, (len(train_state.history.loss) + HISTORY_LENGTH) * epoch_steps
            )
            epoch_end = (train_state.steps // epoch_steps + 1) * epoch_steps
            next_stop = min(epoch_end, last_step) if evaluator or hooks.after_epoch else last_step
            train_state.steps += pacer.run_some(next_stop - train_state.steps)
            epoch_ended = train_state.steps % epoch_steps == 0
            if epoch_ended and evaluator:
                with validated_weights(learner):
                    evaluator.queue_pass()
            pauses, calls_back = hooks.wants_pause(), epoch_ended and hooks.after_epoch
            if pacer.has_waited or train_state.steps == last_step or pauses or calls_back:
                log.catch_up()
            if epoch_ended and hooks.after_epoch:
                if hooks.after_epoch():
                    break
                if (
                    learner.frozen != frozen
                    or learner.updating(learner.gradients(*step_for[:2]).parameters) != updating
                ):
                    return train_state.steps < config.steps
                program.bind(replace(feed, settings=learner.settings(updating)))
                log.restart()
            if pauses:
                hooks.pause()
    return False


class _Log:
    """Moves what the device has recorded into the train state and the progress bar."""

    def __init__(
        self,
        config: FitConfig,
        readout: Readout,
        program: Program,
        evaluator: Evaluator | None,
        bar: ProgressBar,
        train_state: TrainState,
    ) -> None:
        self._config, self._readout, self._program = config, readout, program
        self._evaluator, self._bar, self._train_state = evaluator, bar, train_state
        self._passes_read = 0
        self._epochs_read = 0

    def restart(self) -> None:
        """The training program has been bound again, so it counts its passes from zero."""
        self._passes_read = 0

    def catch_up(self) -> None:
        status, history = self._program.status(), self._train_state.history
        rows, batch_size = self._config.examples.rows, self._config.batch_size
        passes = range(self._passes_read, int(status["passes"]))
        epochs = range(self._epochs_read, self._epochs_read + len(passes))
        self._train_state.totals = tuple(status["totals"][: self._program.total_count].tolist())
        self._passes_read, self._epochs_read = passes.stop, epochs.stop
        for totals in self._program.totals(passes) if passes else ():
            record(history, self._readout.scores(totals, rows, batch_size))
        for scores in self._evaluator.scores(epochs) if passes and self._evaluator else ():
            record(history, scores, is_validation=True)
        check_finite(status)
        check_validation(self._program.backend, history.val_loss[-1:])

        shown = {name: values[-1] for name, values in series_of(history).items() if values}
        if position := int(status["position"]):
            so_far = self._readout.scores(status["totals"], position, batch_size)
            shown |= {"loss": so_far.loss} if self._readout.is_mean or not shown else {}
            shown |= {} if so_far.accuracy is None else {"accuracy": so_far.accuracy}
        self._bar.show(len(history.loss) * rows + position, shown)
