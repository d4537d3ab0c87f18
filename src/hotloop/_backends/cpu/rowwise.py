"""Kernels that look at a whole row: its sum or maximum, and the losses."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from hotloop._backends.cpu.code import FLOAT64, INT32, INT64, Code, Pointer, Value, Variable, larger
from hotloop._backends.cpu.kernel import Kernel
from hotloop._backends.cpu.pointwise import Pointwise, row_scalar
from hotloop._backends.cpu.sums import RunningSum
from hotloop._backends.cpu.vector_math import exp, log1p
from hotloop._graph.ops import WEIGHT_SUM

ByColumn = Callable[[Value], Value]


def _fold_row(
    code: Code, term: ByColumn, neutral: Value, combine: Callable[[Value, Value], Value]
) -> Value:
    """`term` of every column, combined; in every lane."""
    total = Variable(code, neutral)
    with code.each_vector() as column:
        total.value = combine(total.value, code.where(code.inside(column), term(column), neutral))
    return total.value.reduce(combine)


def _sum_row(code: Code, term: ByColumn, is_long: bool) -> Value:
    element = FLOAT64 if is_long else code.real
    zero = code.constant(0, element, code.lanes)
    total = _fold_row(code, lambda column: term(column).to_float(element), zero, operator.add)
    return total.to_float(code.real)


def _largest(code: Code, values: Pointer) -> Value:
    return _fold_row(
        code, values.vector, code.real_vector(-math.inf), lambda a, b: code.where(b > a, b, a)
    )


def _store_row(code: Code, output: Pointer, term: ByColumn) -> None:
    with code.each_vector() as column:
        output[column] = code.where(code.inside(column), term(column), 0)


def _row(code: Code, name: str, row: Value, pixel: Value | None = None) -> Pointer:
    return code.tensor(name) + code.pixel_offset(row, pixel)


def _add_to_total(code: Code, slot: Value | int, value: Value) -> None:
    code.chunk("totals")[slot] = code.chunk("totals")[slot] + value.to_float(FLOAT64)


@dataclass(frozen=True)
class RowReduce(Kernel):
    """Over the `depth` columns of each pixel of `input`."""

    is_max: bool
    is_long: bool
    epilogue: Pointwise

    def emit(self, code: Code) -> None:
        with code.each_pixel() as (row, pixel):
            values = code.tensor("input", "input_stride") + row * code.argument("input_stride")
            result = self._reduced(code, values + pixel * code.argument("input_pixel_stride"))
            self.epilogue.apply(code, row, code.integer(0), result, pixel)

    def _reduced(self, code: Code, values: Pointer) -> Value:
        depth = code.argument("depth")
        if not self.is_max:
            total = RunningSum(code, self.is_long)
            with code.loop(0, depth, code.lanes) as column:
                total.add(values.vector(column))  # the padding is zeros
            return total.value.reduce(operator.add)
        largest = Variable(code, code.real_vector(-math.inf))
        with code.loop(0, depth, code.lanes) as column:
            is_inside = code.columns(column) < depth.cast("trunc", INT32)
            term = code.where(is_inside, values.vector(column), -math.inf)
            largest.value = larger(largest.value, term)
        return largest.value.reduce(larger)


@dataclass(frozen=True)
class SumWeights(Kernel):
    def emit(self, code: Code) -> None:
        mean_weights = code.pointer(code.pointer("source", INT64)[0])
        indices = code.pointer(code.chunk("indices")[0], INT64)
        with code.loop(0, code.rows) as row:
            _add_to_total(code, WEIGHT_SUM, mean_weights[indices[row]])


@dataclass(frozen=True)
class CrossEntropy(Kernel):
    has_row_weights: bool
    has_class_weights: bool
    has_output: bool
    smoothing: float
    is_long: bool

    def emit(self, code: Code) -> None:
        factor = (code.chunk("inverse_weight_sum")[0] * code.number("scale")).to_float(code.real)
        floor = self.smoothing / code.argument("width").to_float(code.real)
        with code.each_pixel() as (row, pixel):
            logits = _row(code, "prediction", row, pixel)
            labels = code.tensor("target", "target_stride") + row * code.argument("target_stride")
            target = labels[pixel]
            # Another op reports a bad label. Converting one would be undefined.
            label = code.where(abs(target) < 2**30, target, -1).cast("fptosi", INT32)

            def wanted(column: Value) -> Value:
                value = code.where(
                    code.columns(column).equals(label), floor + (1 - self.smoothing), floor
                )
                if self.has_class_weights:
                    value = value * code.pointer("class_weights").vector(column)
                return (
                    value * row_scalar(code, "row_weights", row) if self.has_row_weights else value
                )

            largest = _largest(code, logits)
            total = _sum_row(code, lambda c: exp(logits.vector(c) - largest), self.is_long)
            log_total = log1p(total - 1)

            def loss(column: Value) -> Value:
                """A class that is not wanted may have a logit of minus infinity."""
                weight, surprise = wanted(column), log_total + (largest - logits.vector(column))
                return code.where(weight.equals(0), 0, weight * surprise)

            _add_to_total(code, code.argument("slot"), _sum_row(code, loss, self.is_long).lane(0))

            none = code.constant(2**31 - 1, INT32, code.lanes)
            first_largest = _fold_row(
                code,
                lambda c: code.where(logits.vector(c).equals(largest), code.columns(c), none),
                none,
                lambda a, b: code.where(b < a, b, a),
            )
            _add_to_total(code, code.argument("hits_slot"), first_largest.lane(0).equals(label))

            if self.has_output:
                scale = _sum_row(code, wanted, self.is_long) / total
                _store_row(
                    code,
                    _row(code, "output", row, pixel),
                    lambda c: (exp(logits.vector(c) - largest) * scale - wanted(c)) * factor,
                )


@dataclass(frozen=True)
class PointwiseLoss(Kernel):
    pointwise: Pointwise
    has_row_weights: bool

    def emit(self, code: Code) -> None:
        of_mean = code.where(code.argument("is_mean") > 0, code.chunk("inverse_weight_sum")[0], 1)
        scale = (code.number("scale") * of_mean).to_float(code.real)
        total = Variable(code, code.constant(0, FLOAT64, code.lanes))
        with code.loop(0, code.rows) as row, code.each_vector() as column:
            results, inside = (
                self.pointwise.results(code, row, column, None, None),
                code.inside(column),
            )
            if self.has_row_weights:
                results = [result * row_scalar(code, "row_weights", row) for result in results]
            loss, *derivatives = results
            total.value += code.where(inside, loss, 0).to_float(FLOAT64)
            for index, derivative in enumerate(derivatives):
                _row(code, f"output{index}", row)[column] = code.where(
                    inside, derivative * scale, 0
                )
        _add_to_total(code, code.argument("slot"), total.value.reduce(operator.add).lane(0))
