"""Learning rates. Every schedule is a `Curve` of run-time values, so a new one compiles nothing."""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple, final

from hotloop import _checks as checks
from hotloop._errors import InputError
from hotloop._final import Final
from hotloop._graph.formula import Expr, cos, where


class Curve(NamedTuple):
    """From step `origin`: a linear rise over `warmup` steps, then half a cosine over `decay`."""

    peak: float
    origin: float = 0
    warmup: float = 0
    decay: float = math.inf


def rate(step: Expr, peak: Expr, origin: Expr, warmup: Expr, decay: Expr) -> Expr:
    """The rate on a `Curve` after `step` updates."""
    elapsed = step - origin
    progress = (elapsed - warmup) / decay
    falling = where(progress < 1, 0.5 + 0.5 * cos(math.pi * progress), 0)
    return peak * where(elapsed < warmup, (elapsed + 1) / warmup, falling)


@dataclass(frozen=True)
class ScheduleState:
    """The step at which a schedule was set, and what `Plateau` has seen. It is the model's."""

    origin: int = 0
    best: float | None = None
    stale_epochs: int = 0
    reductions: int = 0


@dataclass(frozen=True)
class Schedule(Final, ABC):
    """The base of the schedules, for annotations and `isinstance`; not for subclassing."""

    @abstractmethod
    def _curve(self, fit_steps: range | None, state: ScheduleState) -> Curve:
        """`fit_steps` holds the model's step numbers in the running `fit`, if there is one."""

    @abstractmethod
    def _with_peak(self, peak: float) -> "Schedule": ...


def curve_of(lr: float | Schedule, fit_steps: range | None, state: ScheduleState) -> Curve:
    return lr._curve(fit_steps, state) if isinstance(lr, Schedule) else Curve(lr)


@final
@dataclass(frozen=True)
class Cosine(Schedule):
    """A linear rise to `peak` over `warmup` steps, then half a cosine down to zero.

    It spans each `fit` call. Given `steps`, it spans that many updates from when the model gets
    it, warm-up included, and stays at zero afterwards.
    """

    peak: float
    steps: int | None = None
    warmup: int = 0

    def __post_init__(self) -> None:
        warmup = checks.integer("Cosine's warmup", self.warmup, low=0)
        checks.assign(self, peak=checks.number("Cosine's peak", self.peak, low=0), warmup=warmup)
        if self.steps is not None:
            steps = checks.integer("Cosine's steps", self.steps, low=warmup + 1, high=2**53)
            checks.assign(self, steps=steps)

    def _curve(self, fit_steps: range | None, state: ScheduleState) -> Curve:
        steps = fit_steps if self.steps is None else range(state.origin, state.origin + self.steps)
        if steps is None:
            raise InputError(
                "outside fit, a Cosine schedule needs its length: "
                "use optim.Cosine(peak, steps=...), or pass lr= to this call"
            )
        return Curve(self.peak, steps.start, self.warmup, max(len(steps) - self.warmup, 1))

    def _with_peak(self, peak: float) -> Schedule:
        return replace(self, peak=peak)


@final
@dataclass(frozen=True)
class Plateau(Schedule):
    """Multiplies the rate by `factor` after more than `patience` epochs without a better loss.

    It watches the validation loss, or else the training loss. Better means lower by the relative
    `threshold`, as in PyTorch's ReduceLROnPlateau.
    """

    start: float
    factor: float = 0.1
    _: KW_ONLY
    patience: int = 10
    threshold: float = 1e-4
    min_lr: float = 0.0

    def __post_init__(self) -> None:
        start = checks.number("Plateau's start", self.start, low=0)
        checks.assign(
            self,
            start=start,
            factor=checks.fraction("Plateau's factor", self.factor),
            patience=checks.integer("Plateau's patience", self.patience, low=0),
            threshold=checks.fraction("Plateau's threshold", self.threshold),
            min_lr=checks.number("Plateau's min_lr", self.min_lr, 0, start),
        )

    def _curve(self, fit_steps: range | None, state: ScheduleState) -> Curve:
        return Curve(max(self.start * self.factor**state.reductions, self.min_lr))

    def _with_peak(self, peak: float) -> Schedule:
        return replace(self, start=peak, min_lr=min(self.min_lr, peak))

    def _observe(self, state: ScheduleState, loss: float) -> ScheduleState:
        best = math.inf if state.best is None else state.best
        if loss < best * (1 - self.threshold):
            return replace(state, best=loss, stale_epochs=0)
        if state.stale_epochs < self.patience:
            return replace(state, stale_epochs=state.stale_epochs + 1)
        return replace(state, stale_epochs=0, reductions=state.reductions + 1)
