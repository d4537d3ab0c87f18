"""A pipeline as an ONNX file, whose metadata says what goes in and what comes out."""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from hotloop import nn
from hotloop._exchange.onnx_file import OnnxFile
from hotloop._files import PathLike
from hotloop._model.model import Model, learner_of
from hotloop._pipeline.encoder import ArrayEncoder, exported_type
from hotloop._pipeline.tables.column_codes import MEASURED, ColumnCode
from hotloop._pipeline.tables.encoder import TableEncoder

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
    path: PathLike, model: Model, encoder: ArrayEncoder, table: TableEncoder | None
) -> None:
    file = OnnxFile(model.input_shape, encoder.exported_input_type)
    format = encoder.pixels.format if encoder.pixels and len(model.input_shape) > 1 else None
    metadata = {"input": _TABLE if table else _PIXELS.format(format.white) if format else _ARRAYS}
    if encoder.pixels:
        encoder.pixels.export_stretch(file, model.input_shape)
    if table:
        features = [each for code in table.columns if code.width for each in _features(code)]
        features += [{"column": None, "value": "0"}] * (table.width - len(features))
        metadata |= {"features": json.dumps(features), "targets": json.dumps(table.target_names)}
        file.clipped(*np.transpose(_limits(table)))
    if scaling := encoder.input_scaling:
        if scaling.bounds:
            file.clipped(scaling.limits[0], scaling.limits[1], np.float64)
        if scaling.bounds and scaling.with_outliers:
            low, high, _, _, margin = np.transpose(scaling.bounds)
            file.drawn_in(low, high, np.where(margin > 0, margin, 1))
        file.standardised(scaling.mean, scaling.std)
    file.through(model.layers, model.weights())
    if scaling := encoder.target_scaling:
        file.restored(scaling.mean, scaling.std, exported_type(scaling))
        file.write(path, "prediction", metadata)
        return
    if not learner_of(model).network.gives_probabilities:
        file.through([nn.Softmax()], {})
    file.write(path, "probabilities", metadata | {"classes": json.dumps(encoder.classes)})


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
