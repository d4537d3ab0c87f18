import time
from pathlib import Path
from typing import Annotated

import typer

from hotloop._cli import recipe_options as options
from hotloop._cli.output import (
    DeviceOption,
    JsonOption,
    check_destination,
    metrics_text,
    print_json,
    say,
)
from hotloop._pipeline.recipe import Recipe

_INTERRUPTED = 130


def train(
    data: options.Data = None,
    task: options.Task = None,
    model: options.Model = None,
    image_size: options.ImageSize = None,
    augment: options.Augment = "",
    epochs: options.Length = None,
    batch_size: options.Length = None,
    lr: Annotated[float, typer.Option(help="Adam's learning rate, at its peak.")] = 1e-3,
    schedule: options.Schedule = "cosine",
    validation: options.Validation = None,
    device: DeviceOption = "auto",
    precision: options.Precision = "auto",
    seed: Annotated[
        int, typer.Option(help="Fixes the split, the weights and the batch order.")
    ] = 0,
    out: Annotated[Path | None, typer.Option(help="Save the model to this file.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Train a model."""
    began = time.perf_counter()
    held_out = options.fraction_or_path(validation)
    if out:
        check_destination(out, *options.files_read(data, held_out, model))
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
    )
    training = recipe.prepare(data, held_out)
    pipeline = training.pipeline
    options.announce(training, data)
    try:
        training.run(progress=True)
    except KeyboardInterrupt:
        has_learned = pipeline.model._engine.state.clock()["step"] > 0
        if out and has_learned:
            pipeline.save(out)
        say(f"Stopped. The model so far is in {out}." if out and has_learned else "Stopped.")
        raise typer.Exit(_INTERRUPTED) from None
    seconds = time.perf_counter() - began
    if out:
        pipeline.save(out)
    if as_json:
        print_json(
            {
                "device": pipeline.model.device,
                "precision": pipeline.model.precision,
                "task": pipeline.task,
                "rows": len(training.rows.x)
                + (len(training.held_out.x) if training.held_out else 0),
                "seconds": seconds,
                "validation": pipeline.validation,
            }
        )
    else:
        scores = f" Validation: {metrics_text(pipeline.validation)}." if pipeline.validation else ""
        print(f"Trained in {seconds:.2f} s.{scores}", flush=True)
    say(f"Saved to {out}." if out else "To keep the model, add --out model.safetensors.")
