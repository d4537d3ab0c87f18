"""The `hotloop` command."""

import sys
import warnings

import typer

from hotloop._cli import export, info, inspect, predict, sweep, train, tune
from hotloop._cli.output import say
from hotloop._errors import HotloopError

app = typer.Typer(
    help="Train small and mid-size neural networks in seconds.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("train")(train.train)
app.command("sweep")(sweep.sweep)
app.command("predict")(predict.predict)
app.command("eval")(predict.evaluate)
app.command("export")(export.export)
app.command("inspect")(inspect.inspect)
app.command("tune")(tune.tune)
app.command("info")(info.info)


def main() -> None:
    warnings.showwarning = lambda message, *details, **more: say(f"warning: {message}")
    try:
        app(prog_name="hotloop")
    except HotloopError as error:
        sys.exit(f"error: {error}")
    except OSError as error:  # files have their own messages, so this is standard output
        sys.exit(f"error: cannot write the output: {error.strerror}")
    except MemoryError:
        sys.exit("error: out of memory; use less data, a smaller model or a smaller --batch-size")
