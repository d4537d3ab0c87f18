"""What a tuning found: as a CSV file, a heat map and a few lines."""

import csv
import io
import itertools
import math
from dataclasses import dataclass

from PIL import Image, ImageDraw, ImageFont

from hotloop._backends.tasks import Variants
from hotloop._tuning.trials import Trial

_CELL_WIDTH, _CELL_HEIGHT = 88, 34
_LEFT, _TOP, _MARGIN = 110, 100, 20
_FASTEST, _SLOWEST, _UNTIMED = (253, 231, 37), (59, 82, 139), (225, 225, 225)
_SLOWEST_RATIO = 4  # to the best time; anything slower has the same colour


@dataclass(frozen=True)
class Report:
    title: str
    variants: Variants
    trials: list[Trial]
    unit: str
    amount: float  # for one launch, in `unit` times seconds
    limit: float  # in `unit`

    @property
    def best(self) -> Trial:
        return min(self.trials, key=lambda trial: trial.seconds)

    @property
    def default(self) -> Trial:
        return next(trial for trial in self.trials if trial.setting == self.variants.default)

    def _name(self, trial: Trial) -> str:
        if trial.setting[0] not in self.variants.values[0]:
            return str(trial.setting[0])
        return ", ".join(map("{} {}".format, self.variants.titles, trial.setting))

    def _speed(self, seconds: float) -> str:
        return f"{seconds * 1e6:,.1f} us, {self.amount / seconds:,.1f} {self.unit}"

    def lines(self) -> list[str]:
        shown = {"best": self.best, "default": self.default}
        lines = [
            f"{label + ':':<9}{self._name(trial)}: "
            + (self._speed(trial.seconds) if trial.status == "ok" else trial.status)
            for label, trial in shown.items()
        ]
        return [
            *lines,
            f"limit:   this hardware, as measured: {self._speed(self.amount / self.limit)}",
        ]

    def table(self) -> bytes:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        titles = "status", "microseconds", self.unit, "default", "reason"
        writer.writerow([*self.variants.titles, *titles])
        for trial in self.trials:
            figures = [f"{trial.seconds * 1e6:.2f}", f"{self.amount / trial.seconds:.6g}"]
            figures = figures if trial.status == "ok" else ["", ""]
            is_default = int(trial is self.default)
            writer.writerow([*trial.setting, trial.status, *figures, is_default, trial.reason])
        return text.getvalue().encode()

    def heat_map(self) -> bytes:
        """A PNG file."""
        (down, across), font = self.variants.values, ImageFont.load_default(14)
        bottom = _TOP + len(down) * _CELL_HEIGHT
        header = (
            f"{self.title}\nMicroseconds. Brighter is faster; the fastest here is boxed in red."
        )
        footer = "\n".join(" ".join(line.split()) for line in self.lines())
        text_width = max(map(font.getlength, f"{header}\n{footer}".splitlines()))
        width = max(_LEFT + len(across) * _CELL_WIDTH, _MARGIN + math.ceil(text_width)) + _MARGIN
        image = Image.new("RGB", (width, bottom + 5 * _MARGIN), "white")
        canvas = ImageDraw.Draw(image)
        canvas.text((_MARGIN, _MARGIN // 2), header, "black", font)
        canvas.text((_MARGIN, bottom + _MARGIN), footer, "black", font)

        def write(row: float, column: float, text: object, colour: str = "black") -> None:
            middle = _LEFT + (column + 0.5) * _CELL_WIDTH, _TOP + (row + 0.5) * _CELL_HEIGHT
            canvas.text(middle, str(text), colour, font, anchor="mm")

        write(-1, -1, self.variants.titles[0])
        write(-1.5, (len(across) - 1) / 2, self.variants.titles[1])
        for column, value in enumerate(across):
            write(-1, column, value)
        by_setting = {trial.setting: trial for trial in self.trials}
        shown = map(by_setting.__getitem__, itertools.product(down, across))
        best = min(shown, key=lambda trial: trial.seconds)
        for row, first in enumerate(down):
            write(row, -1, first)
            for column, second in enumerate(across):
                trial = by_setting[first, second]
                left, top = _LEFT + column * _CELL_WIDTH, _TOP + row * _CELL_HEIGHT
                box = left, top, left + _CELL_WIDTH - 2, top + _CELL_HEIGHT - 2
                if trial.status != "ok":
                    canvas.rectangle(box, _UNTIMED)
                    write(row, column, trial.status)
                    continue
                slowness = min(1, math.log(trial.seconds / best.seconds, _SLOWEST_RATIO))
                ends = zip(_FASTEST, _SLOWEST, strict=True)
                colour = tuple(round(a + slowness * (b - a)) for a, b in ends)
                canvas.rectangle(box, colour, "red" if trial is best else None, 3)
                ink = "black" if slowness < 0.65 else "white"
                write(row, column, f"{trial.seconds * 1e6:,.1f}", ink)
        file = io.BytesIO()
        image.save(file, "PNG")
        return file.getvalue()
