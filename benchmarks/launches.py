"""Where a training step's time goes on a GPU: what each launch adds to those before it.

Only the last launch moves on to the next batch, so its row also has the cost of reading a new one.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from unittest import mock

from benchmarks import with_hotloop
from benchmarks.runner import Runner
from benchmarks.workloads import Workload
from hotloop._backends.cuda.job import Launch
from hotloop._model.pacing import Pacer

_STAGE = "step"
_TIMED_SECONDS = 0.002
_ROUNDS = 3
_LONG_SECONDS = 0.0005
_RESIDENT_STEPS = 512


class _MeasuredError(Exception):
    """Ends a run whose records the measuring has moved on."""


def profile(runner: Runner) -> list[tuple[str, float]]:
    """Measures where `fit` or `sweep` would take its first step, so with its data bound."""
    times: list[tuple[str, float]] = []

    def instead(pacer: Pacer, most: int) -> None:
        times.extend(by_launch(pacer._program))
        raise _MeasuredError

    with mock.patch.object(Pacer, "run_some", instead), suppress(_MeasuredError):
        runner.run(1)
    return times


def _least_seconds(gpu: Any, run: Callable[[int], object]) -> float:
    """Of one repeat, where run(n) queues n of them."""
    run(1)
    repeats = math.ceil(_TIMED_SECONDS / gpu.seconds(lambda: run(1)))
    return float(min(gpu.seconds(lambda: run(repeats)) for _ in range(_ROUNDS)) / repeats)


def series_seconds(program: Any, launches: Sequence[Launch]) -> float:
    gpu = program.backend.gpu

    def in_graphs_of(times: int) -> float:
        with gpu.current():
            graph = program._capture(list(launches) * times)
        return _least_seconds(gpu, lambda n: [graph.launch(gpu.stream) for _ in range(n)]) / times

    alone = in_graphs_of(1)
    # A graph's own launch takes as long as a short series.
    return alone if alone > _LONG_SECONDS else in_graphs_of(math.ceil(_LONG_SECONDS / alone))


def by_launch(program: Any) -> list[tuple[str, float]]:
    """Launches overlap, so a profiler's durations would add up to more than the step."""
    if not hasattr(program, "plan"):
        steps = _RESIDENT_STEPS
        seconds = _least_seconds(program.backend.gpu, lambda n: program.run(_STAGE, n * steps))
        return [("The resident kernel", seconds / steps)]
    program.run(_STAGE, 1)
    launches = program.plan.stages[_STAGE]
    ends = [series_seconds(program, launches[:count]) for count in range(1, len(launches) + 1)]
    return [
        (f"{'; '.join(job.title for job in launch.jobs)} [{launch.blocks:,}]", end - start)
        for launch, (start, end) in zip(launches, itertools.pairwise([0.0, *ends]), strict=True)
    ]


def table(workload: Workload) -> str:
    times = profile(with_hotloop.prepare(workload, "cuda", "auto"))
    lines = [f"| `{workload.name}`: jobs [blocks] | microseconds |", "| --- | --: |"]
    return "\n".join([*lines, *(f"| {title} | {1e6 * time:,.1f} |" for title, time in times), ""])
