"""Charts as inline SVG."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hotloop._display.markup import ACCENT, Markup, clipped, tag

_WIDTH, _HEIGHT = 490, 310
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 470, 28, 266
_COLOURS = (ACCENT, "#e8710a", "#1e9e55", "#c43d8f", "#8c62d9", "#a68b00")
_MOST_DOTS = 2000
_MOST_VERTICES = 800  # two for each pixel
_MOST_MARKED = 30
_TICKS = 5
_CHARACTERS_ACROSS = 48
_LONGEST_TITLE = 18
# Beyond these, an axis's arithmetic would overflow.
_SMALLEST, _LARGEST = 1e-300, 1e300
WIDEST_LINEAR_RATIO = 8  # of the largest value to the smallest; past it, the small ones crowd


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    is_log: bool = False
    is_whole: bool = False
    labels: Sequence[str] = ()  # of the categories at 0, 1, ...

    @staticmethod
    def spanning(title: str, values: ArrayLike, may_be_log: bool = False) -> "Axis":
        finite = np.asarray(values, float)
        finite = finite[np.abs(finite) < _LARGEST]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 1)
        if may_be_log and low > _SMALLEST and high > WIDEST_LINEAR_RATIO * low:
            return Axis(title, math.log10(low) - 0.05, math.log10(high) + 0.05, is_log=True)
        margin = max(0.03 * (high - low), 1e-9 * abs(low)) if high > low else abs(low) / 10 or 1
        margin, is_whole = max(margin, _SMALLEST), np.asarray(values).dtype.kind == "i"
        return Axis(title, low - margin, high + margin, is_whole=is_whole)

    def fraction(self, values: ArrayLike) -> NDArray[Any]:
        """NaN for a value that has no place on it."""
        placed = np.asarray(values, float)
        placed = np.where(np.abs(placed) < _LARGEST, placed, np.nan)
        placed = np.log10(placed) if self.is_log else placed
        return np.asarray((placed - self.low) / (self.high - self.low))

    def label(self, tick: float) -> str:
        if self.labels:
            return clipped(self.labels[int(tick)], _CHARACTERS_ACROSS // len(self.labels))
        return f"{tick:,.7g}"

    def ticks(self) -> list[float]:
        if self.labels:
            return list(range(len(self.labels)))
        if self.is_log:
            powers = range(math.floor(self.low), math.ceil(self.high) + 1)
            step, factors = math.ceil(len(powers) / 7), (1, 3) if len(powers) <= 4 else (1,)
            candidates = [factor * 10.0**power for power in powers[::step] for factor in factors]
            return [each for each in candidates if self.low <= math.log10(each) <= self.high]
        rough = (self.high - self.low) / _TICKS
        unit = 10.0 ** math.floor(math.log10(rough))
        gap = unit * min((1, 2, 5, 10), key=lambda factor: abs(factor * unit - rough))
        gap = max(gap, 1) if self.is_whole else gap
        return [n * gap for n in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]


def _pixels(x: Axis, y: Axis, xs: ArrayLike, ys: ArrayLike) -> list[tuple[float, float]]:
    left = np.round(_LEFT + x.fraction(xs) * (_RIGHT - _LEFT), 1)
    top = np.round(_BOTTOM - y.fraction(ys) * (_BOTTOM - _TOP), 1)
    pairs = zip(left.tolist(), top.tolist(), strict=True)
    return [pair for pair in pairs if math.isfinite(sum(pair))]


def _outline(values: NDArray[Any]) -> list[int]:
    """The indices to draw: of a long curve, its ends and each stretch's lowest and highest."""
    if len(values) <= _MOST_VERTICES:
        return list(range(len(values)))
    kept = {0, len(values) - 1}
    for stretch in np.array_split(np.arange(len(values)), _MOST_VERTICES // 2):
        if len(finite := stretch[np.isfinite(values[stretch])]):
            kept.update(finite[[values[finite].argmin(), values[finite].argmax()]].tolist())
    return sorted(kept)


def _figure(caption: str, x: Axis, y: Axis, marks: Sequence[Markup]) -> Markup:
    parts = []
    for value in x.ticks():
        at = round(_LEFT + float(x.fraction(value)) * (_RIGHT - _LEFT), 1)
        parts += [
            tag("path", d=f"M{at} {_TOP}V{_BOTTOM}", stroke="#8883"),
            tag("text", x.label(value), x=at, y=_BOTTOM + 16, text_anchor="middle"),
        ]
    for value in y.ticks():
        at = round(_BOTTOM - float(y.fraction(value)) * (_BOTTOM - _TOP), 1)
        parts += [
            tag("path", d=f"M{_LEFT} {at}H{_RIGHT}", stroke="#8883"),
            tag("text", y.label(value), x=_LEFT - 6, y=at + 4, text_anchor="end"),
        ]
    across, up = clipped(x.title, _CHARACTERS_ACROSS), clipped(y.title, _LONGEST_TITLE)
    parts += [
        tag("text", across, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 8, text_anchor="middle"),
        tag("text", up, x=2, y=_TOP - 14),
    ]
    box = f"0 0 {_WIDTH} {_HEIGHT}"
    described = caption or f"{up} by {across}"
    drawing = tag("svg", *parts, *marks, viewBox=box, role="img", aria_label=described)
    return tag("figure", drawing, tag("figcaption", caption) if caption else "")


def line_chart(
    caption: str,
    titles: tuple[str, str],
    series: Mapping[str, tuple[Sequence[float], Sequence[float]]],
    logs: tuple[bool, bool],
    categories: Sequence[str] = (),
    marked: Sequence[float] = (),
) -> Markup:
    """An axis may be logarithmic where `logs` allows it. Points that are not finite are left out.

    With `categories`, each x is an index into them. Each `marked` x gets a dashed line.
    """
    every_x, every_y = (np.concatenate([each[i] for each in series.values()]) for i in (0, 1))
    x = Axis.spanning(titles[0], np.append(every_x, marked) if marked else every_x, logs[0])
    y = Axis.spanning(titles[1], every_y, logs[1])
    if categories:
        x = Axis(x.title, -0.5, len(categories) - 0.5, labels=categories)
    lefts = np.round(_LEFT + x.fraction(marked) * (_RIGHT - _LEFT), 1)
    marks = [
        tag("line", x1=at, x2=at, y1=_TOP, y2=_BOTTOM, stroke="#888", stroke_dasharray=4)
        for at in lefts.tolist()
    ]
    legend = []
    longest_name = (_CHARACTERS_ACROSS - len(y.title[:_LONGEST_TITLE]) // 2) // len(series) - 1
    for (name, (xs, ys)), colour in zip(series.items(), itertools.cycle(_COLOURS), strict=False):
        drawn = _outline(np.asarray(ys, float))
        points = _pixels(x, y, np.asarray(xs)[drawn], np.asarray(ys)[drawn])
        listed = " ".join(f"{left},{top}" for left, top in points)
        marks.append(tag("polyline", points=listed, fill="none", stroke=colour, stroke_width=2))
        if len(points) <= _MOST_MARKED:
            marks += [tag("circle", cx=left, cy=top, r=3, fill=colour) for left, top in points]
        legend += [
            tag("tspan", "\N{BLACK CIRCLE} ", fill=colour, dx=8),
            clipped(name, longest_name),
        ]
    marks.append(tag("text", *legend, x=_RIGHT, y=_TOP - 14, text_anchor="end"))
    return _figure(caption, x, y, marks)


def scatter_chart(caption: str, actual: NDArray[Any], predicted: NDArray[Any]) -> Markup:
    step = math.ceil(len(actual) / _MOST_DOTS)
    actual, predicted = actual[::step], predicted[::step]
    x, y = (Axis.spanning(t, np.concatenate([actual, predicted])) for t in ("actual", "predicted"))
    dots = "".join(f"M{left} {top}h0" for left, top in _pixels(x, y, actual, predicted))
    marks = [
        tag("path", d=f"M{_LEFT} {_BOTTOM}L{_RIGHT} {_TOP}", stroke="#888", stroke_dasharray=4),
        tag("path", d=dots, stroke=f"{ACCENT}99", stroke_width=4, stroke_linecap="round"),
    ]
    return _figure(caption + (f" One row in {step:,} is shown." if step > 1 else ""), x, y, marks)
