"""What happens round the loop: callbacks, `Plateau`, early stopping, averages and checkpoints."""

import copy
import math
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import numpy as np

from hotloop import optim
from hotloop._errors import DivergenceError, InputError
from hotloop._graph import random
from hotloop._model import training
from hotloop._model.augmentation import augmented_sources
from hotloop._model.checkpoint import Checkpoint
from hotloop._model.divergence import FailedStep, NotFiniteError, batch_on_host
from hotloop._model.examples import Data
from hotloop._model.half_range import warn_of_skipped_steps
from hotloop._model.inference import evaluating
from hotloop._model.learner import Learner, observed
from hotloop._model.overwriting import FileStatus
from hotloop._model.progress import announce_resumption
from hotloop._model.scores import History, record, series_of
from hotloop._model.streaming import keep_mirrors
from hotloop._model.training import FitConfig, TrainState
from hotloop._terminal import warn
from hotloop.optim._update import Average, forget_rates

# Above this, the first step's weights are too much of a moving average.
_MOST_OF_FIRST_WEIGHTS = 0.05


def _asks_to_stop(answer: object) -> bool:
    """Only a boolean does, of any array library: a callback may well end in file.write(...)."""
    if "bool" not in str(getattr(answer, "dtype", "")).lower():
        return answer is True
    if math.prod(shape := tuple(getattr(answer, "shape", ()))) != 1:
        raise InputError(f"a callback returned booleans of shape {shape}; return one, or None")
    return bool(answer)


def warn_of_short_average(average: float | None, steps: int) -> None:
    if average and steps and (first := average ** (steps - 1)) > _MOST_OF_FIRST_WEIGHTS:
        warn(
            f"after {steps:,} steps, the weights of the first are still {first:.0%} of the "
            "average; lower average, or train for longer"
        )


class Fitting:
    """One run. `call_back` calls any callbacks of the user's, and gives their answers."""

    def __init__(
        self,
        learner: Learner,
        config: FitConfig,
        call_back: Callable[[History], list[object]] | None,
        checkpoint: Checkpoint | None,
        resume: bool,
    ) -> None:
        self._learner, self._config, self._call_back = learner, config, call_back
        self._checkpoint, self._is_interrupted = checkpoint, False
        forget_rates(learner.optimizer)
        self._train_state = TrainState(first_step=learner.step)
        averages = learner.engine.state.weights() if config.average is not None else {}
        stored = checkpoint.read() if checkpoint and resume else None
        self._is_resumed = stored is not None
        if checkpoint and stored:
            learner.take_up(stored.snapshot)
            self._train_state, averages = stored.train_state, stored.averages
            self._config = replace(config, patience=checkpoint.patience)
        if config.average is not None:
            learner.engine.state.set_averages(averages)
        if checkpoint and not stored:
            checkpoint.write(self._train_state)
        has_best = self._train_state.best_parameters is not None
        # Counted from 1, so that 0 is none.
        self._best_epoch = has_best * (
            len(self._train_state.history.loss) - self._train_state.stale_epochs
        )

    def run(self, show_progress: bool) -> History:
        learner, config, train_state = self._learner, self._config, self._train_state
        if self._is_resumed and show_progress and train_state.steps < config.steps:
            announce_resumption(train_state.steps, config.steps, "steps")
        has_plateau = any(isinstance(m.lr, optim.Plateau) for _, m in learner.optimizer._groups)
        needs_python = self._call_back or has_plateau or config.patience
        hooks = training.Hooks(
            self._after_epoch if needs_python else None, self._is_due, self._pause
        )
        # The model's count of shuffled epochs when the run began.
        first_counters = learner.engine.state.counters()
        first_epoch = first_counters["epoch"] - len(train_state.history.loss)
        with self._deferring_interrupts() if self._checkpoint else nullcontext():
            try:
                learner.fit_steps = range(
                    train_state.first_step, train_state.first_step + config.steps
                )
                if config.average is not None:
                    learner.average = Average(config.average, train_state.first_step)
                if not self._has_lost_patience():
                    training.train(learner, config, hooks, train_state, show_progress)
                if (
                    self._checkpoint and train_state.steps <= config.steps
                ):  # else it is a longer run's
                    self._checkpoint.finish(train_state)
            except NotFiniteError as fault:
                if self._checkpoint and train_state.best_parameters is not None:
                    self._checkpoint.try_to_write(train_state, FileStatus.DIVERGED)
                raise self._divergence(fault, first_epoch) from None
            finally:
                self._leave_final_weights()
                learner.fit_steps = learner.average = None
        if self._is_interrupted:
            raise KeyboardInterrupt
        self._warn_of_surprises()
        if learner.engine.backend.scales_loss:
            warn_of_skipped_steps(first_counters, learner.engine.state.counters())
        if train_state.steps % config.steps_per_epoch:
            return self._end_inside_epoch()
        return train_state.history

    def _end_inside_epoch(self) -> History:
        """It counts as a whole one, but not in a checkpoint, from which a longer run can go on."""
        config, train_state, engine = self._config, self._train_state, self._learner.engine
        steps = train_state.steps % config.steps_per_epoch
        if config.shuffle:  # or the next call would begin with the same batches
            counters = engine.backend.download(engine.storage.counters)
            counters["epoch"] += 1
            engine.backend.upload(engine.storage.counters, counters)
        history, readout = (
            copy.deepcopy(train_state.history),
            self._learner.gradients(config.objective, config.variant).readout,
        )
        record(
            history,
            readout.scores(train_state.totals, steps * config.batch_size, config.batch_size),
        )
        if config.validation:
            with evaluating(engine, config.validation, "validate") as evaluator:
                evaluator.queue_pass()
                record(history, evaluator.scores(range(1))[0], is_validation=True)
        return history

    def _warn_of_surprises(self) -> None:
        config, train_state = self._config, self._train_state
        warn_of_short_average(config.average, train_state.steps)
        losses = train_state.history.val_loss or train_state.history.loss
        may_be_reversed = config.monitor not in ("loss", "accuracy") and self._best_epoch == 1
        if may_be_reversed and len(losses) > 2 and losses[-1] < losses[0]:
            warn(
                f"the first epoch had the best {config.monitor} and was kept, though the loss "
                f"fell; if {'lower' if config.maximize else 'higher'} is better, "
                f"pass maximize={not config.maximize}"
            )

    def _divergence(self, fault: NotFiniteError, first_epoch: int) -> DivergenceError:
        learner, config, train_state = self._learner, self._config, self._train_state
        updating = learner.updating(learner.gradients(config.objective, config.variant).parameters)
        failed = FailedStep.of(fault, learner, updating, learner.settings(updating))
        epoch, batch = divmod(failed.number - 1 - train_state.first_step, config.steps_per_epoch)
        first = batch * config.batch_size
        rows = np.arange(first, min(first + config.batch_size, config.examples.rows))
        if config.shuffle:
            rows = random.shuffled(
                rows, config.examples.rows, learner.engine.seed, first_epoch + epoch
            )
        examples = batch_on_host(config.examples, rows, learner.engine.backend)
        if "alternating_flip" in config.augment:
            for name in augmented_sources(config.objective):
                width = config.objective.shapes[name][-1]
                keep_mirrors(examples.arrays[name], width, rows, learner.engine.seed)
        place = failed.replay(Data(config.objective, examples), config.variant_of(examples))
        return failed.error(place, train_state.history, epoch + 1, self._best_epoch)

    def _leave_final_weights(self) -> None:
        learner, final = self._learner, self._train_state.best_parameters
        if final is None and learner.average:
            final = training.averaged_parameters(learner)
        if final is not None:
            learner.engine.backend.upload(learner.engine.storage.parameters, final)

    def _has_lost_patience(self) -> bool:
        return self._train_state.stale_epochs >= (self._config.patience or math.inf)

    def _after_epoch(self) -> bool:
        learner, config, train_state = self._learner, self._config, self._train_state
        history = train_state.history
        loss = (history.val_loss or history.loss)[-1]
        learner.schedule_states = observed(learner.optimizer, learner.schedule_states, loss)
        if config.patience:
            series = series_of(history)
            sign, watched = (
                -1 if config.maximize else 1,
                series.get(f"val_{config.monitor}") or series[config.monitor],
            )
            best = sign * watched[self._best_epoch - 1] if self._best_epoch else math.inf
            train_state.stale_epochs += 1
            if sign * watched[-1] < best:
                with training.validated_weights(learner):
                    train_state.best_parameters = learner.engine.backend.download(
                        learner.engine.storage.parameters
                    )
                train_state.stale_epochs, self._best_epoch = 0, len(watched)
        answers = self._call_back(history) if self._call_back else []
        return any(map(_asks_to_stop, answers)) or self._has_lost_patience()

    def _is_due(self) -> bool:
        return self._checkpoint is not None and (self._is_interrupted or self._checkpoint.is_due)

    def _pause(self) -> None:
        assert self._checkpoint is not None
        self._checkpoint.try_to_write(self._train_state)
        if self._is_interrupted:
            raise KeyboardInterrupt

    @contextmanager
    def _deferring_interrupts(self) -> Iterator[None]:
        """Ctrl-C waits for a moment at which the run can be stored. A second one does not."""

        def note(*_: object) -> None:
            self._is_interrupted = True
            signal.signal(signal.SIGINT, signal.default_int_handler)

        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
