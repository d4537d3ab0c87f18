"""Matmuls and pointwise operations. With `out`, each writes its result there and returns that."""

import math
from typing import Any

from hotloop._errors import InputError
from hotloop._graph.formula import Formula
from hotloop._matrix import compute
from hotloop._matrix.matrix import as_number
from hotloop.ops._operands import Operands


def _pointwise(how: Formula, device: str, out: Any, **given: Any) -> Any:
    numbers = {name: n for name, value in given.items() if (n := as_number(value)) is not None}
    if len(numbers) == len(given):
        numbers = {}
    operands = Operands(device, out, **{k: v for k, v in given.items() if k not in numbers})
    inputs = [numbers[name] if name in numbers else operands[name] for name in given]
    return operands.result(compute.apply(operands.queue, how, inputs, operands.out))


def add(a: Any, b: Any, out: Any = None, *, device: str = "auto") -> Any:
    """a + b. Either may be a number, and `out` may be either."""
    return _pointwise(compute.ADD, device, out, a=a, b=b)


def subtract(a: Any, b: Any, out: Any = None, *, device: str = "auto") -> Any:
    """a - b. Either may be a number, and `out` may be either."""
    return _pointwise(compute.SUBTRACT, device, out, a=a, b=b)


def multiply(a: Any, b: Any, out: Any = None, *, device: str = "auto") -> Any:
    """a * b, element by element. Either may be a number, and `out` may be either."""
    return _pointwise(compute.MULTIPLY, device, out, a=a, b=b)


def divide(a: Any, b: Any, out: Any = None, *, device: str = "auto") -> Any:
    """a / b. Either may be a number, and `out` may be either."""
    return _pointwise(compute.DIVIDE, device, out, a=a, b=b)


def sigmoid(x: Any, out: Any = None, *, device: str = "auto") -> Any:
    """s(x) = 1 / (1 + exp(-x)). `out` may be `x`."""
    return _pointwise(compute.SIGMOID, device, out, x=x)


def sigmoid_derivative(x: Any, out: Any = None, *, device: str = "auto") -> Any:
    """s(x) (1 - s(x)). `out` may be `x`."""
    return _pointwise(compute.SIGMOID_DERIVATIVE, device, out, x=x)


def transpose(x: Any, out: Any = None, *, device: str = "auto") -> Any:
    """A copy with the axes reversed. `out` must not overlap `x`."""
    operands = Operands(device, out, x=x)
    return operands.result(compute.transpose(operands.queue, operands["x"], operands.out))


def matmul(a: Any, b: Any, out: Any = None, *, device: str = "auto") -> Any:
    """a @ b. `out` must overlap neither."""
    operands = Operands(device, out, a=a, b=b)
    result = compute.matmul(operands.queue, operands["a"], operands["b"], operands.out)
    return operands.result(result)


def dense(x: Any, w: Any, b: Any = None, *, device: str = "auto") -> Any:
    """x @ w.T + b, from (..., features) to (..., units). `w` is (units, features)."""
    operands = Operands(device, x=x, w=w, **({} if b is None else {"b": b}))
    queue, rows, weight = operands.queue, operands["x"], operands["w"]
    if len(weight.shape) != 2 or rows.shape[-1:] != weight.shape[1:]:
        raise InputError(
            f"x has shape {rows.shape} and w {weight.shape}, "
            "but they must be (..., features) and (units, features)"
        )
    bias, leading = None if b is None else operands["b"], rows.shape[:-1]
    if bias and bias.shape != weight.shape[:1]:
        raise InputError(f"b has shape {bias.shape}, but needs shape {weight.shape[:1]}")
    if len(leading) != 1:
        rows = compute.contiguous(queue, rows).reshaped(math.prod(leading), weight.shape[1])
    result = compute.matmul(queue, rows, weight.transposed(), None, bias)
    return operands.result(result.reshaped(*leading, weight.shape[0]))
