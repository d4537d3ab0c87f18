import time
from pathlib import Path
from typing import Annotated

import typer

from hotloop import _checks as checks
from hotloop._cli import recipe_options as options
from hotloop._cli.common_options import DeviceOption, JsonOption
from hotloop._cli.destinations import Destinations
from hotloop._cli.output import metrics_text, print_json, say
from hotloop._cli.reading_options import reads_tables
from hotloop._errors import DivergenceError
from hotloop._pipeline.recipe import Recipe
from hotloop._pipeline.report.pages import write_training_report
from hotloop._tables.describe.training_table import Roles
from hotloop._tables.read.options import Reading

_INTERRUPTED = 130


@reads_tables
def train(
    reading: Reading,
    data: options.Data = None,
    target: options.Target = None,
    ignore: options.Ignore = None,
    categorical: options.Categorical = None,
    numeric: options.Numeric = None,
    task: options.Task = None,
    model: options.Model = None,
    image_size: options.ImageSize = None,
    augment: options.Augment = "",
    epochs: options.Length = None,
    batch_size: options.Length = None,
    lr: Annotated[float, typer.Option(help="Adam's learning rate, at its peak.")] = 1e-3,
    schedule: options.Schedule = "cosine",
    validation: options.Validation = None,
    patience: Annotated[
        int | None,
        typer.Option(help="Stop after so many epochs without a better loss."),
    ] = None,
    device: DeviceOption = "auto",
    precision: options.Precision = "auto",
    seed: Annotated[
        int, typer.Option(help="Fixes the split, the weights and the batch order.")
    ] = 0,
    out: Annotated[Path | None, typer.Option(help="Save the model to this file.")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Finish the run that this same command began.")
    ] = False,
    overwrite: options.Overwrite = False,
    report: options.Report = None,
    as_json: JsonOption = False,
) -> None:
    """Train a model."""
    began = time.perf_counter()
    held_out = options.fraction_or_path(validation)
    if patience is not None:
        checks.integer("--patience", patience)
    files = Destinations(out, report, resume, overwrite, is_sweep=False)
    files.check(options.files_read(data, held_out, model))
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
        options.image_size(image_size),
        options.augmentations(augment),
        Roles.of(target=target, ignore=ignore, categorical=categorical, numeric=numeric),
        reading,
    ).resuming(files.checkpoint if resume else None)
    training = recipe.prepare(data, held_out, keeps_table=bool(report))
    pipeline = training.pipeline
    if files.has_finished(training, patience, as_json):
        return
    options.announce(training, data)
    files.prepare_checkpoint()
    try:
        training.run(True, patience, files.checkpoint, resume)
    except KeyboardInterrupt:
        say(f"Stopped. {files.keep_unfinished()}".strip())
        raise typer.Exit(_INTERRUPTED) from None
    except DivergenceError:
        if files.has_kept_best():
            say(files.keep_unfinished())
        raise
    seconds = time.perf_counter() - began
    parts = training.rows, training.held_out, training.test
    result = {
        "device": pipeline.model.device,
        "precision": pipeline.model.precision,
        "task": pipeline.task,
        "rows": sum(len(part.x) for part in parts if part),
        "seconds": seconds,
        "validation": pipeline.validation,
    }
    files.save(pipeline, result)
    if report:
        with files.reporting():
            write_training_report(report, training, resume)
    files.remove_checkpoint()
    if pipeline.history and (patience or (training.held_out and not training.as_format_1)):
        watched = pipeline.history.val_loss or pipeline.history.loss
        say(f"Kept epoch {watched.index(min(watched)) + 1:,} of {len(watched):,}, the best.")
    if as_json:
        print_json(result)
    else:
        part = training.scored_name.capitalize()
        scores = f" {part}: {metrics_text(pipeline.validation)}." if pipeline.validation else ""
        print(f"Trained in {seconds:.2f} s.{scores}", flush=True)
    if report:
        say(f"The report is in {report}.")
    say(f"Saved to {out}." if out else "To keep the model, add --out model.safetensors.")
