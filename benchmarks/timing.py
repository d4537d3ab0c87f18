"""A step's time: the difference between a long and a short run, over the steps between."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.contender import Contender

_LEAST_DIFFERENCE_SECONDS = {"cpu": 0.3, "cuda": 0.1}
_WARM_UP_SECONDS = {"cpu": 0.7, "cuda": 0.01}
# A call's fixed cost, such as uploading the data, is noisy, so the difference has to dwarf it.
_FIXED_COSTS_A_DIFFERENCE = 10
_AMPLE_DIFFERENCE_SECONDS = 2.0
_SHORT_RUNS_A_DIFFERENCE = 6
_FASTEST_GROWTH = 16
# Memory limits the rows of an inference call, so many calls make up for their shortness.
INFERENCE_BATCHES = 4, 36
INFERENCE_CALLS = 15
_WHOLE_CALLS = 101


@dataclass(frozen=True)
class Lengths:
    """The repeats in the two runs, and the calls of each whose median counts."""

    short: int
    long: int
    calls: int = 1


def calibrate(seconds: Callable[[int], float], least_difference: float) -> Lengths:
    """Lengths for runs that take `seconds(repeats)`, whatever their fixed cost and their speed."""
    shortest = min(seconds(1), seconds(1))
    # No noise in a run's fixed cost is as large as the whole of it.
    measurable = max(shortest, least_difference / 4)
    extra = 1
    while True:
        difference = seconds(1 + extra) - shortest
        if difference >= measurable:  # or was it a hiccup?
            difference = min(difference, seconds(1 + extra) - shortest)
        if difference >= measurable:
            break
        growth = 1.25 * measurable / max(difference, 1e-9)
        extra = math.ceil(extra * min(growth, _FASTEST_GROWTH))
    repeat_seconds = difference / extra
    drowning = _FIXED_COSTS_A_DIFFERENCE * (shortest - repeat_seconds)
    wanted = max(least_difference, min(drowning, _AMPLE_DIFFERENCE_SECONDS))
    short = math.ceil(least_difference / _SHORT_RUNS_A_DIFFERENCE / repeat_seconds)
    return Lengths(short, short + math.ceil(wanted / repeat_seconds))


class Stopwatch:
    """Times one contender, which must have the machine to itself from the start."""

    def __init__(self, contender: Contender, device: str) -> None:
        self._contender = contender
        self._warm_up_seconds = _WARM_UP_SECONDS[device]
        self._steps_a_repeat = contender.facts().steps_a_repeat
        if contender.workload.task == "inference":
            self._lengths = Lengths(*INFERENCE_BATCHES, INFERENCE_CALLS)
        else:
            self._warm_up(1)
            self._lengths = calibrate(contender.seconds, _LEAST_DIFFERENCE_SECONDS[device])

    def step_seconds(self) -> float:
        lengths, seconds = self._lengths, self._contender.seconds
        self._warm_up(lengths.short)
        short, long = seconds(lengths.short, lengths.calls), seconds(lengths.long, lengths.calls)
        return (long - short) / ((lengths.long - lengths.short) * self._steps_a_repeat)

    def call_seconds(self) -> float:
        """One whole call on one batch, with its fixed cost."""
        return self._contender.seconds(1, _WHOLE_CALLS)

    def _warm_up(self, repeats: int) -> None:
        """The last contender's threads stop spinning, and idle cores come up to speed."""
        began = time.perf_counter()
        while time.perf_counter() - began < self._warm_up_seconds:
            self._contender.seconds(repeats)
