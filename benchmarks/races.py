"""Runs the workloads in heats: all of a heat compile at once, and are then timed one by one."""

import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from benchmarks.contender import Contender, ContenderError, started
from benchmarks.forms import AUTO, FIRST_USE, Form
from benchmarks.runner import UnfitError
from benchmarks.timing import Stopwatch
from benchmarks.workloads import Workload

# What a process's part of the machine has room for, besides its library.
_NETWORK_BYTES_A_PROCESS = 1_300_000_000


@dataclass
class Race:
    """One workload's results. A form that was unfit or failed has no figures."""

    workload: Workload
    forms: Sequence[Form]
    step_seconds: dict[Form, float] = field(default_factory=dict)
    call_seconds: dict[Form, float] = field(default_factory=dict)
    compile_seconds: dict[Form, float] = field(default_factory=dict)
    peak_bytes: dict[Form, int] = field(default_factory=dict)
    chosen_plans: dict[Form, str] = field(default_factory=dict)
    unfit: set[Form] = field(default_factory=set)
    failed: set[Form] = field(default_factory=set)

    def __str__(self) -> str:
        figures = [f"{form} {1e6 * t:,.2f} us" for form, t in self.step_seconds.items()]
        figures += [f"{form} {1e6 * t:,.1f} us a call" for form, t in self.call_seconds.items()]
        figures += [f"{form} {peak / 1e6:,.1f} MB" for form, peak in self.peak_bytes.items()]
        figures += [f"compiling {t:.2f} s" for t in self.compile_seconds.values()]
        figures += [f"{form} is {plan}" for form, plan in self.chosen_plans.items()]
        return f"{self.workload.name}: {'; '.join(figures)}"

    @property
    def processes(self) -> int:
        """One with a large network counts as several."""
        return len(self.forms) * (1 + self.workload.rough_peak_bytes // _NETWORK_BYTES_A_PROCESS)

    def fastest_peer(self, seconds: Mapping[Form, float]) -> float | None:
        """There is none if a peer failed, since it might have been the fastest."""
        peers = [form for form in self.forms if form.library != AUTO.library]
        return (
            min(seconds[peer] for peer in peers) if peers and seconds.keys() >= {*peers} else None
        )

    def still_in(self, contenders: Sequence[Contender]) -> list[Contender]:
        out = self.unfit | self.failed
        return [c for c in contenders if c.workload == self.workload and c.form not in out]

    @contextmanager
    def dropping_out(self, contender: Contender) -> Iterator[None]:
        """One contender's failure is told at once, and costs none of the others' results."""
        try:
            yield
        except UnfitError as error:
            self.unfit.add(contender.form)
            print(f"Left out: {error}", file=sys.stderr)
        except ContenderError as error:
            self.failed.add(contender.form)
            print(f"FAILED: {error}", file=sys.stderr)


def split_into_heats(races: Sequence[Race], most_processes: int) -> list[list[Race]]:
    """A workload's contenders stay together, even if they are more than `most_processes`.

    Inference has a heat of its own: its calls are too short to be timed among many processes.
    """
    heats: list[list[Race]] = []
    for race in races:
        joined = [*heats[-1], race] if heats else []
        is_full = sum(each.processes for each in joined) > most_processes
        if not heats or is_full or any(each.workload.task == "inference" for each in joined):
            heats.append([])
        heats[-1].append(race)
    return heats


def run_races(
    entrants: Mapping[Workload, Sequence[Form]], device: str, rounds: int, most_processes: int
) -> list[Race]:
    began = time.perf_counter()

    def log(news: object) -> None:
        print(f"[{time.perf_counter() - began:3.0f} s] {news}", file=sys.stderr)

    races = [Race(workload, forms) for workload, forms in entrants.items()]
    for heat in split_into_heats(races, most_processes):
        log(f"compiling {', '.join(race.workload.name for race in heat)}")
        entries = [(form, race.workload) for race in heat for form in race.forms]
        with started(entries, device) as contenders:
            for race in heat:
                for contender in race.still_in(contenders):
                    with race.dropping_out(contender):
                        contender.wait_until_ready()
            log("timing")
            for race in heat:
                _time_compiling(race, [c for c in contenders if c.form == FIRST_USE])
                _time_steps(race, [c for c in contenders if c.form != FIRST_USE], device, rounds)
                log(race)
    return races


def _time_compiling(race: Race, contenders: Sequence[Contender]) -> None:
    for contender in race.still_in(contenders):
        with race.dropping_out(contender):
            first, second = contender.seconds(1), contender.seconds(1)
            race.compile_seconds[contender.form] = first - second


def _time_steps(race: Race, contenders: Sequence[Contender], device: str, rounds: int) -> None:
    """The contenders alternate, so that the machine's drift falls on all alike."""
    is_inference = race.workload.task == "inference"
    stopwatches: dict[Form, Stopwatch] = {}
    steps: dict[Form, list[float]] = {form: [] for form in race.forms}
    calls: dict[Form, list[float]] = {form: [] for form in race.forms}
    for _ in range(rounds):
        for contender in race.still_in(contenders):
            form = contender.form
            with race.dropping_out(contender):
                if form not in stopwatches:
                    stopwatches[form] = Stopwatch(contender, device)
                steps[form].append(stopwatches[form].step_seconds())
                if is_inference:
                    calls[form].append(stopwatches[form].call_seconds())
    for contender in race.still_in(contenders):
        form = contender.form
        with race.dropping_out(contender):
            facts = contender.facts()
            race.step_seconds[form] = statistics.median(steps[form])
            if is_inference:  # its memory is mostly the caller's arrays
                race.call_seconds[form] = statistics.median(calls[form])
            else:
                race.peak_bytes[form] = facts.peak_bytes
            if form.name == AUTO.name and facts.plan:
                race.chosen_plans[form] = facts.plan
