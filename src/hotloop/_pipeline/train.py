"""`hotloop.train`."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from hotloop import _checks as checks
from hotloop._errors import DivergenceError, HotloopError
from hotloop._files import PathLike, check_destinations
from hotloop._model.checkpoint import checked_resume, make_usable
from hotloop._model.model import Model
from hotloop._model.progress import is_wanted
from hotloop._pipeline.pipeline import Pipeline
from hotloop._pipeline.recipe import Recipe
from hotloop._pipeline.report.kind import require_report
from hotloop._pipeline.report.pages import write_training_report
from hotloop._pipeline.search_recipe import SearchOptions
from hotloop._tables.describe.training_table import Roles
from hotloop._tables.read.options import Reading, ReadingOptions
from hotloop._terminal import printable, warn

Columns = str | int | Sequence[str | int] | None


def train(
    data: Any = None,
    target: Columns = None,
    *,
    ignore: Columns = None,
    categorical: Columns = None,
    numeric: Columns = None,
    weight: str | int | None = None,
    group: str | int | None = None,
    time: str | int | None = None,
    class_weight: str | Mapping[Any, float] | None = None,
    effort: int | None = None,
    folds: int | None = None,
    metric: str | None = None,
    executor: Any = None,
    task: str | None = None,
    model: PathLike | Model | Pipeline | None = None,
    image_size: int | tuple[int, int] | None = None,
    augment: Sequence[str] | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    schedule: str | None = None,
    validation: Any = None,
    patience: int | None = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    report: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    seed: int = 0,
    progress: bool | None = None,
    **reading: Unpack[ReadingOptions],
) -> Pipeline:
    """Train on a path, a DataFrame or a pair (x, y), as `hotloop train` does.

    Without `data` it uses the digits in the package. A table's columns go by name, or by position
    from 1, and the last is the default `target`. `weight` is a column of the rows' weights, and
    `class_weight` a dict by label or "balanced". The rows of a `group` stay on one side of each
    split, and by `time` the validation rows come after the training rows.

    A table gets an ensemble: `effort` settings are each trained in `folds` folds, perhaps on the
    workers of an `executor`, and the best by `metric` are kept. Its scores are out of fold, unless
    `validation` is more data or a fraction to hold out.

    Photographs fine-tune a pretrained ResNet, which is downloaded once: with an `effort` of 1 its
    head alone, and with 4 all layers. `model` may name it, or be a `Model` or a saved file.

    Other data gets one network, as does a table if `model` is a preset's name or a TOML file. The
    epoch that is best on `validation` is then kept; by default that is the data set's own part, or
    else a fifth. Image files are brought to `image_size`, which is one side or (height, width).

    `report` names an HTML file to write. `overwrite` lets it, or `checkpoint`, replace a file of
    another kind or an unfinished run. With `progress`, what was decided is shown first.
    """
    paths = [each for each in (data, validation, model) if isinstance(each, str | os.PathLike)]
    check_destinations({"checkpoint": checkpoint, "report": report}, paths)
    resume, overwrite = checked_resume(resume, checkpoint), checks.flag("overwrite", overwrite)
    if report is not None and not overwrite:
        require_report(report)
    columns = {"target": target, "ignore": ignore, "categorical": categorical, "numeric": numeric}
    recipe = Recipe(
        task,
        model,
        epochs,
        batch_size,
        lr,
        schedule,
        device,
        precision,
        seed,
        image_size,
        augment,
        Roles.of(**columns, weight=weight, group=group, time=time),
        Reading.of(reading),
        class_weight,
        threads,
        SearchOptions(effort, folds, metric, executor),
        patience,
    ).resuming(checkpoint if resume else None)
    training = recipe.prepare(data, validation, keeps_table=report is not None)
    if is_wanted(progress):
        print(*map(printable, training.account()), sep="\n", file=sys.stderr)
    if overwrite and checkpoint is not None:
        make_usable(checkpoint, resume)
    try:
        pipeline = training.run(progress, checkpoint, resume)
    except DivergenceError as error:
        error.pipeline = training.pipeline
        raise
    if is_wanted(progress) and pipeline.validation:
        print(training.scores_text(), training.baseline_text(), sep="\n", file=sys.stderr)
    if report is not None:
        try:
            write_training_report(report, training, is_resumed=resume)
        except (HotloopError, MemoryError) as error:  # raising it would lose the model
            warn(f"the report was not written: {error}", stacklevel=2)
    return pipeline
