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
from hotloop._model.overwriting import Found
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
        course: FitConfig,
        callbacks: list[Callback],
        checkpoint: PathLike | None,
        resume: bool,
    ) -> None:
        self._model, self._course, self._callbacks = model, course, callbacks
        self._is_interrupted = False
        self._standing = TrainState(first_step=model._engine.state.counters()["step"])
        self._checkpoint = None
        if checkpoint is not None:
            self._checkpoint = Checkpoint(
                checkpoint, course, model._engine.state, model._snapshot, model._encoder, resume
            )
            if resume and (stored := self._checkpoint.read()):
                model._take_up(stored[0])
                self._standing = stored[1]
                self._course = replace(course, patience=self._checkpoint.patience)
            else:
                self._checkpoint.write(self._standing)
        has_best = self._standing.best_parameters is not None
        # Counted from 1, so that 0 is none.
        self._best_epoch = has_best * (
            len(self._standing.history.loss) - self._standing.stale_epochs
        )

    def run(self, show_progress: bool) -> History:
        model, course, standing = self._model, self._course, self._standing
        is_plateau = isinstance(model.optimizer.lr, optim.Plateau)
        needs_python = self._callbacks or is_plateau or course.patience
        hooks = training.Hooks(
            model._settings, self._after_epoch if needs_python else None, self._is_due, self._pause
        )
        model._stepper.forget()
        # The counters's count of shuffled epochs when the run began.
        first_epoch = model._engine.state.counters()["epoch"] - len(standing.history.loss)
        with self._deferring_interrupts() if self._checkpoint else nullcontext():
            try:
                model._fit_steps = range(standing.first_step, standing.first_step + course.steps)
                if not self._has_lost_patience():
                    training.fit(
                        model._engine, course, model._update, hooks, standing, show_progress
                    )
                if self._checkpoint and standing.steps <= course.steps:  # else it is a longer run's
                    self._checkpoint.finish(standing)
            except NotFiniteError as fault:
                if self._checkpoint and standing.best_parameters is not None:
                    self._checkpoint.try_to_write(standing, Found.DIVERGED)
                raise self._divergence(model._failed_step(fault), first_epoch) from None
            finally:
                model._fit_steps = None
                self._restore_best()
        if self._is_interrupted:
            raise KeyboardInterrupt
        return standing.history

    def _divergence(self, failed: FailedStep, first_epoch: int) -> DivergenceError:
        course, engine, history = self._course, self._model._engine, self._standing.history
        epoch, batch = divmod(failed.number - 1 - self._standing.first_step, course.steps_per_epoch)
        first = batch * course.batch_size
        rows = np.arange(first, min(first + course.batch_size, course.examples.rows))
        if course.shuffle:
            rows = random.shuffled(rows, course.examples.rows, engine.seed, first_epoch + epoch)
        draws = failed.learned.counters["draws"] - failed.fault.is_counted
        examples = batch_on_host(course.examples, rows, engine.backend)
        place = failed.replay(examples, draws, course.augment)
        return failed.error(place, history, epoch + 1, self._best_epoch)

    def _restore_best(self) -> None:
        if (best := self._standing.best_parameters) is not None:
            engine = self._model._engine
            engine.backend.upload(engine.storage.parameters, best)

    def _has_lost_patience(self) -> bool:
        return self._standing.stale_epochs >= (self._course.patience or math.inf)

    def _after_epoch(self, history: History) -> bool:
        model, standing, watched = self._model, self._standing, history.val_loss or history.loss
        if isinstance(schedule := model.optimizer.lr, optim.Plateau):
            model._schedule_state = schedule._observe(model._schedule_state, watched[-1])
        if self._course.patience:
            best = watched[self._best_epoch - 1] if self._best_epoch else math.inf
            standing.stale_epochs += 1
            if watched[-1] < best:
                engine = model._engine
                standing.best_parameters = engine.backend.download(engine.storage.parameters)
                standing.stale_epochs, self._best_epoch = 0, len(watched)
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
        self._checkpoint.try_to_write(self._standing)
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
