"""The results as Markdown tables, and as a chart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks import pictures
from benchmarks.ceilings import Ceilings
from benchmarks.forms import AUTO, FIRST_USE, Form
from benchmarks.races import Race

_ABSENT = "-"
_FAILED = "failed"
_TRAINING_TITLES = {  # by whether a workload is convolutional, and whether it is held out
    (False, False): "microseconds a step",
    (False, True): "held-out shapes, microseconds a step",
    (True, False): "convolutional, microseconds a step",
    (True, True): "held-out convolutional, microseconds a step",
}
_FORMULAS_TITLE = "other formulas, microseconds a step"
_INFERENCE_TITLE = "`field` inference, microseconds"
_CHARTED = {
    "tiny": "16-64-64-1",
    "sweep": "256 of those at once",
    "mlp": "784-256-128-10",
    "field": "32-64-64-64-64-3",
    "wide": "512-1024-1024-100",
    "lenet": "LeNet",
    "resnet9": "ResNet-9",
    "vgg16": "VGG-16",
    "resnet18": "ResNet-18",
    "unet": "U-Net",
}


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
        theirs = self.race.fastest_peer(self.seconds)
        return (
            f"**{theirs / self.seconds[ours]:.2f}x**"
            if theirs and ours in self.seconds
            else _ABSENT
        )

    def fraction(self, ours: Form, limits: Ceilings) -> str:
        if ours not in self.seconds:
            return _ABSENT
        return percentage(limits.floor_seconds(self.race.workload) / self.seconds[ours])

    def peak(self, library: str, ours: Form) -> str:
        """A peer's is that of its most frugal form, but hotloop's that of the compared one."""
        peaks = [
            peak
            for form, peak in self.race.peak_bytes.items()
            if form.library == library and (form == ours or library != ours.library)
        ]
        return f"{min(peaks) / 1e6:,.1f}" if peaks else _ABSENT


def percentage(fraction: float) -> str:
    """In whole percent, or to two digits below 10%."""
    if fraction >= 0.1:
        return f"{fraction:.0%}"
    return f"{np.format_float_positional(100 * fraction, 2, fractional=False, trim='-')}%"


def tables(races: Sequence[Race], ours: Form, limits: Ceilings | None) -> str:
    """`ours` is the form that is compared with the peers and with the hardware's limit."""
    titled: dict[str, list[_Column]] = {
        title: [] for title in (*_TRAINING_TITLES.values(), _INFERENCE_TITLE, _FORMULAS_TITLE)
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
            title = _FORMULAS_TITLE if workload.has_other_formulas else title
            titled[title].append(_Column(f"`{workload.name}`", race, race.step_seconds))
    return "\n".join(_table(title, each, ours, limits) for title, each in titled.items() if each)


def chart(races: Sequence[Race], machine: str) -> str:
    seconds = {}
    for race in races:
        workload, theirs = race.workload, race.fastest_peer(race.step_seconds)
        if workload.name in _CHARTED and theirs and AUTO in race.step_seconds:
            label = f"{_CHARTED[workload.name]}, batch {workload.batch_size:,}"
            seconds[label] = race.step_seconds[AUTO], theirs
    return pictures.bars(f"Speed of a training step on {machine}", seconds)


def _table(title: str, columns: Sequence[_Column], ours: Form, limits: Ceilings | None) -> str:
    found = dict.fromkeys(form for column in columns for form in column.race.forms)
    forms = sorted(found, key=lambda form: form.library != ours.library)
    rows = {str(form): [c.cell(form, c.seconds, 1e6, 1) for c in columns] for form in forms}
    del rows[str(FIRST_USE)]
    # A form's row shows even if it is all dashes. These show only if they have something to say.
    emulations = [form for form in forms if form.emulates]
    notes = {
        **{f"**fastest peer / {f}**": [c.lead(f) for c in columns] for f in (ours, *emulations)},
        **{
            f"plan, {form}": [c.race.chosen_plans.get(form, _ABSENT) for c in columns]
            for form in (AUTO, *emulations)
        },
        f"{ours}'s fraction of the hardware's limit": [
            c.fraction(ours, limits) if limits else _ABSENT for c in columns
        ],
        "seconds to compile, hotloop": [
            c.cell(FIRST_USE, c.race.compile_seconds, 1, 2) for c in columns
        ],
        **{
            f"peak MB, {form.library}": [c.peak(form.library, ours) for c in columns]
            for form in forms
        },
    }
    rows |= {name: cells for name, cells in notes.items() if set(cells) != {_ABSENT}}
    head = {title: [column.title for column in columns], "---": ["--:"] * len(columns)}
    return "".join(f"| {name} | {' | '.join(cells)} |\n" for name, cells in (head | rows).items())
