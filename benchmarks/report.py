"""The results as Markdown tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.ceilings import Ceilings
from benchmarks.forms import FIRST_USE, Form
from benchmarks.races import Race

_ABSENT = "-"
_FAILED = "failed"
_TRAINING_TITLES = {  # by whether a workload is convolutional, and whether it is held out
    (False, False): "microseconds a step",
    (False, True): "held-out shapes, microseconds a step",
    (True, False): "convolutional, microseconds a step",
    (True, True): "held-out convolutional, microseconds a step",
}
_INFERENCE_TITLE = "`field` inference, microseconds"


@dataclass(frozen=True)
class _Column:
    title: str
    race: Race
    seconds: Mapping[Form, float]

    def cell(self, form: Form, figures: Mapping[Form, float], scale: float, decimals: int) -> str:
        if form in figures:
            return f"{scale * figures[form]:,.{decimals}f}"
        return _FAILED if form in self.race.failed else _ABSENT

    def lead(self, ours: Form) -> str:
        """There is none if a peer failed, since it might have been the fastest."""
        peers = [form for form in self.race.forms if form.library != ours.library]
        if not peers or any(form not in self.seconds for form in (ours, *peers)):
            return _ABSENT
        return f"**{min(self.seconds[peer] for peer in peers) / self.seconds[ours]:.2f}x**"

    def share(self, ours: Form, limits: Ceilings) -> str:
        if ours not in self.seconds:
            return _ABSENT
        return percentage(limits.floor_seconds(self.race.workload) / self.seconds[ours])

    def peak(self, library: str) -> str:
        peaks = [peak for form, peak in self.race.peak_bytes.items() if form.library == library]
        return f"{min(peaks) / 1e6:,.1f}" if peaks else _ABSENT


def percentage(share: float) -> str:
    """In whole percent, or to two digits below 10%."""
    if share >= 0.1:
        return f"{share:.0%}"
    return f"{np.format_float_positional(100 * share, 2, fractional=False, trim='-')}%"


def tables(races: Sequence[Race], ours: Form, limits: Ceilings | None) -> str:
    """`ours` is the form that is compared with the peers and with the hardware's limit."""
    titled: dict[str, list[_Column]] = {
        title: [] for title in (*_TRAINING_TITLES.values(), _INFERENCE_TITLE)
    }
    for race in races:
        workload = race.workload
        if workload.task == "inference":
            titled[_INFERENCE_TITLE] += [
                _Column("a batch among many", race, race.step_seconds),
                _Column("a whole call on one batch", race, race.call_seconds),
            ]
        else:
            title = _TRAINING_TITLES[workload.is_convolutional, workload.is_held_out]
            titled[title].append(_Column(f"`{workload.name}`", race, race.step_seconds))
    return "\n".join(_table(title, each, ours, limits) for title, each in titled.items() if each)


def _table(title: str, columns: Sequence[_Column], ours: Form, limits: Ceilings | None) -> str:
    found = dict.fromkeys(form for column in columns for form in column.race.forms)
    forms = sorted(found, key=lambda form: form.library != ours.library)
    rows = {str(form): [c.cell(form, c.seconds, 1e6, 1) for c in columns] for form in forms}
    del rows[str(FIRST_USE)]
    # A form's row shows even if it is all dashes. These show only if they have something to say.
    notes = {
        f"**fastest peer / {ours}**": [c.lead(ours) for c in columns],
        "hotloop's plan": [c.race.chosen_plan or _ABSENT for c in columns],
        f"{ours}'s share of the hardware's limit": [
            c.share(ours, limits) if limits else _ABSENT for c in columns
        ],
        "seconds to compile, hotloop": [
            c.cell(FIRST_USE, c.race.compile_seconds, 1, 2) for c in columns
        ],
        **{f"peak MB, {form.library}": [c.peak(form.library) for c in columns] for form in forms},
    }
    rows |= {name: cells for name, cells in notes.items() if set(cells) != {_ABSENT}}
    head = {title: [column.title for column in columns], "---": ["--:"] * len(columns)}
    return "".join(f"| {name} | {' | '.join(cells)} |\n" for name, cells in (head | rows).items())
