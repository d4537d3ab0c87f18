"""A pipeline as an ONNX file, whose metadata says what goes in and what comes out."""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hotloop._data.pixel_format import WHITE
from hotloop._data.scaling import exported_type
from hotloop._exchange import to_onnx
from hotloop._exchange.onnx_file import OnnxFile
from hotloop._files import PathLike
from hotloop._model.comparison import RowShape
from hotloop._model.snapshot import Snapshot
from hotloop._pipeline.encoder import ArrayEncoder
from hotloop._tables.encode.column_codes import MEASURED, ColumnCode
from hotloop._tables.encode.encoder import TableEncoder

_TABLE = (
    "Not the table's own columns, but the values that the metadata's `features` lists, in that "
    "order. hotloop's Pipeline.encode makes them of a table."
)
_PIXELS = "Pixels from 0 to {}, not scaled. Colours are red, green and blue."
_ARRAYS = "Values as in the training data, not scaled."
_WITH_OUTLIERS = (
    "(clip(x, low, high) + margin (log1p(max(x - high, 0) / margin) "
    "- log1p(max(low - x, 0) / margin)) - mean) / std"
)
_UNITS = {
    "number": "the number",
    "date": "seconds since 1970",
    "time": "seconds since midnight",
    "duration": "seconds",
}


def write_onnx(
    path: PathLike, state: Snapshot, encoder: ArrayEncoder, table: TableEncoder | None
) -> None:
    network, scaling = state.network, encoder.target_scaling
    assert state.learned is not None
    (shape,), (outputs,) = network.input_shapes, network.output_shapes
    file = OnnxFile(["prediction" if scaling else "probabilities"])
    x = file.input("input", (None, *shape), encoder.exported_input_type)
    x = _encoded(_InFloat64(file, shape), x, encoder, table)
    (y,) = to_onnx.call(file, network.forward[False], state.learned.weights, [x])
    if scaling:
        y = _InFloat64(file, outputs).restored(y, scaling.mean, scaling.std)
        y = file.cast(y, exported_type(scaling))
    elif not network.gives_probabilities:
        y = file.node("Softmax", y)
    file.output(y, (None, *outputs), exported_type(scaling))
    file.write(path, _metadata(shape, encoder, table))


class _InFloat64:
    """Steps with a number for each value of a row, in which a large offset costs no digits."""

    def __init__(self, file: OnnxFile, shape: RowShape) -> None:
        self.file, self.shape = file, shape

    def _steps(self, x: str, *steps: tuple[str, ArrayLike]) -> str:
        x = self.file.cast(x, np.float64)
        for kind, values in steps:
            x = self.file.node(kind, x, self._constant(values))
        return x

    def _constant(self, values: ArrayLike) -> str:
        return self.file.constant(np.reshape(values, self.shape), np.float64)

    def clipped(self, x: str, low: ArrayLike, high: ArrayLike) -> str:
        return self._steps(x, ("Max", low), ("Min", high))

    def standardised(self, x: str, mean: ArrayLike, std: ArrayLike) -> str:
        return self._steps(x, ("Sub", mean), ("Div", std))

    def restored(self, x: str, mean: ArrayLike, std: ArrayLike) -> str:
        return self._steps(x, ("Mul", std), ("Add", mean))

    def drawn_in(self, x: str, low: ArrayLike, high: ArrayLike, margin: ArrayLike) -> str:
        """Beyond `low` and `high`, it goes on as margin * log1p(distance / margin)."""
        node, usual, scale = self.file.node, self.clipped(x, low, high), self._constant(margin)
        excess = node("Div", node("Sub", x, usual), scale)
        size = node("Log", node("Add", node("Abs", excess), self.file.constant(1, np.float64)))
        return node("Add", usual, node("Mul", node("Mul", node("Sign", excess), size), scale))


def _encoded(steps: _InFloat64, x: str, encoder: ArrayEncoder, table: TableEncoder | None) -> str:
    """The model's input."""
    file = steps.file
    if (pixels := encoder.pixels) and pixels.span:
        repeats = math.prod(steps.shape) // len(pixels.span)
        x = steps.standardised(x, *(np.repeat(v, repeats) for v in (pixels.median, pixels.span)))
        x = file.node("Mul", file.node("Asinh", file.cast(x, np.float32)), file.constant(WHITE))
    if table:
        x = file.cast(steps.clipped(x, *np.transpose(_limits(table))), np.float32)
    if not (scaling := encoder.input_scaling):
        return x
    if scaling.bounds:
        x = steps.clipped(x, *scaling.limits)
    if scaling.bounds and scaling.with_outliers:
        low, high, _, _, margin = np.transpose(scaling.bounds)
        x = steps.drawn_in(x, low, high, np.where(margin > 0, margin, 1))
    return file.cast(steps.standardised(x, scaling.mean, scaling.std), np.float32)


def _metadata(shape: RowShape, encoder: ArrayEncoder, table: TableEncoder | None) -> dict[str, str]:
    format = encoder.pixels.format if encoder.pixels and len(shape) > 1 else None
    metadata = {"input": _TABLE if table else _PIXELS.format(format.white) if format else _ARRAYS}
    if table:
        features = [each for code in table.columns if code.width for each in _features(code)]
        features += [{"column": None, "value": "0"}] * (table.width - len(features))
        metadata |= {"features": json.dumps(features), "targets": json.dumps(table.target_names)}
    return metadata | ({"classes": json.dumps(encoder.classes)} if encoder.classes else {})


def _limits(table: TableEncoder) -> list[tuple[float, float]]:
    """Of each input. The file clips them itself, so that `features` need not say so."""
    limits, start = [(-math.inf, math.inf)] * table.width, 0
    for code in table.columns:
        if code.bounds:
            low, high = (
                (edge - code.mean) / code.std
                for edge in code.bounds.apply(np.array(code.bounds.limits))
            )
            limits[start] = (low, high)
        start += code.width
    return limits


def _features(code: ColumnCode) -> Iterator[dict[str, Any]]:
    """What `ColumnCode.write` computes, for a program in any language to follow."""

    def feature(value: str, missing: float, **numbers: Any) -> dict[str, Any]:
        return {"column": code.name, "value": value, **numbers, "if_missing": missing}

    if code.kind in MEASURED:
        x = _UNITS[code.kind]
        formula, numbers = "(x - mean) / std", {"mean": code.mean, "std": code.std}
        if code.bounds and code.bounds.has_outliers:
            formula = _WITH_OUTLIERS
            numbers |= {name: getattr(code.bounds, name) for name in ("low", "high", "margin")}
        yield feature(formula, 0, x=x, **numbers)
        for period in code.periods:
            for wave in ("sin", "cos"):
                yield feature(f"{wave}(2 pi x / period)", 0, x=x, period=period)
    for category, share in zip(code.categories, code.shares, strict=True):
        rule = "1 for this category, 0 for the column's others, and if_missing for any that is new"
        yield feature(rule, share, category=category)
    if code.has_flag:
        yield feature("0", 1)
