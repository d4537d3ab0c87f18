"""Kernels that look at a whole row: softmax and the losses."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from hotloop._backends.cpu.code import FLOAT64, INT32, INT64, Code, Pointer, Value, Variable
from hotloop._backends.cpu.emitter import emit
from hotloop._backends.cpu.kernel import Kernel
from hotloop._backends.cpu.vector_math import exp, log1p
from hotloop._graph.formula import Formula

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


def _row(code: Code, name: str, row: Value) -> Pointer:
    return code.tensor(name) + row * code.argument("stride")


def _row_scalar(code: Code, name: str, row: Value) -> Value:
    """From a tensor of width 1."""
    return code.tensor(name, "scalar_stride")[row * code.argument("scalar_stride")]


def _add_to_chunk(code: Code, field: str, value: Value) -> None:
    code.chunk(field)[0] = code.chunk(field)[0] + value.to_float(FLOAT64)


@dataclass(frozen=True)
class Softmax(Kernel):
    is_long: bool

    def emit(self, code: Code) -> None:
        with code.loop(0, code.rows) as row:
            logits, output = _row(code, "input", row), _row(code, "output", row)
            largest = _largest(code, logits)
            _store_row(code, output, lambda column: exp(logits.vector(column) - largest))
            total = _sum_row(code, output.vector, self.is_long)
            _store_row(code, output, lambda column: output.vector(column) / total)


@dataclass(frozen=True)
class SoftmaxGradient(Kernel):
    is_long: bool

    def emit(self, code: Code) -> None:
        with code.loop(0, code.rows) as row:
            probabilities, grad = _row(code, "probabilities", row), _row(code, "grad", row)
            mean = _sum_row(code, lambda c: probabilities.vector(c) * grad.vector(c), self.is_long)
            _store_row(
                code,
                _row(code, "output", row),
                lambda column: probabilities.vector(column) * (grad.vector(column) - mean),
            )


@dataclass(frozen=True)
class SumWeights(Kernel):
    def emit(self, code: Code) -> None:
        mean_weights = code.pointer(code.pointer("source", INT64)[0])
        indices = code.pointer(code.chunk("indices")[0], INT64)
        with code.loop(0, code.rows) as row:
            _add_to_chunk(code, "weight_sum", mean_weights[indices[row]])


@dataclass(frozen=True)
class CrossEntropy(Kernel):
    has_row_weights: bool
    has_class_weights: bool
    has_output: bool
    smoothing: float
    is_long: bool

    def emit(self, code: Code) -> None:
        inverse_weight_sum = code.chunk("inverse_weight_sum")[0].to_float(code.real)
        floor = self.smoothing / code.argument("width").to_float(code.real)
        with code.loop(0, code.rows) as row:
            logits = _row(code, "prediction", row)
            label = _row_scalar(code, "target", row).cast("fptosi", INT32)

            def wanted(column: Value) -> Value:
                value = code.where(
                    code.columns(column).equals(label), floor + (1 - self.smoothing), floor
                )
                if self.has_class_weights:
                    value = value * code.pointer("class_weights").vector(column)
                return (
                    value * _row_scalar(code, "row_weights", row) if self.has_row_weights else value
                )

            largest = _largest(code, logits)
            total = _sum_row(code, lambda c: exp(logits.vector(c) - largest), self.is_long)
            log_total = log1p(total - 1)
            loss = _sum_row(
                code, lambda c: wanted(c) * (log_total + (largest - logits.vector(c))), self.is_long
            )
            _add_to_chunk(code, "loss", loss.lane(0))

            none = code.constant(2**31 - 1, INT32, code.lanes)
            first_largest = _fold_row(
                code,
                lambda c: code.where(logits.vector(c).equals(largest), code.columns(c), none),
                none,
                lambda a, b: code.where(b < a, b, a),
            )
            _add_to_chunk(code, "hits", first_largest.lane(0).equals(label))

            if self.has_output:
                scale = _sum_row(code, wanted, self.is_long) / total
                _store_row(
                    code,
                    _row(code, "output", row),
                    lambda c: (
                        (exp(logits.vector(c) - largest) * scale - wanted(c)) * inverse_weight_sum
                    ),
                )


@dataclass(frozen=True)
class PointwiseLoss(Kernel):
    formula: Formula
    has_row_weights: bool
    has_output: bool
    mean: bool

    def emit(self, code: Code) -> None:
        scale = code.constant(1, FLOAT64)
        if self.mean:
            scale = code.chunk("inverse_weight_sum")[0] / code.argument("width").to_float(FLOAT64)
        sums = {
            name: Variable(code, code.constant(0, FLOAT64, code.lanes)) for name in ("loss", "hits")
        }
        with code.loop(0, code.rows) as row, code.each_vector() as column:
            operands = [_row(code, name, row).vector(column) for name in ("prediction", "target")]
            loss, gradient, hit = emit(code, self.formula, operands)
            if self.has_row_weights:
                weight = _row_scalar(code, "row_weights", row)
                loss, gradient = loss * weight, gradient * weight
            inside = code.inside(column)
            for name, term in (("loss", loss), ("hits", hit)):
                sums[name].value += code.where(inside, term, 0).to_float(FLOAT64)
            if self.has_output:
                scaled = gradient * scale.to_float(code.real)
                _row(code, "output", row)[column] = code.where(inside, scaled, 0)
        for name, total in sums.items():
            _add_to_chunk(code, name, total.value.reduce(operator.add).lane(0))
