"""A table's encoder as ONNX nodes: what `ColumnCode.write` computes, from the raw columns."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from hotloop._exchange.onnx_file import OnnxFile
from hotloop._pipeline.export_steps import InFloat64
from hotloop._tables.encode.column_codes import ColumnCode
from hotloop._tables.encode.encoder import TableEncoder
from hotloop._tables.encode.spellings import MISSING, UNKNOWN, spellings_of
from hotloop._tables.read import dates
from hotloop._tables.read.markers import markers_of
from hotloop._tables.read.options import DATE_ORDERS


def column_inputs(file: OnnxFile, table: TableEncoder) -> list[str]:
    """An input for each column in use. Before any node, which might take a column's name."""
    return [
        file.input(code.name, (None,), str if code.kind == "category" else np.float64)
        for code, _ in table.starts
    ]


def encoded_columns(file: OnnxFile, table: TableEncoder, inputs: Sequence[str]) -> str:
    """(rows, width) in float32."""
    parts = list[str]()
    for name, (code, _) in zip(inputs, table.starts, strict=True):
        encode = _category if code.kind == "category" else _measure
        parts += [file.cast(part, np.float32) for part in encode(file, code, table.missing, name)]
    padding = table.width - sum(code.width for code in table.columns)
    x = file.node("Concat", *parts, axis=1)
    return file.node("Pad", x, file.integers([0, 0, 0, padding])) if padding else x


def _as_column(file: OnnxFile, values: str) -> str:
    return file.node("Unsqueeze", values, file.integers([1]))


def _measure(file: OnnxFile, code: ColumnCode, missing: tuple[str, ...], name: str) -> list[str]:
    node, steps, x = file.node, InFloat64(file, (1,)), _as_column(file, name)
    is_missing = node("Not", node("Equal", x, x))
    for marker in _marked_values(code, missing):
        is_missing = node("Or", is_missing, node("Equal", x, file.constant(marker, np.float64)))
    drawn_in = steps.clipped(x, *code.bounds.limits) if code.bounds else x
    if code.bounds and code.bounds.has_outliers:
        drawn_in = steps.drawn_in(drawn_in, code.bounds.low, code.bounds.high, code.bounds.margin)
    values = [file.cast(steps.standardised(drawn_in, code.mean, code.std), np.float32)]
    for period in code.periods:
        # Whole turns go in float64, since not every runtime has Sin and Cos for it.
        turns = node("Div", x, file.constant(period, np.float64))
        turns = node(
            "Sub", turns, node("Floor", node("Add", turns, file.constant(0.5, np.float64)))
        )
        angle = file.cast(node("Mul", turns, file.constant(2 * math.pi, np.float64)), np.float32)
        values += [node("Sin", angle), node("Cos", angle)]
    filled = [node("Where", is_missing, file.constant(0), value) for value in values]
    return filled + [is_missing] * code.has_flag


def _marked_values(code: ColumnCode, missing: tuple[str, ...]) -> Iterator[float]:
    """Those of `--missing`, as the input has them: a date such as 1900-01-01 is its seconds."""
    found: list[float | None]
    if code.kind == "number":
        found = [*markers_of(missing).numbers]
    elif code.kind == "date":
        order = code.date_order or DATE_ORDERS[0]
        found = [dates.parse_date(text, code.first_year).get(order) for text in missing]
        found += map(dates.parse_compact_date, markers_of(missing).numbers)
    else:
        found = [*map(dates.parse_time if code.kind == "time" else dates.parse_duration, missing)]
    return (value for value in found if value is not None)


def _category(file: OnnxFile, code: ColumnCode, missing: tuple[str, ...], name: str) -> list[str]:
    node, spellings = file.node, spellings_of(code, missing)
    place = _looked_up(file, _lowered(file, name), spellings.lowered, UNKNOWN)
    if spellings.exact:
        absent = MISSING - 1
        exact = _looked_up(file, name, spellings.exact, absent)
        place = node("Where", node("Equal", exact, file.integers(absent)), place, exact)
    place = _as_column(file, place)
    is_known = node("Greater", place, file.integers(UNKNOWN))
    if code.is_embedded:
        values = node("Where", is_known, place, file.integers(0))
    else:
        one_hot = node("Equal", place, file.integers(np.arange(len(code.categories)) + 1))
        values = node("Where", is_known, file.cast(one_hot, np.float32), file.constant(code.shares))
    return [values] + [node("Equal", place, file.integers(MISSING))] * code.has_flag


def _lowered(file: OnnxFile, texts: str) -> str:
    """In the one locale that every machine has, which knows only ASCII's letters."""
    # ONNX Runtime's node refuses zero rows, so it gets one more.
    longer = file.node("Concat", file.constant(["x"], object), texts, axis=0)
    lower = file.node(
        "StringNormalizer", longer, case_change_action="LOWER", is_case_sensitive=1, locale="C"
    )
    return file.node("Slice", lower, file.integers([1]), file.integers([np.iinfo(np.int64).max]))


def _looked_up(file: OnnxFile, texts: str, table: Mapping[str, int], default: int) -> str:
    return file.node(
        "LabelEncoder",
        texts,
        keys_strings=list(table),
        values_int64s=list(table.values()),
        default_int64=default,
    )
