"""What `fit` does round the loop: callbacks, `Plateau`, early stopping and checkpoints."""

import math
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from hotloop import optim
from hotloop._errors import DivergenceError, InputError
from hotloop._files import PathLike
from hotloop._graph import random
from hotloop._model import training
from hotloop._model.checkpoint import Checkpoint
from hotloop._model.divergence import FailedStep, batch_on_host
from hotloop._model.overwriting import FileStatus
from hotloop._model.training import FitConfig, History, NotFiniteError, TrainState

if TYPE_CHECKING:
    from hotloop._model.model import Model

Callback = Callable[["Model", History], bool | None]


def checked_callbacks(callbacks: Iterable[Callback]) -> list[Callback]:
    checked = list(callbacks) if isinstance(callbacks, Iterable) else None
    if checked is None or not all(map(callable, checked)):
        raise InputError("callbacks must be a list of functions that take (model, history)")
    return checked


def _asks_to_stop(answer: object) -> bool:
    """Only a boolean does, of any array library: a callback may well end in file.write(...)."""
    if "bool" not in str(getattr(answer, "dtype", "")).lower():
        return answer is True
    if math.prod(shape := tuple(getattr(answer, "shape", ()))) != 1:
        raise InputError(f"a callback returned booleans of shape {shape}; return one, or None")
    return bool(answer)


class Fitting:
    """One call of `fit`."""

    def __init__(
        self,
        model: "Model",
        config: FitConfig,
        callbacks: list[Callback],
        checkpoint: PathLike | None,
        resume: bool,
    ) -> None:
        self._model, self._config, self._callbacks = model, config, callbacks
        self._is_interrupted = False
        self._train_state = TrainState(first_step=model._engine.state.counters()["step"])
        self._checkpoint = None
        if checkpoint is not None:
            self._checkpoint = Checkpoint(
                checkpoint, config, model._engine.state, model._snapshot, model._encoder, resume
            )
            if resume and (stored := self._checkpoint.read()):
                model._take_up(stored[0])
                self._train_state = stored[1]
                self._config = replace(config, patience=self._checkpoint.patience)
            else:
                self._checkpoint.write(self._train_state)
        has_best = self._train_state.best_parameters is not None
        # Counted from 1, so that 0 is none.
        self._best_epoch = has_best * (
            len(self._train_state.history.loss) - self._train_state.stale_epochs
        )

    def run(self, show_progress: bool) -> History:
        model, config, train_state = self._model, self._config, self._train_state
        is_plateau = isinstance(model.optimizer.lr, optim.Plateau)
        needs_python = self._callbacks or is_plateau or config.patience
        hooks = training.Hooks(
            model._settings, self._after_epoch if needs_python else None, self._is_due, self._pause
        )
        model._stepper.forget()
        # The counters's count of shuffled epochs when the run began.
        first_epoch = model._engine.state.counters()["epoch"] - len(train_state.history.loss)
        with self._deferring_interrupts() if self._checkpoint else nullcontext():
            try:
                model._fit_steps = range(
                    train_state.first_step, train_state.first_step + config.steps
                )
                if not self._has_lost_patience():
                    training.fit(
                        model._engine, config, model._update, hooks, train_state, show_progress
                    )
                if (
                    self._checkpoint and train_state.steps <= config.steps
                ):  # else it is a longer run's
                    self._checkpoint.finish(train_state)
            except NotFiniteError as fault:
                if self._checkpoint and train_state.best_parameters is not None:
                    self._checkpoint.try_to_write(train_state, FileStatus.DIVERGED)
                raise self._divergence(model._failed_step(fault), first_epoch) from None
            finally:
                model._fit_steps = None
                self._restore_best()
        if self._is_interrupted:
            raise KeyboardInterrupt
        return train_state.history

    def _divergence(self, failed: FailedStep, first_epoch: int) -> DivergenceError:
        config, engine, history = self._config, self._model._engine, self._train_state.history
        epoch, batch = divmod(
            failed.number - 1 - self._train_state.first_step, config.steps_per_epoch
        )
        first = batch * config.batch_size
        rows = np.arange(first, min(first + config.batch_size, config.examples.rows))
        if config.shuffle:
            rows = random.shuffled(rows, config.examples.rows, engine.seed, first_epoch + epoch)
        draws = failed.learned.counters["draws"] - failed.fault.is_counted
        examples = batch_on_host(config.examples, rows, engine.backend)
        place = failed.replay(examples, draws, config.augment)
        return failed.error(place, history, epoch + 1, self._best_epoch)

    def _restore_best(self) -> None:
        if (best := self._train_state.best_parameters) is not None:
            engine = self._model._engine
            engine.backend.upload(engine.storage.parameters, best)

    def _has_lost_patience(self) -> bool:
        return self._train_state.stale_epochs >= (self._config.patience or math.inf)

    def _after_epoch(self, history: History) -> bool:
        model, train_state, watched = (
            self._model,
            self._train_state,
            history.val_loss or history.loss,
        )
        if isinstance(schedule := model.optimizer.lr, optim.Plateau):
            model._schedule_state = schedule._observe(model._schedule_state, watched[-1])
        if self._config.patience:
            best = watched[self._best_epoch - 1] if self._best_epoch else math.inf
            train_state.stale_epochs += 1
            if watched[-1] < best:
                engine = model._engine
                train_state.best_parameters = engine.backend.download(engine.storage.parameters)
                train_state.stale_epochs, self._best_epoch = 0, len(watched)
        try:
            with model._lock.released():  # a callback may wait for a thread that predicts
                answers = [callback(model, history) for callback in self._callbacks]
        finally:
            model._stepper.forget()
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
