"""How files of format version 1 differ from the present ones."""

from typing import Any

from hotloop._model.training import FitConfig

# A checkpoint's model had the last weights, and arrays of this prefix the best epoch's.
BEST = "best."


def has_finished(run: dict[str, Any], course: FitConfig) -> bool:
    """Its checkpoints have no status, so one counts as finished if `course` would end there."""
    return run.get("steps") == course.steps or (
        course.patience is not None and run.get("stale_epochs") == course.patience
    )
