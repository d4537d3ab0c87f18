"""A sweep's scores, as a ranked table and against each key of its grid."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hotloop._display.cards import abridged_table, card, counted, folded, remark, score_text
from hotloop._display.charts import WIDEST_LINEAR_RATIO, line_chart
from hotloop._display.markup import Markup, clipped, tag

Rows = Sequence[Mapping[str, Any]]

_MOST_CHARTS, _MOST_LINES, _MOST_CATEGORIES, _MOST_COLUMNS = 4, 6, 6, 20
_FIRST_AND_LAST_ROWS = 12, 3
_LONGEST_KEY = 40


def sweep_html(settings: Rows, members: Rows, metric: str, ranked_by: str) -> str:
    """`settings` and `members` are a `SweepResult`'s `table` and `members`."""
    keys = list(settings[0])[: list(settings[0]).index("score")]
    varied = [key for key in keys if len({_label(row[key]) for row in settings}) > 1]
    alive = [row for row in settings if row["score"] is not None]
    charts = [
        score_chart(alive, key, [other for other in varied if other != key], ranked_by)
        for key in varied[:_MOST_CHARTS]
        if alive
    ]
    order = f"The best {ranked_by} is first. Scores are means over seeds and folds."
    return card(
        f"Sweep of {counted(len(members), 'model')} in {counted(len(settings), 'setting')}",
        remark(order if alive else "Every model diverged; try lower learning rates."),
        _table(settings, keys, metric),
        tag("div", *charts, class_="row"),
        folded("Each model", _table(members, keys, metric)),
    )


def score_chart(rows: Rows, key: str, others: Sequence[str], ranked_by: str) -> Markup:
    """Of settings that have a score, best first. If there is one other key, it gives the lines."""
    score = "loss" if ranked_by == "loss" else "score"
    xs, categories = _positions([row[key] for row in rows])
    lines: dict[str, dict[float, float]] = {}
    for x, row in zip(xs, rows, strict=True):
        if x is not None:
            name = _label(row[others[0]]) if len(others) == 1 else "best" if others else "mean"
            lines.setdefault(name, {}).setdefault(x, row[score])
    names = list(lines)[:_MOST_LINES]
    if len(others) == 1 and all(_is_number(row[others[0]]) for row in rows):
        names.sort(key=float)
    series: dict[str, Any] = {
        name: tuple(zip(*sorted(lines[name].items()), strict=True)) for name in names
    }
    caption = "The best setting with each value." if others else ""
    if len(others) == 1:
        caption = f"A line for each {clipped(others[0], _LONGEST_KEY)}."
    if len(lines) > _MOST_LINES or None in xs:
        caption += " Only the best values are drawn."
    return line_chart(
        caption.strip(), (key, ranked_by), series, (True, score == "loss"), categories
    )


def _positions(values: Sequence[Any]) -> tuple[Sequence[float | None], list[str]]:
    """Each value's x, or None to leave it out; and the axis's categories, if it has any."""
    labels = list(map(_label, values))
    if all(map(_is_number, values)):
        ordered = sorted(set(values))
        # As with weight decays: no logarithmic axis has a zero, and a linear one crowds the rest.
        is_crowded = (
            len(ordered) > 2 and ordered[0] == 0 and ordered[-1] > WIDEST_LINEAR_RATIO * ordered[1]
        )
        if not is_crowded or len(ordered) > _MOST_CATEGORIES:
            return values, []
        categories = list(dict.fromkeys(map(_label, ordered)))
    else:
        categories = list(dict.fromkeys(labels))[:_MOST_CATEGORIES]
    places = {label: index for index, label in enumerate(categories)}
    return list(map(places.get, labels)), categories


def _table(rows: Rows, keys: Sequence[str], metric: str) -> Markup:
    def is_shown(column: str) -> bool:
        is_repeated = column == metric  # the score is that
        is_empty = column in ("fold", "diverged") and not any(row[column] for row in rows)
        return column in keys or not (is_repeated or is_empty)

    def cells(row: Mapping[str, Any]) -> list[str]:
        return [
            score_text(metric if column == "spread" else title, row[column])
            if column not in keys and not isinstance(row[column], int)
            else _label(row[column])
            for column, title in zip(columns, head, strict=True)
        ]

    columns = list(filter(is_shown, rows[0]))[:_MOST_COLUMNS]
    head = [metric if column == "score" else column for column in columns]
    right = [i for i, name in enumerate(columns) if name not in keys or _is_number(rows[0][name])]
    return abridged_table(head, rows, cells, _FIRST_AND_LAST_ROWS, right)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)


def _label(value: object) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:g}"
    name = getattr(value, "__name__", "<lambda>")  # of a class or a function
    return str(value if name == "<lambda>" else name)
