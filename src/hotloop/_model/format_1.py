"""How files of format version 1 differ from the present ones."""

from typing import Any

from hotloop._model.training import FitConfig

# A checkpoint's model had the last weights, and arrays of this prefix the best epoch's.
BEST = "best."


def has_finished(run: dict[str, Any], config: FitConfig) -> bool:
    """Its checkpoints have no status, so one counts as finished if `config` would end there."""
    return run.get("steps") == config.steps or (
        config.patience is not None and run.get("stale_epochs") == config.patience
    )
