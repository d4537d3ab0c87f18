"""Shows a fit's progress on standard error: a live bar in a terminal, a few lines elsewhere."""

import math
import sys
import time
from collections.abc import Mapping
from typing import Any, Self

from hotloop import _checks as checks

_REFRESH_SECONDS = 0.08
_LINE_SECONDS = 2.0


def is_wanted(progress: bool | None) -> bool:
    if progress is None:
        return sys.stderr is not None and sys.stderr.isatty()
    return checks.flag("progress", progress)


def announce_resumption(done: int, total: int, things: str) -> None:
    print(f"Resuming after {done:,} of {total:,} {things}.", file=sys.stderr)


class _Bar:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._live: Any = None
        self._shown = time.perf_counter()
        self._unshown: tuple[float, str] | None = None

    def __enter__(self) -> Self:
        if not self._enabled:
            return self
        from rich.console import Console

        self._console = Console(stderr=True, highlight=False, markup=False)
        if self._console.is_terminal or self._console.is_jupyter:
            from rich.progress import BarColumn, Progress, TextColumn

            self._live = Progress(
                BarColumn(bar_width=10),
                TextColumn("{task.description}"),
                console=self._console,
                auto_refresh=False,
                redirect_stdout=False,
            )
            self._task = self._live.add_task("compiling", total=1)
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._draw()
        if self._live:
            self._live.stop()

    def _update(self, fraction: float, text: str) -> None:
        self._unshown, now = (fraction, text), time.perf_counter()
        if now - self._shown >= (_REFRESH_SECONDS if self._live else _LINE_SECONDS):
            self._draw()
            self._shown = now

    def _draw(self) -> None:
        if self._unshown is None:
            return
        (fraction, text), self._unshown = self._unshown, None
        if self._live:
            self._live.update(self._task, completed=fraction, description=text, refresh=True)
        else:
            self._console.print(text, soft_wrap=True)


class ProgressBar(_Bar):
    def __init__(self, epochs: int, rows: int, enabled: bool) -> None:
        super().__init__(enabled)
        self._epochs, self._rows = epochs, rows
        self._first: tuple[float, int] | None = None

    def show(self, rows_done: int, metrics: Mapping[str, float]) -> None:
        if not self._enabled:
            return
        now = time.perf_counter()
        # The speed counts from the first report, which leaves compilation out.
        began, rows_before = self._first = self._first or (now, rows_done)
        parts = [f"epoch {math.ceil(rows_done / self._rows)}/{self._epochs}"]
        for name, label in (("loss", "loss"), ("accuracy", "acc"), ("val_accuracy", "val")):
            if name in metrics:
                parts.append(f"{label} {metrics[name]:{'.4g' if name == 'loss' else '.1%'}}")
        if "val_loss" in metrics and "val_accuracy" not in metrics:
            parts.append(f"val loss {metrics['val_loss']:.4g}")
        if now > began:
            parts.append(f"{(rows_done - rows_before) / (now - began):,.0f} rows/s")
        self._update(rows_done / max(1, self._epochs * self._rows), "  ".join(parts))


class CountingBar(_Bar):
    """For a number of things, such as networks."""

    def __init__(self, noun: str, enabled: bool) -> None:
        super().__init__(enabled)
        self._noun = noun

    def count(self, done: float, total: int) -> None:
        if self._enabled:
            self._update(done / total, f"{self._noun} {math.ceil(done):,}/{total:,}")
