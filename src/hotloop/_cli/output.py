"""What the commands share: options, and the ways to print."""

import json
import math
import sys
from collections.abc import Mapping
from typing import Annotated, Any

import typer

DeviceOption = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or reference.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


def say(message: str) -> None:
    """Remarks go to standard error, so that standard output holds only the result."""
    print(message, file=sys.stderr)


def print_json(result: Mapping[str, Any]) -> None:
    """JSON has no NaN or infinity, so those become null."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(plain, value))
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(plain(result)))


def metrics_text(metrics: Mapping[str, float]) -> str:
    return ", ".join(
        f"{name} {value:{'.2%' if name == 'accuracy' else '.5g'}}"
        for name, value in metrics.items()
    )
