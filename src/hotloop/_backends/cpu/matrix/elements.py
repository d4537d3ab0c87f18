"""Maps, random fills, transpositions and sums."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hotloop._backends import tasks
from hotloop._backends.cpu.code import FLOAT64, INT64, Code, Value, Variable
from hotloop._backends.cpu.emitter import emit, is_long
from hotloop._backends.cpu.kernel import Kernel
from hotloop._backends.cpu.matrix.runs import (
    each_vector,
    first_lanes,
    suits_streaming,
    transpose_block,
)
from hotloop._backends.cpu.matrix.threads import Work, each_item, smaller
from hotloop._backends.cpu.randomness import in_column_order, philox
from hotloop._backends.view import CopyAxis, Shape, View
from hotloop._graph import random
from hotloop._graph.formula import Formula

_ITEM = 4096  # elements
_TILE_BYTES = 1024  # of a side
# A sum's parts are so short that its error is nearly that of a sum by pairs.
_ROWS_A_PART = 128
_AT_ONCE = 8  # vectors of a row, or rows


def _items(size: int, each: int = _ITEM) -> int:
    return -(-size // each)


@dataclass(frozen=True)
class MapElements(Kernel):
    formula: Formula
    inputs: tuple[Literal["array", "single", "number"], ...]
    streams: bool

    def emit(self, code: Code) -> None:
        numbers = {
            index: code.pointer(f"input{index}")[0]
            if kind == "single"
            else code.number(f"input{index}").to_float(code.real)
            for index, kind in enumerate(self.inputs)
            if kind != "array"
        }
        with each_item(code) as item:
            start = item * _ITEM
            out, count = code.pointer("out") + start, smaller(code.argument("size") - start, _ITEM)
            for lanes in each_vector(code, count):
                arguments = [
                    numbers[index].spread(code.lanes)
                    if index in numbers
                    else lanes.load(code.pointer(f"input{index}") + start)
                    for index in range(len(self.inputs))
                ]
                lanes.store(out, emit(code, self.formula, arguments)[0], self.streams)


def map_work(task: tasks.Map) -> Work:
    out = task.out
    arguments: dict[str, int | float] = {"size": out.size, "out": out.address}
    kinds: list[Literal["array", "single", "number"]] = []
    for index, each in enumerate(task.inputs):
        kinds.append(("array" if each.shape else "single") if isinstance(each, View) else "number")
        arguments[f"input{index}"] = each.address if isinstance(each, View) else each
    passes = 1 + kinds.count("array") + 4 * is_long(task.formula)
    streams = suits_streaming(out, _ITEM) and not any(
        isinstance(each, View) and each.address == out.address for each in task.inputs
    )
    kernel = MapElements(task.formula, tuple(kinds), streams)
    return Work(kernel, arguments, _items(out.size), passes * out.nbytes)


@dataclass(frozen=True)
class DrawElements(Kernel):
    formula: Formula
    has_time: bool

    def emit(self, code: Code) -> None:
        size, time = code.argument("size"), code.integer(0)
        if self.has_time:
            time = code.pointer("time", FLOAT64)[0].cast("fptosi", INT64)
        numbers = [code.number(f"number{index}") for index in range(self.formula.arity - 1)]
        key = code.argument("seed"), code.integer(random.MATRIX_STREAM), time
        with (
            each_item(code) as item,
            code.loop(item * _ITEM, smaller((item + 1) * _ITEM, size), 4 * code.lanes) as first,
        ):
            drawn = philox(*key, first >> 34, code.columns(first >> 2))
            for index, words in enumerate(in_column_order(drawn)):
                (values,) = emit(code, self.formula, [words.to_float(FLOAT64), *numbers])
                start = first + index * code.lanes
                mask = first_lanes(code, smaller(size - start, code.lanes))
                (code.pointer("out") + start).store_masked(values.to_float(code.real), mask)


def draw_work(task: tasks.Draw) -> Work:
    out = task.out
    arguments: dict[str, int | float] = {
        "size": out.size,
        "out": out.address,
        "seed": task.seed,
        "time": task.time.address if task.time else 0,
        **{f"number{index}": each for index, each in enumerate(task.numbers)},
    }
    kernel = DrawElements(task.formula, task.time is not None)
    return Work(kernel, arguments, _items(out.size), 32 * out.size)


@dataclass(frozen=True)
class Transpose(Kernel):
    """An item is a tile of the last two axes of `copy_axes`."""

    def emit(self, code: Code) -> None:
        side = _TILE_BYTES // code.itemsize
        with each_item(code) as item:
            source, out, lengths = code.pointer("source"), code.pointer("out"), []
            for axis, step in ((3, side), (2, side), (1, 1), (0, 1)):
                size = code.argument(f"size{axis}")
                count = (size + (step - 1)) // step
                item, first = item // count, item % count * step
                source += first * code.argument(f"source_step{axis}")
                out += first * code.argument(f"out_step{axis}")
                lengths.append(smaller(size - first, step))
            steps = code.argument("source_step3"), code.argument("out_step2")
            transpose_block(code, source, steps[0], out, steps[1], lengths[0], lengths[1])


def transpose_work(task: tasks.Copy, axes: Sequence[CopyAxis]) -> Work:
    arguments = {"source": task.source.address, "out": task.out.address}
    for index, axis in enumerate(axes):
        arguments |= {f"{name}{index}": value for name, value in axis._asdict().items()}
    side = _TILE_BYTES // task.out.dtype.itemsize
    items = axes[0].size * axes[1].size * _items(axes[2].size, side) * _items(axes[3].size, side)
    return Work(Transpose(), arguments, items, 2 * task.out.nbytes)


def _part(code: Code, segment: Value, part_length: int) -> tuple[Value, Value]:
    """Where one of the (outer, parts) starts among the (outer, length), and its length."""
    length, parts = code.argument("length"), code.argument("parts")
    first = segment % parts * part_length
    return segment // parts * length + first, smaller(length - first, part_length)


def _add_up(terms: Sequence[Value]) -> Value:
    half = len(terms) // 2
    return _add_up(terms[:half]) + _add_up(terms[half:]) if half else terms[0]


@dataclass(frozen=True)
class SumRuns(Kernel):
    """With an `inner` of 1, an item is a part."""

    def emit(self, code: Code) -> None:
        step = _AT_ONCE * code.lanes
        with each_item(code) as item:
            first, count = _part(code, item, _ITEM)
            run, whole = code.pointer("source") + first, count // step * step
            total = Variable(code, code.real_vector(0))
            with code.loop(0, whole, step) as start:
                total.value += _add_up([run.vector(start + i) for i in range(0, step, code.lanes)])
            for lanes in each_vector(code, count, whole):
                total.value += lanes.load(run)
            code.pointer("out")[item] = total.value.reduce(lambda a, b: a + b).lane(0)


@dataclass(frozen=True)
class SumRows(Kernel):
    """An item is a block of a part's columns, whose sums stay in the nearest cache."""

    def emit(self, code: Code) -> None:
        inner = code.argument("inner")
        blocks = (inner + (_ITEM - 1)) // _ITEM
        with each_item(code) as item:
            first, count = _part(code, item // blocks, _ROWS_A_PART)
            column = item % blocks * _ITEM
            width = smaller(inner - column, _ITEM)
            source = code.pointer("source") + (first * inner + column)
            sums = code.pointer("out") + (item // blocks * inner + column)
            whole = count // _AT_ONCE * _AT_ONCE
            for start, stop, rows in ((code.integer(0), whole, _AT_ONCE), (whole, count, 1)):
                with code.loop(start, stop, rows) as row:
                    for lanes in each_vector(code, width):
                        terms = [lanes.load(source + (row + i) * inner) for i in range(rows)]
                        lanes.store(sums, _add_up(terms) + code.where(row > 0, lanes.load(sums), 0))


def part_length(shape: Shape) -> int:
    return _ITEM if shape[2] == 1 else _ROWS_A_PART


def sum_work(one_pass: tasks.Sum) -> Work:
    source, out = one_pass
    (outer, parts, inner), length = out.shape, source.shape[1]
    arguments = {"source": source.address, "out": out.address}
    arguments |= {"length": length, "parts": parts, "inner": inner}
    kernel = SumRuns() if inner == 1 else SumRows()
    return Work(kernel, arguments, outer * parts * _items(inner), source.nbytes)
