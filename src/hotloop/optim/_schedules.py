"""Learning rates. A schedule is a `Curve` of run-time values, so a new one compiles nothing."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self, final

import numpy as np
from numpy.typing import NDArray

from hotloop import _checks as checks
from hotloop import _hints as hints
from hotloop._errors import InputError
from hotloop._final import Final
from hotloop._graph.expr import Expr, cos, where
from hotloop._mistakes import first_parameter
from hotloop._terminal import warn

_SAMPLES = 1024
# A longer run keeps each of a function's rates for some steps.
_MOST_RATES = 2**20


class Curve(NamedTuple):
    """From step `origin`: a linear rise over `warmup` steps, then a fall to zero over `decay`."""

    peak: float
    origin: float = 0
    warmup: float = 0
    decay: float = math.inf
    is_straight: float = False  # or else it is half a cosine


def rate(
    step: Expr, peak: Expr, origin: Expr, warmup: Expr, decay: Expr, is_straight: Expr
) -> Expr:
    """The rate on a `Curve` after `step` updates."""
    elapsed = step - origin
    progress = (elapsed - warmup) / decay
    falling = where(is_straight, 1 - progress, 0.5 + 0.5 * cos(math.pi * progress))
    return peak * where(elapsed < warmup, (elapsed + 1) / warmup, where(progress < 1, falling, 0))


@dataclass(frozen=True)
class ScheduleState:
    """The step at which a schedule was set, and what `Plateau` has seen. It is the model's."""

    origin: int = 0
    best: float | None = None
    stale_epochs: int = 0
    reductions: int = 0


@dataclass(frozen=True)
class Schedule(Final, ABC):
    """The base of the schedules, for annotations and `isinstance`.

    A schedule is an optimizer's `lr`. An instance of your own subclass is an `InputError`: pass a
    function of the run's progress instead.
    """

    @abstractmethod
    def _curve(self, fit_steps: range | None, state: ScheduleState) -> Curve:
        """`fit_steps` holds the model's step numbers in the running `fit`, if there is one."""

    @property
    @abstractmethod
    def _peak(self) -> float: ...

    @abstractmethod
    def _with_peak(self, peak: float) -> "Schedule": ...


# A function takes the run's progress, from 0 to 1.
Rate = float | Schedule | Callable[[float], float]


def checked_rate(lr: Any) -> float | Schedule:
    if isinstance(lr, Schedule):
        return lr
    if callable(lr) and not isinstance(lr, type):
        if (name := first_parameter(lr)) in ("epoch", "step"):  # as other libraries would pass
            warn(f"the function given as lr takes {name!r}, but gets none. {hints.PROGRESS}")
        return Sampled(tuple(_rates_of(lr, np.arange(_SAMPLES) / _SAMPLES).tolist()), function=lr)
    if not isinstance(lr, float) and _may_be_parameters(lr):
        raise InputError(
            f"lr must be a finite number, not a {type(lr).__name__}. {hints.NO_PARAMETERS}"
        )
    return checks.number("lr", lr, low=0)


def _may_be_parameters(lr: Any) -> bool:
    """PyTorch's optimizers take those first. A list of numbers is meant as rates."""
    if isinstance(lr, list):
        return not any(isinstance(each, int | float) for each in lr)
    return isinstance(lr, Iterator | Mapping)


def curve_of(lr: Rate, fit_steps: range | None, state: ScheduleState) -> Curve:
    return lr._curve(fit_steps, state) if isinstance(lr, Schedule) else Curve(peak_of(lr))


def peak_of(lr: Rate) -> float:
    return lr._peak if isinstance(lr, Schedule) else checks.number("lr", lr)


def with_peak(lr: Rate, peak: float) -> float | Schedule:
    return lr._with_peak(peak) if isinstance(lr, Schedule) else peak


@dataclass(frozen=True)
class Decay(Schedule):
    """A linear rise to `peak` over `warmup` steps, and then a fall to zero."""

    peak: float

    _is_straight: ClassVar[bool]

    def _check_options(self, steps: int | None, warmup: int) -> None:
        name = type(self).__name__
        warmup = checks.integer(f"{name}'s warmup", warmup, low=0)
        checks.assign(self, peak=checks.number(f"{name}'s peak", self.peak, low=0), warmup=warmup)
        if steps is not None:
            steps = checks.integer(f"{name}'s steps", steps, low=warmup + 1, high=2**53)
            checks.assign(self, steps=steps)

    def _curve(self, fit_steps: range | None, state: ScheduleState) -> Curve:
        length, warmup, name = vars(self)["steps"], vars(self)["warmup"], type(self).__name__
        steps = fit_steps if length is None else range(state.origin, state.origin + length)
        if steps is None:
            raise InputError(
                f"outside fit, a {name} schedule needs its length: "
                f"use optim.{name}(peak, steps=...), or pass lr= to this call"
            )
        return Curve(self.peak, steps.start, warmup, max(len(steps) - warmup, 1), self._is_straight)

    @property
    def _peak(self) -> float:
        return self.peak

    def _with_peak(self, peak: float) -> Schedule:
        return replace(self, peak=peak)


@final
@dataclass(frozen=True)
class Cosine(Decay):
    """A learning rate that rises linearly, and then falls to zero along half a cosine.

    Args:
        peak: The highest rate.
        steps: The updates that it spans from when the model gets it, warm-up included. It stays at
            zero afterwards. By default it spans each `fit` call, so outside `fit` it needs them.
        warmup: The steps of the rise.
    """

    steps: int | None = None
    warmup: int = 0

    _is_straight = False

    def __post_init__(self) -> None:
        self._check_options(self.steps, self.warmup)


@final
@dataclass(frozen=True)
class Linear(Decay):
    """A learning rate that rises linearly, and then falls to zero in a straight line.

    Args:
        peak: The highest rate.
        warmup: The steps of the rise. Unlike in `Cosine`, it is the second argument.
        steps: As for `Cosine`.
    """

    warmup: int = 0
    _: KW_ONLY
    steps: int | None = None

    _is_straight = True

    def __post_init__(self) -> None:
        self._check_options(self.steps, self.warmup)


@final
@dataclass(frozen=True)
class Sampled(Schedule):
    """A function of a run's progress, times `scale`. The host calls it for each step.

    A file or a pickle cannot hold it. Those keep `rates`, at even distances, to interpolate.
    """

    rates: tuple[float, ...] = field(repr=False)
    scale: float = 1.0
    function: Callable[[float], float] | None = field(default=None, compare=False)
    # The last one by its steps, since a run asks again after each callback.
    tables: dict[int, NDArray[Any]] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        rates, scale = (
            checks.vector("a rate", self.rates, low=0),
            checks.number("lr", self.scale, 0),
        )
        checks.assign(self, rates=rates, scale=scale)

    def __call__(self, progress: float) -> float:
        return self.scale * float(self._rates_at(np.array([progress]))[0])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"function": None, "tables": {}}

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def _rates_at(self, progress: NDArray[Any]) -> NDArray[Any]:
        if self.function:
            return _rates_of(self.function, progress)
        return np.asarray(np.interp(progress * len(self.rates), range(len(self.rates)), self.rates))

    def _table(self, steps: int) -> NDArray[Any]:
        """Without the scale, for every 2 ** `table_shift(steps)` steps."""
        if (table := self.tables.get(steps)) is None:
            table = self._rates_at(
                np.arange(0, max(1, steps), 1 << table_shift(steps)) / max(1, steps)
            )
            self.tables.clear()
            self.tables[steps] = table
        return table

    def _curve(self, fit_steps: range | None, state: ScheduleState) -> Curve:
        if fit_steps is None:
            raise InputError(
                "outside fit, a run has no progress to compute lr of; pass lr= to this call"
            )
        return Curve(self.scale)

    @property
    def _peak(self) -> float:
        return self.scale * max(self.rates)

    def _with_peak(self, peak: float) -> Schedule:
        return replace(self, scale=peak / (max(self.rates) or 1))


def table_shift(steps: int) -> int:
    return (max(0, steps - 1) // _MOST_RATES).bit_length()


def _rates_of(function: Callable[[float], Any], progress: NDArray[Any]) -> NDArray[Any]:
    rates = np.empty(len(progress))
    for index, each in enumerate(progress.tolist()):
        try:
            rates[index] = function(each)
        except Exception as error:
            raise InputError(
                f"the function given as lr fails at progress {each:g}: {error!r}"
            ) from error
    if not (is_valid := (rates >= 0) & (rates < math.inf)).all():
        at = is_valid.argmin()
        raise InputError(
            f"the function given as lr gives {rates[at]:g} at progress {progress[at]:g}, "
            "but a rate is finite and at least 0"
        )
    return rates


@final
@dataclass(frozen=True)
class Plateau(Schedule):
    """A learning rate that shrinks when the loss stops falling, as by `ReduceLROnPlateau`.

    It watches the validation loss, or without one the training loss.

    Args:
        start: The first rate.
        factor: What each reduction multiplies the rate by.
        patience: It reduces the rate after more than so many epochs without a better loss.
        threshold: A better loss is lower than the best by this fraction of it.
        min_lr: The lowest rate.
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

    @property
    def _peak(self) -> float:
        return self.start

    def _with_peak(self, peak: float) -> Schedule:
        return replace(self, start=peak, min_lr=min(self.min_lr, peak))

    def _observe(self, state: ScheduleState, loss: float) -> ScheduleState:
        best = math.inf if state.best is None else state.best
        if loss < best * (1 - self.threshold):
            return replace(state, best=loss, stale_epochs=0)
        if state.stale_epochs < self.patience:
            return replace(state, stale_epochs=state.stale_epochs + 1)
        return replace(state, stale_epochs=0, reductions=state.reductions + 1)
