"""What a pipeline shows of itself, in a notebook and in its report."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hotloop._data.wording import quoted_list
from hotloop._display import cards
from hotloop._display.history import curve
from hotloop._display.markup import Markup, tag
from hotloop._model.learner import Learner
from hotloop._model.report import model_details
from hotloop._model.scores import History, series_of
from hotloop._tables.encode.encoder import TableEncoder

_FIRST_AND_LAST_COLUMNS = 15, 5


class KeptEpochs(NamedTuple):
    """The epochs whose weights were kept, from 1, and a caption that says so."""

    epochs: Sequence[int]
    caption: str


def score_tiles(scores: Mapping[str, float]) -> Markup:
    """A regression's loss is left out, since it is just the square of `rmse`."""
    tiles = (
        tag("div", tag("b", cards.score_text(name, value)), name, class_="score")
        for name, value in scores.items()
        if name != "loss" or "accuracy" in scores
    )
    return tag("div", *tiles, class_="row")


def training_curves(history: History, is_classifier: bool, kept: KeptEpochs | None) -> Markup:
    loss = "Cross-entropy." if is_classifier else "Mean squared error of the standardised target."
    captions = {"loss": loss, "accuracy": "The fraction of rows with the right class."}
    series, marked = series_of(history), kept.epochs if kept else ()
    charts = (curve(series, name, text, marked) for name, text in captions.items() if series[name])
    remarks = [kept.caption] if kept else []
    if max(marked, default=0) > len(history.loss):
        remarks.append("The curves end where the first fold stopped.")
    return tag("div", tag("div", *charts, class_="row"), *map(cards.remark, remarks))


def pipeline_html(
    task: str,
    classes: Sequence[Any] | None,
    table: TableEncoder | None,
    scores: Mapping[str, float] | None,
    baseline: str | None,
    history: History | None,
    kept: KeptEpochs | None,
    learner: Learner,
) -> str:
    body = []
    if classes:
        body.append(cards.remark(f"{len(classes):,} classes: {quoted_list(classes)}"))
    if scores:
        body += [score_tiles(scores), cards.remark("On rows that it was not trained on.")]
        body += [cards.remark(baseline)] if baseline else []
    if history and len(history.loss) > 1:
        body.append(training_curves(history, bool(classes), kept))
    if table:
        head, ends = ["column", "taken as"], _FIRST_AND_LAST_COLUMNS
        body.append(cards.abridged_table(head, table.columns, lambda c: (c.name, c), ends))
    size = cards.counted(learner.network.parameter_count, "parameter")
    body.append(cards.folded(f"Model with {size}", *model_details(learner)))
    targets = f" of {quoted_list(table.target_names)}" if table else ""
    return cards.card(f"Pipeline for {task}{targets}", *body)
